"""`ig.LLM`: its options, and answers that do not depend on the load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import networks
import numpy as np
import pytest
import talkers
from helpers import run_python
from talkers import CONFIG, END, HELLO

import intelgemm as ig
from intelgemm._engine.decoder import runner_of

ENDLESS = {"logit_bias": {END: -100}}


@pytest.fixture
def llm(tmp_path):
    return ig.LLM(talkers.write(tmp_path))


def engine_of(llm):
    return llm._service.worker.engine


def steps_of(llm, monkeypatch):
    """A list that gets the sizes of each step's sequences."""
    steps, runner = [], runner_of(llm.decoder)
    run = runner.run
    monkeypatch.setattr(
        runner, "run", lambda lists, *rest: steps.append(list(map(len, lists))) or run(lists, *rest)
    )
    return steps


@pytest.mark.parametrize(
    "options", [{}, {"draft": 4}, {"temperature": 0.9, "seed": 3, "top_k": 30, "repetition_penalty": 1.2}]
)
def test_the_tokens_are_the_decoders(llm, options):
    wanted = list(llm.decoder.generate(list(b"abcabcab"), max_new_tokens=40, **options))
    assert llm.generate("abcabcab", max_tokens=40, **options).tokens == wanted


def test_text_stop_strings_and_limits(tmp_path):
    llm = ig.LLM(talkers.reciting(tmp_path, [*"a🙂 b!".encode(), 256, 280, *b"cd"]))
    for options, wanted in [
        ({}, ("a🙂 b!cd", "stop")),
        ({"stop": ["!x", " b!c"]}, ("a🙂", "stop")),
        ({"stop": "b!x", "max_tokens": 8}, ("a🙂 b!", "length")),
        ({"max_tokens": 3}, ("a\ufffd", "length")),
    ]:
        answer = llm.generate("Z", **options)
        assert (answer.text, answer.finish_reason) == wanted
        assert "".join(llm.stream("Z", **options)) == answer.text


def test_reasoning_comes_apart_and_before_a_schema(tmp_path):
    llm = ig.LLM(talkers.reciting(tmp_path, [*b"Hm", 258, *b"ok"], special=["</think>"]))
    thinking = {"chat_template_kwargs": {"think": True}}
    answers = [llm.generate(HELLO, **thinking, schema=schema) for schema in (None, {"const": 7})]
    assert [(each.reasoning, each.text) for each in answers] == [("Hm", "ok"), ("Hm", "7")]


def test_penalties_and_logprobs(llm):
    options = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {"7": 2.5, END: -100}}
    answer = llm.generate("Hi", max_tokens=60, logprobs=True, top_logprobs=3, **options)
    rows = llm.decoder([*b"Hi", *answer.tokens], llm.decoder.new_cache(), all_logits=True)[1:-1].astype(float)
    offsets = np.zeros(288)
    offsets[[7, END]] = 2.5, -100
    for at, (row, got) in enumerate(zip(rows, answer.logprobs, strict=True)):
        counts = np.bincount(answer.tokens[:at], minlength=288)
        assert answer.tokens[at] == got.token == np.argmax(row + offsets - 0.4 * (counts > 0) - 0.3 * counts)
        assert got.logprob == pytest.approx(row[got.token] - np.logaddexp.reduce(row), abs=1e-5)
        assert [each.token for each in got.top] == np.argsort(-row)[:3].tolist()


def test_the_defaults_are_the_models_own(llm, tmp_path):
    defaults = {"temperature": 0.7, "top_k": 9, "min_p": 0.2}
    other = ig.LLM(talkers.write(tmp_path, max_new_tokens=20, num_beams=1, **defaults))
    assert other.generate("Hi", seed=1) == llm.generate("Hi", seed=1, max_tokens=20, **defaults)
    assert other.generate("Hi", temperature=0).tokens == llm.generate("Hi", max_tokens=20).tokens


