"""Knobs tell the extension how to run one shape. A plan is knobs with their shape and predicted time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from intelgemm import _core
from intelgemm._base import checks

Box = tuple[int, int, int, int]  # oc_start, oc_stop, ic_start, ic_stop

# The values that each knob may have.
KNOB_VALUES: dict[str, Sequence[Any]] = {"isa": tuple(_core.FAMILIES), **_core.KNOBS}

_ROWS_IN_A_PASS = 1024


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The planner's choices for one multiply. cpp/schedule/knobs.h says what each one does."""

    isa: str
    threads: int
    chunks: int
    split_ic: bool
    share_rows: bool
    panels: int
    fold: int
    hint: str
    distance: int
    depth: int
    span: int = 0  # the first pickled plans lack it
    block_rows: int
    ridge_rows: int
    stream_bytes: int


class Form(NamedTuple):
    """Names one of the extension's weight formats."""

    name: str = "int8"
    group_size: int = 0
    has_offsets: bool = False
    is_exact: bool = False  # its groups are summed in integers, as in a decoder

    @classmethod
    def of(cls, format: _core.Format) -> "Form":
        return cls(format.traits.name, format.group_size, format.has_offsets, format.is_exact)

    @property
    def has_levels(self) -> bool:
        """Whether each weight stands for a byte, through a table."""
        return not self.group_size and bool(self.traits.table)

    @property
    def sums_in_floats(self) -> bool:
        return bool(self.group_size) and not self.is_exact

    @property
    def traits(self) -> _core.Traits:
        return _core.FORMATS[self.name]

    @property
    def native(self) -> _core.Format:
        return self.traits.format(self.group_size, self.has_offsets, self.is_exact)

    def __str__(self) -> str:
        kind = "exact groups" if self.is_exact else "groups"
        return f"{self.name} in {kind} of {self.group_size}" if self.group_size else self.name


INT8 = Form()


@dataclass(frozen=True)
class LightKnobs:
    """The knobs for a decoder's stages between the multiplies. See cpp/schedule/knobs.h."""

    isa: str
    threads: int
    share_bytes: int


@dataclass(frozen=True)
class Estimate:
    """The cost model's terms, in microseconds. Memory runs beside the quantizing and multiplying."""

    dispatch: float
    quantize: float
    multiply: float
    memory: float
    reduce: float

    @property
    def total(self) -> float:
        # A soft maximum: the two overlap well only when one is clearly the longer.
        overlapped = float(((self.quantize + self.multiply) ** 4 + self.memory**4) ** 0.25)
        return self.dispatch + overlapped + self.reduce


