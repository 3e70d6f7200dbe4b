"""Prometheus metrics, under TEI's names so that its dashboards carry on."""

from __future__ import annotations

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector

from graphrt.tasks.runner import Inputs

_SECONDS = [1e-4 * 2**n for n in range(21)]
_COUNTS = [2**n for n in range(15)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: list[float] | list[int]) -> Histogram:
            return Histogram(f"te_{name}", about, buckets=buckets, registry=registry)

        # Gauges, as this library would add "_total" to a counter's name.
        self.count = Gauge("te_request_count", "Requests to compute", registry=registry)
        self.success = Gauge("te_request_success", "Those that were answered", registry=registry)
        self.failure = Gauge("te_request_failure", "Others, by status", ["err"], registry=registry)
        self.queue_size = Gauge("te_queue_size", "Inputs in progress", registry=registry)
        self.duration = histogram("request_duration", "Seconds for a request", _SECONDS)
        self.queued = histogram("request_queue_duration", "Seconds to its first batch", _SECONDS)
        self.tokenization = histogram("request_tokenization_duration", "For a batch", _SECONDS)
        self.inference = histogram("request_inference_duration", "For a batch", _SECONDS)
        self.input_length = histogram("request_input_length", "Tokens in a sequence", _COUNTS)
        self.batch_size = histogram("batch_next_size", "Sequences in a batch", _COUNTS)
        self.batch_tokens = histogram("batch_next_tokens", "Tokens in a batch", _COUNTS)

    def batch(self, sequences: Sequence[Inputs], seconds: float) -> None:
        lengths = [len(each["ids"]) for each in sequences]
        self.inference.observe(seconds)
        self.batch_size.observe(len(lengths))
        self.batch_tokens.observe(sum(lengths))
        for length in lengths:
            self.input_length.observe(length)

    def request(self, status: int, seconds: float) -> None:
        self.count.inc()
        if status == 200:
            self.success.inc()
            self.duration.observe(seconds)
        else:
            self.failure.labels(status).inc()
