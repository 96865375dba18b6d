"""Measure the cost model's constants and the best knobs on this machine, and store them."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass, replace
from statistics import mean

from intelgemm._base import checks, files
from intelgemm._base.progress import progress
from intelgemm._bench import bench, timing
from intelgemm._bench.calibrate import busy_shares, calibrate, fitted, typical
from intelgemm._bench.search import Outcome, search, time_together
from intelgemm._bench.shapes import HEADLINE, SHORT, Shape, parse_shape
from intelgemm._cli import options, terminal
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, planner_of
from intelgemm._planning import planner, tuning
from intelgemm._planning.costs import Costs, Machine, estimate
from intelgemm._planning.plan import INT8

_FIRST_CALIBRATIONS = 2
_USUAL_SECONDS = 8.0
_CALIBRATION_SECONDS = 0.4
_BUSY = 0.4  # of the team's time


@dataclass(frozen=True)
class _Measured:
    costs: Costs  # from warm trials
    outcomes: dict[Shape, Outcome]
    us: dict[Shape, float]  # of each shape with its best knobs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="default: the headline and short shapes")
    options.add_team_arguments(parser)
    options.add_activations_argument(parser)
    options.add_precision_arguments(parser)
    each = "about this long for each shape (default: %(default)g)"
    parser.add_argument("--seconds", type=options.seconds, default=_USUAL_SECONDS, help=each)
    parser.add_argument("--force", action="store_true", help="save the result even if the machine is busy")


def _require_quiet(team: Team, force: bool) -> None:
    shares = min(busy_shares(team.cpus), busy_shares(team.cpus), key=sum)  # the quieter of two looks
    problem = f"the machine is busy: something else is running, and takes up to {max(shares):.0%} of a core"
    if mean(shares) > _BUSY and not force:
        raise ValueError(f"{problem}. Nothing is saved; tune when it is quiet, or give --force")
    if max(shares) > _BUSY / 2:
        terminal.note(f"Warning: {problem}")


def _measure(shapes: list[Shape], building: LayerOptions, pace: float) -> _Measured:
    """Calibrates between the shapes too, since a shared host drifts."""
    team = building.team
    calibrations = []
    outcomes = {}
    with progress(_FIRST_CALIBRATIONS + len(shapes) + 1) as step, timing.caller_on(team):
        for _ in range(_FIRST_CALIBRATIONS):
            step("constants")
            calibrations.append(calibrate(team, _CALIBRATION_SECONDS * pace))
        for shape in shapes:
            step(str(shape))
            machine = replace(planner_of(team).machine(), costs=typical(calibrations))
            layers = timing.cold_layers(shape.ic, shape.oc, building)
            outcomes[shape] = search(machine, layers, shape.mb, pace)
            layers.clear()  # before the calibration makes its own
            calibrations.append(calibrate(team, _CALIBRATION_SECONDS * pace))
        step("all shapes in turn")
        us = time_together({shape: outcome.best for shape, outcome in outcomes.items()}, building, pace)
    return _Measured(typical(calibrations), outcomes, us)


def _tuned_machine(measured: _Measured, building: LayerOptions) -> Machine:
    machine = replace(planner_of(building.team).machine(), costs=measured.costs)
    earlier, _ = tuning.load(machine.cpu, machine.node_ends)
    if building.precision.form == INT8:
        timings = {shape: (outcome.best, measured.us[shape]) for shape, outcome in measured.outcomes.items()}
        return replace(machine, costs=fitted(machine, checks.PLANES[building.activations], timings))
    if earlier.costs.team_gbps:  # the constants describe int8 weights, so those that were fitted to them stay
        return replace(machine, costs=earlier.costs)
    return machine


def _changes(outcome: Outcome) -> list[str]:
    planned = asdict(outcome.planned)
    return [f"{name}={value}" for name, value in asdict(outcome.best).items() if value != planned[name]]


def _save(machine: Machine, measured: _Measured, building: LayerOptions) -> str:
    """Returns a line that says where to."""
    families = ",".join(machine.isas)
    weights = str(building.precision.form)
    winners = {}
    for (mb, ic, oc), outcome in measured.outcomes.items():
        case = tuning.Case(planner.bound_for(mb), ic, oc, building.activations, families, weights)
        winners[case] = asdict(outcome.best) if _changes(outcome) else None
    moved = tuning.save(machine.cpu, machine.node_ends, machine.costs, winners)
    saved = f"Saved to {tuning.path()}"
    return f"{saved}; the unreadable file is now {moved}" if moved else saved


def _print(machine: Machine, measured: _Measured, building: LayerOptions) -> None:
    costs = machine.costs
    speeds = f"{costs.core_gbps:.1f} GB/s on one thread, {costs.team_gbps:.1f} on {len(building.team.cpus)}"
    print(f"Measured on {machine.cpu}: {speeds}")
    planes = checks.PLANES[building.activations]
    rows = []
    for shape, outcome in measured.outcomes.items():
        predicted = estimate(
            machine, outcome.best, shape.mb, planes, shape.ic, shape.oc, building.precision.form
        )
        figures = f"{measured.us[shape]:.1f}", f"{predicted.total:.1f}", f"{outcome.speedup:.2f}"
        rows.append([str(shape), *figures, " ".join(_changes(outcome)) or "none"])
    terminal.print_table(["shape", "µs", "predicted", "speedup", "changes that beat the noise"], rows)


def run(args: Namespace) -> None:
    shapes = [parse_shape(text) for text in args.shapes] or HEADLINE + SHORT
    team = options.measuring_team(args.threads, args.node, args.all_nodes)
    building = options.building(args, team)
    bench.require_room(shapes, team)
    tuning.path().parent.mkdir(parents=True, exist_ok=True)
    files.require_writable(tuning.path())

    _require_quiet(team, args.force)
    measured = _measure(shapes, building, pace=args.seconds / _USUAL_SECONDS)
    _require_quiet(team, args.force)

    machine = _tuned_machine(measured, building)
    saved = _save(machine, measured, building)
    _print(machine, measured, building)
    print(saved)
