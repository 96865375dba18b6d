"""Responses and messages, through their makers' clients. Their types check the form of each reply."""

import json
import re

import anthropic
import openai
import pydantic
import pytest
import talkers
from openai.types.responses import Response, ResponseStreamEvent
from plain_http import CHAT, answer, send
from talkers import HELLO, WEATHER

from intelgemm._server.turns import Turns

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FUNCTION = WEATHER["function"]
RESPONSES_TOOL = {"type": "function"} | FUNCTION
ANTHROPICS_TOOL = {"name": "get_weather", "description": FUNCTION["description"]}
ANTHROPICS_TOOL["input_schema"] = FUNCTION["parameters"]
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "', "Zü", "rich", '"}}</tool_call>'
ARGUMENTS = '{"city": "Zürich"}'


def reciter(folder, *words):
    model = talkers.reciting(folder, list(range(258, 258 + len(words))), plain=words)
    return talkers.serving(model, "--name", "owner/small", "--api-key", "secret")


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """The address of a model that thinks, says a word, and calls a tool."""
    with reciter(tmp_path_factory.mktemp("caller"), "<think>", "Hm", "</think>", "Wait", *CALL) as (
        _,
        address,
    ):
        yield address


def openais(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="secret", max_retries=0)


def anthropics(address, key="secret"):
    return anthropic.Anthropic(base_url=address, api_key=key, max_retries=0)


def named_events(address, path, body):
    found = re.findall(r"^event: (.*)\ndata: (.*)\n\n", send(address, path, body | {"stream": True})[1], re.M)
    assert all(name == json.loads(data)["type"] for name, data in found)
    return [data for _, data in found]


def test_a_response_whole_and_streamed(caller):
    body = {"model": "small", "input": "Hello", "tools": [RESPONSES_TOOL | {"strict": False}]}
    whole = Response.model_validate_json(send(caller, RESPONSES, body)[1], strict=True)
    checker = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [checker.validate_json(each, strict=True) for each in named_events(caller, RESPONSES, body)]
    with openais(caller).responses.stream(**body) as stream:
        collected = stream.get_final_response()
    for response in (whole, events[-1].response, collected):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == ("Hm", "Wait", ARGUMENTS)
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert deltas == ['{"city": "', "Zü", "rich", '"}']


def test_a_message_whole_and_streamed(caller):
    body = {"model": "small", "messages": HELLO, "max_tokens": 99, "tools": [ANTHROPICS_TOOL]}
    whole = anthropic.types.Message.model_validate_json(send(caller, MESSAGES, body)[1], strict=True)
    checker = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    events = [checker.validate_json(each, strict=True) for each in named_events(caller, MESSAGES, body)]
    with anthropics(caller).messages.stream(**body) as stream:
        collected = stream.get_final_message()
    del body["max_tokens"]
    counted = anthropics(caller).messages.count_tokens(**body).input_tokens
    for message in (whole, collected):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.input) == ("Hm", "Wait", {"city": "Zürich"})
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
    assert sum(event.type == "content_block_delta" and event.index == 2 for event in events) == 4


def test_a_chats_call_comes_in_parts(caller):
    chunks = openais(caller).chat.completions.create(
        model="small", messages=HELLO, tools=[WEATHER], stream=True
    )
    first, *others = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ())
    assert (first.function.name, {(each.id, each.index) for each in others}) == ("get_weather", {(None, 0)})
    assert "".join(each.function.arguments for each in (first, *others)) == ARGUMENTS


def test_an_answer_that_is_cut_off_or_stopped(caller):
    cut = openais(caller).responses.create(model="small", input="Hello", max_output_tokens=4)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    create = anthropics(caller).messages.create
    assert create(model="small", messages=HELLO, max_tokens=4).stop_reason == "max_tokens"
    stopped = create(model="small", messages=HELLO, max_tokens=99, stop_sequences=["x", "ai"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "W",
        "stop_sequence",
        "ai",
    )


def test_a_streamed_call_that_turns_out_broken_cannot_be_run(tmp_path):
    with reciter(tmp_path, *CALL[:3], '" oops') as (_, address):
        with openais(address).responses.stream(
            model="small", input="Hello", tools=[RESPONSES_TOOL]
        ) as stream:
            assert [item.type for item in stream.get_final_response().output] == ["message"]
        asked = {"model": "small", "messages": HELLO, "max_tokens": 99, "tools": [ANTHROPICS_TOOL]}
        with (
            pytest.raises(anthropic.APIError, match="cannot be read"),
            anthropics(address).messages.stream(**asked) as stream,
        ):
            stream.until_done()


def test_the_three_dialects_give_the_same_tokens(served):
    called = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Wait", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        {"role": "user", "content": "And?"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        {"type": "function_call", "call_id": "a", **called["function"]},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
        chat[-1],
    ]
    use = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Zürich"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain"}]}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "text", "text": "Wait"}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?", "cache_control": {}}]},
    ]
    texts = set()
    for seed in (1, 2):
        shared = {"seed": seed, "temperature": 1, "ignore_eos": True}
        first = answer(served[1], CHAT, shared | {"messages": chat, "tools": [WEATHER], "max_tokens": 30})
        shared_prefix = first["usage"]["prompt_tokens"] - 1
        fields = {
            "instructions": "Be brief.",
            "input": items,
            "tools": [RESPONSES_TOOL],
            "max_output_tokens": 30,
        }
        second = answer(served[1], RESPONSES, shared | fields)
        fields = {"system": "Be brief.", "messages": messages, "tools": [ANTHROPICS_TOOL], "max_tokens": 30}
        third = answer(served[1], MESSAGES, shared | fields)
        text = first["choices"][0]["message"]["content"]
        assert second["output"][0]["content"][0]["text"] == third["content"][0]["text"] == text
        assert second["timings"]["cache_n"] == third["timings"]["cache_n"] == shared_prefix
        texts.add(text)
    assert len(texts) == 2


