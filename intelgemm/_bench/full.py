"""What `roofline --full` adds: all that depends on AMX, on many cores or on several nodes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from time import perf_counter

from intelgemm._base.progress import Progress
from intelgemm._bench import bench, calibrate, same_bits, stages, survey, timing
from intelgemm._bench.models import MODELS, rank_config
from intelgemm._bench.probe import Probe
from intelgemm._bench.random_layers import RandomLayers
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.records import ShapeResult
from intelgemm._bench.report import data
from intelgemm._bench.shapes import HEADLINE
from intelgemm._layers.linear import Linear, plans_of
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team, planner_of, workers_of
from intelgemm._machine.cpu import candidate_isas, isas
from intelgemm._planning import planner
from intelgemm._planning.costs import DEFAULT_RATES, Costs
from intelgemm._planning.precision import Precision
from intelgemm._weights.parameters import Role
from intelgemm._weights.recipe import FAST

_RACED_WEIGHTS = {"int8": Precision(), "4-bit levels": Precision(4), "4-bit groups": Precision(4, 32)}
_RACED_ROWS = 1, 2, 4, 8, 16, 32, 64, 256
_RACED_IC = 7168
_RACED_OC = 2048
_CONTEXT = 1536
_PROMPTS = 16, 256
_EXPERT_COUNTS = 256, 128, 64, 32, 16
_BYTES_BESIDE_THE_EXPERTS = 1_400_000_000  # of the four layers that run
# Under an emulator the larger sizes would take hours, so each series stops once it has become slow.
_SLOW_CALL_US = 100_000
_SLOW_PROMPT_SECONDS = 4


def steps(node: Team) -> int:
    """How many steps `measure` shows on its progress bar."""
    return len(survey.thread_counts(node)) + len(_RACED_WEIGHTS) + 4


def _by_threads(node: Team, step: Progress, seconds: float) -> Iterator[ShapeResult]:
    for threads in survey.thread_counts(node):
        step(f"the headline shapes on {threads} threads")
        team = Team(cpus=node.cpus[:threads], runtime="native")
        with timing.caller_on(team):
            yield from bench.bench(HEADLINE, LayerOptions(team), lambda name: None, seconds)


def _timer_with(isa: str, layers: list[Linear], rows: int, rotation: timing.Rotation) -> timing.Timer:
    """With the knobs that the planner would choose if it had only this family."""
    plans = plans_of(layers[0])
    machine = replace(plans.machine, isas=(isa,))
    knobs, _ = planner.choose(machine, planner.bound_for(rows), 1, plans.ic, plans.oc, plans.form)
    return rotation.timer(timing.with_knobs(layers, knobs, FAST), timing.random_rows(rows, plans.ic))


def _race(node: Team, weights: str, seconds: float) -> Iterator[data.Heat]:
    """The two best families, on one expert's matrix of DeepSeek-R1 as a decoder holds it."""
    random = RandomWeights(LayerOptions(node, FAST, _RACED_WEIGHTS[weights]))
    holding = random.recipe.holding_of_floats("up_proj", Role.LAYER)
    size = int(_RACED_IC * _RACED_OC * holding.form.native.bytes_per_weight)
    count = timing.cold_count(size, node)
    layers = [random.new_layer(_RACED_OC, _RACED_IC, holding, has_factors=False) for _ in range(count)]
    rotation = timing.Rotation()
    for rows in _RACED_ROWS:
        us = timing.medians({isa: _timer_with(isa, layers, rows, rotation) for isa in isas()[:2]}, seconds)
        yield data.Heat(weights=weights, rows=rows, us=us, chosen=layers[0].plan(rows).isa)
        if max(us.values()) > _SLOW_CALL_US:
            return


def _teams_by_reach(node: Team, machine: Team) -> dict[str, Team]:
    teams = {"one node": node}
    topology = workers_of(machine).topology
    (first, *_) = workers_of(node).seating.nodes
    socket = topology.nodes[first.number].socket
    on_socket = [
        cpu for core in topology.cores for cpu in core.cpus if core.socket == socket and cpu in machine.cpus
    ]
    if len(node.cpus) < len(on_socket) < len(machine.cpus):
        teams["one socket"] = Team(cpus=on_socket, runtime="native")
    if len(workers_of(machine).seating.nodes) > 1:
        teams["all nodes"] = machine
    return teams


