"""What evaluations and load tools ask for."""

import json

import pytest
import talkers
from plain_http import CHAT, TEXT, answer, events, send
from talkers import END, HELLO

import intelgemm as ig


@pytest.mark.parametrize("prompt", ["aé!", list("aé!".encode())], ids=["text", "tokens"])
@pytest.mark.parametrize("most", [0, 1])
def test_echo(served, folder, prompt, most):
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": most}
    (choice,) = answer(served[1], TEXT, body)["choices"]
    wanted = ig.LLM(folder).generate(prompt, echo=True, logprobs=2, max_tokens=most)
    scores = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == ("aé!" + wanted.text, "length")
    assert scores["token_logprobs"] == [
        each and each.logprob for each in wanted.prompt_logprobs + wanted.logprobs
    ]
    assert scores["tokens"][:4] == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert scores["text_offset"] == [0, 1, 1, 2, 3][: 4 + most]
    assert all(len(top) >= 2 for top in scores["top_logprobs"][1:])
    parts = [
        json.loads(each)["choices"][0] for each in events(send(served[1], TEXT, body | {"stream": True})[1])
    ]
    assert "".join(each["text"] for each in parts) == choice["text"]
    assert [
        one for each in parts if each["logprobs"] for one in each["logprobs"]["token_logprobs"]
    ] == scores["token_logprobs"]


def test_echo_without_scores(served):
    plain, echoed = (
        answer(served[1], TEXT, {"prompt": "ab", "echo": echo})["choices"][0] for echo in (False, True)
    )
    assert (echoed["text"], echoed["logprobs"]) == ("ab" + plain["text"], None)


def test_a_load_tool_gets_its_length_its_counts_and_its_times(served):
    body = {"messages": HELLO, "max_tokens": 5, "logit_bias": {END: 100}, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(map(json.loads, events(send(served[1], CHAT, body)[1])))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 5, 5]
    timings = chunks[-2]["timings"]
    assert timings["prompt_n"] + timings["cache_n"] == chunks[-1]["usage"]["prompt_tokens"]
    assert timings["predicted_per_second"] == pytest.approx(4e3 / timings["predicted_ms"])


def test_between_text_and_tokens(served):
    tokens = answer(served[1], "/tokenize", {"prompt": "é<|end|>"})
    assert tokens == {"tokens": [0xC3, 0xA9, END], "count": 3, "max_model_len": tokens["max_model_len"]}
    assert tokens["max_model_len"] == answer(served[1], "/v1/models")["data"][0]["max_model_len"] == 1 << 18
    assert answer(served[1], "/detokenize", {"tokens": tokens["tokens"]}) == {"prompt": "é<|end|>"}
    chat = {"messages": HELLO, "tools": [talkers.WEATHER]}
    used = answer(served[1], CHAT, chat | {"max_tokens": 1})["usage"]["prompt_tokens"]
    assert answer(served[1], "/tokenize", chat)["count"] == used
    assert [send(served[1], "/detokenize", {"tokens": [bad]})[0] for bad in (-1, 288, "a")] == [400] * 3
    assert send(served[1], "/tokenize", {})[0] == 400


def test_fields_that_change_no_answer(served):
    plain = {"messages": HELLO, "max_tokens": 5}
    more = {"cache_prompt": False, "keep_alive": "5m", "skip_special_tokens": True, "repeat_penalty": 1.0}
    more |= {"add_generation_prompt": True, "messages": [HELLO[0] | {"cache_control": {"type": "ephemeral"}}]}
    first, second = answer(served[1], CHAT, plain), answer(served[1], CHAT, plain | more)
    assert second["choices"] == first["choices"]
