"""What is measured, in the form that JSON holds it. The bounds are checked when a stored report is read.

A class with `total=False` has the keys that a record may lack.
"""

from typing import Annotated, TypedDict

from msgspec import Meta

Number = Annotated[float, Meta(ge=-1e15, le=1e15)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
Count = Annotated[int, Meta(gt=0, le=10**15)]
NOT_EMPTY = Meta(min_length=1)


class Node(TypedDict):
    node: int
    socket: int | None
    cpus: str
    has_memory: bool


class _OptionalInFacts(TypedDict, total=False):
    race: str  # how the families in use did against each other, if there are several
    numa_balancing: bool  # with several nodes


class Facts(_OptionalInFacts):
    """About a machine, and a team on it."""

    version: str  # of intelgemm
    cpu: str
    linux: str
    kernels: dict[str, str]  # for each family, whether it is in use, or why not
    cores: int
    allowed_cpus: str
    cpu_quota: Number | None
    l2_bytes: int
    llc_bytes: int
    clusters_per_socket: int
    nodes: Annotated[list[Node], NOT_EMPTY]
    threads: int
    team_cpus: str
    sized_by: str
    runtime: str
    placement: str
    tuning: str
    huge_share: Number
    huge_pages: str


class _OptionalInSpeed(TypedDict, total=False):
    kept: Number  # the share of the run in which the bandwidth was highest, which the other figures are from
    overall: Number  # the fraction over the whole run


class Speed(_OptionalInSpeed):
    us: Positive
    gbps: Positive
    roofline_gbps: Positive
    fraction: Positive
    spread: Number


class _OptionalInShapeResult(TypedDict, total=False):
    threads: int
    predicted_us: Number
    bits: Number
    group_size: Number | None
    baseline_us: Number
    speedup: Number  # over the baseline


class ShapeResult(Speed, _OptionalInShapeResult):
    shape: str
    mb: Count
    ic: Count
    oc: Count
    isa: str
    cold: bool  # whether the weights were too many to stay in the caches


class TokenPart(TypedDict):
    """The steps of one kind, summed over the layers."""

    part: str
    us: Number
    bytes: Number


class Stage(TypedDict):
    """The mean of `count` like stages, such as one from each layer."""

    part: str
    stage: str
    count: Number
    threads: Number
    bytes: Number
    us: Number
    waited_us: Number  # in which a mean thread of the team loaded ahead or was idle


class _OptionalInToken(TypedDict, total=False):
    layers_run: int  # of random layers, whose times were scaled to the model's number of them
    threads: Number
    stages: list[Stage]


class Token(Speed, _OptionalInToken):
    """One step of `mb` sequences that each have `context` tokens. Only the weights' bytes count."""

    context: int
    mb: Count
    activations: str
    bytes: Count
    tokens_per_second: Positive
    cold: bool
    parts: Annotated[list[TokenPart], NOT_EMPTY]


class Drafted(TypedDict):
    """A row of the table that `bench --drafter` prints. Its figures are medians over the questions."""

    questions: str
    temperature: float
    plain_tokens_per_second: float
    tokens_per_second: float
    gain: float
    tokens_per_pass: float


class Throughput(TypedDict):
    """A row of the table that `bench --model` prints."""

    threads: int
    context: int
    prompt: int
    prompt_tokens_per_second: float
    tokens_per_second: float
    fraction: float
