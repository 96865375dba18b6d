"""`intelgemm serve`, on the loopback address. OpenAI's own types check the form of its replies."""

import http.client
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import talkers
from helpers import command
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from talkers import END, HELLO

import intelgemm as ig

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"messages": HELLO, "logit_bias": {END: -100}, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return talkers.write(
        tmp_path_factory.mktemp("model"), talkers.CONFIG | {"max_position_embeddings": 1 << 18}
    )


@pytest.fixture(scope="module")
def served(folder):
    with talkers.serving(folder, "--name", "small", INTELGEMM_API_KEY="secret") as both:
        yield both


def start(address, path, body=None, **headers):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {"Authorization": "Bearer secret"} | headers
    )
    return connection


def send(*arguments, **headers):
    connection = start(*arguments, **headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    connection.close()
    return reply.status, text


def events(text):
    *chunks, last = re.findall(r"^data: (.*)\n\n", text, re.MULTILINE)
    assert last == "[DONE]"
    return chunks


def metric(address, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", send(address, "/metrics")[1], re.MULTILINE)[1])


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
    own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == 1]
    assert "".join(each.delta.content or "" for each in own) == second.message.content
    assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")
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
    (TEXT, {"prompt": "a", "echo": True}, 400, "echo"),
    (TEXT, {"prompt": HELLO}, 400, "prompt must"),
    (TEXT, {"prompt": [1] * 300_000}, 400, "context"),
    ("/v1/embeddings", {}, 404, "Not Found"),
]


@pytest.mark.parametrize(("path", "body", "status", "cause"), BAD, ids=lambda value: str(value)[:20])
def test_a_bad_request_is_named(served, path, body, status, cause):
    got, text = send(served[1], path, body)
    assert (got, bool(re.search(cause, json.loads(text)["error"]["message"]))) == (status, True)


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


def test_a_full_server_and_sigterm(folder):
    with talkers.serving(folder, "--max-requests", 1) as (server, address):
        reply = start(address, CHAT, ENDLESS).getresponse()
        assert send(address, CHAT, {"messages": HELLO})[0] == 503
        server.terminate()
        assert b"shutting down" in reply.read()[-300:]
        assert (server.wait(60), server.stderr.read()) == (0, "")


def test_a_port_in_use_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("serve", "no/model", "--port", taken.getsockname()[1])
    assert (done.returncode, "cannot listen" in done.stderr) == (2, True)


def test_a_soak(served, folder):
    """A fifth of the requests are malformed, oversized or abandoned."""
    (server, address), llm = served, ig.LLM(folder)

    def options(index):
        return {"prompt": f"Text {index % 333} " * 4, "seed": index % 7, "temperature": 1, "max_tokens": 6}

    def one(index):
        if index % 5:
            return json.loads(send(address, TEXT, options(index))[1])["choices"][0]["text"]
        if index % 3 == 0:
            start(address, CHAT, ENDLESS | {"stream": bool(index % 2)}).close()
        elif index % 3 == 1:
            assert send(address, CHAT, b"", **{"Content-Length": "9000000"})[0] == 413
        else:
            assert send(address, *BAD[index // 15 % len(BAD)][:2])[0] in (400, 404)
        return None

    texts, megabytes = [], []
    with ThreadPoolExecutor(8) as pool:
        for half in (range(1000), range(1000, 2000)):
            texts += pool.map(one, half)
            megabytes.append(int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) / 256)
    assert texts == [llm.generate(**options(index)).text if index % 5 else None for index in range(2000)]
    assert megabytes[1] < megabytes[0] + 30
