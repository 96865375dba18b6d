"""The longest match, and the engine's choice of how many guesses to check. All times are made up."""

import random
from types import SimpleNamespace

import networks
import numpy as np
import pytest

from intelgemm._engine.decoder import runner_of
from intelgemm._engine.drafting import Drafting
from intelgemm._engine.drafts.matcher import LONGEST_MATCH, Matcher
from intelgemm._engine.drafts.odds import Odds
from intelgemm._engine.drafts.row_costs import RowCosts
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Request, Sampling
from intelgemm._graph.network import Part

DENSE = [Part("MLP", 100)]


def match_length(text, end):
    length = 0
    while length < end and text[end - 1 - length] == text[-1 - length]:
        length += 1
    return min(length, LONGEST_MATCH)


@pytest.mark.parametrize("tokens", [(0, 1), (0, 1, 256, 65536), range(9)])
def test_the_match_is_the_longest(tokens):
    """Some of these tokens have each other's bytes."""
    draws = random.Random(0)
    matcher = Matcher()
    text = []
    while len(text) < 400:
        text += draws.choices(tokens, k=draws.randint(1, 4)) if draws.random() < 0.97 else text[-90:]
        matcher.follow(text)
        longest = max(match_length(text, end) for end in range(len(text)))
        assert min(matcher.length, LONGEST_MATCH) == (longest if longest > 1 else 0)
        assert not matcher.length or match_length(text, matcher.end) == longest


def test_odds_learn_the_true_curve():
    draws = random.Random(0)
    true = Odds(slope=0.5, bias=-2)
    odds = Odds(slope=1, bias=0)
    errors = []
    for _ in range(4000):
        evidence = draws.uniform(0, 8)
        errors.append(abs(odds.chance(evidence) - true.chance(evidence)))
        odds.learn(evidence, draws.random() < true.chance(evidence))
    assert np.mean(errors[2000:]) < 0.07


def test_costs_follow_the_timings_though_the_machine_drifts():
    true = {1: 1, 2: 1.2, 3: 1.35, 4: 1.5, 5: 2.0}
    draws = random.Random(0)
    costs = RowCosts(DENSE, ridge_rows=200)
    for index in range(600):
        rows = draws.choice(list(true))
        drift = 1.4 if index // 50 % 2 else 1
        disturbance = 9 if index % 70 == 0 else draws.uniform(0.97, 1.03)
        costs.note_pass(rows, true[rows] * drift * disturbance)
    assert [costs.of(rows) for rows in true] == pytest.approx(list(true.values()), rel=0.06)


def test_a_row_that_seemed_dear_gets_another_chance():
    costs = RowCosts(DENSE, ridge_rows=200)
    for rows in (1, 2) * 20:
        costs.note_pass(rows, rows)
    assert costs.of(2) > 1.7
    for _ in range(8000):
        costs.note_pass(1, 1)
    assert costs.of(2) < 1.1


def test_each_row_of_a_mixture_reads_further_experts(tmp_path):
    config = networks.HYBRID | {"num_experts": 64, "moe_intermediate_size": 256}
    mixture = runner_of(networks.load(networks.write(tmp_path, config))).network.parts
    assert RowCosts(mixture, ridge_rows=200).of(4) > 2
    assert RowCosts(DENSE, ridge_rows=200).of(4) < 1.05


@pytest.fixture
def drafting(tmp_path):
    return Drafting(runner_of(networks.load(networks.write(tmp_path))))


def with_costs(drafting, cost_of):
    drafting.costs = SimpleNamespace(of=cost_of)
    return drafting


def copying(matched, max_tokens=99, **sampling):
    """A job whose text has copied so many tokens, from 0 on."""
    return Job(Request([*range(200), *range(matched)], max_tokens, Sampling(**sampling)))


def guesses(drafting, jobs, stops=(), has_prompts=False):
    found = drafting.guesses(jobs, stops, has_prompts)
    return [found.get(job, []) for job in jobs]


def test_the_longer_the_match_and_the_cheaper_a_row_the_more_it_guesses(drafting):
    def count(matched, row_cost):
        with_costs(drafting, lambda rows: 1 + row_cost * (rows - 1))
        (tokens,) = guesses(drafting, [copying(matched)])
        assert tokens == list(range(matched, matched + len(tokens)))
        return len(tokens)

    assert 0 == count(2, 0.5) < count(2, 0.2) < count(20, 0.2) < count(99, 0.2) < count(99, 0.01) == 15


def test_a_full_batch_guesses_only_what_was_fixed(drafting):
    with_costs(drafting, lambda rows: max(rows / 8, 1))
    jobs = [copying(99, draft=3), *(copying(99) for _ in range(7))]
    assert guesses(drafting, jobs) == [[99, 100, 101]] + [[]] * 7


def test_the_spare_rows_go_to_the_likeliest_guesses(drafting):
    with_costs(drafting, lambda rows: 1 if rows <= 6 else rows)
    assert list(map(len, guesses(drafting, [copying(2), copying(99), copying(0)]))) == [0, 3, 0]


def test_guesses_end_before_a_stop_and_within_the_answer(drafting):
    with_costs(drafting, lambda rows: 1)
    assert guesses(drafting, [copying(70), copying(99, max_tokens=3)], stops={73}) == [
        [70, 71, 72],
        [99, 100],
    ]


def test_a_step_with_prompts_has_no_time_to_spare(drafting):
    with_costs(drafting, lambda rows: 1)
    assert guesses(drafting, [copying(99), copying(99, draft=1)], has_prompts=True) == [[], [99]]


def test_a_guess_that_has_no_finite_logits_fails_nobody(tmp_path):
    net = networks.load(networks.write(tmp_path))
    prompt = [5, 6, 7, 5]
    options = {"max_new_tokens": 30, "temperature": 1e6}
    seed = next(seed for seed in range(9999) if next(net.generate(prompt, seed=seed, **options)) == 6)
    wanted = list(net.generate(prompt, seed=seed, draft=0, **options))
    runner = runner_of(net)
    run = runner.run
    refused = []

    def run_without_guesses(lists, caches, rows):
        if max(rows) > 1:
            refused.append(lists)
            raise ValueError("the logits are NaN or infinite")
        return run(lists, caches, rows)

    runner.run = run_without_guesses
    assert list(net.generate(prompt, seed=seed, draft=2, **options)) == wanted
    assert refused[0] == [[6, 7, 5]]
