"""Measure the cost model's constants and the best knobs on this machine, and store them."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from typing import Any

from intelgemm._base import checks, files
from intelgemm._layers.team import planner_of
from intelgemm._planning import planner, tuning
from intelgemm._planning.costs import estimate
from intelgemm._tools.cli import options, terminal
from intelgemm._tools.measure import bench, timing
from intelgemm._tools.measure.calibrate import calibrate, fitted, typical
from intelgemm._tools.measure.search import search, time_together
from intelgemm._tools.measure.shapes import HEADLINE, SHORT, parse_shape

_FIRST_CALIBRATIONS = 2


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="default: the headline and short shapes")
    options.add_team_arguments(parser)
    options.add_activations_argument(parser)


def run(args: Namespace) -> None:
    shapes = [parse_shape(text) for text in args.shapes] or HEADLINE + SHORT
    team = options.measuring_team(args.threads, args.node)
    bench.require_room(shapes, team)
    tuning.path().parent.mkdir(parents=True, exist_ok=True)
    files.require_writable(tuning.path())

    outcomes, samples = {}, []
    with terminal.progress(len(shapes) + _FIRST_CALIBRATIONS + 1) as step, timing.caller_on(team):
        for _ in range(_FIRST_CALIBRATIONS):
            step("constants")
            samples.append(calibrate(team))
        for shape in shapes:
            step(str(shape))
            machine = replace(planner_of(team).machine(), costs=typical(samples))
            outcomes[shape] = search(
                machine, timing.cold_layers(shape.ic, shape.oc, team), shape.mb, args.activations
            )
            samples.append(calibrate(team))
        step("all shapes in turn")
        chosen = {shape: outcome.best for shape, outcome in outcomes.items()}
        times = time_together(chosen, team, args.activations)

    rows, planes = [], checks.PLANES[args.activations]
    machine = replace(machine, costs=typical(samples))
    machine = replace(
        machine, costs=fitted(machine, planes, {shape: (chosen[shape], times[shape]) for shape in chosen})
    )
    won: dict[tuning.Case, dict[str, Any] | None] = {}
    for shape, outcome in outcomes.items():
        (mb, ic, oc), best = shape, asdict(outcome.best)
        changes = [
            f"{name}={value}" for name, value in best.items() if value != getattr(outcome.planned, name)
        ]
        case = tuning.Case(planner.bound_for(mb), ic, oc, args.activations, ",".join(machine.isas))
        won[case] = best if changes else None
        predicted = estimate(machine, outcome.best, mb, planes, ic, oc).total
        figures = f"{times[shape]:.1f}", f"{predicted:.1f}", f"{outcome.speedup:.2f}"
        rows.append([str(shape), *figures, " ".join(changes) or "none"])

    moved = tuning.save(machine.cpu, machine.node_ends, machine.costs, won)
    costs = machine.costs
    print(
        f"Measured on {machine.cpu}: {costs.core_gbps:.1f} GB/s on one thread, "
        f"{costs.team_gbps:.1f} on {len(team.cpus)}"
    )
    terminal.print_table(["shape", "µs", "predicted", "speedup", "changes that beat the noise"], rows)
    print(f"Saved to {tuning.path()}" + (f"; the unreadable file is now {moved}" if moved else ""))