@pytest.mark.parametrize("seed", range(4))
def test_an_answer_fits_its_schema(llm, seed):
    fields = {"name": {"type": "string", "pattern": "^[a-zé]{1,5}$"}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    jsonschema.validate(json.loads(llm.generate(HELLO, schema=schema, temperature=1, seed=seed).text), schema)


@pytest.mark.parametrize("config", [CONFIG, networks.HYBRID | {"vocab_size": 288}], ids=["keys", "recurrent"])
def test_the_same_answer_alone_among_others_and_from_a_prefix(config, tmp_path, monkeypatch):
    folder = talkers.write(tmp_path, config)

    def ask(llm, index):
        text = "A long text. " * 30 + str(index) * index
        answer = llm.generate(text, temperature=1, seed=index, top_logprobs=2, max_tokens=60, **ENDLESS)
        return (answer.text, answer.logprobs), answer.cached_tokens

    alone, llm = [ask(ig.LLM(folder), index)[0] for index in (0, 5, 15)], ig.LLM(folder)
    steps, run, gate = steps_of(llm, monkeypatch), engine_of(llm).step, threading.Barrier(17)
    submit = llm._service.worker.submit
    with monkeypatch.context() as patch, ThreadPoolExecutor(16) as pool:
        ready = threading.Event()
        patch.setattr(llm._service.worker, "submit", lambda jobs: (submit(jobs), gate.wait()))
        patch.setattr(engine_of(llm), "step", lambda: ready.wait() and run())
        futures = [pool.submit(ask, llm, index) for index in range(16)]
        gate.wait()
        ready.set()
        assert [futures[index].result()[0] for index in (0, 5, 15)] == alone
    assert [1] * 16 in steps
    again, cached = ask(llm, 5)
    assert (again, cached > 300) == (alone[1], True)


def test_a_long_prompt_goes_in_pieces_beside_another_answer(llm, monkeypatch):
    steps, other = steps_of(llm, monkeypatch), llm.stream("Hi", draft=0, **ENDLESS)
    next(other)
    llm.generate("a" * 4000, max_tokens=1)
    other.close()
    pieces = [step for step in steps if step[-1] > 2]
    assert len(pieces) >= 4
    assert pieces[0][0] == 1


def test_a_closed_stream_costs_no_more(llm, monkeypatch):
    steps, run, go = steps_of(llm, monkeypatch), engine_of(llm).step, threading.Semaphore(1)
    monkeypatch.setattr(engine_of(llm), "step", lambda: go.acquire() and run())
    pieces = llm.stream("Hi", logit_bias={65: 100})
    assert next(pieces) == "A"
    pieces.close()
    go.release(5000)
    llm.generate("Other", max_tokens=1)
    assert steps == [[2], [5]]


def test_one_bad_request_fails_alone(tmp_path):
    tensors = networks.tensors_of(CONFIG)
    tensors["model.embed_tokens.weight"][ord("!")] = np.nan
    llm = ig.LLM(talkers.write(tmp_path, tensors=tensors))
    good = llm.stream("Hi", max_tokens=2000, logit_bias={65: 100})
    first = next(good)
    with pytest.raises(ValueError, match="NaN"):
        llm.generate("Hi!")
    assert first + "".join(good) == "A" * 2000


def test_caches_stay_within_their_budget(llm, tmp_path):
    budget = engine_of(llm).bytes_for(400)
    small, options = ig.LLM(tmp_path, cache_bytes=budget), {"max_tokens": 250, **ENDLESS}
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda text: small.generate(text, **options).text, "abcd"))
    assert texts == [llm.generate(text, **options).text for text in "abcd"]
    with pytest.raises(ValueError, match="the prompt's cache needs"):
        small.generate("a" * 500)
    cut, whole = (each.generate("a" * 300, **options) for each in (small, llm))
    assert (cut.finish_reason, cut.tokens) == ("length", whole.tokens[: 448 - 300])


