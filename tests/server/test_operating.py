"""What a server that is left running owes its owner."""

import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import talkers
from helpers import environment
from plain_http import CHAT, ENDLESS, TEXT, answer, metric, patched, send, start
from talkers import HELLO

import intelgemm as ig

SECRET = "swordfish"
# The model's passes wait for a line on standard input.
HELD = """
import sys
from intelgemm._graph.runner import Runner
run = Runner.run
Runner.run = lambda *arguments: sys.stdin.readline() and run(*arguments)
"""


def test_each_request_leaves_a_line_without_its_text(folder):
    said = [{"role": "user", "content": SECRET}]
    requests = [
        (
            CHAT,
            {"messages": said, "max_tokens": 3, "ignore_eos": True},
            "status=200 .* answer_tokens=3 queue_ms=",
        ),
        (CHAT, {"messages": said, "made_up": SECRET}, "status=400 .*made_up"),
        (CHAT, {"messages": [{"role": SECRET}]}, r"messages\[0\].role must be"),
        (CHAT, {"messages": said, "response_format": {"type": SECRET}}, 'field="response_format"'),
        (CHAT, {"messages": said, "chat_template_kwargs": {"think": SECRET}, "model": SECRET}, "status=404"),
        (f"/v1/other%0A%1B?key={SECRET}", {}, r'"POST /v1/other\\n\\u001b" status=404'),
        (CHAT, {"messages": said, f"my {SECRET}": 1}, "does not apply the field"),
        (CHAT, {"messages": [said[0] | {f"my {SECRET}": 1}]}, r"messages\[0\] has"),
        ("/health", None, "status=200"),
    ]
    with talkers.serving(folder) as (server, address):
        for path, body, _ in requests:
            send(address, path, body)
        assert send(address, "/health", Host="site.example")[0] == 403
        server.terminate()
        log = server.stderr.read()
    assert SECRET not in log
    for line, wanted in zip(log.splitlines(), [*(each[2] for each in requests), "status=403"], strict=True):
        assert re.search(wanted, line), line


def test_a_log_that_nobody_reads_holds_nothing_up(folder):
    with talkers.serving(folder) as (server, address):
        assert {send(address, "/" + "x" * 100)[0] for _ in range(400)} == {404}  # which fills a pipe twice
        assert send(address, "/health", Connection="Upgrade", Upgrade="h2c")[0] == 200  # uvicorn warns of it
        server.terminate()
        assert server.wait(60) == 0


def test_health_is_503_while_the_model_loads(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    code = "from intelgemm._cli import main, speaking\nload = speaking.OpenedModel.load\n"
    code += "speaking.OpenedModel.load = lambda *arguments: input() and load(*arguments)\nmain()"
    line = [sys.executable, "-c", code, "serve", str(folder), "--port", str(port)]

    def health():
        with suppress(ConnectionRefusedError):
            return send(f"127.0.0.1:{port}", "/health")[0]

    with subprocess.Popen(line, env=environment(), stdin=subprocess.PIPE) as server:
        try:
            assert next(filter(None, (time.sleep(0.05) or health() for _ in range(1000)))) == 503
            status, text = send(f"127.0.0.1:{port}", CHAT, {"messages": HELLO})
            assert (status, "loading" in text) == (503, True)
            server.stdin.write(b"go\n")
            server.stdin.flush()
            assert any(time.sleep(0.05) or health() == 200 for _ in range(1000))
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [(CHAT, {"messages": HELLO}, b": waiting"), ("/v1/messages", {"messages": HELLO}, b"event: ping")],
)
def test_a_stream_is_kept_alive_before_its_first_token(folder, path, body, sign):
    with talkers.serving(folder, before=HELD + patched(KEEP_ALIVE_SECONDS=0.05)) as (_, address):
        reply = start(address, path, body | {"stream": True}).getresponse()
        assert (reply.status, reply.getheader("X-Accel-Buffering")) == (200, "no")
        assert any(line.startswith(sign) for line in reply)


def test_sigterm_lets_open_answers_end(folder):
    with talkers.serving(folder, before=HELD) as (server, address):
        reply = start(address, CHAT, ENDLESS | {"max_tokens": 3}).getresponse()
        server.terminate()
        assert any(time.sleep(0.05) or send(address, "/health")[0] == 503 for _ in range(400))
        assert send(address, CHAT, {"messages": HELLO})[0] == 503
        print("\n" * 20, file=server.stdin, flush=True)
        assert (reply.read().endswith(b"[DONE]\n\n"), server.wait(60)) == (True, 0)


@pytest.mark.parametrize(("number", "grace"), [(signal.SIGTERM, 0.1), (signal.SIGINT, 1000)])
def test_an_answer_that_outlasts_the_server_gets_an_error(folder, number, grace):
    with talkers.serving(folder, "--grace-seconds", grace) as (server, address):
        reply = start(address, CHAT, ENDLESS).getresponse()
        server.send_signal(number)
        assert b"shutting down" in reply.read()[-300:]
        assert (server.wait(60), "Traceback" in server.stderr.read()) == (0, False)


def test_flags_set_the_defaults_and_metrics_count(folder):
    flags = "--temperature", 1, "--seed", 5, "--max-new-tokens", 7, "--cache-gb", 0.5
    with talkers.serving(folder, *flags) as (_, address):
        for options in ({}, {"temperature": 0}):
            wanted = ig.LLM(folder).generate(
                HELLO, **{"temperature": 1, "seed": 5, "max_tokens": 7} | options
            )
            reply = answer(address, CHAT, {"messages": HELLO} | options)
            assert reply["choices"][0]["message"]["content"] == wanted.text
        assert answer(address, TEXT, {"prompt": "a", "ignore_eos": True})["usage"]["completion_tokens"] == 7
        kept = metric(address, "intelgemm_kept_draft_tokens_total")
        dull = {"prompt": "aaaa", "logit_bias": {ord("a"): 100}, "draft": 3, "max_tokens": 9}
        timings = answer(address, TEXT, dull)["timings"]
        assert metric(address, "intelgemm_kept_draft_tokens_total") - kept == timings["draft_n_accepted"] >= 4
        tokens = metric(address, 'intelgemm_tokens_total{kind="completion"}')
        assert metric(address, "intelgemm_between_tokens_seconds_count") == tokens - 4
        assert metric(address, "intelgemm_queue_seconds_count") == 4
        assert (
            0
            < metric(address, "intelgemm_kept_cache_bytes")
            < metric(address, "intelgemm_cache_limit_bytes")
            == 5e8
        )
        assert metric(address, "intelgemm_bandwidth_bytes_per_second") > 0
