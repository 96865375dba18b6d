"""Plans for a team: the planner's choices, cached by shape."""

from dataclasses import dataclass, replace

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.objects import once
from intelgemm._machine import host
from intelgemm._machine.cpu import candidate_isas, forced_isa, this_cpu
from intelgemm._machine.seating import choose_seats
from intelgemm._planning import planner, tuning
from intelgemm._planning.costs import DEFAULT_RATES, TARGET, Machine, estimate, kind_of
from intelgemm._planning.plan import INT8, Form, Knobs, Plan
from intelgemm._planning.precision import Precision
from intelgemm._planning.race import Result, race

_MAX_MB = 1 << 40


@dataclass
class PlanTable:
    """The knobs for every batch size of one shape."""

    machine: Machine
    ic: int
    oc: int
    activations: str
    choices: dict[int, tuple[Knobs, str]]  # by their bound on mb, with the reason for their family
    source: str  # of the cost model's constants
    form: Form = INT8

    @once
    def native(self) -> _core.KnobTable:
        return _core.KnobTable([(bound, knobs) for bound, (knobs, _) in self.choices.items()])

    def plan(self, mb: int) -> Plan:
        mb = checks.integer("mb", mb, 0, _MAX_MB)
        knobs, reason = self.choices[planner.bound_for(mb)]
        cost = estimate(self.machine, knobs, mb, checks.PLANES[self.activations], self.ic, self.oc, self.form)
        return Plan(
            mb=mb,
            ic=self.ic,
            oc=self.oc,
            activations=self.activations,
            _knobs=knobs,
            _estimate=cost,
            _group_ends=self.machine.node_ends,
            _family_reason=reason,
            _source=self.source,
            _form=self.form,
        )


def _with_race(machine: Machine, raced: Result) -> Machine:
    """What `intelgemm tune` has measured for int8 stays, since it takes longer and uses all cores."""
    rates = dict(machine.costs.rates)
    slowings = dict(raced.slowings)
    for isa, products in raced.products.items():
        if rates[isa] == DEFAULT_RATES[isa]:
            rates[isa] = replace(rates[isa], products=products)
        else:
            del slowings[isa, kind_of(INT8)]
    return replace(machine, costs=replace(machine.costs, rates=rates), slowings=slowings)


class Planner:
    """Plans shapes for one team, with its entry in the tuning file, and remembers the plans."""

    def __init__(self, node_ends: tuple[int, ...], l2_bytes: int, llc_bytes: int, borrowed: bool = False):
        self._node_ends = node_ends
        self._l2_bytes = l2_bytes
        self._llc_bytes = llc_bytes
        self._borrowed = borrowed
        self._tuning, self.source = tuning.load(this_cpu(), node_ends)
        self.raced = race(candidate_isas())
        self._tables: dict[tuple[object, ...], PlanTable] = {}

    def machine(self) -> Machine:
        """The team as the cost model sees it. Its families follow INTELGEMM_ISA as that is now."""
        machine = Machine(
            cpu=this_cpu(),
            isas=candidate_isas(),
            node_ends=self._node_ends,
            l2_bytes=self._l2_bytes,
            llc_bytes=self._llc_bytes,
            costs=self._tuning.costs,
            borrowed=self._borrowed,
        )
        return _with_race(machine, self.raced) if self.raced else machine

    def table(self, ic: int, oc: int, activations: str, form: Form = INT8) -> PlanTable:
        forced = forced_isa()
        key = ic, oc, activations, form, forced
        if key not in self._tables:
            self._tables[key] = self._new_table(ic, oc, activations, form, is_forced=forced is not None)
        return self._tables[key]

    def _new_table(self, ic: int, oc: int, activations: str, form: Form, is_forced: bool) -> PlanTable:
        machine = self.machine()
        choices = {}
        for bound in planner.MB_BOUNDS:
            knobs, reason = planner.choose(machine, bound, checks.PLANES[activations], ic, oc, form)
            case = tuning.Case(bound, ic, oc, activations, among=",".join(machine.isas), weights=str(form))
            measured = self._tuning.knobs.get(case)
            if measured:
                knobs = replace(knobs, **measured)
                reason = "measured to be the fastest"
            if is_forced:
                reason = "forced by INTELGEMM_ISA"
            choices[bound] = knobs, reason
        return PlanTable(machine, ic, oc, activations, choices, self.source, form)


def _checked(ic: int, oc: int, activations: str) -> tuple[int, int]:
    checks.choice("activations", activations, checks.PLANES)
    return checks.integer("ic", ic, 1, _core.MAX_IC), checks.integer("oc", oc, 1, _core.MAX_OC)


def plan_on_target(
    mb: int,
    ic: int,
    oc: int,
    threads: int | None,
    activations: str,
    *,
    bits: int | None = None,
    group_size: int | None = None,
) -> Plan:
    """As `plan`, with the kernels and constants of a Xeon 6980P in the place of this CPU's."""
    ic, oc = _checked(ic, oc, activations)
    machine = TARGET
    bound = planner.bound_for(mb)
    if threads is not None:
        machine = replace(TARGET, node_ends=(checks.integer("threads", threads, 1, _core.MAX_THREADS),))
    form = Precision.of(bits, group_size).form
    choice = planner.choose(machine, bound, checks.PLANES[activations], ic, oc, form)
    source = f"default constants, on a {TARGET.cpu.name}"
    return PlanTable(machine, ic, oc, activations, {bound: choice}, source, form).plan(mb)


def plan(
    mb: int,
    ic: int,
    oc: int,
    *,
    threads: int | None = None,
    activations: str = "int8",
    bits: int | None = None,
    group_size: int | None = None,
) -> Plan:
    """The plan for a layer on one node of `threads` cores, which this machine need not have.

    It starts no thread and keeps no weights. `threads` defaults to the default team's.
    """
    ic, oc = _checked(ic, oc, activations)
    form = Precision.of(bits, group_size).form
    topology = host.allowed_topology()
    runtime = None
    if threads is None:
        runtime, _ = host.choose_runtime("auto", placed=False)
        node_ends = host.sized_like(runtime, choose_seats(topology), topology, None).node_ends
    else:
        node_ends = (checks.integer("threads", threads, 1, _core.MAX_THREADS),)
    team_planner = Planner(node_ends, topology.l2_bytes, topology.llc_bytes, borrowed=runtime is not None)
    return team_planner.table(ic, oc, activations, form).plan(mb)
