"""Knobs tell the extension how to run one shape. A plan is knobs with their shape and predicted time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from intelgemm import _core
from intelgemm._base import checks

Box = tuple[int, int, int, int]


# The values that each knob may have. cpp/schedule/knobs.h lists them, and says what each one does.
KNOB_VALUES: dict[str, Sequence[Any]] = {"isa": tuple(_core.FAMILIES), **_core.KNOBS}

# `span` has a default because the first pickled plans lack it.
if TYPE_CHECKING:
    Knobs: TypeAlias = Any
else:
    _FIELDS = [(name, Any, 0) if name == "span" else name for name in KNOB_VALUES]
    Knobs = make_dataclass("Knobs", _FIELDS, frozen=True, kw_only=True)


class Form(NamedTuple):
    """Names one of the extension's weight formats."""

    name: str = "int8"
    group_size: int = 0
    has_offsets: bool = False

    @property
    def traits(self) -> _core.Traits:
        return _core.FORMATS[self.name]

    @property
    def native(self) -> _core.Format:
        return self.traits.format(self.group_size, self.has_offsets)

    def __str__(self) -> str:
        return self.name + (f" in groups of {self.group_size}" if self.group_size else "")


INT8 = Form()


@dataclass(frozen=True)
class LightKnobs:
    """For a decoder's stages between the multiplies. cpp/schedule/knobs.h says what each one does."""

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
    _group_ends: tuple[int, ...] = field(repr=False)  # `node_ends`, under the name that pickles store
    _family_reason: str = field(repr=False)
    _source: str = field(repr=False)
    _form: Form = field(default=INT8, repr=False)

    @property
    def isa(self) -> str:
        """The kernel family."""
        return str(self._knobs.isa)

    @property
    def threads(self) -> int:
        """How many of the team's threads are given work."""
        return int(self._knobs.threads)

    @property
    def predicted_us(self) -> float:
        return self._estimate.total

    @property
    def shares(self) -> list[list[Box]]:
        """For each of the team's threads, the (oc_start, oc_stop, ic_start, ic_stop) that it starts with."""
        passes = max(-(-self.mb // 1024), 1)  # of a large batch, which are all shared out alike
        sizes = -(-self.mb // passes), checks.PLANES[self.activations], self.ic, self.oc
        return _core.shares(self._knobs, *sizes, self._form.native, self._group_ends)

    @property
    def balance(self) -> float:
        """The mean thread's bytes over the largest thread's, idle threads included."""
        loads = self._loads()
        return sum(loads) / len(loads) / max(loads) if max(loads) else 1.0

    def _loads(self) -> list[int]:
        return [sum((oc1 - oc0) * (ic1 - ic0) for oc0, oc1, ic0, ic1 in share) for share in self.shares]

    def __str__(self) -> str:
        knobs, cost, team = self._knobs, self._estimate, self._group_ends[-1]
        threads = f"{knobs.threads} of {team}" + "; more cost more than they save" * (knobs.threads < team)
        split = "oc, and ic where a share ends inside a panel" if knobs.split_ic else "oc, in panels of 16"
        if knobs.depth:
            width = _core.PANEL_WIDTH * knobs.panels
            order = f"blocks of {width} oc x {knobs.depth} ic, for up to {knobs.block_rows} rows"
            order += f", of which {knobs.span} ic stay in L2" if knobs.span else ""
            prefetch = "the next block"
        else:
            cut = "four or a lone one" if knobs.fold > 4 and knobs.panels >= 4 else "a lone one"
            order = f"{knobs.panels} panel(s) side by side"
            order += f", {cut} as {knobs.fold} streams" if knobs.fold > 1 else ""
            prefetch = f"{knobs.distance} bytes ahead"
        bound = "memory" if cost.memory >= cost.quantize + cost.multiply else "compute"
        lines = {
            "family": f"{knobs.isa}: {self._family_reason}",
            "threads": threads,
            "split": split,
            "balance": f"{self.balance:.3f}; the largest share is {max(self._loads()) / 1e3:.1f} kB",
            "quantize": "each row once, shared by the team" if knobs.share_rows else "each thread for itself",
            "order": order,
            "prefetch": "left to the hardware" if knobs.hint == "none" else f"{prefetch}, hint {knobs.hint}",
            "predicted": f"{cost.total:.1f} us on cold weights, {bound}-bound (modelled)",
            "": f"dispatch {cost.dispatch:.2f}, quantize {cost.quantize:.2f}, multiply {cost.multiply:.2f}, "
            f"memory {cost.memory:.2f}, reduce {cost.reduce:.2f}",
            "tuning": self._source,
        }
        title = f"mb{self.mb}ic{self.ic}oc{self.oc}, {self.activations} activations"
        title += "" if self._form == INT8 else f", weights of {self._form}"
        return "\n".join([title, *(f"  {name:<10} {text}" for name, text in lines.items())])
