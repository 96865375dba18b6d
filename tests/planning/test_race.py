"""The race between two families. The times that decide anything here are made up."""

from dataclasses import replace
from itertools import count, product

import pytest

import intelgemm as ig
from intelgemm._bench import facts
from intelgemm._planning import planner, plans, race, tuning
from intelgemm._planning.costs import DEFAULT_RATES, TARGET, Costs, Rates, kind_of, paid_rows
from intelgemm._planning.plan import INT8
from intelgemm._planning.precision import form_of, levels_of

RIVALS = "amx", "vnni"
GROUPS = form_of("4-bit", 32, has_offsets=True, is_exact=True)
FAST_TILES = {"int8": (1500, 8), "levels": (1400, 25), "exact groups": (500, 30)}


def made_up_times(tiles):
    """`tiles` has the products in a nanosecond, and the rows of unpacking, by kind of weights."""

    def seconds(trial):
        rate, unpacking = tiles[kind_of(trial.form)] if trial.isa == "amx" else (200, 1)
        return 7e-6 + 1e-9 * trial.oc * race._IC * (paid_rows(trial.isa, trial.rows) + unpacking) / rate

    trials = [race.Trial(*each) for each in product(race._FORMS, race._WIDTHS, race._ROWS, RIVALS)]
    return {trial: seconds(trial) for trial in trials}


def planner_after(monkeypatch, tiles):
    monkeypatch.setattr(plans, "candidate_isas", lambda: RIVALS)
    monkeypatch.setattr(plans, "race", lambda isas: race.result_of(made_up_times(tiles)))
    return plans.Planner((43,), 2 << 20, 168 << 20)


def family_for(team_planner, mb, form=INT8):
    return team_planner.table(4096, 4096, "int8+", form).plan(mb)._knobs.isa


def test_the_rates_come_back_from_the_times():
    result = race.result_of(made_up_times(FAST_TILES))
    assert result.products == pytest.approx({"amx": 1500, "vnni": 200})
    assert result.slowings["amx", "exact groups"] == pytest.approx((1 / 3, 30))
    assert result.slowings["vnni", "levels"] == pytest.approx((1, 1))
    assert "1500 against 200 with int8, 1400 against 200 with levels, 500 against 200" in str(result)


def test_each_kind_of_weights_goes_to_its_winner(monkeypatch):
    team_planner = planner_after(monkeypatch, FAST_TILES | {"exact groups": (150, 30)})
    assert [family_for(team_planner, 256, form) for form in (INT8, levels_of(5), GROUPS)] == [
        "amx",
        "amx",
        "vnni",
    ]
    assert planner.choose_light(team_planner.machine()).isa == "amx"


def test_slow_tiles_get_nothing(monkeypatch):
    team_planner = planner_after(monkeypatch, dict.fromkeys(FAST_TILES, (120, 8)))
    assert {family_for(team_planner, mb) for mb in planner.MB_BOUNDS} == {"vnni"}
    assert planner.choose_light(team_planner.machine()).isa == "vnni"
    assert planner.choose_light(TARGET).isa == "amx"


def test_tuned_rates_stay(monkeypatch):
    tuned = replace(Costs(), rates=DEFAULT_RATES | {"amx": Rates(999, 7, 3)})
    monkeypatch.setattr(tuning, "load", lambda *_: (tuning.Tuning(tuned, {}), "tuned"))
    machine = planner_after(monkeypatch, FAST_TILES).machine()
    assert [machine.ns_a_weight(isa, INT8, 16) for isa in RIVALS] == pytest.approx([16 / 999, 17 / 200])


def test_one_disturbed_time_gives_no_wild_rate():
    times = made_up_times(FAST_TILES)
    times[race.Trial(INT8, max(race._WIDTHS), min(race._ROWS), "amx")] *= 3
    assert race.result_of(times).products["amx"] < 1.5 * 1500


def test_times_that_make_no_sense_are_dropped():
    assert race.result_of(dict.fromkeys(made_up_times(FAST_TILES), 1e-5)) is None


@pytest.mark.parametrize(("tick", "has_result"), [(1e-6, True), (3e-4, True), (0.01, False)])
def test_it_stops_in_time(tick, has_result):
    ticks = count()
    calls = dict.fromkeys(made_up_times(FAST_TILES), lambda: None)
    assert bool(race.best_times(calls, clock=lambda: next(ticks) * tick)) == has_result
    assert next(ticks) * tick < race.SECONDS + 4 * tick


def test_every_trial_runs(isa):
    calls = race._calls((isa,))
    assert [call() for call in calls.values()] == [None] * 12


def test_info_shows_it(monkeypatch):
    monkeypatch.setattr(facts, "candidate_isas", lambda: RIVALS)
    team = ig.Team(1)
    team._planner.raced = race.result_of(made_up_times(FAST_TILES))
    assert dict(facts.describe(facts.facts(team)))["race"].startswith("amx against vnni")
    team._planner.raced = None
    assert "could not be timed" in facts.facts(team)["race"]
