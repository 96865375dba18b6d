"""From a checkpoint to a network. All that can be wrong with it is found before the long work."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import listed
from intelgemm._base.progress import Progress, ProgressBar, no_bar
from intelgemm._files import audit, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.tensors import DTYPES, Tensor, drop_from_page_cache
from intelgemm._files.weight import Weight
from intelgemm._graph.balance import column_factors, outlier_factors, unit_factors, value_factors
from intelgemm._graph.declaration import Declaration, Network
from intelgemm._graph.model import Model
from intelgemm._graph.settings import refusal
from intelgemm._graph.tensors import FAST, Matrix, Vector
from intelgemm._graph.wrappers import is_beside_the_text_model, text_settings
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.quantize import quantize_weight
from intelgemm._models import generation
from intelgemm._models.registry import declare
from intelgemm._weights.recipe import options_in_a_model

_SAMPLED_READERS = 4  # a mixture has hundreds


def _stored_as(checkpoint: Checkpoint, matrix: Matrix) -> str:
    if matrix.use == "embedding" and names.is_token_embedding(matrix.module):
        return checkpoint.tied_head() or matrix.module
    return (names.is_head(matrix.module) and checkpoint.tied_embedding()) or matrix.module


def _embedding_dtype(checkpoint: Checkpoint, weight: Weight, options: LayerOptions) -> np.dtype[Any]:
    """One that the kernels read, which is the file's own if possible."""
    if weight.tensor.dtype in DTYPES:
        return DTYPES[weight.tensor.dtype if weight.tensor.dtype in ("F16", "BF16") else "F32"]
    # float16 loses next to nothing of GGUF's blocks. But a converted file, which has float32, would differ.
    may_round = options.activations == FAST or (checkpoint.is_low_bit and not options.precision.bits)
    return DTYPES["F16" if may_round else "F32"]


