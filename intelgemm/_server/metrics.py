"""What /metrics tells Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from intelgemm._engine.requests import Usage
from intelgemm._engine.worker import Worker


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        shared: dict[str, Any] = {"namespace": "intelgemm", "registry": self.registry}
        self.replies = Counter("requests", "Requests for completions", ["status"], **shared)
        self._tokens = Counter("tokens", "Tokens; cached ones count as prompt too", ["kind"], **shared)
        buckets = [0.01 * 3**power for power in range(10)]
        self._waits = Histogram("first_token_seconds", "Until a first token", buckets=buckets, **shared)
        running = Gauge("running", "Answers in the running step", **shared)
        running.set_function(lambda: worker.load().running)
        waiting = Gauge("waiting", "Answers that wait for a place", **shared)
        waiting.set_function(lambda: worker.load().waiting)
        kept = Gauge("kept_cache_bytes", "Of past answers", **shared)
        kept.set_function(lambda: worker.load().kept_bytes)

    def count(self, usage: Usage) -> None:
        if usage.answer_tokens:
            self._tokens.labels("prompt").inc(usage.prompt_tokens)
            self._tokens.labels("cached").inc(usage.cached_tokens)
            self._tokens.labels("completion").inc(usage.answer_tokens)
            self._waits.observe(usage.first_token_seconds)
