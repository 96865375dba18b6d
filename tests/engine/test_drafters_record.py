"""When a drafter's network runs, and how far it guesses. All times are made up."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import networks
import pytest

import intelgemm as ig
from intelgemm._engine.decoder import drafting_of, engine_of
from intelgemm._engine.drafts.record import Record
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Request, Sampling
from intelgemm._graph.cache import companion_of
from intelgemm._models.generation import TokenRules


def at_the_roofline(rows):
    return max(1 + 0.02 * (rows - 1), rows / 8)


def record_of(share_right, cost=0.1):
    record = Record(cost)
    for index in range(200):
        record.note_guess(index % 10 < 10 * share_right)
    return record


def test_the_better_and_the_cheaper_a_drafter_the_further_it_goes():
    def depth(share_right, cost):
        return len(record_of(share_right, cost).outlook(1, at_the_roofline).least_chances)

    assert 0 == depth(0.5, 0.6) < depth(0.6, 0.3) <= depth(0.9, 0.1) <= depth(1, 0.01) == 15


def test_the_expected_gain():
    """Half of the guesses are right, and cost nothing."""
    assert record_of(0.5, cost=0).outlook(1, lambda rows: 1).gain == pytest.approx(2, abs=0.1)


def test_a_full_batch_does_not_guess():
    assert record_of(0.9).outlook(8, at_the_roofline) == (1, [])


def test_a_drafter_that_was_always_wrong_rests_and_is_tried_again():
    record = record_of(0)
    idle_steps = 0
    while not record.outlook(1, at_the_roofline).least_chances:
        record.note_idle_step()
        idle_steps += 1
    assert 300 < idle_steps < 3000


def test_a_drafter_is_tried_where_only_a_very_good_one_would_pay():
    def dear_rows(rows):
        return 1 + 0.62 * (rows - 1)

    record = Record(0.1)
    assert not record.outlook(1, dear_rows).least_chances
    for _ in range(500):
        record.note_idle_step()
    assert record.outlook(1, dear_rows).least_chances


def test_one_slow_round_counts_for_little():
    record = Record(0.1)
    record.note_cost(100)
    assert record.cost < 0.11
    for _ in range(100):
        record.note_cost(0.3)
    assert record.cost == pytest.approx(0.3, rel=0.01)


def with_a_cheap_drafter(folder, drafter):
    net = ig.Decoder.load(folder, drafter=drafter)
    drafting = drafting_of(net)
    drafting.record = Record(0.1)
    drafting.costs = SimpleNamespace(
        of=at_the_roofline,
        unit_seconds=0,
        note_pass=lambda *_: None,
        note_unusual_pass=lambda: None,
        bytes_read=float,
    )
    return net


def start(engine, length, max_tokens):
    job = Job(Request(networks.tokens(length), max_tokens, Sampling(temperature=1)))
    engine.add(job)
    return job


def test_a_good_drafter_saves_most_passes_by_default(tmp_path):
    folder = networks.write(tmp_path)
    engine = engine_of(with_a_cheap_drafter(folder, folder), TokenRules(), 1 << 30)
    job = start(engine, 20, 200)
    while not engine.is_idle:
        list(engine.step())
    assert job.passes < 70


def test_a_wrong_drafter_is_seldom_run(tmp_path):
    tensors = networks.tensors_of(networks.CONFIG)
    tensors["lm_head.weight"] *= -50
    net = with_a_cheap_drafter(
        networks.write(tmp_path / "model"), networks.write(tmp_path / "wrong", tensors=tensors)
    )
    drafter = drafting_of(net).drafter
    drafter.guess = Mock(wraps=drafter.guess)
    list(net.generate(networks.tokens(20), max_new_tokens=400))
    assert 3 < drafter.guess.call_count < 40


@pytest.mark.parametrize(("max_tokens", "reads"), [(10, False), (300, True)])
def test_a_long_prompt_is_read_only_for_a_long_answer(tmp_path, max_tokens, reads):
    folder = networks.write(tmp_path)
    engine = engine_of(with_a_cheap_drafter(folder, folder), TokenRules(), 1 << 30)
    job = start(engine, 2000, max_tokens)
    while job.answered < 4:
        list(engine.step())
    assert (companion_of(job.cache) is not None) == reads


def test_others_do_not_wait_for_all_of_a_long_prompt(tmp_path):
    folder = networks.write(tmp_path)
    engine = engine_of(with_a_cheap_drafter(folder, folder), TokenRules(), 1 << 30)
    start(engine, 20, 3000)
    job = start(engine, 1000, 3000)
    lengths = [0]
    while lengths[-1] < 1000:
        list(engine.step())
        if job.answered:
            lengths.append(len(companion_of(job.cache) or ()))
    assert max(later - earlier for earlier, later in pairwise(lengths)) <= 256 + 16


@pytest.mark.parametrize("config", [networks.GEMMA, networks.HYBRID], ids=["window", "recurrent"])
def test_what_a_drafter_has_forgotten_counts_as_unread(tmp_path, config):
    net = with_a_cheap_drafter(networks.write(tmp_path / "model"), networks.write(tmp_path / "other", config))
    kept = net.new_cache()
    list(net.generate(networks.tokens(3000), max_new_tokens=5, draft=2, cache=kept))
    kept.truncate(2500)
    job = SimpleNamespace(cache=kept, tokens=networks.tokens(2501))
    assert drafting_of(net).drafter.lag(job) == 2501
