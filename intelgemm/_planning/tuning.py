"""The tuning file: measured constants and winning knobs, by CPU and team. docs/command.md has its format."""

import fcntl
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, convert, to_builtins

from intelgemm._base import checks, files
from intelgemm._machine.cpu import FAMILIES, Cpu
from intelgemm._planning.costs import DEFAULT_RATES, Costs, Rates
from intelgemm._planning.plan import KNOB_VALUES

FORMAT = "intelgemm-tuning"
VERSION = 1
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
    """What was measured for one team on one kind of CPU."""

    costs: Costs
    knobs: dict[Case, dict[str, Any]]  # by name. They replace the planner's


_Tunings = dict[tuple[str, str], Tuning]  # by CPU and team


def path() -> Path:
    chosen = os.environ.get("INTELGEMM_TUNING")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "intelgemm/tuning.json"


def _team_key(node_ends: tuple[int, ...]) -> str:
    """The threads on each node, as 43+43+42."""
    return "+".join(str(end - start) for start, end in zip((0, *node_ends), node_ends, strict=False))


# The file's schema. It is spelled out, so that a change to the cost model cannot change it unnoticed.
_Constant = Annotated[float, Meta(ge=1e-6, le=1e6)]


class _StoredRates(Struct, forbid_unknown_fields=True):
    products: _Constant
    quantized: _Constant
    outputs: _Constant


class _StoredCosts(Struct):
    core_gbps: _Constant
    team_gbps: _Constant
    call_us: _Constant
    dispatch_us: _Constant
    thread_us: _Constant
    reduce_us: _Constant
    rates: dict[str, _StoredRates]


class _StoredPlan(Case, frozen=True, kw_only=True):
    knobs: dict[Any, Any]


class _StoredTuning(Struct):
    costs: _StoredCosts
    plans: list[_StoredPlan]


class _File(Struct):
    cpus: dict[str, dict[str, _StoredTuning]]  # by CPU, then by team


def _is_allowed(name: str, value: object) -> bool:
    """Whether a stored knob may have this value. The types must match too, since 2.0 and True equal ints."""
    if name not in _STORED_KNOBS:
        return False
    allowed = KNOB_VALUES[name]
    return type(value) is type(allowed[0]) and value in allowed


def _check_plan(plan: _StoredPlan, team: str) -> None:
    required = {"isa": None, "threads": None}
    for name, value in (required | plan.knobs).items():
        if not _is_allowed(name, value):
            raise ValueError(f"{name:.40} cannot be {value!r:.40}")
    team_size = sum(map(int, team.split("+")))
    if plan.knobs["threads"] > team_size or plan.knobs["isa"] not in plan.among.split(","):
        raise ValueError("a plan needs threads or a family that its entry lacks")


def _from_stored(stored: _StoredTuning, team: str) -> Tuning:
    knobs = {}
    for plan in stored.plans:
        _check_plan(plan, team)
        knobs[convert(to_builtins(plan), Case)] = plan.knobs
    constants = to_builtins(stored.costs)
    rates = DEFAULT_RATES.copy()
    for isa, measured in constants.pop("rates").items():
        checks.choice("a family", isa, FAMILIES)
        rates[isa] = Rates(**measured)
    return Tuning(Costs(**constants, rates=rates), knobs)


def parse(data: bytes) -> _Tunings:
    """Reads the contents of a tuning file. Raises ValueError with the cause."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB")
    file = files.parse_stored(data, _File, FORMAT, VERSION, "an intelgemm tuning file")
    return {
        (cpu, team): _from_stored(stored, team)
        for cpu, by_team in file.cpus.items()
        for team, stored in by_team.items()
    }


def _read(file: Path) -> _Tunings:
    with file.open("rb") as stream:
        return parse(stream.read(MAX_BYTES + 1))


@lru_cache(maxsize=8)
def _entries(file: Path, stamp: tuple[int, ...], cpu: Cpu) -> tuple[_Tunings, str]:
    """The file's tunings, or none and the problem. It is cached by `stamp`, so each state warns once."""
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
    found = entries.get((str(cpu), _team_key(node_ends)))
    if found:
        return found, f"tuned, from {file}"
    problem = problem or f"{file} has no entry for this team"
    return Tuning(Costs(), {}), f"default constants; {problem}"


def _as_json(tuning: Tuning) -> dict[str, object]:
    costs = asdict(tuning.costs)
    costs["rates"] = {
        isa: asdict(rates) for isa, rates in tuning.costs.rates.items() if rates != DEFAULT_RATES[isa]
    }
    plans = []
    for case, knobs in tuning.knobs.items():
        stored = {name: knobs[name] for name in _STORED_KNOBS if name in knobs}
        plans.append(to_builtins(case) | {"knobs": stored})
    return {"costs": costs, "plans": plans}


def _write(file: Path, entries: _Tunings) -> None:
    cpus: dict[str, dict[str, object]] = {}
    for (cpu, team), tuning in entries.items():
        cpus.setdefault(cpu, {})[team] = _as_json(tuning)
    document = {"format": FORMAT, "version": VERSION, "cpus": cpus}
    files.write_atomically(file, json.dumps(document, indent=1))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def save(
    cpu: Cpu, node_ends: tuple[int, ...], costs: Costs, knobs: Mapping[Case, dict[str, Any] | None]
) -> Path | None:
    """Merges a team's tuning into the file, where None drops a case.

    A file that cannot be parsed is moved aside, and then its new path is returned.
    """
    file = path()
    moved = None
    with _locked(file.parent):  # several nodes may be tuned at once
        try:
            entries = _read(file) if file.exists() else {}
        except ValueError:
            entries = {}
            moved = file.replace(file.with_name(f"{file.name}.unreadable-{file.stat().st_mtime_ns}"))
        key = str(cpu), _team_key(node_ends)
        earlier = entries[key].knobs if key in entries else {}
        merged = {**earlier, **knobs}
        entries[key] = Tuning(costs, {case: won for case, won in merged.items() if won})
        _write(file, entries)
    return moved
