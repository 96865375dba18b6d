"""The tuning file: measured constants and winning knobs, by CPU and team. docs/command.md has its format."""

import fcntl
import json
import os
import warnings
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, defstruct, to_builtins

from intelgemm._base import checks, files
from intelgemm._machine.cpu import FAMILIES, Cpu
from intelgemm._planning.costs import DEFAULT_RATES, Costs, Rates
from intelgemm._planning.plan import KNOB_VALUES

FORMAT, VERSION = "intelgemm-tuning", 1
MAX_BYTES = 16 << 20

# The others follow from the machine, so they are not stored.
_STORED_KNOBS = [name for name in KNOB_VALUES if name not in ("ridge_rows", "stream_bytes")]


class Case(Struct, frozen=True):
    """What a set of knobs won at. `among` is the families that competed."""

    max_mb: int
    ic: int
    oc: int
    activations: str
    among: str
    weights: str = "int8"  # their format, in the words of `Form`. The first files lack it


@dataclass(frozen=True)
class Tuning:
    costs: Costs
    knobs: dict[Case, dict[str, Any]]


def path() -> Path:
    if chosen := os.environ.get("INTELGEMM_TUNING"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "intelgemm/tuning.json"


def _team_key(node_ends: tuple[int, ...]) -> str:
    """The threads on each node, as 43+43+42."""
    return "+".join(str(end - start) for start, end in zip((0, *node_ends), node_ends, strict=False))


_Constant = Annotated[float, Meta(ge=1e-6, le=1e6)]
_Rates = defstruct("rates", [(field.name, _Constant) for field in fields(Rates)], forbid_unknown_fields=True)
_COST_TYPES: dict[str, Any] = {field.name: _Constant for field in fields(Costs)}
_COST_TYPES["rates"] = GenericAlias(dict, (str, _Rates))
_Costs = defstruct("costs", _COST_TYPES.items())


class _Plan(Case, frozen=True, kw_only=True):
    knobs: dict[Any, Any]


_Entry = defstruct("entry", [("costs", _Costs), ("plans", list[_Plan])])


class _File(Struct):
    cpus: dict[str, dict[str, _Entry]]  # type: ignore[valid-type]


def _tuning_of(entry: Any, team: str) -> Tuning:
    for plan in entry.plans:
        for name, value in ({"isa": None, "threads": None} | plan.knobs).items():
            allowed = KNOB_VALUES[name] if name in _STORED_KNOBS else [object()]
            if type(value) is not type(allowed[0]) or value not in allowed:
                raise ValueError(f"{name:.40} cannot be {value!r:.40}")
        threads, isa = plan.knobs["threads"], plan.knobs["isa"]
        if threads > sum(map(int, team.split("+"))) or isa not in plan.among.split(","):
            raise ValueError("a plan needs threads or a family that its entry lacks")
    costs = to_builtins(entry.costs)
    rates = {checks.choice("a family", isa, FAMILIES): Rates(**it) for isa, it in costs.pop("rates").items()}
    knobs = {convert(to_builtins(plan), Case): plan.knobs for plan in entry.plans}
    return Tuning(Costs(**costs, rates=DEFAULT_RATES | rates), knobs)


def parse(data: bytes) -> dict[tuple[str, str], Tuning]:
    """By CPU and team. Raises ValueError with the cause."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    stored = files.parse_stored(data, _File, FORMAT, VERSION, "an intelgemm tuning file")
    return {(cpu, team): _tuning_of(own[team], team) for cpu, own in stored.cpus.items() for team in own}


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


def load(cpu: Cpu, node_ends: tuple[int, ...]) -> tuple[Tuning, str]:
    """The team's tuning or else the defaults, and a few words on which."""
    file = path()
    try:
        status = file.stat()
    except OSError:
        return Tuning(Costs(), {}), f"default constants, as there is no {file}; `intelgemm tune` writes it"
    entries, problem = _entries(file, (status.st_ino, status.st_mtime_ns, status.st_size), cpu)
    if found := entries.get((str(cpu), _team_key(node_ends))):
        return found, f"tuned, from {file}"
    return Tuning(Costs(), {}), f"default constants; {problem or f'{file} has no entry for this team'}"


def _as_json(tuning: Tuning) -> dict[str, Any]:
    costs = asdict(tuning.costs)
    costs["rates"] = {isa: asdict(it) for isa, it in tuning.costs.rates.items() if it != DEFAULT_RATES[isa]}
    kept = {case: {key: it[key] for key in _STORED_KNOBS if key in it} for case, it in tuning.knobs.items()}
    return {"costs": costs, "plans": [to_builtins(case) | {"knobs": knobs} for case, knobs in kept.items()]}


def save(cpu: Cpu, node_ends: tuple[int, ...], costs: Costs, knobs: dict[Case, Any]) -> Path | None:
    """Merges into the file; None drops a case. Returns where an unreadable file was moved, if one was."""
    file, moved, entries = path(), None, {}
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # several nodes may be tuned at once
        try:
            entries = _read(file) if file.exists() else {}
        except ValueError:
            moved = file.replace(file.with_name(f"{file.name}.unreadable-{file.stat().st_mtime_ns}"))
        key = str(cpu), _team_key(node_ends)
        merged = {**(entries[key].knobs if key in entries else {}), **knobs}
        entries[key] = Tuning(costs, {case: won for case, won in merged.items() if won})
        cpus: dict[str, dict[str, Any]] = {}
        for (name, team), tuning in entries.items():
            cpus.setdefault(name, {})[team] = _as_json(tuning)
        document = {"format": FORMAT, "version": VERSION, "cpus": cpus}
        files.write_atomically(file, json.dumps(document, indent=1))
    finally:
        os.close(folder)
    return moved
