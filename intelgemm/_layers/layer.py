"""What every layer has: a call, a place in memory, and a way to be copied."""

import copyreg
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import Unchanging, once
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.dtypes import AnyDtype, Array, ArrayOrTensor
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine import memory

PICKLE_VERSION = 1
Routing = tuple[int, int, int]  # the addresses of the ids and the weights, and top_k
NO_ROUTING = 0, 0, 0
_Matrices = Sequence[_core.Matrix]
_Outs = Sequence[ArrayOrTensor | None]
_Method = TypeVar("_Method", bound=Callable[..., object])


def check_pickle_version(version: int, kind: str = "layer") -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"a {kind} was pickled in format {version}; this intelgemm reads {PICKLE_VERSION}")


def named_as_a_call(method: _Method) -> _Method:
    """Renames a method, so that Python's errors about its arguments name nothing private."""
    method.__qualname__ = "layer.__call__"
    return method


def packed_bytes(matrices: Iterable[_core.Matrix]) -> int:
    """The memory that these matrices hold. One that is listed twice counts once."""
    return sum(size for matrix in set(matrices) for _, size in matrix.ranges())


def weight_bytes(matrices: Iterable[_core.Matrix]) -> int:
    """The bytes that benchmarks count: the weights and their groups' scales, and no padding."""
    return round(sum(matrix.oc * matrix.ic * matrix.format.bytes_per_weight for matrix in matrices))


class Packed(Unchanging):
    """A layer or a decoder: weights that are packed for one team."""

    _matrices: _Matrices
    _team: Team
    _activations: str

    @property
    def team(self) -> Team:
        return self._team

    @property
    def activations(self) -> str:
        return self._activations

    def placement(self) -> dict[int, int]:
        """The packed weights' resident bytes on each NUMA node, as Linux reports them."""
        matrices = set(self._matrices)
        totals: Counter[int] = Counter()
        try:
            for matrix in matrices:
                totals.update(matrix.placement())
        except OSError:
            return memory.placement_by_mapping(span for matrix in matrices for span in matrix.ranges())
        return dict(sorted(totals.items()))


class Layer(_core.Callable, Packed):
    """An op that can be called alone.

    Calls go straight to the extension, and come to `_call` only if they need a copy or an error.
    """

    _returns_tuple = False

    def _bind(self, op: _core.Op, team: Team, activations: str, matrices: _Matrices, *ocs: int) -> None:
        """Makes calls of this layer run `op`, whose outputs have the widths `ocs`."""
        native = _core.Layer(workers_of(team).executor, op)
        _core.bind(self, native, self._returns_tuple)  # it refuses a second time, before anything is changed
        self._op = op
        self._native = native
        self._team = team
        self._activations = activations
        self._matrices = matrices
        self._ic = matrices[0].ic
        self._ocs = ocs

    @property
    def ic(self) -> int:
        """The width of the input."""
        return self._ic

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights, scales and biases hold."""
        return packed_bytes(self._matrices)

    def prefetch(self) -> None:
        """Returns at once, while idle threads start loading this layer into their caches."""
        self._native.prefetch()

    @property
    def handle(self) -> int:
        """Names this layer to C and to Numba, for as long as the layer lives."""
        return self._handle.number

    @once
    def _handle(self) -> _core.Handle:
        return _core.Handle(self._native)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Stores a subclass as its base. Each kind of layer gets its way to be stored from _pickles.py."""
        kind = next(base for base in type(self).__mro__ if base in copyreg.dispatch_table)
        return copyreg.dispatch_table[kind](self)

    def _run(
        self,
        x: ArrayOrTensor,
        outs: _Outs,
        scales: ArrayOrTensor | None,
        out_dtype: AnyDtype | None,
        routing: Routing = NO_ROUTING,
    ) -> list[ArrayOrTensor]:
        """Runs on any legal x, into each of `outs` or into a new array in the place of None."""
        tensors = arrays.torch_support(x)
        if tensors is None:
            return self._run_arrays(x, outs, scales, out_dtype, routing)

        results = None
        if all(option is None for option in (*outs, scales, out_dtype)):
            results = tensors.run_directly(self._native, x, self._ic, self._ocs, routing)
        if results is None:
            for out in outs:
                if out is not None and not arrays.torch_support(out):
                    raise TypeError(f"out must be a torch tensor as x is, got {type(out).__name__}")
            views = [None if out is None else tensors.to_numpy("out", out) for out in outs]
            computed = self._run_arrays(tensors.to_numpy("x", x), views, scales, out_dtype, routing)
            pairs = zip(outs, computed, strict=True)
            results = [tensors.from_numpy(array) if out is None else out for out, array in pairs]
        return list(tensors.in_graph(x, results))

    def _run_arrays(
        self,
        x: Array,
        outs: _Outs,
        scales: ArrayOrTensor | None,
        out_dtype: AnyDtype | None,
        routing: Routing,
    ) -> list[Array]:
        if scales is None:
            x = arrays.activations(x, self._ic)
        else:
            x, scales = arrays.given_rows(x, scales, self._ic)
        dtype = arrays.result_dtype(x, outs, out_dtype)

        # The extension writes only to dense arrays that lie apart from x. Any other `out` gets a copy.
        targets = []
        for index, (oc, out) in enumerate(zip(self._ocs, outs, strict=True)):
            shape = (*x.shape[:-1], oc)
            if out is not None:
                arrays.check_out(out, shape, dtype)
                if any(other is not None and np.shares_memory(out, other) for other in outs[:index]):
                    raise ValueError("the arrays of out must be apart, got two that overlap")
                if out.flags.c_contiguous and out.dtype.isnative and not np.may_share_memory(out, x):
                    targets.append(out)
                    continue
            targets.append(np.empty(shape, dtype))

        self._native.run(
            _core.address(x),
            dtypes.DTYPE_CODES.get(x.dtype, _core.INT8_CODE),
            prod(x.shape[:-1]),
            list(map(_core.address, targets)),
            dtypes.DTYPE_CODES[dtype],
            0 if scales is None else _core.address(scales),
            *routing,
        )
        for out, target in zip(outs, targets, strict=True):
            if out is not None and out is not target:
                out[...] = target
        return [target if out is None else out for out, target in zip(outs, targets, strict=True)]


# The rest of the package reaches into a layer through these, so that a layer's public names stay few.
def op_of(layer: Layer) -> _core.Op:
    """The layer's computation, which a network can take as a step."""
    return layer._op


def matrices_of(packed: Packed) -> Sequence[_core.Matrix]:
    """The packed weights of a layer or a decoder."""
    return packed._matrices


def native_of(layer: Layer) -> _core.Layer:
    """The extension's layer, which runs on addresses."""
    return layer._native


def output_widths_of(layer: Layer) -> tuple[int, ...]:
    return layer._ocs


class SingleLayer(Layer):
    """A layer that takes x alone and gives one array."""

    @named_as_a_call
    def _call(
        self,
        x: ArrayOrTensor,
        *,
        out: ArrayOrTensor | None = None,
        scales: ArrayOrTensor | None = None,
        out_dtype: AnyDtype | None = None,
    ) -> ArrayOrTensor:
        return self._run(x, [out], scales, out_dtype)[0]

    if TYPE_CHECKING:
        __call__ = _call

    @property
    def oc(self) -> int:
        """The width of the output."""
        return self._ocs[0]
