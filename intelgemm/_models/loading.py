"""From a checkpoint to a network. All that can be wrong with it is found before the long work.

1. The family declares its network, which says what it needs.
2. The checkpoint must have all of that in the right shapes, and nothing else.
3. The weights are prepared by the recipe, and packed as they come. A prepared model has them ready.
4. The network's steps are bound to them.
"""

from collections.abc import Iterable
from contextlib import closing

import numpy as np

from intelgemm._base.checks import Json, listed
from intelgemm._base.progress import ProgressBar, no_bar
from intelgemm._files import audit, names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.open_files import keeping_files_open
from intelgemm._files.prepared import Prepared
from intelgemm._files.weight import Weight
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.model import Model
from intelgemm._graph.network import Network
from intelgemm._graph.settings import refusal
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import workers_of
from intelgemm._models import generation, registry
from intelgemm._models.calibrating import Sample, add_calibrated, random_sample
from intelgemm._weights import restoring
from intelgemm._weights.parameters import Matrix, Needs, Vector
from intelgemm._weights.preparing import PageCache, Preparer, read_vectors, stored_module
from intelgemm._weights.recipe import Recipe
from intelgemm._weights.stores import PackedWeights, Store


def overridden_config(checkpoint: Checkpoint) -> Json:
    """The config with the user's settings. One that no file has is taken to be the text model's."""
    overrides = checkpoint.overrides
    outer = checkpoint.config
    if not overrides.settings:
        return outer
    placed = {*outer, *audit.quantization_settings(outer), *generation.setting_names(checkpoint)}
    new = {name: value for name, value in overrides.settings.items() if name not in placed}
    inner = outer.get("text_config")
    if not isinstance(inner, dict):
        return overrides.applied_to(outer, new)
    return overrides.applied_to(outer | {"text_config": overrides.applied_to(inner, new)})


def declaration_of(checkpoint: Checkpoint, target: Declaration | None = None) -> Declaration:
    """With a `target`, the model is to guess for that one."""
    if not checkpoint.config:
        raise ValueError(f"{checkpoint.place} has no config.json, which a decoder needs beside the weights")
    checkpoint.check_settings()
    settings = registry.text_settings(checkpoint.place, overridden_config(checkpoint))
    return registry.declare(settings, checkpoint.tensor_names(), checkpoint.overrides.context, target)


def model_of(checkpoint: Checkpoint) -> Model:
    """The model's sizes, before any weights load."""
    return declaration_of(checkpoint).model


def _names_that_count(model: Model, stored: Iterable[str]) -> list[str]:
    if model.scope is None:
        in_scope = [name for name in stored if not names.is_beside_the_text_model(name)]
    else:
        in_scope = [name for name in stored if name.startswith(f"{model.scope}.")]
    skipped = tuple(f"{module}." for module in model.skipped)
    return [name for name in in_scope if not name.startswith(skipped)]


def _match_names(needs: Needs, model: Model, checkpoint: Checkpoint) -> list[Vector]:
    """Refuses a checkpoint that lacks a tensor, or has one too many. Returns the layers' biases."""
    stored = checkpoint.tensor_names()
    required = []
    biases = []
    harmless = []
    for matrix in needs.matrices:
        module = stored_module(checkpoint, matrix)
        required.append(f"{module}.weight")
        if matrix.half is not None:
            continue
        bias = f"{module}.bias"
        # GGUF has no setting for biases: a layer has one if it is there.
        has_bias = bias in stored if checkpoint.is_from_gguf else matrix.bias
        if has_bias and matrix.role.is_linear:
            required.append(bias)
            biases.append(Vector(bias, matrix.oc))
        elif bias in stored and not np.any(checkpoint.read(bias)):
            harmless.append(bias)  # AutoGPTQ gave every layer one, of zeros where the model has none
    required += [vector.name for vector in needs.vectors]

    for name in required:
        if name not in stored:
            raise refusal(checkpoint.place, f"it lacks {name}, which its settings call for")
    unused = audit.unused(_names_that_count(model, stored), used=[*required, *harmless])
    if unused:
        raise refusal(checkpoint.place, f"the decoder has no use for the tensor {listed(unused)}")
    return biases


