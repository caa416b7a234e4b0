"""Prometheus metrics, under the names that text-generation-inference's dashboards and autoscalers read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.runner import StepReport

_SECOND_BUCKETS = [round(0.0001 * 1.5**power, 6) for power in range(1, 41)]
_TOKEN_BUCKETS = [2**power for power in range(21)]
# prometheus-client adds a `_created` series to most things, and `_total` to counters. TGI has neither.
_CREATED_LINE = re.compile(rb"(?m)^(# \w+ )?\w+_created\b.*\n")
_TGI_COUNTER = re.compile(rb"\b(tgi_\w+)_total\b")


@dataclass(frozen=True)
class Timings:
    """How long a request took, in seconds. The first three phases follow one another."""

    validation: float
    queue: float
    inference: float
    first_token: float  # from arrival
    per_token: float

    @property
    def total(self) -> float:
        return self.validation + self.queue + self.inference


@dataclass(frozen=True)
class Lengths:
    """The lengths of one sequence, in tokens."""

    prompt: int
    max_new_tokens: int
    generated: int


@dataclass(frozen=True)
class Arrived:
    pass


@dataclass(frozen=True)
class Failed:
    kind: str


@dataclass(frozen=True)
class Succeeded:
    timings: Timings
    lengths: list[Lengths]


RequestEvent = Arrived | Failed | Succeeded


class Metrics:
    """The counters and histograms of the whole server."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._registry = registry

        def seconds(name: str, help: str, labels: Sequence[str] = ()) -> Histogram:
            return Histogram(name, help, labels, registry=registry, buckets=_SECOND_BUCKETS)

        def tokens(name: str, help: str) -> Histogram:
            return Histogram(name, help, registry=registry, buckets=_TOKEN_BUCKETS)

        self._requests = Counter("tgi_request_count", "Requests for generation", registry=registry)
        self._failures = Counter("tgi_request_failure", "Requests that failed", ["err"], registry=registry)
        self._successes = Counter("tgi_request_success", "Requests that succeeded", registry=registry)

        self._total = seconds("tgi_request_duration", "Seconds from arrival to the last token")
        self._validation = seconds("tgi_request_validation_duration", "Seconds of tokenizing and checking")
        self._queue = seconds("tgi_request_queue_duration", "Seconds of waiting for the first step")
        self._inference = seconds("tgi_request_inference_duration", "Seconds from the first step to the last")
        self._per_token = seconds("tgi_request_mean_time_per_token_duration", "Seconds of inference per token")
        self._first_token = seconds("optimum_tpu_time_to_first_token_seconds", "From arrival to the first token")

        self._prompt_tokens = tokens("tgi_request_input_length", "Tokens in a prompt")
        self._generated_tokens = tokens("tgi_request_generated_tokens", "Tokens generated for a sequence")
        self._max_new_tokens = tokens("tgi_request_max_new_tokens", "Tokens that a sequence may generate")

        steps = [
            seconds("tgi_batch_inference_duration", "Seconds in a step", ["method"]),
            seconds("tgi_batch_forward_duration", "Seconds in a step", ["method"]),
        ]
        self._prefill_steps = [histogram.labels("prefill") for histogram in steps]
        self._decode_steps = [histogram.labels("decode") for histogram in steps]

    def watch(self, engine: Engine) -> None:
        """Adds the engine's own figures, which are read whenever the metrics are."""
        self._registry.register(_EngineCollector(engine))

    def record(self, event: RequestEvent) -> None:
        match event:
            case Arrived():
                self._requests.inc()
            case Failed(kind):
                self._failures.labels(kind).inc()
            case Succeeded(timings, lengths):
                self._record_success(timings, lengths)

    def _record_success(self, timings: Timings, lengths: list[Lengths]) -> None:
        self._successes.inc()
        self._total.observe(timings.total)
        self._validation.observe(timings.validation)
        self._queue.observe(timings.queue)
        self._inference.observe(timings.inference)
        self._per_token.observe(timings.per_token)
        self._first_token.observe(timings.first_token)
        for sequence in lengths:
            self._prompt_tokens.observe(sequence.prompt)
            self._max_new_tokens.observe(sequence.max_new_tokens)
            self._generated_tokens.observe(sequence.generated)

    def record_step(self, report: StepReport) -> None:
        has_prefill = report.tokens > report.sequences
        for histogram in self._prefill_steps if has_prefill else self._decode_steps:
            for _ in range(report.repeats):
                histogram.observe(report.seconds / report.repeats)

    def render(self) -> bytes:
        """Returns the metrics in Prometheus' text format, spelled as TGI spells them."""
        text = _CREATED_LINE.sub(b"", generate_latest(self._registry))
        return _TGI_COUNTER.sub(rb"\1", text)


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        cache_usage = stats.used_pages / self._engine.limits.pages
        yield GaugeMetricFamily("tgi_queue_size", "Sequences that wait for a place in the batch", stats.waiting)
        yield GaugeMetricFamily("tgi_batch_current_size", "Sequences in the batch", stats.running)
        yield GaugeMetricFamily("tgi_batch_current_max_tokens", "Tokens the batch may reach", stats.running_max_tokens)
        yield GaugeMetricFamily("optimum_tpu_cache_usage_ratio", "Share of the KV cache held", cache_usage)
        yield CounterMetricFamily(
            "optimum_tpu_prefix_hit_tokens", "Prompt tokens found cached", stats.prefix_hit_tokens
        )
        yield CounterMetricFamily("optimum_tpu_preemptions", "Sequences put back for want of cache", stats.preemptions)
        yield CounterMetricFamily("optimum_tpu_drafted_tokens", "Drafts that were verified", stats.drafted_tokens)
        yield CounterMetricFamily("optimum_tpu_accepted_tokens", "Drafts that were accepted", stats.accepted_tokens)
        yield CounterMetricFamily("optimum_tpu_compilations", "Programs compiled or loaded", stats.compilations)
