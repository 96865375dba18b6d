"""Measure the cost model's constants and the best knobs on this machine, and store them."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from statistics import mean
from typing import Any

from intelgemm._base import checks, files
from intelgemm._base.progress import progress
from intelgemm._bench import bench, timing
from intelgemm._bench.calibrate import busy_shares, calibrate, fitted, typical
from intelgemm._bench.search import search, time_together
from intelgemm._bench.shapes import HEADLINE, SHORT, parse_shape
from intelgemm._cli import options, terminal
from intelgemm._layers.team import Team, planner_of
from intelgemm._planning import planner, tuning
from intelgemm._planning.costs import estimate
from intelgemm._planning.plan import INT8

_FIRST_CALIBRATIONS = 2
_USUAL_SECONDS = 8.0
_BUSY = 0.4  # of the team's time


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="default: the headline and short shapes")
    options.add_team_arguments(parser)
    options.add_activations_argument(parser)
    options.add_precision_arguments(parser)
    each = "about this long for each shape (default: %(default)g)"
    parser.add_argument("--seconds", type=options.seconds, default=_USUAL_SECONDS, help=each)
    parser.add_argument("--force", action="store_true", help="save the result even if the machine is busy")


def _require_quiet(team: Team, force: bool) -> None:
    shares = min((busy_shares(team.cpus) for _ in range(2)), key=sum)
    problem = f"the machine is busy: something else is running, and takes up to {max(shares):.0%} of a core"
    if mean(shares) > _BUSY and not force:
        raise ValueError(f"{problem}. Nothing is saved; tune when it is quiet, or give --force")
    if max(shares) > _BUSY / 2:
        terminal.note(f"Warning: {problem}")


def run(args: Namespace) -> None:
    shapes = [parse_shape(text) for text in args.shapes] or HEADLINE + SHORT
    team = options.measuring_team(args.threads, args.node, args.all_nodes)
    building = options.building(args, team)
    form = building.precision.form
    bench.require_room(shapes, team)
    tuning.path().parent.mkdir(parents=True, exist_ok=True)
    files.require_writable(tuning.path())

    _require_quiet(team, args.force)

    outcomes, samples, pace = {}, [], args.seconds / _USUAL_SECONDS
    with progress(len(shapes) + _FIRST_CALIBRATIONS + 1) as step, timing.caller_on(team):
        for _ in range(_FIRST_CALIBRATIONS):
            step("constants")
            samples.append(calibrate(team, 0.4 * pace))
        for shape in shapes:
            step(str(shape))
            machine = replace(planner_of(team).machine(), costs=typical(samples))
            layers = timing.cold_layers(shape.ic, shape.oc, building)
            outcomes[shape] = search(machine, layers, shape.mb, pace)
            layers.clear()
            samples.append(calibrate(team, 0.4 * pace))
        step("all shapes in turn")
        chosen = {shape: outcome.best for shape, outcome in outcomes.items()}
        times = time_together(chosen, building, pace)
    _require_quiet(team, args.force)

    rows, planes = [], checks.PLANES[args.activations]
    machine = replace(machine, costs=typical(samples))
    earlier = tuning.load(machine.cpu, machine.node_ends)[0].costs
    if form == INT8:
        measured = {shape: (chosen[shape], times[shape]) for shape in chosen}
        machine = replace(machine, costs=fitted(machine, planes, measured))
    elif earlier.team_gbps:  # the constants describe int8 weights, so those that were fitted to them stay
        machine = replace(machine, costs=earlier)
    won: dict[tuning.Case, dict[str, Any] | None] = {}
    for shape, outcome in outcomes.items():
        (mb, ic, oc), best = shape, asdict(outcome.best)
        changes = [f"{name}={own}" for name, own in best.items() if own != getattr(outcome.planned, name)]
        case = tuning.Case(planner.bound_for(mb), ic, oc, args.activations, ",".join(machine.isas), str(form))
        won[case] = best if changes else None
        predicted = estimate(machine, outcome.best, mb, planes, ic, oc, form).total
        figures = f"{times[shape]:.1f}", f"{predicted:.1f}", f"{outcome.speedup:.2f}"
        rows.append([str(shape), *figures, " ".join(changes) or "none"])

    moved = tuning.save(machine.cpu, machine.node_ends, machine.costs, won)
    costs = machine.costs
    speeds = f"{costs.core_gbps:.1f} GB/s on one thread, {costs.team_gbps:.1f} on {len(team.cpus)}"
    print(f"Measured on {machine.cpu}: {speeds}")
    terminal.print_table(["shape", "µs", "predicted", "speedup", "changes that beat the noise"], rows)
    print(f"Saved to {tuning.path()}" + (f"; the unreadable file is now {moved}" if moved else ""))
