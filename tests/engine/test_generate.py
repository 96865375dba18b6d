import json

import networks
import pytest
from networks import load, tokens

from intelgemm._engine.decoder import runner_of


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return load(networks.write(tmp_path_factory.mktemp("model")), 2)


def test_greedy_takes_the_likeliest(net):
    text = tokens(9)
    for _ in range(20):
        text.append(int(net(text, net.new_cache()).argmax()))
    assert list(net.generate(tokens(9), max_new_tokens=20)) == text[9:]


@pytest.mark.parametrize("penalty", [1.0, 1.02])
@pytest.mark.parametrize("draft", [1, 3, 15, None])
def test_a_draft_changes_no_token_and_saves_passes(tmp_path, draft, penalty):
    net = load(networks.write(tmp_path, networks.CONFIG | {"vocab_size": 7}), 2)  # so that it repeats itself
    options = {"max_new_tokens": 200, "repetition_penalty": penalty}
    plain, cache, before = (
        list(net.generate([1, 2], draft=0, **options)),
        net.new_cache(),
        runner_of(net).passes,
    )
    assert list(net.generate([1, 2], draft=draft, cache=cache, **options)) == plain
    assert runner_of(net).passes - before < 190
    assert cache._tokens == [1, 2, *plain[:-1]]


def test_a_look_at_the_cache_between_drafted_tokens_changes_none(tmp_path):
    net = load(networks.write(tmp_path, networks.CONFIG | {"vocab_size": 7}))
    cache, clean, text = net.new_cache(), net.new_cache(), []
    for token in net.generate([1, 2], max_new_tokens=60, draft=3, cache=cache):
        text.append(token)
        net([(token + 1) % 7], cache)
        cache.truncate(len(cache) - 1)
    assert text == list(net.generate([1, 2], max_new_tokens=60, cache=clean))
    assert (net([3], cache) == net([3], clean)).all()


def test_a_seed_repeats_the_draws(net):
    one, again, other = (list(net.generate([1], temperature=1.0, seed=seed)) for seed in (1, 1, 2))
    assert one == again != other


def test_it_stops_where_the_generation_config_says(net, tmp_path):
    text = list(net.generate([1], temperature=1.0, seed=0))
    folder = networks.write(tmp_path, eos_token_id=text[0])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, text[7]]}))
    assert list(load(folder).generate([1], temperature=1.0, seed=0)) == text[: text.index(text[7]) + 1]


@pytest.mark.parametrize("named_in", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("name", ["<end>", {"content": "<end>"}], ids=str)
def test_it_stops_at_the_tokenizers_own_end(net, tmp_path, named_in, name):
    text = list(net.generate([1], temperature=1.0, seed=0))
    folder = networks.write(tmp_path)
    (folder / named_in).write_text(json.dumps({"eos_token": name}))
    (folder / "tokenizer.json").write_text(
        json.dumps({"added_tokens": [{"id": text[7], "content": "<end>"}]})
    )
    assert list(load(folder).generate([1], temperature=1.0, seed=0)) == text[: text.index(text[7]) + 1]
