"""The types of the extension, whose bindings are in cpp/api."""

from collections import abc
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Int8s: TypeAlias = NDArray[np.int8]
_Int16s: TypeAlias = NDArray[np.int16]
_Ints: TypeAlias = Sequence[int]

MAX_IC: int
LARGEST_EXACT_WEIGHT: int
MAX_OC: int
MAX_THREADS: int
MAX_POSITIONS: int
MAX_HEAD_SIZE: int
MAX_INDEX_HEADS: int
MAX_EXPERTS: int
EMBEDDING_GROUP: int
LOGITS_BUFFER: int
GIVEN_ROW: int
OPERATIONS: tuple[str, ...]
MAX_OUTPUTS: int
MAX_DECODE_ROWS: int
PANEL_WIDTH: int
BUNDLE_PANELS: int
MAX_SPLIT_ROWS: int
FORMATS: dict[str, Traits]
STORED_TYPES: tuple[str, ...]
LAYOUTS: tuple[str, ...]
BLOCK_TYPES: dict[str, BlockType]
CHECKED_ROWS: int
ZERO_POINT_FORMS: tuple[str, ...]
AMBIGUOUS_ZERO: int
HUGE_PAGE: int
CUT_SHORT: int
DAMAGED: int
TOO_MANY_BITS: int
AMX_ROWS: int
ROUNDINGS: dict[str, Rounding]
KNOBS: dict[str, Sequence[Any]]
FAMILIES: dict[str, Limits]
DTYPES: tuple[str, ...]
GATE_ACTIVATIONS: tuple[str, ...]
ACTIVITIES: tuple[str, ...]
INT8_CODE: int
C_SYMBOLS: dict[str, int]
C_OUT_OF_MEMORY: int
C_FAILED: int

class Limits:
    tile_rows: int
    streamed_rows: int
    def panels_in_registers(self, rows: int) -> int: ...

class Traits:
    name: str
    bits: int
    smallest_group: int
    centre: int
    is_chained: bool
    table: tuple[int, ...]
    def format(self, group_size: int, has_offsets: bool, is_exact: bool) -> Format: ...

class Format:
    traits: Traits
    group_size: int
    has_offsets: bool
    is_exact: bool
    cut_inputs: int
    bytes_per_weight: float

def umwait_refusal() -> str | None: ...
def quantize_groups(weights: _Floats, bits: int, size: int, q: _Int8s, scales: _Floats) -> None: ...
def rotate_rows(isa: str, rows: _Floats, back: bool) -> None: ...
def gate_rows(
    isa: str, gate: _Floats, up: _Floats, activation: int, steepness: float, limit: float, out: _Floats
) -> None: ...
def refusal(family: str) -> str: ...
def assume_emulated_xeon() -> None: ...
def bind_error(node: int) -> int: ...
def address(array: NDArray[Any]) -> int: ...
def quantize_rows(
    isa: str, x: NDArray[Any], dtype: int, rotates: bool, q: _Int8s, scales: _Floats
) -> None: ...
def shares(
    knobs: object, mb: int, planes: int, ic: int, oc: int, format: Format, node_ends: _Ints
) -> list[list[tuple[int, int, int, int]]]: ...
def try_threads(count: int) -> None: ...

class DefaultFloatMode:
    def __enter__(self) -> None: ...
    def __exit__(self, *raised: object) -> None: ...

class KnobTable:
    def __init__(self, table: Sequence[tuple[int, object]]) -> None: ...

class Executor:
    def __init__(
        self,
        cpus: _Ints,
        seat_of_cpu: _Ints,
        node_ends: _Ints,
        node_of_cpu: _Ints,
        homes: Sequence[tuple[int, _Ints]],
        lookahead_bytes: int,
        lookahead: bool,
        crowded: bool,
        openmp: _Ints,
        follows_host: bool,
    ) -> None: ...
    def is_pinned(self) -> bool: ...
    def set_lookahead(self, on: bool) -> None: ...
    def trace(self, on: bool) -> list[tuple[int, int, int, int, int, int]]: ...

class ReadProbe:
    def __init__(self, executor: Executor, size: int) -> None: ...
    def measure(self, isa: str, streams: int, hint: str, distance: int, size: int, calls: int) -> float: ...

class BaselineWeights:
    def __init__(self, oc: int, ic: int, count: int, in_panels: bool, huge_pages: bool) -> None: ...
    def set(self, index: int, weights: _Int8s, scale: _Floats) -> None: ...

class Baseline:
    def __init__(
        self, weights: BaselineWeights, isa: str, openmp: _Ints, threads: int, balanced: object
    ) -> None: ...
    def run(self, index: int, oc: int, x: NDArray[Any]) -> NDArray[Any]: ...

class Rounder:
    def __init__(self, format: Format, variances: _Floats, directions: _Floats) -> None: ...
    def round(self, rotated: _Floats, q: _Int8s, scales: _Floats) -> None: ...

class InputFactors:
    def __init__(self, values: _Floats) -> None: ...

