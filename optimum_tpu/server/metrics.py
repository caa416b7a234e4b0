"""Prometheus metrics, under the names that text-generation-inference's dashboards and autoscalers read."""

import re
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from optimum_tpu.engine.engine import Engine, StepReport
from optimum_tpu.server.inflight import Generation

_SECONDS = [round(0.0001 * 1.5**power, 6) for power in range(1, 41)]
_TOKENS = [2**power for power in range(21)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, help: str, buckets: Sequence[float] = _SECONDS, *labels: str) -> Histogram:
            return Histogram(name, help, labels, registry=registry, buckets=buckets)

        self.requests = Counter("tgi_request_count", "Requests for generation", registry=registry)
        self.failures = Counter("tgi_request_failure", "Requests that failed", ["err"], registry=registry)
        self._successes = Counter("tgi_request_success", "Requests that succeeded", registry=registry)
        self._durations = {
            "total": histogram("tgi_request_duration", "Seconds from arrival to the last token"),
            "validation": histogram("tgi_request_validation_duration", "Seconds of tokenizing and checking"),
            "queue": histogram("tgi_request_queue_duration", "Seconds of waiting for the first step"),
            "inference": histogram("tgi_request_inference_duration", "Seconds from the first step to the last"),
            "per_token": histogram("tgi_request_mean_time_per_token_duration", "Seconds of inference per token"),
            "first_token": histogram("optimum_tpu_time_to_first_token_seconds", "From arrival to the first token"),
        }
        self._input = histogram("tgi_request_input_length", "Tokens in a prompt", _TOKENS)
        self._generated = histogram("tgi_request_generated_tokens", "Tokens generated for a sequence", _TOKENS)
        self._allowed = histogram("tgi_request_max_new_tokens", "Tokens that a sequence may generate", _TOKENS)
        steps = [
            histogram(f"tgi_batch_{name}_duration", "Seconds in a step", _SECONDS, "method")
            for name in ("inference", "forward")
        ]
        self._steps = {method: [step.labels(method) for step in steps] for method in ("prefill", "decode")}

    def watch(self, engine: Engine) -> None:
        self._registry.register(_EngineCollector(engine))

    def step(self, report: StepReport) -> None:
        for histogram in self._steps["prefill" if report.tokens > report.sequences else "decode"]:
            histogram.observe(report.seconds)

    def success(self, generation: Generation) -> None:
        self._successes.inc()
        timings = generation.timings
        for name, histogram in self._durations.items():
            histogram.observe(getattr(timings, name))
        for job, generated in zip(generation.jobs, generation.generated_tokens):
            self._input.observe(len(job.request.prompt))
            self._allowed.observe(job.request.max_new_tokens)
            self._generated.observe(generated)

    def render(self) -> bytes:
        """prometheus-client adds `_total` to counters, and a `_created` series to most things. TGI has neither."""
        text = re.sub(rb"(?m)^(# \w+ )?\w+_created\b.*\n", b"", generate_latest(self._registry))
        return re.sub(rb"\b(tgi_\w+)_total\b", rb"\1", text)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats, pages = self._engine.stats(), self._engine.limits.pages
        yield GaugeMetricFamily("tgi_queue_size", "Sequences that wait for a place in the batch", stats.waiting)
        yield GaugeMetricFamily("tgi_batch_current_size", "Sequences in the batch", stats.running)
        yield GaugeMetricFamily("tgi_batch_current_max_tokens", "Tokens the batch may reach", stats.running_max_tokens)
        yield GaugeMetricFamily("optimum_tpu_cache_usage_ratio", "Share of the KV cache held", stats.used_pages / pages)
        yield CounterMetricFamily(
            "optimum_tpu_prefix_hit_tokens", "Prompt tokens found cached", stats.prefix_hit_tokens
        )
        yield CounterMetricFamily("optimum_tpu_preemptions", "Sequences put back for want of cache", stats.preemptions)
        yield CounterMetricFamily("optimum_tpu_compilations", "Programs compiled or loaded", stats.compilations)