def require_tensors(declaration: Declaration, checkpoint: Checkpoint) -> None:
    """Refuses a checkpoint by the names and the types of its tensors."""
    needs = declaration.needs()
    _match_names(needs, declaration.model, checkpoint)
    for matrix in needs.matrices:
        checkpoint.tensor(f"{stored_module(checkpoint, matrix)}.weight").require_readable()


def _check_shapes(
    matrices: list[Matrix], checkpoint: Checkpoint, recipe: Recipe
) -> tuple[dict[str, Weight], int]:
    """Returns the weights by module, and about how many bytes they will take."""
    two_dimensional = set(checkpoint.matrices())
    weights = {}
    total = 0
    for matrix in matrices:
        module = stored_module(checkpoint, matrix)
        if module not in two_dimensional:
            raise checkpoint.tensor(f"{module}.weight").error("must be a matrix")
        weight = checkpoint.weight(module)
        parts = 1 if matrix.half is None else 2
        weight.require_shape(parts * matrix.oc, matrix.ic)
        total += recipe.holding(matrix.module, weight, matrix.role).nbytes(weight) // parts
        if weight.source:  # any other would keep what Python decodes of it
            weights[module] = weight
    return weights, total


def require_match(declaration: Declaration, checkpoint: Checkpoint, recipe: Recipe) -> int:
    """Refuses a checkpoint as `prepare_into` would, and returns about how many bytes it will take."""
    needs = declaration.needs()
    _match_names(needs, declaration.model, checkpoint)
    _, size = _check_shapes(needs.matrices, checkpoint, recipe)
    return size


def prepare_into(
    store: Store,
    declaration: Declaration,
    checkpoint: Checkpoint,
    recipe: Recipe,
    bar: ProgressBar = no_bar,
    sample: Sample | None = None,
) -> None:
    """Checks the checkpoint against the declaration, and then puts its weights into the store.

    Weights that get levels are calibrated on the sample, which by default is random.
    """
    with keeping_files_open(), closing(store):
        _prepare(store, declaration, checkpoint, recipe, bar, sample)


def _prepare(
    store: Store,
    declaration: Declaration,
    checkpoint: Checkpoint,
    recipe: Recipe,
    bar: ProgressBar,
    sample: Sample | None,
) -> None:
    needs = declaration.needs()
    recipe = recipe.for_network(needs)
    biases = _match_names(needs, declaration.model, checkpoint)
    # The shapes may take a download, so the least that it could need is asked for first.
    weight_count = needs.weight_count
    what = f"the weights of {checkpoint.place}"
    store.require_room(int(recipe.least_bytes_per_weight * weight_count), what)
    weights, size = _check_shapes(needs.matrices, checkpoint, recipe)
    for bias in biases:
        checkpoint.vector(bias.name, *bias.shape)
    store.vectors |= read_vectors(checkpoint, needs)
    if isinstance(checkpoint, Prepared) and checkpoint.has(recipe.precision):
        store.require_room(restoring.restored_bytes(checkpoint, needs, recipe), what)
        with bar(len(needs.matrices)) as progress:
            restoring.restore(checkpoint, needs, recipe, store, progress)
        return

    store.require_room(size, what)
    page_cache = PageCache()
    preparer = Preparer(checkpoint, recipe, store, page_cache, weights)
    with bar(len(needs.matrices)) as progress:
        if recipe.uses_levels:
            sample = sample or random_sample(checkpoint, declaration.model.vocab_size)
            add_calibrated(preparer, declaration, needs, sample, progress)
        else:
            preparer.add_all(needs, progress)
    page_cache.drop_files()


def load_network(
    declaration: Declaration,
    checkpoint: Checkpoint,
    options: LayerOptions,
    bar: ProgressBar = no_bar,
    target: Network | None = None,
) -> Network:
    """A drafter needs its `target`."""
    weights = PackedWeights(options.activations, options.team, target.embedding if target else None)
    prepare_into(weights, declaration, checkpoint, Recipe.of_decoder(options, checkpoint), bar)
    # Where a model has a default context, another one changes its RoPE.
    is_as_prepared = target is None and declaration.model.default_context in (None, declaration.model.context)
    trial_result = None
    if isinstance(checkpoint, Prepared) and is_as_prepared:
        trial_result = checkpoint.trial_result(options.precision)
    network = declaration.bind(weights, trial_result)
    workers_of(options.team).bring_home(network.matrices)
    return network
