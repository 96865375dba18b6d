"""What every layer has: a call, a place in memory, and a way to be copied."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import Unchanging, once
from intelgemm._layers import arrays, dtypes
from intelgemm._layers.team import Team, workers_of
from intelgemm._machine import memory

PICKLE_VERSION = 1
Routing = tuple[int, int, int]  # the addresses of the ids and the weights, and top_k
NO_ROUTING = 0, 0, 0
_Matrices = Sequence[_core.Matrix]
_Outs = Sequence[Any]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def check_pickle_version(version: int, kind: str = "layer") -> None:
    if version != PICKLE_VERSION:
        raise ValueError(f"a {kind} was pickled in format {version}; this intelgemm reads {PICKLE_VERSION}")


def named_as_a_call(method: _Method) -> _Method:
    """So that Python's own errors about arguments name no private method."""
    method.__qualname__ = "layer.__call__"
    return method


def packed_bytes(matrices: Iterable[_core.Matrix]) -> int:
    return sum(size for matrix in set(matrices) for _, size in matrix.ranges())


def weight_bytes(matrices: Iterable[_core.Matrix]) -> int:
    """What benchmarks count: the weights and their groups' scales, and no padding."""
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
        matrices, totals = set(self._matrices), Counter[int]()
        try:
            for matrix in matrices:
                totals.update(matrix.placement())
        except OSError:
            return memory.placement_by_mapping(each for matrix in matrices for each in matrix.ranges())
        return dict(sorted(totals.items()))


class Layer(_core.Callable, Packed):
    """Calls go straight to the extension, and come to `_call` only if they need a copy or an error."""

    _returns_tuple = False

    def _bind(self, op: _core.Op, team: Team, activations: str, matrices: _Matrices, *ocs: int) -> None:
        native = _core.Layer(workers_of(team).executor, op)
        _core.bind(self, native, self._returns_tuple)
        self._op, self._native, self._team, self._activations = op, native, team, activations
        self._matrices, self._ic, self._ocs = matrices, matrices[0].ic, ocs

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

    def _run(self, x: Any, outs: _Outs, scales: Any, dtype: Any, routing: Routing = NO_ROUTING) -> list[Any]:
        """Runs on any legal x, into each of `outs` or into a new array in the place of None."""
        if not (tensors := arrays.torch_support(x)):
            return self._run_arrays(x, outs, scales, dtype, routing)
        is_plain = all(each is None for each in (*outs, scales, dtype))
        if not (results := is_plain and tensors.run_directly(self._native, x, self._ic, self._ocs, routing)):
            if wrong := [out for out in outs if out is not None and not arrays.torch_support(out)]:
                raise TypeError(f"out must be a torch tensor as x is, got {type(wrong[0]).__name__}")
            views = [None if out is None else tensors.to_numpy("out", out) for out in outs]
            computed = self._run_arrays(tensors.to_numpy("x", x), views, scales, dtype, routing)
            pairs = zip(outs, computed, strict=True)
            results = [tensors.from_numpy(array) if out is None else out for out, array in pairs]
        return list(tensors.in_graph(x, results))

    def _run_arrays(self, x: Any, outs: _Outs, scales: Any, out_dtype: Any, routing: Routing) -> list[Any]:
        if scales is None:
            x = arrays.activations(x, self._ic)
        else:
            x, scales = arrays.given_rows(x, scales, self._ic)
        dtype, targets = arrays.result_dtype(x, outs, out_dtype), []
        for index, (oc, out) in enumerate(zip(self._ocs, outs, strict=True)):
            shape = (*x.shape[:-1], oc)
            if out is not None:
                arrays.check_out(out, shape, dtype)
                if any(other is not None and np.shares_memory(out, other) for other in outs[:index]):
                    raise ValueError("the arrays of out must be apart, got two that overlap")
            is_dense = out is not None and out.flags.c_contiguous and out.dtype.isnative
            direct = is_dense and not np.may_share_memory(out, x)
            targets.append(out if direct else np.empty(shape, dtype))
        rows = _core.address(x), dtypes.DTYPE_CODES.get(x.dtype, _core.INT8_CODE), prod(x.shape[:-1])
        results = list(map(_core.address, targets)), dtypes.DTYPE_CODES[dtype]
        self._native.run(*rows, *results, 0 if scales is None else _core.address(scales), *routing)
        for out, target in zip(outs, targets, strict=True):
            if out is not None and out is not target:
                out[...] = target
        return [target if out is None else out for out, target in zip(outs, targets, strict=True)]


def op_of(layer: Layer) -> _core.Op:
    """The layer's computation, which a network can take as a step."""
    return layer._op


def matrices_of(packed: Packed) -> Sequence[_core.Matrix]:
    return packed._matrices


class SingleLayer(Layer):
    """A layer that takes x alone and gives one array."""

    @named_as_a_call
    def _call(self, x: Any, *, out: Any = None, scales: Any = None, out_dtype: Any = None) -> Any:
        return self._run(x, [out], scales, out_dtype)[0]

    if TYPE_CHECKING:
        __call__ = _call

    @property
    def oc(self) -> int:
        """The width of the output."""
        return self._ocs[0]
