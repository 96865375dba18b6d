"""Prediction layers and assistants against transformers, from each kind of file."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import DEFAULT, Mock

import llama_cpp_source
import networks
import numpy as np
import pytest
import torch
from families import TEXT
from helpers import ROOT, command
from predicting import WITH_A_LAYER, WITH_AN_ASSISTANT, Assisted, Predicting
from reference import relative_error
from safetensors.numpy import load_file, save_file

import intelgemm as ig
from intelgemm._engine.decoder import drafting_of, engine_of, runner_of
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Request, Sampling
from intelgemm._graph import guessing
from intelgemm._graph.cache import add_hidden_states, resumable_length
from intelgemm._machine.workers import Workers
from intelgemm._models.generation import TokenRules

PRECISE = {"activations": "int8x2"}
predicting = cache(Predicting)


def drafts(net, prompt, steps, engine=None):
    """The text, and the drafter's three guesses after it, at each step that decodes."""
    engine = engine or engine_of(net, TokenRules(), 1 << 30)
    job = Job(Request(prompt, 999, Sampling(draft=3)))
    engine.add(job)
    found = []
    while len(found) < steps:
        list(engine.step())
        odds = drafting_of(net).drafter.odds
        found += [(job.tokens[: draft.position], draft) for draft in job.drafts if draft.odds is odds]
    job.cancel()
    list(engine.step())
    return found


def assert_guessed(draft, rows):
    """Each guess is its row's likeliest token, by as much. After a near tie the two may part."""
    for token, margin, row in zip(draft.tokens, draft.evidence, rows, strict=True):
        second, first = np.sort(row)[-2:].tolist()
        assert margin == pytest.approx(first - second, abs=0.03 * float(row.std()))
        if first - second < 0.03 * row.std():
            return
        assert token == row.argmax()


def reference_guesses(reference, text):
    hidden = reference.hidden_states(text[:-1])
    next_tokens = text[1:]
    rows = []
    for _ in range(3):
        last = reference.estimates(next_tokens, hidden)[:, -1:]
        rows.append(reference.logits(last)[0])
        hidden = torch.cat([hidden, last], dim=1)
        next_tokens = [*next_tokens, int(rows[-1].argmax())]
    return rows


def layers_logits(net, hidden):
    runner = drafting_of(net).drafter.runner
    rows = len(TEXT) - 1
    return runner.run_with([TEXT[1:]], [runner.new_cache()], [rows], inputs={"hidden_states": hidden})[0]


@pytest.mark.parametrize("family", WITH_A_LAYER)
def test_a_layers_logits(tmp_path, family):
    reference = predicting(family)
    hidden = reference.hidden_states(TEXT[:-1])
    got = layers_logits(ig.Decoder.load(reference.save(tmp_path), **PRECISE), hidden[0].numpy())
    errors = np.array(list(map(relative_error, got, reference.logits(reference.estimates(TEXT[1:], hidden)))))
    assert (errors > 0.005).sum() <= 3  # where a router or an indexer has a near tie
    if family not in ("deepseek_v32", "glm_moe_dsa"):  # for which transformers' layer does not work
        assert relative_error(got[-1], reference.transformers_logits(TEXT)) < 0.005


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5"])
def test_further_guesses_start_from_the_layers_own_estimates(tmp_path, family):
    reference = predicting(family)
    net = ig.Decoder.load(reference.save(tmp_path), **PRECISE)
    for text, draft in drafts(net, TEXT[:60], steps=6):
        assert_guessed(draft, reference_guesses(reference, text))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize("shared", [40, 90, 91, 94])
def test_a_reused_prefix_gives_the_same_guesses(tmp_path, family, shared):
    net = ig.Decoder.load(predicting(family).save(tmp_path))
    engine = engine_of(net, TokenRules(), 1 << 30)
    earlier, _ = drafts(net, TEXT[:90], steps=5, engine=engine)[-1]
    for prompt in (earlier[:shared], [*earlier[:shared], 1, 2]):
        assert drafts(net, prompt, steps=2, engine=engine) == drafts(net, prompt, steps=2)


@pytest.mark.parametrize("family", WITH_AN_ASSISTANT)
def test_an_assistants_guesses(tmp_path, family):
    reference = Assisted(family)
    folder, assistant = reference.save(tmp_path / "model")
    net = ig.Decoder.load(folder, drafter=assistant, **PRECISE)
    for text, draft in drafts(net, TEXT[:60], steps=6):
        assert_guessed(draft, reference.guesses(text, 3))