@dataclass(frozen=True)
class Plan:
    """How a call of one shape runs, and how long the cost model expects it to take on cold weights.

    `print(plan)` explains it. Plans come from `intelgemm.plan` and `Linear.plan`.
    """

    mb: int
    ic: int
    oc: int
    activations: str
    _knobs: Knobs = field(repr=False)
    _estimate: Estimate = field(repr=False)
    _group_ends: tuple[int, ...] = field(repr=False)  # `node_ends`, under the name that older pickles store
    _family_reason: str = field(repr=False)
    _source: str = field(repr=False)
    _form: Form = field(default=INT8, repr=False)

    @property
    def isa(self) -> str:
        """The kernel family."""
        return self._knobs.isa

    @property
    def threads(self) -> int:
        """How many of the team's threads are given work."""
        return self._knobs.threads

    @property
    def predicted_us(self) -> float:
        return self._estimate.total

    @property
    def shares(self) -> list[list[Box]]:
        """For each of the team's threads, the (oc_start, oc_stop, ic_start, ic_stop) that it starts with."""
        passes = max(-(-self.mb // _ROWS_IN_A_PASS), 1)  # of a large batch, which are all shared out alike
        rows = -(-self.mb // passes)
        planes = checks.PLANES[self.activations]
        return _core.shares(self._knobs, rows, planes, self.ic, self.oc, self._form.native, self._group_ends)

    @property
    def balance(self) -> float:
        """The mean thread's bytes over the largest thread's, idle threads included."""
        loads = self._loads()
        return sum(loads) / len(loads) / max(loads) if max(loads) else 1.0

    def _loads(self) -> list[int]:
        """The number of weights in each thread's share."""
        return [sum((oc1 - oc0) * (ic1 - ic0) for oc0, oc1, ic0, ic1 in share) for share in self.shares]

    def __str__(self) -> str:
        knobs = self._knobs
        cost = self._estimate
        bound = "memory" if cost.memory >= cost.quantize + cost.multiply else "compute"
        lines = {
            "family": f"{knobs.isa}: {self._family_reason}",
            "threads": _describe_threads(knobs, team_size=self._group_ends[-1]),
            "split": "oc, and ic where a share ends inside a panel"
            if knobs.split_ic
            else "oc, in panels of 16",
            "balance": f"{self.balance:.3f}; the largest share is {max(self._loads()) / 1e3:.1f} kB",
            "quantize": "each row once, shared by the team" if knobs.share_rows else "each thread for itself",
            "order": _describe_order(knobs),
            "prefetch": _describe_prefetch(knobs),
            "predicted": f"{cost.total:.1f} us on cold weights, {bound}-bound (modelled)",
            "": ", ".join(f"{term} {us:.2f}" for term, us in asdict(cost).items()),
            "tuning": self._source,
        }
        title = f"mb{self.mb}ic{self.ic}oc{self.oc}, {self.activations} activations"
        if self._form != INT8:
            title += f", weights of {self._form}"
        return "\n".join([title, *(f"  {name:<10} {text}" for name, text in lines.items())])


def _describe_threads(knobs: Knobs, team_size: int) -> str:
    text = f"{knobs.threads} of {team_size}"
    if knobs.threads < team_size:
        text += "; more cost more than they save"
    return text


def _describe_order(knobs: Knobs) -> str:
    if knobs.depth:
        width = _core.PANEL_WIDTH * knobs.panels
        text = f"blocks of {width} oc x {knobs.depth} ic, for up to {knobs.block_rows} rows"
        if knobs.span:
            text += f", of which {knobs.span} ic stay in L2"
        return text
    text = f"{knobs.panels} panel(s) side by side"
    if knobs.fold > 1:
        folded = "four or a lone one" if knobs.fold > 4 and knobs.panels >= 4 else "a lone one"
        text += f", {folded} as {knobs.fold} streams"
    return text


def _describe_prefetch(knobs: Knobs) -> str:
    if knobs.hint == "none":
        return "left to the hardware"
    what = "the next block" if knobs.depth else f"{knobs.distance} bytes ahead"
    return f"{what}, hint {knobs.hint}"


def knobs_of(plan: Plan) -> Knobs:
    return plan._knobs


def plan_as_data(plan: Plan) -> dict[str, object]:
    """The plan in Python's own types. Pickles store this, so its keys cannot change."""
    return {
        "mb": plan.mb,
        "ic": plan.ic,
        "oc": plan.oc,
        "activations": plan.activations,
        "knobs": asdict(plan._knobs),
        "estimate": asdict(plan._estimate),
        "node_ends": plan._group_ends,
        "family_reason": plan._family_reason,
        "source": plan._source,
        "form": plan._form._asdict(),
    }


def plan_from_data(data: dict[str, Any]) -> Plan:
    """The reverse of `plan_as_data`."""
    return Plan(
        mb=data["mb"],
        ic=data["ic"],
        oc=data["oc"],
        activations=data["activations"],
        _knobs=Knobs(**data["knobs"]),
        _estimate=Estimate(**data["estimate"]),
        _group_ends=data["node_ends"],
        _family_reason=data["family_reason"],
        _source=data["source"],
        _form=Form(**data["form"]),
    )
