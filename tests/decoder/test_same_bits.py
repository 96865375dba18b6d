"""A token's logits depend on the tokens before it, and on nothing else."""

from functools import partial

import networks
import numpy as np
import pytest
from helpers import EMULATED
from networks import all_logits, tokens
from reference import assert_same_bits

TEXT = tokens(8 if EMULATED else 300)


MODELS = {
    "dense": (networks.CONFIG, {}),
    "latent": (networks.LATENT, {}),
    "precise": (networks.CONFIG, {"activations": "int8x2"}),
    "precise latent": (networks.LATENT, {"activations": "int8x2"}),
    "elementwise": (networks.GEMMA, {}),
    "delta rule": (networks.HYBRID, {}),
    "indexer": (networks.INDEXED, {}),
    "precise indexer": (networks.INDEXED, {"activations": "int8x2"}),
    "sinks": (networks.SINKS, {}),
    "shared keys": (networks.SHARED_KEYS, {}),
    "4 bits": (networks.LATENT, {"bits": 4}),
    "groups": (networks.CONFIG, {"bits": 4, "group_size": 32}),
}


@pytest.fixture(scope="module", params=MODELS)
def load(request, tmp_path_factory):
    config, options = MODELS[request.param]
    return partial(networks.load, networks.write(tmp_path_factory.mktemp("model"), config), **options)


@pytest.fixture(scope="module")
def wanted(load):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTELGEMM_ISA", "portable")
        return all_logits(load(), TEXT)


def test_every_family(isa, load, wanted):
    assert_same_bits(all_logits(load(2), TEXT, [1, 2, 5] if EMULATED else [1, 2, 5, 66, 67]), wanted)


@pytest.mark.parametrize("threads", [1, 2, 3, 43])
@pytest.mark.thorough
def test_every_thread_count_and_cut(load, wanted, threads):
    net = load(threads)
    for cuts in ([], [1, 3, 19, 63, 64, 65, 128, 129, 145], range(280, 300)):
        assert_same_bits(all_logits(net, TEXT, cuts), wanted)
    assert_same_bits(net(np.array(TEXT, np.uint16), net.new_cache()), wanted[-1])


def test_borrowed_threads(load, wanted):
    net = load(2, runtime="openmp")
    assert_same_bits(all_logits(net, TEXT, [200, 201, 204]), wanted)


@pytest.mark.parametrize("threads", [2, 43])
@pytest.mark.thorough
def test_a_long_context(load, threads):
    """Past 2048 and 4096 positions, a section has several blocks."""
    text, cuts = tokens(4300), [2047, 2048, 2049, 2200, 2201, 4095, 4097, 4298, 4299]
    assert_same_bits(all_logits(load(threads), text, cuts), all_logits(load(), text))


@pytest.mark.parametrize("threads", [1, 2, 43])
def test_a_batch(load, wanted, threads):
    net, lengths = load(threads), np.zeros(4, int)
    caches = [net.new_cache() for _ in lengths]
    for more in ([290, 1, 63, 130], [1, 1, 1, 1], [2, 40, 1, 3], [1, 1, 1, 1]):
        new = [TEXT[length : length + count] for length, count in zip(lengths, more, strict=True)]
        lengths += more
        assert_same_bits(net.step(new, caches), wanted[lengths - 1])
        assert list(map(len, caches)) == list(lengths)


def test_all_the_logits_of_a_batch(load, wanted):
    net, lengths = load(2), [290, 1, 63]
    got = net.step([TEXT[:length] for length in lengths], [net.new_cache() for _ in lengths], all_logits=True)
    for rows, length in zip(got, lengths, strict=True):
        assert_same_bits(rows, wanted[:length])
    assert (net.step([], [], all_logits=True), net.step([], []).shape) == ([], (0, net.vocab_size))


@pytest.mark.parametrize("length", [0, 1, 64, 100, 299])
def test_truncating_and_copying(load, wanted, length):
    net = load(2)
    net(TEXT[:length] + tokens(200, seed=1), cache := net.new_cache())
    cache.truncate(length)
    twin = cache.copy()
    net(tokens(50, seed=2), cache)
    assert len(twin) == length
    assert_same_bits(net(TEXT[length:], twin, all_logits=True), wanted[length:])
    cache.truncate(length)
    assert_same_bits(net(TEXT[length:], cache), wanted[-1])
