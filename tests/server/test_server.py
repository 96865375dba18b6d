"""`intelgemm serve`, on the loopback address. OpenAI's own types check the form of its replies."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import networks
import openai
import pytest
import talkers
from helpers import command
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from plain_http import CHAT, ENDLESS, TEXT, events, metric, patched, send, start
from talkers import END, HELLO

import intelgemm as ig
from intelgemm._cli import main


def test_a_chat_streamed_or_not(served, folder):
    options = {"temperature": 1, "seed": 4, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    body = options | {"model": "small", "messages": HELLO, "n": 2, "user": "ann", "stop": None}
    whole = ChatCompletion.model_validate_json(send(served[1], CHAT, body)[1], strict=True)
    wanted, (first, second) = ig.LLM(folder).generate(HELLO, **options), whole.choices
    assert first.message.content == wanted.text != second.message.content
    assert [each.logprob for each in first.logprobs.content] == [each.logprob for each in wanted.logprobs]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (wanted.prompt_tokens, 24)

    text = send(served[1], CHAT, body | {"stream": True, "stream_options": {"include_usage": True}})[1]
    *chunks, last = (ChatCompletionChunk.model_validate_json(each, strict=True) for each in events(text))
    parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(each.delta.content or "" for each in parts) == second.message.content
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == wanted.prompt_tokens - 1


def test_text_completions(served, folder):
    body = {"prompt": ["ab", list(b"cd")], "logprobs": 1, "echo": False}
    reply, llm = Completion.model_validate_json(send(served[1], TEXT, body)[1], strict=True), ig.LLM(folder)
    assert [each.text for each in reply.choices] == [
        llm.generate(each, max_tokens=16).text for each in ("ab", "cd")
    ]
    chunks = events(send(served[1], TEXT, {"prompt": "ab", "stream": True})[1])
    assert "".join(json.loads(each)["choices"][0]["text"] for each in chunks) == reply.choices[0].text


def test_a_streamed_tool_call(served):
    client = openai.OpenAI(base_url=f"{served[1]}/v1", api_key="secret")
    tool = {"type": "function", "function": {"name": "ring"}}
    with client.chat.completions.stream(
        model="small", messages=HELLO, tools=[tool], tool_choice="required"
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("ring", "{}")


BAD = [
    (CHAT, b"{", 400, "not valid JSON"),
    (CHAT, b'"\xff"', 400, "not valid JSON"),
    (CHAT, b"[" * 100_000, 400, "nested|JSON"),
    (CHAT, {}, 400, "messages"),
    (CHAT, {"messages": [1]}, 400, "messages"),
    (CHAT, {"messages": HELLO, "model": "large"}, 404, "small"),
    (CHAT, {"messages": HELLO, "temperature": "hot"}, 400, "temperature"),
    (CHAT, {"messages": HELLO, "n": 1000}, 400, "n must"),
    (CHAT, {"messages": HELLO, "web_search_options": {}}, 400, "web_search_options"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format"),
    (CHAT, {"messages": HELLO, "echo": True}, 400, "echo"),
    (CHAT, {"messages": HELLO, "repeat_penalty": 1.1}, 400, "repeat_penalty"),
    (CHAT, {"messages": HELLO, "add_generation_prompt": False}, 400, "continue_final_message"),
    (CHAT, {"messages": HELLO, "max_tokens": 3, "min_tokens": 4}, 400, "min_tokens"),
    (TEXT, {"prompt": HELLO}, 400, "prompt must"),
    (TEXT, {"prompt": [1] * 300_000}, 400, "maximum context length is 262144 tokens"),
    ("/v1/embeddings", {}, 404, "nor are embeddings.*/v1/responses"),
]


@pytest.mark.parametrize(("path", "body", "status", "cause"), BAD, ids=lambda value: str(value)[:20])
def test_a_bad_request_is_named(served, path, body, status, cause):
    got, text = send(served[1], path, body)
    assert (got, bool(re.search(cause, json.loads(text)["error"]["message"]))) == (status, True)


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"temperature": 3}, "temperature", None),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options", None),
        ({"messages": None}, "messages", None),
        ({"audio": {}}, "audio", "unsupported_parameter"),
        ({"model": "large"}, "model", "model_not_found"),
    ],
    ids=str,
)
def test_an_error_has_its_field_as_param(served, fields, param, code):
    error = json.loads(send(served[1], CHAT, {"messages": HELLO} | fields)[1])["error"]
    assert (error["param"], error["code"]) == (param, code)


def test_the_key_and_the_size_of_a_body(served):
    paths = "/v1/models", "/metrics", "/health"
    assert [send(served[1], path, Authorization="Bearer sécret")[0] for path in paths] == [401, 401, 200]
    assert send(served[1], CHAT, {"messages": HELLO}, Authorization="")[0] == 401
    assert send(served[1], CHAT, b"", **{"Content-Length": "9000000"})[0] == 413


@pytest.mark.parametrize("streams", [True, False])
def test_a_client_that_leaves_costs_no_more(served, streams):
    before = metric(served[1], "intelgemm_running")
    connection = start(served[1], CHAT, ENDLESS | {"stream": streams})
    while metric(served[1], "intelgemm_running") <= before:
        before = 0
    connection.close()
    assert any(metric(served[1], "intelgemm_running") == 0 for _ in range(1000))


def test_a_full_server(folder):
    with talkers.serving(folder, "--max-requests", 1) as (_, address):
        reply = start(address, CHAT, ENDLESS).getresponse()
        assert (reply.status, send(address, CHAT, {"messages": HELLO})[0]) == (200, 503)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example:80"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Host": "LOCALHOST:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
    ],
    ids=str,
)
def test_another_site_is_refused(served, headers, status):
    for path, body in [("/v1/models", None), (TEXT, {"prompt": "a", "max_tokens": 1})]:
        assert send(served[1], path, body, **headers)[0] == status


def cached(address, fields, **headers):
    body = {"prompt": "A private letter. " * 5, "max_tokens": 1} | fields
    return json.loads(send(address, TEXT, body, **headers)[1])["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.mark.parametrize("name", ["cache_salt", "prompt_cache_key", "user", "safety_identifier"])
def test_prefixes_stay_within_what_a_request_names(served, name):
    assert [cached(served[1], {name: value}) for value in "aba"] == [0, 0, 89]


def test_flags_allow_a_site_and_keys_keep_their_prefixes_apart(folder):
    flags = (
        "--allow-host",
        "llm.example",
        "--allow-origin",
        "https://site.example/",
        "--api-key",
        "a",
        "--api-key",
        "b",
    )
    with talkers.serving(folder, *flags) as (_, address):
        assert [cached(address, {}, Authorization=f"Bearer {key}") for key in "aba"] == [0, 0, 89]
        headers = {"Authorization": "Bearer a", "Host": "llm.example:443", "Origin": "https://site.example"}
        reply = start(address, "/v1/models", **headers).getresponse()
        assert reply.getheader("Access-Control-Allow-Origin") == "https://site.example"
        assert json.load(reply)["data"][0]["id"] == folder.name  # and not its path
        wrong = send(address, TEXT, {"prompt": "a", "model": "other"}, Authorization="Bearer a")
        assert (wrong[0], str(folder.parent) in wrong[1]) == (404, False)
        assert send(address, TEXT, {"prompt": "a", "model": str(folder)}, Authorization="Bearer a")[0] == 200


def test_other_machines_need_a_key(monkeypatch, capsys):
    """A stand-in for the socket says that it is open to the network."""
    bound = MagicMock(
        **{"__enter__.return_value.getsockname.return_value": ("0.0.0.0", 1), "__exit__.return_value": False}
    )
    monkeypatch.setattr("intelgemm._cli.serve._bound", lambda host, port: bound)
    monkeypatch.setattr("intelgemm._server.listening.listening", lambda app, bound: nullcontext())
    monkeypatch.delenv("INTELGEMM_API_KEY", raising=False)
    for flags, cause in [
        ([], "--no-api-key"),
        (["--no-api-key"], "does not exist"),
        (["--api-key=k"], "does not exist"),
    ]:
        with ThreadPoolExecutor(1) as pool:  # on which the command leaves the signals alone
            status = pool.submit(main, ["serve", "/no/model", "--host", "0.0.0.0", *flags]).result()
        assert (status, cause in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("link", ["plain", "allOf", "items", "loop"])
def test_the_deepest_schema_is_answered_and_a_deeper_one_refused(served, link):
    def status(count):
        def linked(at):
            reference = {"$ref": f"#/$defs/{at + 1}"}
            inner = {"type": "array", "items": reference}
            return {"plain": reference, "allOf": {"allOf": [reference]}}.get(link, inner)

        last = {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/0"}]} if link == "loop" else {"type": "integer"}
        schema = {
            "$ref": "#/$defs/0",
            "$defs": {str(at): linked(at) for at in range(count)} | {str(count): last},
        }
        wanted = {"type": "json_schema", "json_schema": {"name": "chain", "schema": schema}}
        code, text = send(served[1], CHAT, {"messages": HELLO, "max_tokens": 4, "response_format": wanted})
        return code, "limit is 256 levels" in text

    assert [status(count) for count in (250 if link == "plain" else 125, 2000)] == [(200, False), (400, True)]


MANY_SCORES = ENDLESS | {"n": 16, "top_logprobs": 20}


def test_a_client_that_stops_reading_loses_its_place(folder):
    with talkers.serving(folder, "--max-requests", 1, before=patched(SENDING_SECONDS=1)) as (_, address):
        asleep = start(address, CHAT, MANY_SCORES | {"max_tokens": 400})
        asleep.sock.recv(1, socket.MSG_PEEK)
        statuses = (
            time.sleep(0.1) or send(address, TEXT, {"prompt": "a", "max_tokens": 1})[0] for _ in range(500)
        )
        assert 200 in statuses


def test_a_reply_that_outgrows_the_memory_for_replies_is_ended(folder):
    with talkers.serving(folder, before=patched(MAX_HELD_BYTES=4 << 20)) as (_, address):
        status, text = send(address, CHAT, MANY_SCORES | {"stream": False})
        assert (status, "may take 4 MB" in text) == (503, True)
        assert send(address, CHAT, MANY_SCORES | {"stream": False, "max_tokens": 3})[0] == 200


@pytest.mark.thorough
def test_clients_that_do_not_read_cannot_outgrow_that_memory(folder):
    with talkers.serving(folder, before=patched(MAX_HELD_BYTES=4 << 20)) as (_, address):
        asleep = [start(address, CHAT, MANY_SCORES) for _ in range(3)]
        for connection in asleep:
            connection.sock.recv(1, socket.MSG_PEEK)
        assert any(time.sleep(0.1) or metric(address, "intelgemm_running") == 0 for _ in range(400))


def test_a_port_in_use_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", "no/model", "--port", taken.getsockname()[1])
    assert (done.returncode, "cannot listen" in done.stderr) == (2, True)


@pytest.mark.parametrize("config", [talkers.CONFIG, networks.HYBRID], ids=["keys", "recurrent"])
@pytest.mark.thorough
def test_a_soak(config, tmp_path):
    """Its caches hold about three answers. A fifth of the requests are malformed, oversized or abandoned."""
    count = 2000 if config is talkers.CONFIG else 400
    folder = talkers.write(
        tmp_path, config | {"vocab_size": 288, "eos_token_id": END, "max_position_embeddings": 5000}
    )
    llm = ig.LLM(folder)
    bytes_for = llm._service.worker.engine.bytes_for
    tight = max(3.5 * bytes_for(130), bytes_for(512)) / 1e9  # the second is for a prompt with tools
    kinds = [
        {"temperature": 1, "top_logprobs": 2},
        {"draft": 3, "stop": "e"},
        {"temperature": 1, "presence_penalty": 1, "repetition_penalty": 1.2, "cache_salt": "salt"},
        {"temperature": 1, "tools": [talkers.tool(n={"type": "boolean"})], "tool_choice": "required"},
    ]

    def options(index):
        text = "Shared words. " * (index % 6) + f"Text {index % 333}"
        kind = kinds[3 if index % 28 == 3 else index % 3]
        return {
            "messages": [{"role": "user", "content": text}],
            "seed": index % 7,
            "max_tokens": 4 + index % 23,
        } | kind

    def alone(index):
        given = options(index) | {"cache_salt": f"alone {index}"}
        answer = llm.generate(given.pop("messages"), **given)
        return answer.text, answer.finish_reason, [each.logprob for each in answer.logprobs or ()]

    def served(index):
        if index % 5:
            (choice,) = json.loads(send(address, CHAT, options(index))[1])["choices"]
            scores = [each["logprob"] for each in (choice["logprobs"] or {"content": []})["content"]]
            return choice["message"]["content"] or "", choice["finish_reason"], scores
        if index % 3 == 0:
            start(address, CHAT, ENDLESS | {"stream": bool(index % 2)}).close()
        elif index % 3 == 1:
            assert send(address, CHAT, b"", **{"Content-Length": "9000000"})[0] == 413
        else:
            assert send(address, *BAD[index // 15 % len(BAD)][:2])[0] in (400, 404)
        return None

    answers, megabytes = [], []
    with (
        talkers.serving(folder, "--name", "small", "--cache-gb", tight) as (server, address),
        ThreadPoolExecutor(8) as pool,
    ):
        for half in (range(count // 2), range(count // 2, count)):
            answers += pool.map(served, half)
            megabytes.append(int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) / 256)
    assert answers == [alone(index) if index % 5 else None for index in range(count)]
    assert megabytes[1] < megabytes[0] + 30
