"""Decides which jobs run, and whose prompt is prefilled next. It has no thread, no clock and no model.

Nobody starves, because age wins in the end:

- A job that waits for room is overtaken only while an older job still runs.
- When the caches outgrow their limit, the youngest job is set aside. It later goes on with the same tokens.
- Every other step prefills the oldest prompt first. The steps between take the shortest first.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, Protocol, TypeVar

MAX_RUNNING = 64


class Schedulable(Protocol):
    @property
    def group(self) -> Hashable:
        """Among those that wait, the groups with the fewest running jobs go first."""

    @property
    def length(self) -> int:
        """The most tokens that its cache has after its next step."""

    @property
    def uncached(self) -> int:
        """The tokens that its cache lacks."""


JobT = TypeVar("JobT", bound=Schedulable)


class Scheduler(Generic[JobT]):
    """The running jobs' caches never take more than `limit` bytes. Each job must fit that alone."""

    def __init__(self, limit: int, bytes_for: Callable[[int], int], max_running: int = MAX_RUNNING) -> None:
        self.waiting: list[JobT] = []
        self.running: list[JobT] = []
        self.free_bytes = limit
        self._limit = limit
        self._bytes_for = bytes_for
        self._max_running = max_running
        self._arrival: dict[JobT, int] = {}
        self._arrivals = count()
        self._prefills_oldest_first = False

    def add(self, job: JobT) -> None:
        self._arrival[job] = next(self._arrivals)
        self.waiting.append(job)

    def remove(self, job: JobT) -> None:
        if job in self.running:
            self.running.remove(job)
        else:
            self.waiting.remove(job)
        del self._arrival[job]

    def schedule(self) -> list[JobT]:
        """Updates `running` for the next step. Returns the jobs that it has set aside."""
        self.free_bytes = self._limit - sum(self._bytes_for(job.length) for job in self.running)
        set_aside = []
        while self.free_bytes < 0:
            youngest = max(self.running, key=self._arrival.__getitem__)
            self.running.remove(youngest)
            self.waiting.append(youngest)
            self.free_bytes += self._bytes_for(youngest.length)
            set_aside.append(youngest)
        while self.waiting and len(self.running) < self._max_running:
            job = self._next_to_start()
            if job is None:
                break
            self.waiting.remove(job)
            self.running.append(job)
            self.free_bytes -= self._bytes_for(job.length)
        return set_aside

    def _next_to_start(self) -> JobT | None:
        oldest_running = min(map(self._arrival.__getitem__, self.running), default=-1)
        oldest_waiting = min(self.waiting, key=self._arrival.__getitem__)
        if self._arrival[oldest_waiting] < oldest_running:
            candidates = [oldest_waiting]
        else:
            running_in_group = Counter(job.group for job in self.running)
            candidates = sorted(
                self.waiting, key=lambda job: (running_in_group[job.group], self._arrival[job])
            )
        return next((job for job in candidates if self._bytes_for(job.length) <= self.free_bytes), None)

    def prefill_order(self, jobs: list[JobT]) -> list[JobT]:
        """Sorts the running jobs that have a prompt to prefill. Call it once a step."""
        self._prefills_oldest_first = not self._prefills_oldest_first
        if self._prefills_oldest_first:
            return sorted(jobs, key=self._arrival.__getitem__)
        return sorted(jobs, key=lambda job: (job.uncached, self._arrival[job]))
