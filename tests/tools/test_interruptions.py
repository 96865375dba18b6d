"""A command that gets a signal at any moment leaves no process, and no part of a file or folder."""

import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import get_native_id

import pytest
from helpers import interrupted_runs

from intelgemm._base import files, signals
from intelgemm._bench import rival
from intelgemm._files.writing import NewFolder


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def number(request):
    """A signal that raises KeyboardInterrupt, as it does in a command."""
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    assert signal.signal(request.param, before) is signal.default_int_handler


def test_a_deferred_signal_comes_after_the_block(number):
    steps = []
    with suppress(KeyboardInterrupt):
        with signals.deferred():
            signal.raise_signal(number)
            steps.append("the rest")
        steps.append("too far")
    assert steps == ["the rest"]


def test_no_rival_is_left(number):
    children = Path(f"/proc/self/task/{get_native_id()}/children")
    others = set(children.read_text().split())
    answering = ["sh", "-c", "while read request; do echo microseconds 1; done"]

    def race(start, stop):
        start()
        with rival.process("them", answering, os.environ) as turn:
            turn("")
            stop()

    for _ in interrupted_runs(race, partial(signal.raise_signal, number)):
        assert set(children.read_text().split()) <= others


def test_no_trial_file_is_left(tmp_path, number):
    def check(start, stop):
        start()
        files.require_writable(tmp_path / "report.html")
        stop()

    for _ in interrupted_runs(check, partial(signal.raise_signal, number)):
        assert list(tmp_path.iterdir()) == []


def test_a_folder_that_was_there_is_filled_whole_or_not_at_all(tmp_path, number):
    names = ["config.json", "model.safetensors"]

    def fill(start, stop):
        with NewFolder(tmp_path).filling() as hidden:
            for name in names:
                (hidden / name).touch()
            start()
        stop()

    for _ in interrupted_runs(fill, partial(signal.raise_signal, number)):
        found = sorted(tmp_path.iterdir())
        assert [path.name for path in found] in ([], names)
        for path in found:
            path.unlink()
