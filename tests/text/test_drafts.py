"""No drafter changes a token or a log probability, in any family."""

import json
from concurrent.futures import ThreadPoolExecutor

import families
import networks
import pytest
import talkers
from helpers import command, team
from predicting import WITH_A_LAYER, WITH_AN_ASSISTANT, Assisted, Predicting

import intelgemm as ig
from intelgemm._engine.decoder import drafting_of, runner_of
from intelgemm._graph.runner import Runner
from intelgemm._models import registry

SIMPLE = {"head_dim": 32, "sliding_window": 9}
FAMILIES = families.FAMILIES | {
    "llama": ("llama", {}),
    "mistral": ("mistral", SIMPLE),
    "mixtral": ("mixtral", SIMPLE | {"num_local_experts": 4}),
    "olmo2": ("olmo2", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", families.QWEN),
}
PROMPT = networks.tokens(45)
SCORED = {"max_tokens": 36, "seed": 7, "top_logprobs": 3}
# A random drafter is right only where the noise decides, and the text only where it has few tokens.
NOISY = {"temperature": 9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
REPEATING = {"temperature": 1, "presence_penalty": 0.1, "logit_bias": {65: 100, 66: 97}}
OPTIONS = {"greedy": {"temperature": 0}, "noisy": NOISY, "repeating": REPEATING}


def test_every_family_is_here():
    assert {kind for kind, _ in FAMILIES.values()} == {each.model_type for each in registry.FAMILIES.values()}


def llm_of(folder, **options):
    return ig.LLM(talkers.add_tokenizer(folder, eos_token_id=[]), team=team(2), context=200, **options)


def said(answer):
    return answer.text, answer.tokens, answer.logprobs


def assert_no_change(llm, saves_with):
    plain = {name: llm.generate(PROMPT, draft=0, **SCORED, **options) for name, options in OPTIONS.items()}
    assert all(answer.passes == len(answer.tokens) == 36 for answer in plain.values())
    for name, options in OPTIONS.items():
        fixed = llm.generate(PROMPT, draft=4, cache_salt=name, **SCORED, **options)
        assert said(fixed) == said(llm.generate(PROMPT, **SCORED, **options)) == said(plain[name])
        assert name != saves_with or fixed.passes < 32

    def one_of_sixteen(index):
        name = list(OPTIONS)[index % 3]
        prompt = PROMPT if index < 6 else networks.tokens(3 * index)
        draft = (3, 3, 3, None, None, None, 0, 15)[index % 8]
        return name, llm.generate(prompt, draft=draft, **SCORED, **OPTIONS[name])

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(one_of_sixteen, range(16)))
    assert all(said(answer) == said(plain[name]) for name, answer in together[:6])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_and_a_model_as_drafters(tmp_path, family):
    """The model guesses for itself, with a coarser head."""
    families.build(*FAMILIES[family]).save_pretrained(tmp_path)
    assert_no_change(llm_of(tmp_path), saves_with="repeating")
    assert_no_change(llm_of(tmp_path, drafter=tmp_path), saves_with="greedy")


@pytest.mark.parametrize("family", WITH_A_LAYER)
def test_a_prediction_layer(tmp_path, family):
    assert_no_change(llm_of(Predicting(family).save(tmp_path)), saves_with="noisy")


@pytest.mark.parametrize("family", WITH_AN_ASSISTANT)
def test_an_assistant(tmp_path, family):
    folder, assistant = Assisted(family).save(tmp_path / "model")
    assert_no_change(llm_of(folder, drafter=assistant), saves_with="noisy")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return talkers.write(tmp_path_factory.mktemp("talker"))


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 9}},
        {"tools": [talkers.WEATHER], "tool_choice": "required"},
        {"stop": ["a", "b", "c"]},
    ],
    ids=["schema", "tools", "stop"],
)
def test_rules_for_the_text_hold_for_guesses_too(talker, options):
    llm = ig.LLM(talker, drafter=talker)
    options = options | {"max_tokens": 90, "temperature": 0.7, "seed": 1, "logprobs": True}
    plain, drafted = (llm.generate(talkers.HELLO, draft=draft, **options) for draft in (0, 5))
    assert (said(drafted), talkers.calls_of(drafted)) == (said(plain), talkers.calls_of(plain))
    assert drafted.passes < plain.passes


