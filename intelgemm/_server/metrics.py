"""What /metrics tells Prometheus."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from intelgemm._engine.requests import Usage
from intelgemm._engine.worker import Worker
from intelgemm._text.replies import Listener, Piece

_WAITS = [0.01 * 3**power for power in range(10)]
_GAPS = [0.001 * 2**power for power in range(14)]


class _EngineCollector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        load = self._worker.load()
        engine = self._worker.engine
        bandwidth = engine.decode_bytes / engine.decode_seconds if engine.decode_seconds else 0
        gauges = [
            ("running", "Answers in the running step", load.running),
            ("waiting", "Answers that wait for a place", load.waiting),
            ("running_cache_bytes", "Set aside for running answers", load.running_bytes),
            ("kept_cache_bytes", "Of past answers", load.kept_bytes),
            ("cache_limit_bytes", "For both together", engine.limit),
            ("bandwidth_bytes_per_second", "Of weights in decode, since the start", bandwidth),
        ]
        counters = [
            (
                "decode_bytes",
                "Of weights; each row is taken to choose experts at random",
                engine.decode_bytes,
            ),
            ("decode_seconds", "In passes without a prompt", engine.decode_seconds),
        ]
        yield from (GaugeMetricFamily(f"intelgemm_{name}", about, value) for name, about, value in gauges)
        yield from (CounterMetricFamily(f"intelgemm_{name}", about, value) for name, about, value in counters)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        shared: dict[str, Any] = {"namespace": "intelgemm", "registry": self.registry}
        self.replies = Counter("requests", "Requests with a body", ["status"], **shared)
        self._tokens = Counter("tokens", "Tokens; cached ones count as prompt too", ["kind"], **shared)
        self._checked = Counter("draft_tokens", "Guesses that were checked", **shared)
        self._kept = Counter("kept_draft_tokens", "Guesses that were right", **shared)
        self._queue = Histogram("queue_seconds", "Until a prompt's turn", buckets=_WAITS, **shared)
        self._waits = Histogram("first_token_seconds", "Until a first token", buckets=_WAITS, **shared)
        self._gaps = Histogram("between_tokens_seconds", "Of one answer", buckets=_GAPS, **shared)

    def watch(self, worker: Worker) -> None:
        self.registry.register(_EngineCollector(worker))

    def timing(self, listener: Listener) -> Listener:
        """The same listener, which also notes the time between its tokens."""
        last = 0.0

        def listen(piece: Piece | Exception) -> None:
            nonlocal last
            listener(piece)
            if isinstance(piece, Piece) and piece.token is not None:
                now = perf_counter()
                if last:
                    self._gaps.observe(now - last)
                last = now

        return listen

    def count(self, usage: Usage) -> None:
        self._queue.observe(usage.queue_seconds)
        if usage.passes:
            self._tokens.labels("prompt").inc(usage.prompt_tokens)
            self._tokens.labels("cached").inc(usage.cached_tokens)
            self._tokens.labels("completion").inc(usage.answer_tokens)
            self._checked.inc(usage.guesses)
            self._kept.inc(usage.kept_guesses)
            self._waits.observe(usage.first_token_seconds)
