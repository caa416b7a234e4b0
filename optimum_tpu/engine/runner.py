"""Runs the scheduler's steps on the executor, and turns their results into updates for each request's listener."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from optimum_tpu.engine.request import NO_TOKEN, Constraint, Finish, NoTokenError, Update
from optimum_tpu.engine.scheduler import Scheduler
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, Executor, Masks, Step, StepResult

logger = logging.getLogger(__name__)
_NO_TOKEN_MESSAGE = (
    "no token can be chosen: "
    "the logits are not finite (float16 can overflow: try bfloat16), or every token is ruled out"
)


@dataclass(frozen=True)
class StepReport:
    sequences: int
    tokens: int  # without drafts, and so more than `sequences` only if the step had prefill
    repeats: int
    seconds: float  # of all the repeats


StepListener = Callable[[StepReport], None]


@dataclass(frozen=True)
class _RunningStep:
    """A step that the devices are working on."""

    step: Step
    wait: Callable[[], StepResult]
    started: float


def _prepare_together(constraints: Iterable[Constraint | None]) -> None:
    by_class: defaultdict[type, list[Constraint | None]] = defaultdict(list)
    for constraint in constraints:
        by_class[type(constraint)].append(constraint)
    for kind, alike in by_class.items():
        if prepare_all := getattr(kind, "prepare_all", None):
            prepare_all(alike)


class StepRunner:
    """Only the engine's thread calls it."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._running: _RunningStep | None = None
        self._last_step_ended = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._scheduler.running or self._scheduler.waiting)

    def step(self, on_step: StepListener | None) -> None:
        """Starts the next step before it reads the last one, so the devices never wait for the host.

        A constraint must know every earlier token, so in a step that has one only the layers start ahead. Around
        drafts, nothing does.
        """
        started = time.monotonic()
        previous = self._running
        running = None
        if step := self._scheduler.schedule():
            self._executor.forward(step)
            constrained = [x for x in step.draws if x.sequence.request.constraint and x.sequence not in step.drafts]
            if constrained and previous:
                self._finish_step(previous, on_step)
                previous = None
            masks = {**self._masks(constrained), **step.masks_along_drafts}
            running = _RunningStep(step, self._executor.sample(step, masks), started)
        if previous:
            self._finish_step(previous, on_step)
        if running and self._scheduler.must_be_read(running.step):
            self._finish_step(running, on_step)
            running = None
        self._running = running

    def end(self, sequence: Sequence, finish: Finish, error: Exception | None = None) -> None:
        self._send(sequence, Update(sequence.index, finish=finish, error=error))

    def fail_all(self, error: Exception) -> None:
        """Ends every request with the error, and gives up the step that is on the devices."""
        self._running = None
        failed = [*self._scheduler.running, *self._scheduler.waiting]
        for sequence in failed:
            self._scheduler.remove(sequence)
        self._scheduler.cache.forget_all()
        for sequence in failed:
            self.end(sequence, "error", error)

    def _masks(self, draws: list[Chunk]) -> Masks:
        _prepare_together(draw.sequence.request.constraint for draw in draws if not draw.sequence.ended)
        masks = {}
        for draw in draws:
            sequence = draw.sequence
            constraint = sequence.request.constraint
            try:
                if constraint and not sequence.ended and (mask := constraint.allowed()) is not None:
                    masks[draw] = mask
            except Exception as error:  # one request's grammar must not fail the others
                self.end(sequence, "error", error)
        return masks

    def _finish_step(self, running: _RunningStep, on_step: StepListener | None) -> None:
        """Waits for a step's result, and passes it on to the listeners."""
        step = running.step
        result = running.wait()
        started = max(running.started, self._last_step_ended)
        self._last_step_ended = time.monotonic()
        for sequence, logprobs in result.prompt_logprobs.items():
            sequence.prompt_logprobs += logprobs
            sequence.unscored = sequence.unscored[len(logprobs) :]
        for sequence, logits in result.logits.items():
            sequence.logits += logits
            sequence.unscored = sequence.unscored[len(logits) :]
        for sequence, states in result.hidden_states.items():
            assert sequence.hidden
            sequence.hidden.add(states)
        for sequence, tokens in self._scheduler.settle(step, result):
            self._add_tokens(sequence, tokens, result)
        for sequence, _, _, is_last in step.chunks:
            if is_last and not sequence.request.max_new_tokens:
                self.end(sequence, "length")
        if on_step:
            tokens_run = len(step.chunks) if step.drafts else step.tokens
            on_step(StepReport(len(step.chunks), tokens_run, step.repeats, self._last_step_ended - started))

    def _add_tokens(self, sequence: Sequence, tokens: list[int], result: StepResult) -> None:
        """Passes on what a step drew for the sequence, up to the token that ends it."""
        finish: Finish | None = None
        room = sequence.max_length - len(sequence.tokens)
        if len(tokens) >= room:
            tokens = tokens[:room]
            finish = "length"
        if not sequence.final_tokens.isdisjoint(tokens):
            final = next(index for index, token in enumerate(tokens) if token in sequence.final_tokens)
            if tokens[final] == NO_TOKEN:
                if final:
                    self._add_tokens(sequence, tokens[:final], result)
                return self.end(sequence, "error", NoTokenError(_NO_TOKEN_MESSAGE))
            tokens = tokens[: final + 1]
            finish = "eos"
        sequence.tokens.extend(tokens)
        if (constraint := sequence.request.constraint) and not finish:
            try:
                for token in tokens:
                    constraint.advance(token)
            except Exception as error:
                return self.end(sequence, "error", error)
        logprobs = result.logprobs.get(sequence, ())[: len(tokens)]
        tops = result.tops.get(sequence, ())[: len(tokens)]
        self._send(sequence, Update(sequence.index, tokens, logprobs, tops, finish))

    def _send(self, sequence: Sequence, update: Update) -> None:
        """Calls the sequence's listener. An update with `finish` ends the sequence, and later calls do nothing."""
        if sequence.ended:
            return
        if update.finish:
            sequence.ended = True
            self._scheduler.remove(sequence)
        update.prompt, update.logits = sequence.take_scores()
        update.hidden_states = sequence.take_hidden_states()
        update.queued_seconds = sequence.queued_seconds or 0
        update.cached_tokens = sequence.cached_tokens
        try:
            sequence.listener(update)
        except Exception:
            logger.exception("A listener failed, so its request is cancelled")
            self.end(sequence, "cancelled")