@pytest.mark.parametrize("config", [networks.GEMMA, networks.HYBRID], ids=["window", "recurrent"])
def test_wrong_guesses_run_nothing_again(tmp_path, config):
    folder = networks.write(tmp_path / "model", config)
    other = networks.write(tmp_path / "other", config, networks.tensors_of(config, seed=1))
    net = ig.Decoder.load(folder, drafter=other)
    kept = []
    drafter = drafting_of(net).drafter
    for runner in (runner_of(net), drafter.runner):
        runner.new_cache = lambda new=runner.new_cache: kept.append(new()) or kept[-1]
    for _ in net.generate(networks.tokens(200), max_new_tokens=150, temperature=1, seed=0, draft=15):
        for cache in kept:
            lengths = range(len(cache) - (cache is not kept[0]) * 14, len(cache) + 1)
            assert [cache._native.resumable(length) for length in lengths] == list(lengths)
    assert len(kept) == 2


def test_another_vocabulary_is_refused_by_name(talker, tmp_path):
    other = talkers.write(tmp_path / "other")
    description = json.loads((other / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(
        ValueError, match=f"drafter {other} has another vocabulary.*token 97 is 'b', against 'a'"
    ):
        ig.LLM(talker, drafter=other)
    done = command("generate", talker, "Hi", "--drafter", networks.write(tmp_path / "bare"))
    assert (done.returncode, "it has 211 tokens, against 288" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "change", [{"vocab_size": 260}, {"vocab_size": 300}, {"max_position_embeddings": 40}]
)
def test_a_drafter_may_have_other_padding_and_a_shorter_context(talker, tmp_path, change):
    llm = ig.LLM(talker, drafter=talkers.write(tmp_path, talkers.CONFIG | change))
    options = {"max_tokens": 60, "temperature": 99, "seed": 0, "logit_bias": {talkers.END: -100}}
    plain, drafted = (llm.generate([287, 1], draft=draft, **options) for draft in (0, 3))
    assert drafted.tokens == plain.tokens
    assert drafted.passes < plain.passes


def test_a_drafter_that_overflows_fails_no_answer(talker, tmp_path):
    tensors = networks.tensors_of(talkers.CONFIG)
    tensors["model.embed_tokens.weight"][5] = float("nan")
    net = ig.Decoder.load(talker, drafter=talkers.write(tmp_path, tensors=tensors))
    assert list(net.generate([5], draft=3)) == list(net.generate([5], draft=0))


def test_a_drafters_memory_fails_no_answer(talker, monkeypatch):
    net = ig.Decoder.load(talker, drafter=talker)
    kept = net.new_cache()
    plain = list(net.generate(networks.tokens(60), max_new_tokens=100, draft=0, cache=kept))
    room = kept.nbytes

    def require_room(self, size):
        if size and kept.nbytes + size > 1.4 * room:
            raise MemoryError("there is no room")

    monkeypatch.setattr(Runner, "require_room", require_room)
    kept.truncate(0)
    assert list(net.generate(networks.tokens(60), max_new_tokens=100, draft=2, cache=kept)) == plain
    assert kept.nbytes == room


def test_a_drafters_damaged_tokenizer_is_named(talker, tmp_path):
    other = talkers.write(tmp_path / "other")
    (other / "tokenizer.json").write_text(json.dumps({"model": {"vocab": ["a", "b"]}}))
    with pytest.raises(ValueError, match=f"{other} has a damaged tokenizer"):
        ig.LLM(talker, drafter=other)


def test_a_drafters_cache_counts_and_goes_with_the_models(talker):
    net = ig.Decoder.load(talker, drafter=talker)
    plain, drafted = net.new_cache(), net.new_cache()
    for cache, draft in ((plain, 0), (drafted, 3)):
        list(net.generate(networks.tokens(100), max_new_tokens=5, draft=draft, cache=cache))
    assert drafted.nbytes == drafted.copy().nbytes == 2 * plain.nbytes
    drafted.truncate(0)
    assert drafted.nbytes == 0


def test_the_drafter_must_be_a_source(talker):
    with pytest.raises(TypeError, match="drafter must be"):
        ig.LLM(talker, drafter=True)
