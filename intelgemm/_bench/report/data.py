"""The report's stored data. It may come from someone else's machine, so all of it is checked."""

from pathlib import Path
from typing import Annotated, TypedDict

from intelgemm._base import typed_files
from intelgemm._base.files import json_object, parse_stored
from intelgemm._bench.records import NOT_EMPTY, Count, Facts, Number, Positive, ShapeResult, Speed, Token

FORMAT = "intelgemm-roofline"
VERSION = 2  # version 1 is the same with a projection
_MAX_BYTES = 32 << 20


class Rung(Speed):
    """One of the changes that lead from the usual kernel to ours."""

    step: str


class Span(TypedDict):
    """In microseconds from the start of the call."""

    thread: int
    activity: str
    start: Number
    end: Number


class Timeline(TypedDict):
    """What each thread did during one call."""

    us: Positive
    spans: Annotated[list[Span], NOT_EMPTY]


class Result(ShapeResult):
    ladder: Annotated[list[Rung], NOT_EMPTY]
    timeline: Timeline
    placement: dict[str, int]  # a layer's bytes on each node


class Batch(TypedDict):
    mb: Count
    ic: Count
    oc: Count
    gops: Positive


class ScalingPoint(TypedDict):
    """The GB/s of a long plain read, of one as short as a call, and of our kernel."""

    threads: Count
    streaming: Positive
    burst: Positive
    ours: Positive


class Scaling(TypedDict):
    shape: str
    points: Annotated[list[ScalingPoint], NOT_EMPTY]


class ModelToken(Token):
    model: str


class _OptionalInProjectedShape(TypedDict, total=False):
    ours_best_us: Positive
    baseline_best_us: Positive


class ProjectedShape(_OptionalInProjectedShape):
    """With the best times, the others are the slow ends of ranges."""

    shape: str
    floor_us: Positive
    ours_us: Positive
    baseline_us: Positive


class Projection(TypedDict):
    """Modelled times on another machine."""

    cores: Positive
    gbps: Positive
    assumptions: Annotated[list[str], NOT_EMPTY]
    shapes: Annotated[list[ProjectedShape], NOT_EMPTY]


class BitCheck(TypedDict):
    """Whether a family gave the bits of the portable one."""

    isa: str
    case: str
    is_same: bool


class Heat(TypedDict):
    """Rival families on the same cold weights."""

    weights: str
    rows: Count
    us: Annotated[dict[str, Positive], NOT_EMPTY]
    chosen: str  # by the planner


class Cost(TypedDict):
    name: str
    unit: str
    measured: Positive
    assumed: Positive


class R1(TypedDict):
    """Random layers of DeepSeek-R1's size on the whole machine, with times that are scaled to all of its."""

    token: Token
    experts: Count
    prompt: Count
    prompt_us: Positive


class _OptionalInFull(TypedDict, total=False):
    r1: R1
    r1_refusal: str  # why there is no `r1`


class Full(_OptionalInFull):
    """What `--full` adds."""

    bit_checks: list[BitCheck]
    by_threads: list[ShapeResult]
    race: Annotated[list[Heat], NOT_EMPTY]
    costs: Annotated[list[Cost], NOT_EMPTY]


class _OptionalInReport(TypedDict, total=False):
    full: Full
    token: ModelToken
    host: str  # only in version 1
    projection: Projection  # only in version 1


class Report(_OptionalInReport):
    format: str
    version: int
    label: str
    date: str
    machine: Facts
    team_nodes: Annotated[list[int], NOT_EMPTY]
    baseline_isa: str
    peak_gops: Positive
    results: Annotated[list[Result], NOT_EMPTY]
    batches: Annotated[list[Batch], NOT_EMPTY]
    scaling: Scaling


def _parse(data: bytes) -> Report:
    is_version_1 = json_object(data, "it is damaged: it").get("version") == 1
    version = 1 if is_version_1 else VERSION
    return parse_stored(data, Report, FORMAT, version, "the data of `intelgemm roofline`")


def read(path: Path) -> Report:
    return typed_files.read(path, _MAX_BYTES, _parse)