class Matrix:
    format: Format
    ic: int
    oc: int
    def __init__(
        self,
        executor: Executor,
        format: Format,
        oc: int,
        ic: int,
        bias: _Floats | None,
        order: _Ints | NDArray[np.integer],
        only_node: int = -1,
        is_rotated: bool = False,
        factors: InputFactors | None = None,
        is_for_fill: bool = False,
    ) -> None: ...
    def divide_scales(self, divisors: _Floats) -> None: ...
    def pack(
        self,
        weights: _Int8s,
        scale: _Floats,
        multipliers: _Int16s | None = None,
        offsets: _Int16s | None = None,
    ) -> None: ...
    def order(self) -> list[int]: ...
    def scales(self) -> _Floats: ...
    def nodes(self) -> list[int]: ...
    def ranges(self) -> list[tuple[int, int]]: ...
    def placement(self) -> dict[int, int]: ...
    def unpack(self) -> tuple[_Int8s, _Int16s, _Int16s]: ...
    def bias(self) -> _Floats | None: ...

class BlockType:
    number: int
    weights: int
    bytes: int
    format: str | None
    group_size: int
    has_minimums: bool
    grid_size: int

class StoredTensor:
    @overload
    def __init__(
        self,
        file: int,
        offset: int,
        type: int,
        rows: int,
        row_bytes: int,
        checksums: StoredTensor | None,
        checksum_seed: int,
    ) -> None: ...
    @overload
    def __init__(self, matrix: NDArray[Any], type: int) -> None: ...

_ReadError: TypeAlias = tuple[int, StoredTensor] | None

class StoredMatrix:
    def __init__(self, layout: int, values: StoredTensor, ic: int) -> None: ...
    def set_integers(self, traits: Traits) -> None: ...
    def set_blocks(self, type: BlockType, grid: _Floats) -> None: ...
    def set_rows(self, first: int, step: int, head_size: int) -> None: ...
    def set_scales(
        self, scales: StoredTensor, height: int, width: int, factor: float, divisor: float
    ) -> None: ...
    def set_zero_points(self, zero_points: StoredTensor, form: int) -> None: ...
    def set_offsets(self, offsets: StoredTensor) -> None: ...
    def set_columns(self, order: NDArray[np.int32] | None, groups: NDArray[np.int32] | None) -> None: ...
    def read_floats(self, isa: str, first: int, out: _Floats) -> _ReadError: ...
    def read_groups(
        self, isa: str, first: int, integers: _Int8s, scales: _Floats, offsets: _Floats
    ) -> _ReadError: ...

class Filling:
    def __init__(
        self,
        matrix: Matrix,
        stored: StoredMatrix,
        first_channel: int = 0,
        keeps_integers: bool = False,
        group_size: int = 0,
        rounder: Rounder | None = None,
        column_factors: _Floats | None = None,
        row_divisors: _Floats | None = None,
        leaves_page_cache: bool = False,
    ) -> None: ...
    def fill_here(self, isa: str, first: int, end: int) -> None: ...
    def outcome(self) -> tuple[_ReadError, int, bool]: ...

class Ballast:
    def __init__(self, bytes: int, cpus: _Ints) -> None: ...

def touch_again(ranges: Sequence[tuple[int, int]], cpus: _Ints) -> None: ...
def fill(executor: Executor, isa: str, fillings: Sequence[Filling]) -> None: ...
def checksums(rows: NDArray[np.uint8], seed: int) -> NDArray[np.uint32]: ...

class Rounding: ...
class Op: ...

class Linear(Op):
    def __init__(self, rounding: Rounding, matrices: Sequence[Matrix], knobs: KnobTable) -> None: ...

class MlpWeights:
    def __init__(
        self, gate: Matrix, up: Matrix, down: Matrix, activation: int, steepness: float, limit: float
    ) -> None: ...

class GatedMlp(Op):
    def __init__(
        self, rounding: Rounding, weights: MlpWeights, first: KnobTable, second: KnobTable
    ) -> None: ...

class Moe(Op):
    def __init__(
        self,
        rounding: Rounding,
        experts: Sequence[MlpWeights],
        shared_first: object,
        first: Sequence[KnobTable],
        second: Sequence[KnobTable],
    ) -> None: ...

class Layer:
    def __init__(self, executor: Executor, op: Op) -> None: ...
    def prefetch(self) -> None: ...
    def run(
        self,
        x: int,
        dtype: int,
        rows: int,
        outputs: _Ints,
        out_dtype: int,
        scales: int,
        ids: int,
        weights: int,
        top_k: int,
    ) -> None: ...

class Handle:
    number: int
    def __init__(self, layer: Layer) -> None: ...

class Place:
    def __init__(self, buffer: int, first: int, size: int, heads: int, stride: int) -> None: ...

class Operation:
    def __init__(
        self, kind: int, first: int, number: float, operand: Place | None, weights: _Floats
    ) -> None: ...

