"""What the decoder cannot do is an error that names the cause, and leaves the cache as it was."""

import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
import pytest
from networks import CONFIG, load, tokens
from reference import F32, assert_same_bits

from intelgemm._machine import memory


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("model")), 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2, "novel": 1}}, "rope_parameters.novel"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "80"}, "hidden_size"),
    ],
)
def test_a_setting(tmp_path, changes, words):
    with pytest.raises(ValueError, match=f"{re.escape(words)}.*intelgemm.torch"):
        load(networks.write(tmp_path, **changes))


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.sinks", "lm_head.bias", "model.layers.1.mlp.up_proj.bias"]
)
def test_an_unused_tensor(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name}.*intelgemm.torch"):
        load(networks.write(tmp_path, tensors=networks.tensors_of(CONFIG) | {name: np.ones(6, F32)}))


def test_a_wrong_shape(tmp_path):
    with pytest.raises(ValueError, match=r"gate_proj.weight is 100 x 80, and the settings call for 96 x 80"):
        load(networks.write(tmp_path, intermediate_size=96))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda net, cache: net([1, 211], cache), ValueError, "the token 211"),
        (lambda net, cache: net(np.array([-1]), cache), ValueError, "the token -1"),
        (lambda net, cache: net([], cache), ValueError, "at least one"),
        (lambda net, cache: net([1.0], cache), TypeError, "integers"),
        (lambda net, cache: net([[1]], cache), ValueError, "shape"),
        (lambda net, cache: net([1] * 4996, cache), ValueError, "context is 5000"),
        (lambda net, cache: net.step([[1], [2]], [cache, cache]), ValueError, "twice"),
        (lambda net, cache: net.step([[1], [999]], [cache, net.new_cache()]), ValueError, r"tokens\[1\]"),
        (lambda net, cache: net.step([[1]], []), ValueError, "each of 0 caches"),
        (lambda net, cache: cache.truncate(6), ValueError, "from 0 to 5"),
        (
            lambda net, cache: net.generate([1], cache=cache, max_new_tokens=5000),
            ValueError,
            "context of 5000 leaves 4995",
        ),
        (lambda net, cache: net.generate([1], cache=cache, temperature=-1), ValueError, "temperature"),
        (lambda net, cache: net.generate([1], draft=16), ValueError, "draft"),
        (lambda net, cache: pickle.dumps(cache), TypeError, "pickled"),
    ],
)
def test_a_call(net, call, error, words):
    net(tokens(5), cache := net.new_cache())
    with pytest.raises(error, match=words):
        call(net, cache)
    assert_same_bits(net([7], cache), net([*tokens(5), 7], net.new_cache()))


def test_another_models_cache(net, tmp_path):
    with pytest.raises(ValueError, match="another model"):
        net([1], load(networks.write(tmp_path)).new_cache())


def test_ctrl_c_during_a_prompt(net):
    """The handler interrupts only while the prompt is partly read, so it must be heard between the passes."""
    net(tokens(5), cache := net.new_cache())

    def interrupt(number, frame):
        if 5 < cache._native.length() < 4905:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            net(tokens(4900), cache)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert_same_bits(net([7], cache), net([*tokens(5), 7], net.new_cache()))


@pytest.mark.parametrize("all_logits", [False, True])
@pytest.mark.parametrize("config", [CONFIG, networks.LATENT], ids=["dense", "latent"])
def test_a_nan_fails_its_sequence_by_name(tmp_path, config, all_logits):
    tensors = networks.tensors_of(config)
    tensors["model.embed_tokens.weight"][9] = np.nan
    net = load(networks.write(tmp_path, config, tensors), 2)
    caches = [net.new_cache() for _ in range(4)]
    net.step([[1, 2]] * 4, caches)
    with pytest.raises(ValueError, match=r"logits of tokens\[1\], tokens\[3\] are NaN"):
        net.step([[3], [9, 4], [5, 6, 7], [9]], caches, all_logits=all_logits)
    assert_same_bits(net.step([[8]] * 4, caches), np.stack([net([1, 2, 8], net.new_cache())] * 4))


@pytest.mark.parametrize(
    ("changes", "sequences", "length", "all_logits"),
    [
        ({"head_dim": 1024}, 200, 1, False),
        ({"vocab_size": 40000}, 1, 2000, True),
        ({"intermediate_size": 60000}, 1, 256, False),
    ],
    ids=["caches together", "logits", "scratch"],
)
def test_the_memory_of_a_whole_call(tmp_path, monkeypatch, changes, sequences, length, all_logits):
    net = load(networks.write(tmp_path, CONFIG | changes))
    caches = [net.new_cache() for _ in range(sequences)]
    monkeypatch.setattr(memory, "room_in_process", lambda *root: 100 << 20)
    with pytest.raises(MemoryError, match="keys, values and logits"):
        net.step([[1] * length] * sequences, caches, all_logits=all_logits)
    assert not any(len(cache) or cache.nbytes for cache in caches)
    assert net([1], caches[0]).shape == (net.vocab_size,)


def test_calls_from_several_threads(net):
    def decode(seed):
        return list(net.generate(tokens(9, seed), max_new_tokens=30))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode, range(8))) == list(map(decode, range(8)))