class _StoredWeights:
    """What has been read leaves the page cache, where it would take the memory that huge pages need."""

    are_made_up = False

    def __init__(self, checkpoint: Checkpoint, options: LayerOptions, progress: Progress) -> None:
        self.options = replace(options, rotates=options.activations == FAST)
        self._checkpoint, self._progress = checkpoint, progress
        self._latest: Tensor | None = None
        self._paths = set[Path]()
        self._factors: dict[Matrix, Array] = {}  # for a matrix's columns, until it is loaded
        self._divisors: dict[Matrix, Array] = {}  # for its rows

    def _begin(self, matrix: Matrix) -> str:
        self._progress(matrix.module)
        if self._latest:
            self._latest.leave_page_cache()
        module = _stored_as(self._checkpoint, matrix)
        self._latest = self._checkpoint.weight(module).tensor
        self._paths.add(self._latest.path)
        return module

    def end(self) -> None:
        for path in self._paths:
            drop_from_page_cache(path)

    def vector(self, vector: Vector) -> Array:
        return self._checkpoint.vector(vector.name, *vector.shape)

    def _is_quantized_here(self, weight: Weight, module: str = "") -> bool:
        """Whether loading rounds it to int8, in a decoder that may balance it first."""
        checkpoint, precision = self._checkpoint, options_in_a_model(self.options, module).precision
        is_kept = checkpoint.holds_layers or weight.exact or checkpoint.keeps_groups(weight, precision)
        return self.options.rotates and not (is_kept or precision.for_floats[1])

    def balanced(self, norm: Array, readers: Sequence[Matrix], sizes: Array | None) -> Array:
        weights = [self._checkpoint.weight(matrix.module) for matrix in readers]
        if not all(map(self._is_quantized_here, weights)):
            return norm
        return self._moved_into(readers, norm, column_factors(weights, norm, sizes))

    def without_outliers(self, norm: Array, readers: Sequence[Matrix]) -> Array:
        def weight_of(matrix: Matrix) -> Weight:
            return self._checkpoint.weight(_stored_as(self._checkpoint, matrix))

        def may_change(matrix: Matrix) -> bool:
            return self._is_quantized_here(weight_of(matrix), matrix.module)

        sample = readers[:_SAMPLED_READERS]
        if not all(map(may_change, sample)):
            return norm
        factors = outlier_factors(list(map(weight_of, sample)), norm)
        if factors is None or not all(map(may_change, readers)):
            return norm
        return self._moved_into(readers, norm, factors)

    def balance_values(self, values: Matrix, output: Matrix, heads: int) -> None:
        weights = [self._checkpoint.weight(matrix.module) for matrix in (values, output)]
        factors = (
            value_factors(weights[0], weights[1], heads)
            if all(map(self._is_quantized_here, weights))
            else None
        )
        if factors:
            self._divisors[values], self._factors[output] = factors

    def _moved_into(self, readers: Sequence[Matrix], norm: Array, factors: Array) -> Array:
        self._factors |= dict.fromkeys(readers, factors)
        with _core.DefaultFloatMode():
            return norm / factors

    def _parts(self, matrix: Matrix) -> tuple[Weight, Array | None]:
        weight = self._checkpoint.usable_weight(module := self._begin(matrix))
        if matrix.half is not None:
            weight = weight.rows(matrix.half * matrix.oc, (matrix.half + 1) * matrix.oc)
        if matrix in self._factors:
            weight = weight.times(self._factors.pop(matrix))
        bias = self._checkpoint.bias(module, weight.oc)
        if matrix not in self._divisors:
            return weight, bias
        divisors = self._divisors.pop(matrix)
        with _core.DefaultFloatMode():
            return weight.over(divisors), None if bias is None else bias / divisors

    def linear(self, matrix: Matrix) -> Linear:
        options = options_in_a_model(self.options, matrix.module)
        is_balanced = matrix in self._factors or matrix in self._divisors
        if matrix.half is None and not is_balanced:  # the checkpoint may hold the layer already
            return self._checkpoint.linear(self._begin(matrix), options)
        return self._checkpoint.linear_of(*self._parts(matrix), options)

    def mlp(self, matrices: Sequence[Matrix]) -> list[Linear]:
        if not self._is_quantized_here(self._checkpoint.weight(matrices[1].module)):
            return list(map(self.linear, matrices))
        make = partial(self._checkpoint.linear_of, options=self.options)
        gate = self.linear(matrices[0])
        up = make(*(parts := self._parts(matrices[1])))
        (up_weight, up_bias), (down, down_bias) = parts, self._parts(matrices[2])
        may_change = up_bias is None and self._is_quantized_here(down)
        if may_change and (factors := unit_factors(gate, up, down)) is not None:
            up, down = make(up_weight.over(factors), None), down.times(factors)
        return [gate, up, make(down, down_bias)]

    def weight(self, matrix: Matrix) -> Weight:
        weight = self._checkpoint.weight(self._begin(matrix))
        return weight.times(self._factors.pop(matrix)) if matrix in self._factors else weight

    def embedding(self, matrix: Matrix) -> tuple[Array, Array | None]:
        """Beside weights of a few bits, a fast decoder loses next to nothing by an embedding of 8."""
        module, bits, size = self._begin(matrix), self.options.precision.bits, _core.EMBEDDING_GROUP
        is_low_bit = bits < 8 if bits else self._checkpoint.is_low_bit
        weight = self._checkpoint.weight(module)
        if not (is_low_bit and self.options.rotates) or matrix.ic % size:
            dtype = _embedding_dtype(self._checkpoint, weight, self.options)
            return self._checkpoint.embedding(module, dtype), None
        table = np.empty((matrix.oc, matrix.ic), np.int8)
        scales = np.empty((matrix.oc, matrix.ic // size), np.float32)

        def fill(rows: slice) -> None:
            own, each = quantize_weight(weight.floats(rows).reshape(-1, size), checked=False)
            table[rows], scales[rows] = own.reshape(-1, matrix.ic), each.reshape(-1, scales.shape[1])

        weight.in_blocks(fill, len(self.options.team.cpus))
        return table, scales


def _match_names(declaration: Declaration, checkpoint: Checkpoint) -> tuple[list[Matrix], list[Vector]]:
    """The declared tensors as the checkpoint has them. It must have all of them, and no others."""
    matrices, vectors, wanted, stored = list[Matrix](), list[Vector](), set[str](), _names_in(checkpoint)

    def require(name: str) -> None:
        if name not in stored:
            raise refusal(checkpoint.place, f"it lacks {name}, which its settings call for")
        wanted.add(name)

    for tensor in declaration.tensors():
        if isinstance(tensor, Vector):
            require(tensor.name)
            vectors.append(tensor)
            continue
        matrices.append(matrix := replace(tensor, module=_stored_as(checkpoint, tensor)))
        require(f"{matrix.module}.weight")
        bias = f"{matrix.module}.bias"
        # GGUF has no setting for biases: a layer has one if it is there.
        has_bias = bias in stored if isinstance(checkpoint, Gguf) else matrix.bias
        if has_bias and matrix.use == "linear" and matrix.half is None:
            require(bias)
            vectors.append(Vector(bias, matrix.oc))
        elif matrix.half is None and bias in stored and not np.any(checkpoint.read(bias)):
            wanted.add(bias)  # AutoGPTQ gave every layer one, of zeros where the model has none
    skipped = tuple(f"{module}." for module in declaration.model.skipped)
    left = (name for name in stored if not (name.startswith(skipped) or is_beside_the_text_model(name)))
    if unused := audit.unused(left, wanted):
        raise refusal(checkpoint.place, f"the decoder has no use for the tensor {listed(unused)}")
    return matrices, vectors


def _check_shapes(checkpoint: Checkpoint, matrices: list[Matrix], options: LayerOptions) -> int:
    """Returns about how many bytes they would take."""
    total, two_dimensional = 0, set(checkpoint.matrices())
    for matrix in matrices:
        if matrix.module not in two_dimensional:
            raise checkpoint.tensor(f"{matrix.module}.weight").error("must be a matrix")
        weight = checkpoint.weight(matrix.module)
        parts = 1 if matrix.half is None else 2
        weight.require_shape(parts * matrix.oc, matrix.ic)
        if matrix.use == "linear":
            total += (
                checkpoint.packed_bytes(weight, options_in_a_model(options, matrix.module).precision) // parts
            )
        else:  # a matrix that its step packs takes about two bytes a weight
            size = _embedding_dtype(checkpoint, weight, options).itemsize if matrix.use == "embedding" else 2
            total += size * matrix.oc * matrix.ic
    return total


def _names_in(checkpoint: Checkpoint) -> set[str]:
    return {f"{module}.weight" for module in checkpoint.matrices()} | set(checkpoint.others())


def _overridden_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """A setting that the user gives, and that no file has, is taken to be one of the text model's."""
    overrides, outer = checkpoint.overrides, checkpoint.settings
    if not overrides.settings:
        return outer
    inner = outer.get("text_config")
    placed = {*outer, *audit.quantization_settings(outer), *generation.setting_names(checkpoint)}
    new = {name: value for name, value in overrides.settings.items() if name not in placed}
    if not isinstance(inner, dict):
        return overrides.applied_to(outer, new)
    return overrides.applied_to(outer | {"text_config": overrides.applied_to(inner, new)})


def _declaration_of(checkpoint: Checkpoint) -> Declaration:
    """Of a checkpoint from `for_decoder`."""
    if not checkpoint.settings:
        raise ValueError(f"{checkpoint.place} has no config.json, which a decoder needs beside the weights")
    checkpoint.check_settings()
    settings = text_settings(checkpoint.place, _overridden_settings(checkpoint))
    return declare(settings, _names_in(checkpoint), checkpoint.overrides.context)


def model_of(checkpoint: Checkpoint) -> Model:
    """Its sizes, before any weights load."""
    return _declaration_of(checkpoint.for_decoder()).model


def load_network(checkpoint: Checkpoint, options: LayerOptions, bar: ProgressBar = no_bar) -> Network:
    checkpoint = checkpoint.for_decoder()
    declaration = _declaration_of(checkpoint)
    matrices, vectors = _match_names(declaration, checkpoint)

    # The shapes may take a download, so the least that it could need is asked for first.
    team, precision = options.team, options.precision
    least = 0.5 if checkpoint.is_low_bit and not precision.bits else precision.form.native.bytes_per_weight
    checkpoint.require_room(team, int(least * sum(matrix.oc * matrix.ic for matrix in matrices)))
    size = _check_shapes(checkpoint, matrices, options)
    for vector in vectors:
        checkpoint.vector(vector.name, *vector.shape)
    checkpoint.require_room(team, size)
    with bar(len(matrices)) as progress:
        weights = _StoredWeights(checkpoint, options, progress)
        network = declaration.load(weights)
    weights.end()
    return network