def test_a_last_message_of_the_assistant_is_continued(served):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    prompt = "<|start|>user:Hello[]<|end|><|start|>assistant:Well, "
    wanted = answer(served[1], "/v1/completions", {"prompt": prompt, "max_tokens": 9})["choices"][0]["text"]
    body = {"messages": messages, "max_tokens": 9}
    assert answer(served[1], MESSAGES, body)["content"][0]["text"] == wanted
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    assert answer(served[1], CHAT, body)["choices"][0]["message"]["content"] == wanted


def test_a_thread_is_never_found_so_that_the_client_sends_it_again(served):
    body = {"messages": HELLO, "max_tokens": 1}
    first = answer(served[1], MESSAGES, body | {"thread": {"type": "create"}})
    status, text = send(
        served[1], MESSAGES, body | {"thread": {"type": "continue", "previous_message_id": first["id"]}}
    )
    assert (status, json.loads(text)["error"]["details"]) == (404, {"error_code": "thread_not_found"})


def test_schemas(served):
    schema = {"enum": ["yes", "no"]}
    text = {"format": {"type": "json_schema", "name": "word", "schema": schema, "strict": True}}
    assert (
        json.loads(openais(served[1]).responses.create(model="small", input="?", text=text).output_text)
        in schema["enum"]
    )
    body = {"messages": HELLO, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    assert json.loads(answer(served[1], MESSAGES, body)["content"][0]["text"]) in schema["enum"]


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (RESPONSES, {}, "input must"),
        (
            RESPONSES,
            {"input": "a", "previous_response_id": "b"},
            "previous_response_id, since it stores nothing",
        ),
        (RESPONSES, {"input": "a", "background": True}, "background"),
        (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, r"tools\[0\].*web_search"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": IMAGE}, r"input\[0\].content\[0\].*image"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "name"),
        (MESSAGES, {"messages": IMAGE}, r"messages\[0\].content\[0\].*image"),
        (
            MESSAGES,
            {"messages": [*HELLO, {"role": "assistant", "content": "<think>Hm"}]},
            "within its reasoning",
        ),
        (MESSAGES, {"messages": []}, "at least one"),
        (MESSAGES, {"messages": HELLO, "container": "a"}, "container"),
        (MESSAGES, {"messages": HELLO, "tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2"),
        (MESSAGES, {"messages": [{"role": "user", "content": "a" * 300_000}]}, "prompt is too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_applied_is_named(served, path, body, cause):
    status, text = send(served[1], path, body | {"stream": True})
    assert (status, bool(re.search(cause, json.loads(text)["error"]["message"]))) == (400, True), text


def test_anthropics_key_errors_and_models(caller):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        anthropics(caller, "wrong").messages.count_tokens(model="small", messages=HELLO)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    (model,) = anthropics(caller).models.list()
    long = [{"role": "user", "content": "a" * 2 * model.max_input_tokens}]
    assert (
        anthropics(caller).messages.count_tokens(model=model.id, messages=long).input_tokens
        > model.max_input_tokens
    )


def test_what_a_client_sends_back_keeps_results_beside_their_calls():
    turns = Turns()
    turns.call("a", "get_weather", "{}")
    turns.say("assistant", "One moment.")
    turns.result("a", "Rain")
    assert [(each["role"], each["content"]) for each in turns.messages] == [
        ("assistant", "One moment."),
        ("tool", "Rain"),
    ]


def test_a_call_that_broke_off_may_come_back(served):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Ber'}}
    tokens = answer(
        served[1], "/tokenize", {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}
    )
    assert "Ber" in answer(served[1], "/detokenize", {"tokens": tokens["tokens"]})["prompt"]


def test_a_count_is_what_the_message_takes(served):
    body = {"messages": HELLO * 2, "tools": [ANTHROPICS_TOOL], "cache_salt": "new", "max_tokens": 0}
    body["output_config"] = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    message = answer(served[1], MESSAGES, body)
    joined = body | {"messages": [{"role": "user", "content": "Hello\nHello"}]}
    assert (message["content"], message["usage"]["output_tokens"]) == ([], 0)
    assert (
        answer(served[1], f"{MESSAGES}/count_tokens", joined)["input_tokens"]
        == message["usage"]["input_tokens"]
    )
