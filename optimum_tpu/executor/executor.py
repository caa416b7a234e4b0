"""Runs the scheduler's steps on the devices: starts the stages in order, and reads their results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from optimum_tpu.engine.request import Token
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, Draws, Step, StepResult
from optimum_tpu.executor.packing import pack
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampler import Sampler
from optimum_tpu.executor.sampling import NO_TOKEN
from optimum_tpu.executor.stages import LOGPROBS
from optimum_tpu.runtimes.protocol import Array


@dataclass(frozen=True)
class _Drawn:
    """Tokens that are on the devices, a row for each of `sequences`."""

    sequences: list[Sequence]
    tokens: Array
    logprobs: list[Array] | None  # the arrays of `LOGPROBS`, if any sequence wants them


class _Logprobs(NamedTuple):
    """The arrays of `LOGPROBS` on the host, with an entry for each row."""

    chosen: list[float]
    top_ids: list[list[int]]
    top: list[list[float]]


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
        self._drawn_rows: dict[Sequence, int] = {}  # of the last draw, until it is read

    @property
    def compilations(self) -> int:
        return self.programs.compilations

    def compile_all(self) -> None:
        self.programs.compile(self.programs.everything())

    def forward(self, step: Step) -> None:
        bucket = self.limits.token_bucket(step.tokens)
        if not self._has_state:
            self._start(step)
        self._sampler.admit(step.admitted)
        self.programs.run("layers", bucket, batch=pack(step, self.limits, bucket, self._drawn_rows))

    def sample(self, step: Step, draws: Draws) -> Callable[[], StepResult]:
        result = self._score_prompts(step)
        if not draws:
            return lambda: result
        places = {chunk.sequence: end - 1 for chunk, end in _with_ends(step)}
        sequences = list(draws)
        rows = self._run_head([places[sequence] for sequence in sequences])
        self._sampler.draw(draws, rows)
        self._drawn_rows = {sequence: row for row, sequence in enumerate(sequences)}
        tokens = self.programs.arrays["tokens"]
        self.programs.runtime.start_read(tokens)
        wants_logprobs = any(sequence.request.logprobs is not None for sequence in sequences)
        logprobs = self._run_logprobs(rows) if wants_logprobs else None
        return partial(self._read, _Drawn(sequences, tokens, logprobs), result)

    def reset(self) -> None:
        self._has_state = False
        self._drawn_rows = {}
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

    def _run_head(self, places: list[int]) -> int:
        """Computes the logits at these places among the step's tokens, and returns the bucket of rows."""
        rows = self.limits.row_bucket(len(places))
        padding = places[:1] * (rows - len(places))
        self.programs.run("head", rows, rows=np.array(places + padding, np.int32))
        return rows

    def _run_logprobs(self, rows: int, **given: np.ndarray) -> list[Array]:
        self.programs.run("logprobs", rows, **given)
        return [self.programs.arrays[name] for name in LOGPROBS]

    def _score_prompts(self, step: Step) -> StepResult:
        """Gathers the logits or logprobs that callers want of their prompts, a bucket of rows at a time."""
        wanted = [
            _Scored(chunk.sequence, position, end - (chunk.stop - position))
            for chunk, end in _with_ends(step)
            if (unscored := chunk.sequence.unscored) and not chunk.sequence.ended
            for position in range(max(chunk.start, unscored.start), min(chunk.stop, unscored.stop))
        ]
        result = StepResult()
        most = self.limits.row_buckets[-1]
        for first in range(0, len(wanted), most):
            group = wanted[first : first + most]
            rows = self._run_head([scored.place for scored in group])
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
        logprobs = self._read_logprobs(self._run_logprobs(rows, tokens=next_tokens))
        for row, scored in asking.items():
            token = self._token(int(next_tokens[row]), logprobs, row, scored.sequence.request.logprobs or 0)
            result.prompt_logprobs.setdefault(scored.sequence, []).append(token)

    def _read(self, drawn: _Drawn, result: StepResult) -> StepResult:
        """Waits for the tokens, and returns `result` with them."""
        ids = self.programs.runtime.read(drawn.tokens).tolist()
        logprobs = self._read_logprobs(drawn.logprobs) if drawn.logprobs else None
        self._drawn_rows = {}
        for row, sequence in enumerate(drawn.sequences):
            top = sequence.request.logprobs
            if ids[row] == NO_TOKEN:
                result.tokens[sequence] = [None]
            elif logprobs is None or top is None:
                result.tokens[sequence] = [Token(ids[row])]
            else:
                result.tokens[sequence] = [self._token(ids[row], logprobs, row, top)]
        return result

    def _read_logprobs(self, arrays: list[Array]) -> _Logprobs:
        return _Logprobs(*(self.programs.runtime.read(array).tolist() for array in arrays))

    def _token(self, token: int, logprobs: _Logprobs, row: int, top: int) -> Token:
        likeliest = tuple(zip(logprobs.top_ids[row], logprobs.top[row]))
        return Token(token, logprobs.chosen[row], likeliest[: min(top, self.limits.vocab_size)])


def _with_ends(step: Step) -> Iterator[tuple[Chunk, int]]:
    """Yields each chunk, and where it ends among the step's tokens."""
    end = 0
    for chunk in step.chunks:
        end += chunk.stop - chunk.start
        yield chunk, end
