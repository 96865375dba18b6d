"""The team's choice of a token, against the distribution that sorting the vocabulary gives."""

from functools import cache

import numpy as np
import pytest
from helpers import team
from networks import CONFIG

from intelgemm._bench.random_weights import RandomWeights
from intelgemm._engine.decoder import runner_of
from intelgemm._engine.requests import checked_sampling
from intelgemm._layers.options import LayerOptions

DEFAULTS = {"temperature": 1.0, "top_k": None, "top_p": None, "seed": 0, "repetition_penalty": 1.0}


@cache
def network(size, threads):
    return runner_of(
        RandomWeights(LayerOptions(team(threads))).decoder(CONFIG | {"vocab_size": size})
    ).network.native


def draws(logits, count, threads=1, **options):
    sampler = network(len(logits), threads).new_sampler(checked_sampling(**DEFAULTS | options))
    return np.array([sampler.choose(np.float32(logits), position) for position in range(count)])


def probabilities(logits, temperature=1.0, top_k=None, top_p=1.0):
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[logits[order] < logits[order][min(top_k or len(logits), len(logits)) - 1]] = 0
    weights[1:][weights.cumsum()[:-1] >= top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(order)]


def random_logits(kind, size):
    normal = np.random.default_rng(size).standard_normal(size, np.float32)
    return {
        "peaked": normal * 4,
        "flat": normal / 4,
        "ties": np.round(normal * 2),
        "equal": normal * 0,
        "masked": np.where(normal > 2, normal, -np.inf),
        "rising": np.sort(normal),
    }[kind]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.4, "top_p": 0.72}, [0, 4, 2, 3]),
        ({"min_p": 1.0}, [0, 1, 0, 0]),
    ],
)
def test_four_tokens(options, weights):
    shares = np.bincount(draws(np.log([1, 4, 2, 3]), 4000, **options), minlength=4) / 4000
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


@pytest.mark.parametrize("kind", ["peaked", "flat", "ties", "equal", "masked", "rising"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5},
        {"top_k": 40},
        {"top_k": 1000},
        {"top_p": 0.0301},
        {"top_p": 0.9001, "temperature": 0.7},
        {"top_k": 700, "top_p": 0.5001},
    ],
    ids=str,
)
def test_the_distribution(kind, options):
    logits, count = random_logits(kind, 3001), 6000
    wanted, got = (
        probabilities(logits, **options),
        np.bincount(draws(logits, count, **options), minlength=3001),
    )
    assert not got[wanted == 0].any()
    assert got[wanted > 20 / count].all()
    # The Kolmogorov-Smirnov distance, by index and by likelihood. A true sample exceeds this once in 100,000.
    for order in (np.arange(3001), np.argsort(wanted, kind="stable")):
        assert np.abs((got / count - wanted)[order].cumsum()).max() < 2.5 / count**0.5


@pytest.mark.parametrize("top_k", [1, 2, 7, 255, 256, 257, 1100, 2999, 3000, 3001, 10**12])
def test_top_k_is_exact(top_k):
    logits = random_logits("flat", 3001)
    drawn = set(draws(logits, 15 * min(top_k, 3001), temperature=1e6, top_k=top_k).tolist())
    assert drawn == set(np.argsort(-logits)[:top_k].tolist())


def test_a_seed_gives_the_same_tokens_on_any_team():
    logits, options = (
        random_logits("flat", 150_001),
        {"top_k": 90_000, "top_p": 0.6, "repetition_penalty": 1.3},
    )
    alone, *others = (draws(logits, 30, threads, **options).tolist() for threads in (1, 2, 43))
    assert others == [alone, alone]
    assert len(set(alone)) > 25


def test_a_draw_depends_on_no_earlier_one():
    logits = random_logits("flat", 3001)
    options = {"top_p": 0.5, "seed": 5}
    sampler = network(3001, 1).new_sampler(checked_sampling(**DEFAULTS | options))
    backwards = [sampler.choose(logits, position) for position in reversed(range(40))]
    assert backwards[::-1] == draws(logits, 40, **options).tolist()


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 500}], ids=str)
def test_close_logits_draw_the_same_tokens(options):
    """Independent draws would agree once in hundreds."""
    logits = random_logits("flat", 3001) * 4
    close = logits + np.random.default_rng(0).standard_normal(3001) / 10
    assert (draws(logits, 500, **options) == draws(close, 500, **options)).mean() > 0.8


def test_neighbouring_seeds_and_positions_are_unrelated():
    first, second = (draws(random_logits("equal", 3001), 3000, seed=seed) for seed in (0, 1))
    assert all((first == np.roll(second, shift)).sum() < 8 for shift in (-1, 0, 1))


@pytest.mark.parametrize("logits", [[3, 2, 1], [-2, -3, -9]])
def test_the_repetition_penalty(logits):
    assert draws(logits, 2, temperature=0.0, repetition_penalty=2.0).tolist() == [0, 1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_first_of_several_infinite_logits_wins(temperature):
    assert draws([0] * 300 + [np.inf, 1, np.inf], 1, temperature=temperature).tolist() == [300]
