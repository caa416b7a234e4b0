"""Runs the scheduler's steps on the devices: starts the stages in order, and reads their results."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from optimum_tpu.engine.request import MAX_TOP_LOGPROBS, Request, Token, Top
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Masks, Step, StepResult
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.executor.advancing import uploads_ahead
from optimum_tpu.executor.hidden import HiddenTraffic, variant_for
from optimum_tpu.executor.packing import pack
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampler import Sampler
from optimum_tpu.graph.variants import PLAIN
from optimum_tpu.runtimes.protocol import Array


class _Drawn(NamedTuple):
    """Arrays on their way to the host, with a row for each of a step's draws."""

    tokens: Array
    logprobs: list[Array]  # of each repeat, if any sequence wants them
    logits: Array | None


class _Scored(NamedTuple):
    """A position of a prompt whose scores the caller wants."""

    sequence: Sequence
    position: int
    place: int  # among the step's tokens


class DeviceExecutor:
    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.limits = programs.stages.limits
        self._sampler = Sampler(programs)
        self._has_state = False
        self._drawn_rows = [0] * self.limits.max_batch_size  # of each batch index, in the last draw
        self._traffic = HiddenTraffic({}, {})  # of the last `forward`

    @property
    def compilations(self) -> int:
        return self.programs.compilations

    def compile_all(self) -> None:
        self.programs.compile(self.programs.everything())

    def prepare(self, request: Request) -> None:
        layers = self.programs.stages.prepare(variant_for(bool(request.embeddings), [request.hidden_states]))
        if request.embeddings:
            _, width = next(x.shape for x in layers.inputs if x.name == "embeddings")
            if any(row.shape != (width,) for row in request.embeddings.values()):
                raise InvalidInputError(f"`inputs_embeds` must be {width} wide, as the model's embeddings are")

    def forward(self, step: Step) -> None:
        bucket = self.limits.token_bucket(step.tokens)
        self._sampler.admit(step.admitted)
        if not self._has_state:
            self._start(step)
        if self.programs.stages.has_pages:
            for pool, source, target in step.copies:
                self.programs.run("copy_page", pool, pages=np.array([source, target], np.int32))
        batch = pack(step, self.limits, bucket, self._drawn_rows)
        self._traffic = HiddenTraffic.of(step)
        if (variant := self._traffic.variant) == PLAIN:
            self.programs.run("layers", bucket, batch=batch)
            return
        layers, *others = self.programs.stages.names_for(variant)
        self.programs.run(layers, bucket, batch=batch, **self._traffic.uploads(bucket))
        for name in others:
            self.programs.run(name, bucket)

    def sample(self, step: Step, masks: Masks) -> Callable[[], StepResult]:
        wait = self._draw(step, masks, self._score_prompts(step))
        if not self._traffic.wanted:
            return wait
        return partial(self._read_states, self._traffic, self.programs.take("states"), wait)

    def _read_states(self, traffic: HiddenTraffic, states: Array, wait: Callable[[], StepResult]) -> StepResult:
        _, *taps = self.programs.stages.prepare(traffic.variant).outputs
        shares = traffic.share_out(self.programs.runtime.read(states), [tap.shape[1:] for tap in taps])
        return replace(wait(), hidden_states=shares)

    def _draw(self, step: Step, masks: Masks, result: StepResult) -> Callable[[], StepResult]:
        if not step.draws:
            return lambda: result
        sequences = [chunk.sequence for chunk in step.draws]
        for row, sequence in enumerate(sequences):
            self._drawn_rows[sequence.batch_index] = row
        bucket = self.limits.token_bucket(step.tokens)
        advances = bool(step.drafts) and step.repeats > 1
        rows = self.limits.rows_for_drafts(bucket) if advances else self.limits.row_bucket(len(sequences))
        stage, uploads = self._sampler.prepare(step, masks, rows)
        wants_logprobs = any(sequence.request.logprobs is not None for sequence in sequences)

        logprobs = []
        for repeat in range(step.repeats):
            if repeat:
                if advances:
                    self.programs.run("advance", bucket, **(uploads_ahead(step, bucket) if repeat == 1 else {}))
                self.programs.run("layers", bucket)
                self.programs.run(stage, rows)
            else:
                self.programs.run(stage, rows, places=_padded(step.places, rows), **uploads)
            if wants_logprobs:
                self.programs.run("logprobs", rows)
                logprobs.append(self._start_read("logprobs"))
        logits = None
        if any(sequence.request.drawn_logits for sequence in sequences):
            self.programs.run("gather", rows)
            logits = self._start_read("gathered")
        return partial(self._read, step, _Drawn(self._start_read("drawn"), logprobs, logits), result)

    def reset(self) -> None:
        self._has_state = False
        self._sampler = Sampler(self.programs)
        self.programs.drop_state()

    def close(self) -> None:
        self.programs.close()

    def _start(self, step: Step) -> None:
        """Compiles side by side what a first request needs, and makes the empty state."""
        limits = self.limits
        keys = [("layers", limits.token_bucket(step.tokens))]
        if step.chunks[0].sequence.request.max_new_tokens > 1:
            keys.append(("layers", limits.token_bucket(len(step.chunks))))
        self.programs.compile([*keys, ("head", limits.row_bucket(len(step.chunks))), ("reset", 0)])
        self.programs.run("reset")
        self._has_state = True

    def _start_read(self, name: str) -> Array:
        array = self.programs.arrays[name]
        self.programs.runtime.start_read(array)
        return array

    def _score_prompts(self, step: Step) -> StepResult:
        """Gathers the logits or logprobs that callers want of their prompts, a bucket of rows at a time."""
        wanted = [
            _Scored(chunk.sequence, position, end - (chunk.stop - position))
            for chunk, end in step.with_ends()
            if (unscored := chunk.sequence.unscored) and not chunk.sequence.ended
            for position in range(max(chunk.start, unscored.start), min(chunk.stop, unscored.stop))
        ]
        result = StepResult()
        most = self.limits.row_buckets[-1]
        for first in range(0, len(wanted), most):
            group = wanted[first : first + most]
            rows = self.limits.row_bucket(len(group))
            self.programs.run("head", rows, places=_padded([scored.place for scored in group], rows))
            if any(scored.sequence.request.logits for scored in group):
                self._add_logits(result, group, rows)
            if any(scored.sequence.request.prompt_logprobs for scored in group):
                self._add_prompt_logprobs(result, group, rows)
        return result

    def _add_logits(self, result: StepResult, group: list[_Scored], rows: int) -> None:
        self.programs.run("gather", rows)
        logits = self.programs.runtime.read(self.programs.arrays["gathered"])
        for row, scored in enumerate(group):
            if scored.sequence.request.logits:
                result.logits.setdefault(scored.sequence, []).append(logits[row])

    def _add_prompt_logprobs(self, result: StepResult, group: list[_Scored], rows: int) -> None:
        asking = {row: scored for row, scored in enumerate(group) if scored.sequence.request.prompt_logprobs}
        next_tokens = np.zeros(self.limits.row_buckets[-1], np.int32)
        for row, scored in asking.items():
            next_tokens[row] = scored.sequence.tokens[scored.position + 1]
        self.programs.run("logprobs", rows, tokens=next_tokens)
        logprobs = self.programs.runtime.read(self.programs.arrays["logprobs"])
        for row, scored in asking.items():
            top = self._top(logprobs[row], scored.sequence.request.logprobs or 0)
            token = Token(next_tokens.item(row), logprobs.item(row, 0), top)
            result.prompt_logprobs.setdefault(scored.sequence, []).append(token)

    def _read(self, step: Step, drawn: _Drawn, result: StepResult) -> StepResult:
        """Waits for what the step has drawn, and returns `result` with it."""
        read = self.programs.runtime.read
        result.tokens = read(drawn.tokens)[-step.repeats :, : len(step.draws)].T.tolist()
        if drawn.logprobs:
            by_row = np.stack([read(array) for array in drawn.logprobs], axis=1)
            for row, ((sequence, *_), chosen) in enumerate(zip(step.draws, by_row[:, :, 0].tolist())):
                if sequence.request.logprobs is not None:
                    result.logprobs.setdefault(sequence, []).extend(chosen)
                if sequence.request.logprobs:
                    tops = (self._top(x, sequence.request.logprobs) for x in by_row[row])
                    result.tops.setdefault(sequence, []).extend(tops)
        if drawn.logits is not None:
            for chunk, logits in zip(step.draws, read(drawn.logits)):
                if chunk.sequence.request.drawn_logits:
                    result.logits[chunk.sequence] = [logits]
        return result

    def _top(self, logprobs: np.ndarray, count: int) -> Top:
        """Returns the `count` likeliest tokens in a row of the stage `logprobs`."""
        ids, values = logprobs[1:].reshape(2, MAX_TOP_LOGPROBS)[:, : min(count, self.limits.vocab_size)].tolist()
        return tuple(zip(map(int, ids), values))


def _padded(places: list[int], rows: int) -> np.ndarray:
    return np.array(places + places[:1] * (rows - len(places)), np.int32)