def test_an_answer_that_the_system_has_no_memory_for_keeps_its_text(llm, monkeypatch):
    def refuse(size):
        raise MemoryError

    pieces = llm.stream("Hi", logit_bias={65: 100}, max_tokens=4000)
    first = next(pieces)
    monkeypatch.setattr(runner_of(llm.decoder), "require_room", refuse)
    text = first + "".join(pieces)
    assert (set(text), len(text) < 4000) == ({"A"}, True)


def test_prefixes_are_shared_only_within_one_salt(llm):
    salts = "a", "b", None, "a", None
    assert [llm.generate("x" * 99, max_tokens=1, cache_salt=salt).cached_tokens for salt in salts] == [
        0,
        0,
        0,
        98,
        98,
    ]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_the_repetition_penalty_does_not_scale_the_others(llm, penalty):
    answer = llm.generate(
        "Hi", max_tokens=80, repetition_penalty=1.5, logit_bias={7: 9, END: -100}, **{penalty: 2}
    )
    rows = llm.decoder([*b"Hi", *answer.tokens], llm.decoder.new_cache(), all_logits=True)[1:-1]
    rows[:, [7, END]] += 9, -100
    for at, row in enumerate(rows):
        seen, counts = list({*b"Hi", *answer.tokens[:at]}), np.bincount(answer.tokens[:at], minlength=288)
        row[seen] = np.where(row[seen] < 0, row[seen] * 1.5, row[seen] / 1.5)
        assert answer.tokens[at] == np.argmax(
            row - 2 * (counts if penalty == "frequency_penalty" else counts > 0)
        )


@pytest.mark.parametrize(
    ("setting", "start"),
    [
        ({"suppress_tokens": [98, 9999]}, "a"),
        ({"begin_suppress_tokens": [97]}, ""),
        ({"bad_words_ids": [[97, 98, 99]]}, "ab"),
        ({"stop_strings": ["c"]}, "ab"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_generation_setting_is_applied(tmp_path, setting, start):
    llm = ig.LLM(talkers.reciting(tmp_path, list(b"abc"), **setting))
    text = llm.generate("x", max_tokens=3).text
    assert (text.startswith(start), text.startswith("abc"[: len(start) + 1])) == (True, False)


def test_a_users_temperature_in_the_settings_draws(tmp_path):
    llm = ig.LLM(talkers.write(tmp_path, do_sample=False), settings={"temperature": 1.5})
    assert llm.generate("Hi", seed=1, max_tokens=9) == ig.LLM(tmp_path).generate(
        "Hi", seed=1, max_tokens=9, temperature=1.5
    )


def test_other_settings_leave_a_models_words_alone(tmp_path):
    harmless = {
        "begin_suppress_tokens": [98],
        "bad_words_ids": [[120, 98], [END]],
        "do_sample": False,
        "temperature": 9,
    }
    assert ig.LLM(talkers.reciting(tmp_path, list(b"abc"), **harmless)).generate("x").text == "abc"


@pytest.mark.parametrize("plain", [True, False])
def test_a_strict_tool_holds_a_call_that_the_model_begins(plain, tmp_path):
    added = {"plain" if plain else "special": ["<tool_call>", "</tool_call>"]}
    llm = ig.LLM(talkers.reciting(tmp_path, [*b"So", 258, *b"junk"], **added))
    tools = [
        [{"type": "function", "function": {"name": "ring", "strict": strict}}] for strict in (False, True)
    ]
    free, held = (llm.generate(HELLO, tools=each, parallel_tool_calls=False) for each in tools)
    assert (free.text, free.tool_calls) == ("So<tool_call>junk", [])
    assert (held.text, held.tool_calls[0]["function"]) == ("So", {"name": "ring", "arguments": "{}"})


def test_a_stream_that_a_child_inherits_is_an_error(tmp_path):
    code = f"""
import os, intelgemm as ig
stream = ig.LLM({str(talkers.reciting(tmp_path, list(b"abc")))!r}).stream("x")
first = next(stream)
if not os.fork():
    try:
        next(stream)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(first, *stream, sep="")
"""
    assert run_python(code) == "a stream that began before a fork cannot go on in the child\nabc"
