"""The tuning file: measured constants and winning knobs, by CPU and team. docs/command.md has its format."""

import fcntl
import json
import os
import warnings
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from intelgemm import _checks, _core, _files
from intelgemm._costs import DEFAULT_RATES, Costs, Rates
from intelgemm._cpu import FAMILIES, Cpu

FORMAT, VERSION = "intelgemm-tuning", 1
MAX_BYTES = 16 << 20

_KNOB_VALUES: dict[str, Collection[Any]] = {
    "isa": FAMILIES,
    "threads": range(1, _core.MAX_THREADS + 1),
    "chunks": range(1, _core.MAX_CHUNKS + 1),
    "split_ic": (False, True),
    "share_rows": (False, True),
    "panels": range(1, _core.MAX_STREAMS + 1),
    "fold": (1, 2, *range(4, _core.MAX_STREAMS + 1, 4)),
    "hint": _core.HINTS,
    "distance": range(_core.MAX_DISTANCE + 1),
    "depth": range(_core.MAX_IC + 1),
    "block_rows": range(_core.MAX_DECODE_ROWS, _core.MAX_BLOCK_ROWS + 1),
}


class Case(NamedTuple):
    """What a set of knobs won at. `among` is the families that competed."""

    max_mb: int
    ic: int
    oc: int
    activations: str
    among: str


@dataclass(frozen=True)
class Tuning:
    costs: Costs
    knobs: dict[Case, dict[str, Any]]


def path() -> Path:
    if chosen := os.environ.get("INTELGEMM_TUNING"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "intelgemm/tuning.json"


def _team_key(group_ends: tuple[int, ...]) -> str:
    """The threads on each node, as 43+43+42."""
    return "+".join(str(end - start) for start, end in zip((0, *group_ends), group_ends, strict=False))


def _constant(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 1e-6 <= value <= 1e6:
        raise ValueError(f"{name} must be a number from 1e-6 to 1e6, got {value!r:.40}")
    return float(value)


def _parse_entry(entry: Any, team: str) -> Tuning:
    stored = entry["costs"]
    constants = {
        field.name: _constant(field.name, stored[field.name])
        for field in fields(Costs)
        if field.name != "rates"
    }
    rates = {
        _checks.choice("a family", isa, FAMILIES): Rates(
            **{name: _constant(name, value) for name, value in own.items()}
        )
        for isa, own in stored["rates"].items()
    }
    knobs = {}
    for plan in entry["plans"]:
        for name, value in plan["knobs"].items():
            allowed = _KNOB_VALUES[name]
            if type(value) is not type(next(iter(allowed))) or value not in allowed:
                raise ValueError(f"{name} cannot be {value!r:.40}")
        if plan["knobs"]["threads"] > sum(map(int, team.split("+"))) or plan["knobs"]["isa"] not in plan[
            "among"
        ].split(","):
            raise ValueError("a plan needs threads or a family that its entry lacks")
        knobs[Case(*(plan[name] for name in Case._fields))] = plan["knobs"]
    return Tuning(Costs(**constants, rates=DEFAULT_RATES | rates), knobs)


def parse(data: bytes) -> dict[tuple[str, str], Tuning]:
    """By CPU and team. Raises ValueError with the cause."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it is not an intelgemm tuning file")
        if document["version"] != VERSION:
            raise ValueError(
                f"its version is {document['version']!r:.40}, and this intelgemm reads {VERSION}"
            )
        return {
            (cpu, team): _parse_entry(entry, team)
            for cpu, teams in document["cpus"].items()
            for team, entry in teams.items()
        }
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error!s:.80})") from None


def _read(file: Path) -> dict[tuple[str, str], Tuning]:
    with file.open("rb") as stream:
        return parse(stream.read(MAX_BYTES + 1))


@lru_cache(maxsize=8)
def _entries(file: Path, stamp: tuple[int, ...], cpu: Cpu) -> tuple[dict[tuple[str, str], Tuning], str]:
    """Cached by the file's `stamp`, so that each state of it warns once."""
    try:
        entries = _read(file)
        if not any(name == str(cpu) for name, _ in entries):
            raise ValueError("it was made on another CPU")
    except (OSError, ValueError) as error:
        problem = f"ignoring {file}: {error}; run `intelgemm tune`"
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return {}, problem
    return entries, ""


def load(cpu: Cpu, group_ends: tuple[int, ...]) -> tuple[Tuning, str]:
    """The team's tuning or else the defaults, and a few words on which."""
    file = path()
    try:
        status = file.stat()
    except OSError:
        return Tuning(Costs(), {}), f"default constants, as there is no {file}; `intelgemm tune` writes it"
    entries, problem = _entries(file, (status.st_ino, status.st_mtime_ns, status.st_size), cpu)
    if found := entries.get((str(cpu), _team_key(group_ends))):
        return found, f"tuned, from {file}"
    return Tuning(Costs(), {}), f"default constants; {problem or f'{file} has no entry for this team'}"


def _as_json(tuning: Tuning) -> dict[str, Any]:
    costs = asdict(tuning.costs)
    costs["rates"] = {
        isa: asdict(rates) for isa, rates in tuning.costs.rates.items() if rates != DEFAULT_RATES[isa]
    }
    plans = [
        case._asdict() | {"knobs": {name: knobs[name] for name in _KNOB_VALUES if name in knobs}}
        for case, knobs in tuning.knobs.items()
    ]
    return {"costs": costs, "plans": plans}


def save(
    cpu: Cpu, group_ends: tuple[int, ...], costs: Costs, knobs: dict[Case, dict[str, Any] | None]
) -> Path | None:
    """Merges into the file; None drops a case. Returns where an unreadable file was moved, if one was."""
    file, moved, entries = path(), None, {}
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # several nodes may be tuned at once
        try:
            entries = _read(file) if file.exists() else {}
        except ValueError:
            moved = file.replace(file.with_name(f"{file.name}.unreadable-{file.stat().st_mtime_ns}"))
        key = str(cpu), _team_key(group_ends)
        merged = {**(entries[key].knobs if key in entries else {}), **knobs}
        entries[key] = Tuning(costs, {case: won for case, won in merged.items() if won})
        cpus: dict[str, dict[str, Any]] = {}
        for (name, team), tuning in entries.items():
            cpus.setdefault(name, {})[team] = _as_json(tuning)
        _files.write_atomically(
            file, json.dumps({"format": FORMAT, "version": VERSION, "cpus": cpus}, indent=1)
        )
    finally:
        os.close(folder)
    return moved
