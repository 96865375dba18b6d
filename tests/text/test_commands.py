"""`generate` and `chat` on pipes and on a terminal."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

import pytest
import talkers
from helpers import environment

from intelgemm._base.typed_files import text_of

# A prompt has a token for each byte of the messages.
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
STARTS_EDITING = b"\x1b[?2004h"  # turns bracketed paste on
LEFT = b"\x1b[D"
UP = b"\x1b[A"
HOME = b"\x1b[H"
BACKSPACE = b"\x7f"
CTRL_C = b"\x03"
CTRL_D = b"\x04"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talkers.reciting(tmp_path_factory.mktemp("model"), list(b"ok"), template=ECHO)


def line_of(*arguments):
    return [sys.executable, "-m", "intelgemm", *map(str, arguments)]


def piped(*arguments, data=b""):
    return subprocess.run(
        line_of(*arguments), env=environment(), input=data, capture_output=True, timeout=120
    )


def prompts(log):
    return [int(count) for count in re.findall(rb"Prompt: (\d+)", log)]


class Terminal:
    def __init__(self, child, port):
        self.child = child
        self.screen = b""
        self._port = port
        self._seen = 0

    def wait_for(self, text):
        deadline = time.monotonic() + 120
        while text not in self.screen[self._seen :]:
            assert time.monotonic() < deadline, self.screen
            if select.select([self._port], [], [], 0.1)[0]:
                self.screen += os.read(self._port, 1 << 16)
            elif self.child.poll() is not None:
                deadline = min(deadline, time.monotonic() + 1)
        self._seen = self.screen.index(text, self._seen) + len(text)

    def type(self, keys):
        self.wait_for(STARTS_EDITING)
        os.write(self._port, keys)

    def echoes(self):
        return bool(termios.tcgetattr(self._port)[3] & termios.ECHO)


@contextmanager
def terminal(*arguments, stdout=None, **variables):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        line_of(*arguments),
        env=environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1", **variables),  # we report no cursor position
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
    ) as child:
        try:
            yield Terminal(child, ours)
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)


def test_flags_may_stand_anywhere(model):
    done = piped("--seed", 1, "generate", model, "--raw", "Hallé", "--threads", 1)
    assert (done.stdout, prompts(done.stderr), done.stderr.count(b"\n")) == (b"ok\n", [6], 1)


def test_a_text_after_two_dashes_may_look_like_a_flag(model):
    assert prompts(piped("generate", "--", model, "--raw").stderr) == [5]


@pytest.mark.parametrize(
    ("text", "encoding", "wanted"),
    [(["-"], "utf-8-sig", "Grüße\n"), ([], "utf-16", "Grüße\n"), (["Why?"], "utf-8", "Grüße\n\nWhy?")],
)
@pytest.mark.thorough
def test_piped_text(model, text, encoding, wanted):
    done = piped("generate", model, *text, data="Grüße\r\n".encode(encoding))
    assert prompts(done.stderr) == [len(wanted.encode())]


def test_endless_input_is_refused(model):
    with open("/dev/zero", "rb") as zeros:
        done = subprocess.run(line_of("generate", model, "-"), stdin=zeros, capture_output=True, timeout=120)
    assert (done.returncode, b"context" in done.stderr) == (2, True)


@pytest.mark.parametrize("text", ["tea,€3\ncake,€5", "✓ build\n✗ lint", "20 °C", "é", "日本"])
def test_valid_utf8_is_read_as_utf8(text):
    assert text_of(text.encode(), 1 << 20) == text


@pytest.mark.parametrize(
    "data", [b"\x81\xff\x8d", b"\xef\xbb\xbfa\xe9", "text".encode("utf-16-le"), b"\xff\xfea\x00\x00\xd8"]
)
def test_what_is_in_no_known_encoding_is_refused(data):
    with pytest.raises(ValueError, match="not text in UTF-8"):
        text_of(data, 1 << 20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_text(encoding):
    assert text_of("".encode(encoding), 1 << 20) == ""


@pytest.mark.thorough
def test_a_slow_pipe_is_waited_for(model):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line_of("generate", model, "Why?"), env=environment(), **streams) as child:
        assert b"Waiting for standard input" in child.stderr.readline()
        assert prompts(child.communicate(b"abc")[1]) == [len("abc\n\nWhy?")]


def test_a_full_context_drops_the_oldest_turns_on_a_terminal_and_clear_drops_all(model):
    with terminal("chat", model, "--context", 100) as chat:
        for line in [letter * 30 for letter in "abc"] + ["/help", "/clear", "d" * 30]:
            chat.type(f"{line}\r".encode())
        chat.type(CTRL_D)
        assert (chat.child.wait(60), chat.screen.count(b"is full")) == (0, 1)
        assert prompts(chat.screen) == [30, 30, 62, 30]


def test_a_piped_chat_ends_when_the_context_is_full(model):
    done = piped("chat", model, "--context", 100, data=b"\n".join([b"a" * 40] * 3))
    assert (done.returncode, done.stdout.split(), b"100 tokens" in done.stderr) == (2, [b"ok"] * 2, True)


def test_a_chat_template_from_a_file(model, tmp_path):
    (tmp_path / "mine.jinja").write_text(f"é{ECHO}", encoding="utf-16")
    assert prompts(piped("generate", model, "abc", "--chat-template", tmp_path / "mine.jinja").stderr) == [5]


@pytest.mark.thorough
def test_a_generation_setting_is_refused_until_it_is_dropped(tmp_path):
    model = talkers.reciting(tmp_path, list(b"ok"), num_beams=4)
    assert b"--set num_beams=null" in piped("generate", model, "Hi").stderr
    assert piped("generate", model, "Hi", "--set", "num_beams=null").stdout == b"ok\n"


@pytest.mark.thorough
def test_a_paste_is_one_message_and_a_wrong_byte_spoils_only_its_own(model):
    with terminal("chat", model, LC_ALL="xx_XX.UTF-8") as chat:
        chat.type(b"\x1b[200~one\rtwo\x1b[201~\r")
        chat.type(b"\xff\r")
        chat.type("你好\r".encode())
        chat.type(CTRL_D)
        assert (chat.child.wait(60), prompts(chat.screen), chat.screen.count(b"dropped")) == (0, [7, 6], 1)


def test_a_line_can_be_edited_recalled_and_given_up(model):
    with terminal("chat", model) as chat:
        chat.type(b"abcde" + LEFT + BACKSPACE + b"\r")
        chat.type(b"never sent" + CTRL_C)
        chat.type(b"/clear\r")
        chat.type(UP + UP + HOME + b"fg\r")
        chat.type(CTRL_D)
        assert (chat.child.wait(60), prompts(chat.screen), chat.screen.count(b"dropped")) == (0, [4, 6], 1)


@pytest.mark.thorough
def test_a_file_gets_only_the_answers_of_a_chat_on_a_terminal(model, tmp_path):
    with (tmp_path / "answers").open("wb") as file, terminal("chat", model, stdout=file) as chat:
        chat.type(b"Hi\r")
        chat.type(CTRL_D)
        assert chat.child.wait(60) == 0
    assert (tmp_path / "answers").read_bytes() == b"ok\n"


def test_sigterm_ends_a_chat_and_restores_the_terminal(model):
    with terminal("chat", model) as chat:
        chat.wait_for(STARTS_EDITING)
        chat.child.terminate()
        chat.wait_for(b"interrupted")
        assert (chat.child.wait(60), chat.echoes()) == (130, True)


@pytest.mark.thorough
def test_only_a_pipe_gets_an_answers_control_characters(tmp_path):
    model = talkers.reciting(tmp_path, list(b"\x1b]52;\x07"))
    with terminal("generate", model, "Hi") as shown:
        shown.wait_for(rb"\x1b]52;\x07")
    assert piped("generate", model, "Hi").stdout == b"\x1b]52;\x07\n"


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.thorough
def test_a_files_control_characters_are_spelled_out(tmp_path, is_error):
    odd = {"\x1b[2J": 1}
    model = talkers.write(tmp_path, **odd)
    (model / "config.json").write_text(json.dumps(talkers.CONFIG | (odd if is_error else {})))
    said = piped("generate", model, "Hi", "--max-new-tokens", 1).stderr
    assert (b"\x1b" in said, rb"\x1b[2J" in said) == (False, True)


def test_a_socket_is_read_as_a_pipe_is(model):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"abc")
        ours.shutdown(socket.SHUT_WR)
        done = subprocess.run(
            line_of("generate", model), env=environment(), stdin=theirs, capture_output=True
        )
    assert prompts(done.stderr) == [3]


@pytest.mark.parametrize(
    ("name", "closed", "out"), [("chat", 0, b""), ("generate", 1, b""), ("generate", 2, b"ok\n")]
)
@pytest.mark.thorough
def test_a_closed_stream(model, name, closed, out):
    line = ["sh", "-c", f'"$@" {closed}>&-', "sh", *line_of(name, model)]
    done = subprocess.run(line, env=environment(), input=b"", capture_output=True)
    assert (done.returncode, done.stdout) == (0, out)


def test_a_pipe_gets_no_escape_codes(model):
    done = subprocess.run(
        line_of("generate", model), env=environment(FORCE_COLOR="1"), input=b"a", capture_output=True
    )
    assert (done.stdout, b"\x1b" in done.stderr) == (b"ok\n", False)
    assert b"arguments: --\\x1b[2J" in piped("generate", "--\x1b[2J").stderr


def test_a_missing_template_is_said(tmp_path):
    done = piped("generate", talkers.reciting(tmp_path, list(b"ok"), template=None), "a")
    assert (done.stdout, b"No chat template" in done.stderr) == (b"ok\n", True)
