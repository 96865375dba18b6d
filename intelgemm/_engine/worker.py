"""Runs an engine on a thread of its own, which lives only while there are jobs. Any thread may call it."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from intelgemm._base import checks
from intelgemm._engine.engine import Engine, Events
from intelgemm._engine.job import Job
from intelgemm._engine.requests import Event, Failed

Listener = Callable[[Event], None]  # it is called on the worker's thread


class Load(NamedTuple):
    running: int
    waiting: int
    running_bytes: int  # that the running jobs' caches may take
    kept_bytes: int  # for later requests to start from


class Worker:
    def __init__(self, new_engine: Callable[[], Engine]) -> None:
        self._new_engine = new_engine
        self._reset()

    def _reset(self) -> None:
        self.engine = self._new_engine()
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._submitted: dict[Job, Listener] = {}
        self._listeners: dict[Job, Listener] = {}

    def load(self) -> Load:
        scheduler = self.engine.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._submitted),
            running_bytes=sum(self.engine.bytes_for(job.length) for job in scheduler.running.copy()),
            kept_bytes=self.engine.prefixes.nbytes,
        )

    def submit(self, jobs: Mapping[Job, Listener]) -> None:
        """Takes all of them, or raises."""
        if self._process != os.getpid():  # a forked child has neither the thread nor its jobs' callers
            self._reset()
        for job in jobs:
            self.engine.fit(job)
        with self._lock:
            if not self._thread:
                thread = threading.Thread(target=self._work, name="intelgemm engine", daemon=True)
                with checks.starting_threads():
                    thread.start()
                self._thread = thread
            self._submitted.update(jobs)

    def _work(self) -> None:
        while self._take_submitted():
            try:
                self._tell(self.engine.step())
            except Exception as error:  # nobody must be left waiting
                self._tell(self.engine.fail_all(error))
            for job in [job for job in self._listeners if job.is_over]:
                del self._listeners[job]

    def _take_submitted(self) -> bool:
        """Gives the new jobs to the engine. Returns whether this thread has work."""
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C came while it was being started
                return False
            for job in self._submitted:
                self.engine.add(job)
            self._listeners.update(self._submitted)
            self._submitted.clear()
            if self.engine.is_idle:
                self._thread = None
            return self._thread is not None

    def _tell(self, events: Events) -> None:
        for job, event in events:
            listener = self._listeners[job]
            try:
                listener(event)
            except Exception as error:
                job.cancel()
                listener(Failed(error))
