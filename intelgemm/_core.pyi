from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_IC: int
MAX_OC: int
MAX_THREADS: int
MAX_OUTPUTS: int
CALL_BY_HANDLE: int

def family_names() -> list[str]: ...
def refusal(family: str) -> str: ...
def assume_emulated_xeon() -> None: ...
def bind_error(node: int) -> int: ...
def address(array: NDArray[Any]) -> int: ...
def quantize_rows(
    family: str, x: NDArray[Any], dtype: int, q: NDArray[np.int8], scales: NDArray[np.float32]
) -> None: ...
def shares(
    plan: object, mb: int, planes: int, ic: int, oc: int, group_ends: Sequence[int]
) -> list[list[tuple[int, int, int, int]]]: ...

class Plans:
    def __init__(self, table: Sequence[tuple[int, object]]) -> None: ...

class Executor:
    def __init__(
        self,
        cpus: Sequence[int],
        seat_of_cpu: Sequence[int],
        group_ends: Sequence[int],
        group_of_cpu: Sequence[int],
        homes: Sequence[tuple[int, Sequence[int]]],
        lookahead_bytes: int,
        lookahead: bool,
        crowded: bool,
        openmp: tuple[int, int],
    ) -> None: ...
    def trace(self, on: bool) -> list[tuple[int, int, int, int]]: ...

class ReadProbe:
    def __init__(self, executor: Executor, size: int) -> None: ...
    def measure(
        self, family: str, streams: int, hint: str, distance: int, size: int, calls: int
    ) -> float: ...

class Matrix:
    def __init__(
        self,
        executor: Executor,
        weights: NDArray[np.int8],
        scale: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
    ) -> None: ...
    @property
    def ic(self) -> int: ...
    @property
    def oc(self) -> int: ...
    def extents(self) -> list[tuple[int, int]]: ...
    def placement(self) -> dict[int, int]: ...
    def unpack(self) -> tuple[NDArray[np.int8], NDArray[np.float32]]: ...
    def bias(self) -> NDArray[np.float32] | None: ...

class Layer:
    def prefetch(self) -> None: ...
    def run(
        self,
        x: int,
        dtype: int,
        rows: int,
        outputs: Sequence[int],
        ids: int = 0,
        weights: int = 0,
        top_k: int = 0,
    ) -> None: ...

class Expert:
    def __init__(self, parts: Sequence[Matrix], activation: int) -> None: ...

class Handle:
    def __init__(self, layer: Layer) -> None: ...
    @property
    def number(self) -> int: ...

class Callable: ...

def bind(target: Callable, layer: Layer, returns_tuple: bool) -> None: ...
def linear(executor: Executor, planes: int, matrices: Sequence[Matrix], plans: Plans) -> Layer: ...
def gated_mlp(executor: Executor, planes: int, expert: Expert, plans: Sequence[Plans]) -> Layer: ...
def moe(
    executor: Executor,
    planes: int,
    experts: Sequence[Expert],
    has_shared: bool,
    first: Sequence[Plans],
    second: Sequence[Plans],
) -> Layer: ...