def _stage_costs(node: Team, machine: Team, seconds: float) -> Iterator[data.Cost]:
    for reach, team in _teams_by_reach(node, machine).items():
        threads = len(team.cpus)
        if threads == 1:
            continue
        with timing.caller_on(team):
            measured = calibrate.overheads(team, planner_of(team).machine(), seconds)
        name = f"A stage on {threads} threads of {reach}"
        yield data.Cost(
            name=name, unit="µs", measured=measured.stage_us(threads), assumed=Costs().stage_us(threads)
        )


def _node_costs(node: Team, seconds: float) -> Iterator[data.Cost]:
    """What `intelgemm tune` measures, beside the planner's defaults."""
    with timing.caller_on(node):
        measured = calibrate.calibrate(node, seconds)
    assumed = Costs()
    threads = len(node.cpus)

    def team_gbps(costs: Costs) -> float:
        return threads / costs.us_per_byte(threads, (threads,)) / 1e3

    def cost(name: str, unit: str, found: float, guessed: float) -> data.Cost:
        return data.Cost(name=name, unit=unit, measured=found, assumed=guessed)

    yield cost("A call on one thread", "µs", measured.call_us, assumed.call_us)
    yield cost("Adding up a split panel", "µs", measured.reduce_us, assumed.reduce_us)
    yield cost("One core's bandwidth", "GB/s", measured.core_gbps, assumed.core_gbps)
    yield cost(f"The bandwidth of {threads} cores", "GB/s", team_gbps(measured), team_gbps(assumed))
    rates = {"products": "Products", "quantized": "Inputs quantized", "outputs": "Outputs scaled"}
    for isa, (rate, words) in product(candidate_isas(), rates.items()):
        found = getattr(measured.rates[isa], rate)
        yield cost(f"{words} by one core, with {isa}", "per ns", found, getattr(DEFAULT_RATES[isa], rate))


def _r1_layers(machine: Team) -> tuple[RandomLayers, int]:
    """With as many experts as leave half of the memory free."""
    config = rank_config(MODELS["deepseek-r1"], tp=1)
    expert_bytes = 3 * config["hidden_size"] * config["moe_intermediate_size"]
    needs = {count: 2 * (count * expert_bytes + _BYTES_BESIDE_THE_EXPERTS) for count in _EXPERT_COUNTS}
    workers = workers_of(machine)
    workers.require_room(min(needs.values()), "they and their caches")
    experts = next((count for count in needs if workers.has_room(needs[count])), min(needs))
    counts = dict.fromkeys(("n_routed_experts", "num_local_experts"), experts)
    return RandomLayers(config | counts, LayerOptions(machine, FAST)), experts


def _r1(machine: Team, seconds: float) -> data.R1:
    probe = Probe(machine)
    layers, experts = _r1_layers(machine)
    timed = layers.time_token(probe, _CONTEXT, mb=1, seconds=2 * seconds)
    timed["threads"] = len(machine.cpus)
    timed["stages"] = stages.measure(layers.net, _CONTEXT)
    for prompt in _PROMPTS:
        start = perf_counter()
        prompt_us = layers.prompt_us(_CONTEXT, prompt, seconds / 2)
        if perf_counter() - start > seconds + _SLOW_PROMPT_SECONDS:
            break
    return data.R1(token=timed, experts=experts, prompt=prompt, prompt_us=prompt_us)


def measure(node: Team, machine: Team, step: Progress, seconds: float) -> data.Full:
    """`node` is the team of one node, and `machine` that of all."""
    step("the same bits in every family")
    full = data.Full(
        bit_checks=same_bits.check(node),
        by_threads=list(_by_threads(node, step, seconds / 4)),
        race=[],
        costs=[],
    )
    for weights in _RACED_WEIGHTS:
        step(f"{' against '.join(isas()[:2])}, with {weights}")
        with timing.caller_on(node):
            full["race"] += _race(node, weights, seconds / 16)
    step("a stage")
    full["costs"] += _stage_costs(node, machine, seconds / 8)
    step("the planner's constants")
    full["costs"] += _node_costs(node, seconds / 8)
    step("layers of DeepSeek-R1's size")
    try:
        with timing.caller_on(machine):
            full["r1"] = _r1(machine, seconds)
    except MemoryError as error:
        full["r1_refusal"] = str(error)
    return full