@pytest.mark.parametrize("clusters", [False, True])
def test_an_assistants_logits(tmp_path, clusters):
    options = {"use_ordered_embeddings": clusters, "num_centroids": 10, "centroid_intermediate_top_k": 3}
    reference = Assisted("gemma4", **options)
    if clusters:
        reference.assistant.masked_embedding.token_ordering[:] = torch.randperm(300)
    folder, assistant = reference.save(tmp_path / "model")
    net = ig.Decoder.load(folder, drafter=assistant, **PRECISE)
    kept = net.new_cache()
    _, outputs = runner_of(net).run_with([TEXT[:-1]], [kept], [0], outputs=["hidden_states"])
    network = drafting_of(net).drafter.runner.network
    exchange = network.exchange(1, {"hidden_states": outputs["hidden_states"][-1]}, [])
    (got,), _ = network.native.run([kept._native], [TEXT[-1:]], [1], int, None, None, exchange.native)
    (wanted,) = reference.guesses(TEXT, 1)
    is_scored = wanted > wanted.min()
    assert is_scored.sum() == (90 if clusters else 299)
    assert relative_error(got[is_scored], wanted[is_scored]) < 0.005


def test_an_assistant_is_refused_for_another_model_and_alone(tmp_path):
    reference = Assisted("gemma4")
    folder, assistant = reference.save(tmp_path / "model")
    with pytest.raises(ValueError, match="only guesses for another model"):
        ig.Decoder.load(assistant)
    with pytest.raises(ValueError, match="cannot guess for a glm4_moe"):
        ig.Decoder.load(predicting("glm4_moe").save(tmp_path / "other"), drafter=assistant)
    with pytest.raises(ValueError, match=r"guesses for a hidden size of \d+ and a vocabulary of 300"):
        ig.Decoder.load(folder, drafter=assistant, settings={"hidden_size": 32})


def test_the_default_head_has_fewer_bits_and_guesses_as_well(tmp_path):
    reference = predicting("qwen3_5")
    net = ig.Decoder.load(reference.save(tmp_path))
    heads = [runner.network.parts[-1].weights for runner in (drafting_of(net).drafter.runner, runner_of(net))]
    assert heads[0] < 0.7 * heads[1]
    hidden = reference.hidden_states(TEXT[:-1])
    wanted = reference.logits(reference.estimates(TEXT[1:], hidden))
    assert relative_error(layers_logits(net, hidden[0].numpy()), wanted) < 0.1


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5"])
def test_a_prepared_model_keeps_its_layer(tmp_path, family, bits):
    folder = predicting(family).save(tmp_path / "model")
    assert command("prepare", folder, tmp_path / "prepared", "--bits", bits).returncode == 0
    hidden = predicting(family).hidden_states(TEXT[:-1])[0].numpy()
    nets = [ig.Decoder.load(tmp_path / "prepared"), ig.Decoder.load(folder, bits=bits)]
    assert np.array_equal(*(layers_logits(net, hidden) for net in nets))
    assert nets[0].nbytes == nets[1].nbytes


@pytest.mark.parametrize("name", ["mtp.fc.weight", "mtp.norm.weight"])
def test_a_model_is_prepared_without_a_layer_that_is_damaged(tmp_path, name):
    folder = predicting("qwen3_5").save(tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[name].flat[0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    done = command("prepare", folder, tmp_path / "prepared")
    assert (done.returncode, "prediction layer is left out" in done.stderr) == (0, True)
    nets = [ig.Decoder.load(tmp_path / "prepared"), ig.Decoder.load(folder, drafter=False)]
    assert np.array_equal(*(net(TEXT, net.new_cache()) for net in nets))
    assert nets[0].nbytes == nets[1].nbytes


@pytest.mark.parametrize("failing_call", [1, 3])
def test_no_room_for_hidden_states_fails_no_answer(tmp_path, monkeypatch, failing_call):
    net = ig.Decoder.load(predicting("glm4_moe").save(tmp_path))
    keep = Mock(wraps=add_hidden_states, side_effect=[*[DEFAULT] * (failing_call - 1), MemoryError()])
    monkeypatch.setattr("intelgemm._engine.engine.add_hidden_states", keep)
    drafted, plain = (list(net.generate(TEXT[:30], max_new_tokens=12, draft=draft)) for draft in (2, 0))
    assert (drafted, keep.call_count) == (plain, failing_call)


def test_a_long_prompt_keeps_both_of_its_ends_resumable(tmp_path):
    net = ig.Decoder.load(predicting("qwen3_5").save(tmp_path), settings={"max_position_embeddings": 4096})
    kept = net.new_cache()
    net(networks.tokens(500), kept)
    list(net.generate(networks.tokens(2050), cache=kept, max_new_tokens=150))
    assert [resumable_length(kept, length) for length in (500, 2550)] == [500, 2550]


def test_a_prefix_that_ran_without_the_layer_is_read_in_pieces(tmp_path, monkeypatch):
    net = ig.Decoder.load(predicting("qwen3_5").save(tmp_path), settings={"max_position_embeddings": 4096})
    kept = net.new_cache()
    net(networks.tokens(4000), kept)
    monkeypatch.setattr(guessing, "guess", Mock(wraps=guessing.guess))
    list(net.generate([1, 2], cache=kept, max_new_tokens=1))
    assert [len(call.kwargs["hidden"]) for call in guessing.guess.call_args_list] == [1024, 1024, 1953]


def test_threads_share_an_assistant(tmp_path):
    folder, assistant = Assisted("gemma4").save(tmp_path / "model")
    net = ig.Decoder.load(folder, drafter=assistant)

    def answer(seed, draft=1):
        return list(net.generate(TEXT[:10], max_new_tokens=20, temperature=1, seed=seed, draft=draft))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, range(100))) == [answer(seed, draft=0) for seed in range(100)]