class Formula:
    pieces: list[Place]
    def __init__(self, pieces: Sequence[Place], operations: Sequence[Operation]) -> None: ...

class Step: ...

class Elementwise(Step):
    def __init__(self, formula: Formula, output: Place) -> None: ...

class TokenEmbedding(Step):
    def __init__(self, table: NDArray[Any], scales: _Floats | None, dtype: int, output: Place) -> None: ...

class RotaryEmbedding(Step):
    def __init__(
        self, frequencies: Sequence[float], factors: Sequence[float], period: int, output: Place, ahead: int
    ) -> None: ...

class OpStep(Step):
    def __init__(self, op: Op, input: Formula, outputs: Sequence[Place], adds: bool) -> None: ...

class Attention(Step):
    def __init__(
        self,
        planes: int,
        window: int,
        scale: float,
        inputs: Sequence[Formula],
        out: Place,
        sinks: _Floats,
        selection: Place | None,
        kv_source: Attention | None,
        foreign_kv_step: int | None,
    ) -> None: ...

class Indexer(Step):
    def __init__(self, planes: int, inputs: Sequence[Formula], out: Place) -> None: ...

class DeltaRule(Step):
    def __init__(
        self,
        inputs: Sequence[Place],
        out: Place,
        sizes: object,  # has key_size, heads_alternate, taps and epsilon
        convolution: _Floats,
        decay_factors: _Floats,
        rate_biases: _Floats,
        norm: _Floats,
    ) -> None: ...

class Placeholder(Step): ...

class Headwise(Step):
    def __init__(
        self,
        rounding: Rounding,
        matrices: Sequence[Matrix],
        knobs: KnobTable,
        factors: _Floats,
        input: Place,
        output: Place,
    ) -> None: ...

class Router:
    def __init__(
        self,
        logits: Op,
        is_sigmoid: bool,
        choice_bias: Sequence[float],
        expert_groups: int,
        kept_groups: int,
        top_k: int,
        normalizes: bool,
        scales: Sequence[float],
    ) -> None: ...

class Experts(Step):
    def __init__(
        self, router: Router, op: Op, inputs: Sequence[Formula], output: Place, adds: bool
    ) -> None: ...

class Cache:
    def __init__(self, other: Cache) -> None: ...
    def length(self) -> int: ...
    def bytes(self) -> int: ...
    def bytes_beside(self, other: Cache) -> int: ...
    def most_bytes(self, length: int, at_once: int) -> int: ...
    def resumable(self, length: int) -> int: ...
    def truncate(self, length: int) -> int: ...
    def snapshot(self, length: int) -> None: ...
    def missing_bytes(self, count: int, at_once: int) -> int: ...
    def fill(self, length: int) -> None: ...
    def placement(self) -> dict[int, int]: ...

class Profile:
    def times(self) -> list[tuple[int, str, int, int, int, int]]: ...

class Sampler:
    def note(self, tokens: _Ints) -> None: ...
    def set_offset(self, token: int, offset: float) -> None: ...
    def choose(self, logits: _Floats, position: int) -> int: ...

class NetworkInput:
    def __init__(self, name: str, step: int, place: Place, is_required: bool) -> None: ...

class NetworkOutput:
    def __init__(self, step: int, formula: Formula) -> None: ...

class Exchange:
    def __init__(self, inputs: Sequence[_Floats | None], outputs: Sequence[_Floats | None]) -> None: ...

class Network:
    def __init__(
        self,
        executor: Executor,
        steps: Sequence[Step],
        buffer_widths: _Ints,
        knobs: object,  # has isa, threads and share_bytes
        pass_rows: int,
        inputs: Sequence[NetworkInput],
        outputs: Sequence[NetworkOutput],
        only_reads_caches: bool = False,
    ) -> None: ...
    def new_sampler(
        self,
        settings: object,  # has repetition_penalty, temperature, top_k, top_p, log_min_p and seed
    ) -> Sampler: ...
    def new_cache(self) -> Cache: ...
    def run(
        self,
        caches: Sequence[Cache],
        tokens: Sequence[_Ints],
        logit_rows: _Ints,
        require_room: abc.Callable[[int], object],
        step_ns: NDArray[np.int64] | None,
        profile: Profile | None,
        exchange: Exchange | None,
    ) -> tuple[_Floats, list[int]]: ...
    def programs_built(self) -> int: ...

class Draft:
    def __init__(
        self,
        cache: Cache,
        tokens: _Ints,
        sampler: Sampler | None,
        position: int,
        least_chances: Sequence[float],
    ) -> None: ...

class HiddenStates:
    def __init__(self, rows: _Floats, input: int, output: int) -> None: ...

def guess(
    network: Network,
    drafts: Sequence[Draft],
    slope: float,
    bias: float,
    hidden: HiddenStates | None,
    require_room: abc.Callable[[int], object],
) -> list[tuple[list[int], list[float]]] | None: ...

class Callable: ...

def bind(target: Callable, layer: Layer, returns_tuple: bool) -> None: ...
