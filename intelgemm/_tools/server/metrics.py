"""What /metrics tells Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from intelgemm._text.job import Job
from intelgemm._text.scheduler import Scheduler


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "intelgemm", "registry": registry}
        self.replies = Counter("requests", "Requests for completions", ["status"], **own)
        self._tokens = Counter("tokens", "Tokens; cached ones count as prompt too", ["kind"], **own)
        buckets = [0.01 * 3**power for power in range(10)]
        self._waits = Histogram("first_token_seconds", "Until a first token", buckets=buckets, **own)
        Gauge("running", "Answers in the running step", **own).set_function(lambda: len(scheduler.running))
        Gauge("waiting", "Answers that wait for a place", **own).set_function(lambda: len(scheduler.waiting))
        Gauge("kept_cache_bytes", "Of past answers", **own).set_function(lambda: scheduler.prefixes.nbytes)

    def count(self, job: Job) -> None:
        if answered := len(job.answer.tokens):
            self._tokens.labels("prompt").inc(job.answer.prompt_tokens)
            self._tokens.labels("cached").inc(job.answer.cached_tokens)
            self._tokens.labels("completion").inc(answered)
        if len(job.times) > 1:
            self._waits.observe(job.times[1] - job.times[0])
