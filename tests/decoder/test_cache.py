"""What a cache shares, what a window frees, and that neither changes a bit."""

import networks
import numpy as np
import pytest
from helpers import run_python
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import CONFIG, load, tokens
from reference import assert_same_bits

import intelgemm as ig
from intelgemm._engine.decoder import runner_of

FULL = CONFIG | {"use_sliding_window": False, "max_position_embeddings": 9000}
SLIDING = FULL | {"use_sliding_window": True, "sliding_window": 256, "max_window_layers": 0}
RECURRENT = networks.HYBRID | {"full_attention_interval": 9}
TOKEN_BYTES = 2 * 2 * 2 * (32 + 2)  # layers, key heads, a key and a value, each padded and with its scale


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("full"), FULL), 2)


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("sliding"), SLIDING), 2)


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("recurrent"), RECURRENT), 2)


@pytest.fixture(scope="module", params=["sliding", "recurrent"])
def forgetful(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module", params=["CONFIG", "HYBRID", "INDEXED"])
def mixed(request, tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("mixed"), getattr(networks, request.param)), 2)


def after(net, text, piece=10**6):
    cache = net.new_cache()
    for start in range(0, len(text), piece):
        net(text[start : start + piece], cache)
    return cache


def to_run_again(cache):
    return len(cache) - cache._native.length()


def test_nbytes_follows_the_tokens(full):
    assert full.new_cache().nbytes == 0
    cache = after(full, tokens(1000))
    assert cache.nbytes == cache.copy().nbytes == 1024 * TOKEN_BYTES
    cache.truncate(100)
    assert cache.nbytes == 128 * TOKEN_BYTES
    cache.truncate(0)
    assert cache.nbytes == 0


def test_copies_share_their_memory(tmp_path):
    networks.write(tmp_path, FULL | {"head_dim": 512, "num_key_value_heads": 6, "num_hidden_layers": 1})
    code = f"""
        import networks
        from helpers import resident_bytes
        net = networks.load({str(tmp_path)!r}, 2)
        net(networks.tokens(2000), cache := net.new_cache())
        before, copies = resident_bytes(), [cache.copy() for _ in range(8)]
        net.step([[token] for token in range(8)], copies)
        print((resident_bytes() - before) / cache.nbytes)
    """
    assert float(run_python(code)) < 0.5


@pytest.mark.parametrize("piece", [8000, 700, 13])
def test_a_window_frees_what_it_cannot_see(sliding, piece):
    assert after(sliding, tokens(8000), piece).nbytes < 8000 * TOKEN_BYTES / 4


def test_a_recurrent_state_keeps_a_bounded_number_of_blocks(recurrent):
    block, cache = after(recurrent, tokens(1)).nbytes, recurrent.new_cache()
    for count in [1000, *[1] * 200, 1000, 70, 1000, *[1] * 200]:
        recurrent(tokens(count), cache)
        assert cache.nbytes <= 8 * block


def test_drafts_give_the_same_tokens(mixed):
    plain, drafted = (
        list(mixed.generate(tokens(9) * 7, max_new_tokens=150, draft=draft)) for draft in (0, 15)
    )
    assert plain == drafted


def test_a_window_frees_during_a_prompt(sliding, monkeypatch):
    after(sliding, tokens(256))  # so that the team has the memory for a pass
    asked = []
    monkeypatch.setattr(runner_of(sliding), "require_room", asked.append)
    after(sliding, tokens(8000))
    assert 256 * TOKEN_BYTES < asked[0] < 8000 * TOKEN_BYTES / 2


@pytest.mark.parametrize("piece", [1, 16, 50, 200])
def test_going_back_16_tokens_runs_nothing_again(forgetful, piece):
    cache = after(forgetful, tokens(600))
    for _ in range(0, 400, piece):
        forgetful(tokens(piece), cache)
        (twin := cache.copy()).truncate(len(cache) - 16)
        assert to_run_again(twin) == 0


def test_going_further_back_starts_from_the_nearest_snapshot(forgetful):
    text = tokens(3000)
    cache = after(forgetful, text[:1000])
    for token in text[1000:2000]:
        forgetful([token], cache)
    cache.truncate(1400)
    assert 0 < to_run_again(cache) <= 400
    assert_same_bits(
        forgetful(text[1400:1403], cache, all_logits=True), networks.all_logits(forgetful, text[:1403])[-3:]
    )
    assert to_run_again(cache) == 0


@pytest.mark.parametrize("config", [SLIDING, RECURRENT], ids=["sliding", "recurrent"])
@pytest.mark.parametrize("call", ["step", "generate"])
def test_undoing_a_failed_call_runs_nothing_again(tmp_path, call, config):
    tensors = networks.tensors_of(config)
    tensors["model.embed_tokens.weight"][0] = np.nan
    net, text = load(networks.write(tmp_path, config, tensors)), [max(token, 1) for token in tokens(900)]
    cache = after(net, text, 9)
    if call == "step":
        with pytest.raises(ValueError, match="NaN"):
            net([*text, 0], cache)
    else:
        made = net.generate([1], cache=cache, max_new_tokens=900, repetition_penalty=0.5)
        assert len([next(made) for _ in range(500)]) == 500
        with pytest.raises(KeyboardInterrupt):
            made.throw(KeyboardInterrupt)
    assert (len(cache), to_run_again(cache)) == (900, 0)
    assert_same_bits(net([7], cache), net([*text, 7], net.new_cache()))


ACTIONS = st.tuples(
    st.sampled_from(["append", "append", "truncate", "back", "copy"]),
    st.integers(0, 3),
    st.integers(1, 20) | st.integers(1, 400),
)


@settings(max_examples=40)
@given(actions=st.lists(ACTIONS, min_size=8, max_size=25))
def test_whatever_a_cache_went_through(mixed, actions):
    """Each is a cache beside the tokens that it should hold."""
    pairs = [(mixed.new_cache(), [])]
    for turn, (action, index, count) in enumerate(actions):
        cache, text = pairs[index % len(pairs)]
        if action == "copy":
            pairs.append((cache.copy(), text.copy()))
        elif action == "append" and len(text) < 2000:
            mixed(more := tokens(count, turn), cache)
            text += more
        else:
            del text[count if action == "truncate" else max(len(text) - count, 0) :]
            cache.truncate(len(text))
    got = mixed.step([[5, 6]] * len(pairs), [cache for cache, _ in pairs], all_logits=True)
    for rows, (_, text) in zip(got, pairs, strict=True):
        assert_same_bits(rows, networks.all_logits(mixed, [*text, 5, 6])[-2:])


def test_a_kept_program_serves_other_caches_and_positions(tmp_path):
    """Calls of one shape follow each other, so each finds the stages of the one before."""
    folder, text = networks.write(tmp_path), tokens(220)
    net = load(folder, 3)
    other = ig.Decoder.load(folder, team=net.team, activations="int8x2")
    wanted = networks.all_logits(load(folder), text)
    caches = [after(net, text[:length]) for length in (60, 61, 125, 190)]
    for turn in range(12):
        for cache in caches + caches[:2] * (turn % 2):
            assert_same_bits(net([text[len(cache)]], cache), wanted[len(cache) - 1])
        rows = net.step([[text[len(cache)]] for cache in caches[2:]], caches[2:])
        assert_same_bits(rows, wanted[[len(cache) - 1 for cache in caches[2:]]])
        other([1], other.new_cache())