def test_it_can_be_left_out(tmp_path):
    folder = predicting("glm4_moe").save(tmp_path)
    without = ig.Decoder.load(folder, drafter=False)
    assert drafting_of(without).drafter is None
    assert without.nbytes < ig.Decoder.load(folder).nbytes


def test_a_model_loads_without_a_layer_that_is_damaged(tmp_path):
    folder = predicting("glm4_moe").save(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.warns(RuntimeWarning, match=r"prediction layer is left out.*lacks model.layers.2.hnorm"):
        net = ig.Decoder.load(folder)
    assert len(list(net.generate([1], max_new_tokens=5))) == 5


def test_a_model_loads_without_a_layer_that_does_not_fit(tmp_path, monkeypatch):
    def require_room(self, size, what):
        if "for caches" in what:
            raise MemoryError("there is no room")

    monkeypatch.setattr(Workers, "require_room", require_room)
    with pytest.warns(RuntimeWarning, match="prediction layer is left out.*no room"):
        net = ig.Decoder.load(predicting("glm4_moe").save(tmp_path))
    assert drafting_of(net).drafter is None


IN_GGUF = [family for family in WITH_A_LAYER if family != "deepseek_v3"]  # whose layer the converter drops
APART = ["glm4_moe", "deepseek_v32", "qwen3_5_moe"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each file has a folder of its own, with its source."""
    top = tmp_path_factory.mktemp("converted")
    sources = [predicting(family).save(top / family / "model") for family in IN_GGUF]
    sources += [predicting(family).save(top / f"{family} apart" / "apart") for family in APART]
    sources += Assisted("gemma4").save(top / "gemma4" / "model")
    subprocess.run(
        [sys.executable, ROOT / "tests/llama_cpp_converter.py", llama_cpp_source.folder(), *sources],
        check=True,
    )
    return top


def assert_same_guesses(from_gguf, from_folder):
    (_, got), (_, wanted) = (drafts(net, TEXT[:60], steps=1)[0] for net in (from_gguf, from_folder))
    assert got.tokens == wanted.tokens
    assert got.evidence == pytest.approx(wanted.evidence, abs=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*IN_GGUF, *(f"{family} apart" for family in APART)])
def test_a_layer_in_a_gguf_file_or_beside_it(converted, name):
    source = converted / name / ("apart" if name.endswith("apart") else "model")
    assert_same_guesses(ig.Decoder.load(f"{source}.gguf", **PRECISE), ig.Decoder.load(source, **PRECISE))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "file", ["qwen3_5/model.gguf", "qwen3_5_moe apart/apart.gguf", "glm4_moe/model.gguf"]
)
def test_a_model_that_is_prepared_from_gguf_keeps_its_layer(converted, tmp_path, file):
    assert command("prepare", converted / file, tmp_path / "prepared").returncode == 0
    assert_same_guesses(ig.Decoder.load(tmp_path / "prepared"), ig.Decoder.load(converted / file))


@pytest.mark.thorough
def test_a_damaged_file_hides_no_other_layer(converted, tmp_path):
    source = converted / "glm4_moe apart"
    (tmp_path / "apart.gguf").symlink_to(source / "apart.gguf")
    (tmp_path / "mtp-apart.gguf").write_bytes(b"GGUF")
    (tmp_path / "mtp-apart-F32.gguf").symlink_to(source / "mtp-apart.gguf")
    with pytest.warns(RuntimeWarning, match=r"mtp-apart.gguf is passed over"):
        assert drafting_of(ig.Decoder.load(tmp_path / "apart.gguf")).drafter


@pytest.mark.thorough
def test_an_assistant_beside_a_gguf_file(converted):
    folder = converted / "gemma4"
    wanted = ig.Decoder.load(folder / "model", drafter=folder / "mtp-model", **PRECISE)
    assert_same_guesses(ig.Decoder.load(folder / "model.gguf", **PRECISE), wanted)


@pytest.mark.thorough
def test_a_layers_file_can_be_named_and_another_models_is_passed_over(converted, tmp_path):
    source = converted / "glm4_moe apart"
    (tmp_path / "apart.gguf").symlink_to(source / "apart.gguf")
    (tmp_path / "mtp-apart.gguf").symlink_to(converted / "qwen3_5_moe apart" / "mtp-apart.gguf")
    assert drafting_of(ig.Decoder.load(tmp_path / "apart.gguf")).drafter is None
    named = ig.Decoder.load(tmp_path / "apart.gguf", drafter=source / "mtp-apart.gguf", **PRECISE)
    assert_same_guesses(named, ig.Decoder.load(source / "apart", **PRECISE))
    with pytest.raises(ValueError, match="another model"):
        ig.Decoder.load(tmp_path / "apart.gguf", drafter=tmp_path / "mtp-apart.gguf")
