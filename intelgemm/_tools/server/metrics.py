"""What /metrics tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from intelgemm._text.job import Job
from intelgemm._text.scheduler import Scheduler


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.replies = Counter(
            "intelgemm_requests", "Requests for completions", ["status"], registry=registry
        )
        self._tokens = Counter(
            "intelgemm_tokens", "Tokens; cached ones count as prompt too", ["kind"], registry=registry
        )
        buckets = [0.01 * 3**power for power in range(10)]
        self._waits = Histogram(
            "intelgemm_first_token_seconds", "Until a first token", buckets=buckets, registry=registry
        )
        for name, meaning, read in (
            ("running", "Answers in the running step", lambda: len(scheduler.running)),
            ("waiting", "Answers that wait for a place", lambda: len(scheduler.waiting)),
            ("kept_cache_bytes", "The caches of finished answers", lambda: scheduler.prefixes.nbytes),
        ):
            Gauge(f"intelgemm_{name}", meaning, registry=registry).set_function(read)

    def count(self, job: Job) -> None:
        if answered := len(job.answer.tokens):
            counts = {
                "prompt": job.answer.prompt_tokens,
                "cached": job.answer.cached_tokens,
                "completion": answered,
            }
            for kind, count in counts.items():
                self._tokens.labels(kind).inc(count)
        if len(job.times) > 1:
            self._waits.observe(job.times[1] - job.times[0])
