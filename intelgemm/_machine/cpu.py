"""This CPU, and the kernel families that it can run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from intelgemm import _core
from intelgemm._base import checks

FAMILIES = tuple(_core.FAMILIES)


@dataclass(frozen=True)
class Cpu:
    name: str
    vendor: str
    family: int
    model: int

    def __str__(self) -> str:
        return f"{self.name} (family {self.family}, model {self.model})"


@cache
def _cpuinfo() -> dict[str, str]:
    """What Linux says of the first CPU. Reading about hundreds takes long."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        fields = (line.partition(":") for line in takewhile(str.strip, lines))
        return {key.strip(): value.strip() for key, _, value in fields}
    return {}


def this_cpu_flags() -> set[str]:
    return set(_cpuinfo().get("flags", _cpuinfo().get("Features", "")).split())


@cache
def this_cpu() -> Cpu:
    fields = _cpuinfo()

    def number(key: str) -> int:
        text = fields.get(key, "")
        return int(text) if text.isdecimal() else 0

    return Cpu(
        name=fields.get("model name", os.uname().machine),
        vendor=fields.get("vendor_id", ""),
        family=number("cpu family"),
        model=number("model"),
    )


def isas() -> list[str]:
    """The kernel families usable here, best first."""
    return [family for family in FAMILIES if not _core.refusal(family)]


def usable_isa(setting: str, name: str) -> str:
    """Returns the name of a family that runs here, or raises ValueError about the `setting` that gave it."""
    checks.choice(setting, name, FAMILIES)
    why = _core.refusal(name)
    if why:
        raise ValueError(f"{setting} is {name!r}, but {why}; usable here: {', '.join(isas())}")
    return name


def forced_isa() -> str | None:
    name = os.environ.get("INTELGEMM_ISA", "").strip().lower()
    return usable_isa("INTELGEMM_ISA", name) if name else None


def candidate_isas() -> tuple[str, ...]:
    """The families that the planner may choose from. Only AMX has a rival, at small batches."""
    forced = forced_isa()
    if forced:
        return (forced,)
    usable = isas()
    return tuple(usable[: 2 if usable[0] == "amx" else 1])
