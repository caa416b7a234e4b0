"""The step loop. It runs on a thread of its own, so callers share one batch and Ctrl-C never lands inside a step."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np

from optimum_tpu.engine import warm_up
from optimum_tpu.engine.request import Finish, Listener, NoTokenError, Request, Token, Update
from optimum_tpu.engine.scheduler import Scheduler
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Draws, Executor, Step, StepResult
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.errors import DeviceError, first_line
from optimum_tpu.forks import refuse_a_fork

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    running_max_tokens: int  # the length that the running sequences may reach, summed
    used_pages: int
    prefix_hit_tokens: int
    preemptions: int
    compilations: int
    stalled_seconds: float  # since the loop last came round; 0 when idle


@dataclass(frozen=True)
class StepReport:
    sequences: int
    tokens: int  # more than `sequences` if the step had prefill
    seconds: float


@dataclass(frozen=True)
class _RunningStep:
    """A step that the devices are working on."""

    step: Step
    wait: Callable[[], StepResult]
    started: float


def _explained(error: Exception) -> Exception:
    if "RESOURCE_EXHAUSTED" not in str(error):  # XLA's status, under either runtime
        return error
    cause = first_line(error)
    return DeviceError(f"the devices ran out of memory: lower cache_tokens, or stop what else uses them ({cause})")


class Engine:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.limits = executor.limits
        self.on_step: Callable[[StepReport], None] | None = None
        self._scheduler = Scheduler(self.limits)  # belongs to the loop's thread
        self._lock = threading.Lock()  # guards the four below
        self._arrivals: deque[Sequence] = deque()
        self._cancellations: deque[Sequence] = deque()
        self._thread: threading.Thread | None = None  # ends when idle, so that nothing keeps a dropped engine alive
        self._closed = False
        self._heartbeat = 0.0

    def submit(self, requests: Iterable[Request], listener: Listener) -> list[Sequence]:
        """Queues all the requests, or raises and queues none. Returns a handle for each, to cancel it by.

        `listener` is called on the engine's thread, and must neither block nor take long.
        """
        refuse_a_fork()
        sequences = []
        for index, request in enumerate(requests):
            self.limits.check(request)
            sequences.append(Sequence(request, index, listener))
        with self._lock:
            if self._closed:
                raise DeviceError("the model was closed: load it again")
            self._arrivals.extend(sequences)
            if self._thread is None:
                self._heartbeat = time.monotonic()
                self._thread = threading.Thread(target=self._run, name="optimum-tpu engine", daemon=True)
                atexit.register(self.close)  # the interpreter must not stop in the middle of a step
                self._thread.start()
        return sequences

    def cancel(self, handles: Iterable[Sequence]) -> None:
        """Ends them before the next step is chosen. A request that has already ended is left alone."""
        with self._lock:
            self._cancellations.extend(handle for handle in handles if not handle.ended)

    def stream(self, requests: Iterable[Request]) -> Generator[Update, None, None]:
        """Yields updates until every request has ended, and raises a request's error. Closing it cancels the rest."""
        updates: SimpleQueue[Update] = SimpleQueue()
        handles = self.submit(requests, updates.put)
        try:
            remaining = len(handles)
            while remaining:
                update = next_item(updates)
                if update.error:
                    raise update.error
                if update.finish:
                    remaining -= 1
                yield update
        finally:
            self.cancel(handles)

    def warm_up(self) -> None:
        """Compiles and runs every program, so that no request waits for the compiler or is the first to need memory."""
        self.executor.compile_all()
        for requests in warm_up.batches(self.limits):
            for _ in self.stream(requests):
                pass

    def stats(self) -> Stats:
        scheduler = self._scheduler
        running = [sequence.request for sequence in scheduler.running.copy()]
        return Stats(
            waiting=len(scheduler.waiting) + len(self._arrivals),
            running=len(running),
            running_max_tokens=sum(len(request.prompt) + request.max_new_tokens for request in running),
            used_pages=scheduler.cache.used_pages,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            compilations=self.executor.compilations,
            stalled_seconds=time.monotonic() - self._heartbeat if self._thread else 0.0,
        )

    def close(self) -> None:
        """Fails the requests that are left, and frees the devices."""
        with self._lock:
            self._closed = True
            thread = self._thread
        if thread:
            thread.join()
        self.executor.close()

    def _run(self) -> None:
        running = None
        while self._accept_requests(busy=running is not None):
            try:
                if self._closed:
                    running = None
                    self._fail_all(DeviceError("the model was closed"))
                else:
                    running = self._step(running)
            except Exception as error:
                running = None
                self.executor.reset()  # a step that failed may have taken the donated cache with it
                self._fail_all(_explained(error))

    def _accept_requests(self, busy: bool) -> bool:
        """Hands new and cancelled requests to the scheduler. Returns False, and retires the thread, when idle."""
        self._heartbeat = time.monotonic()
        with self._lock:
            while self._arrivals:
                self._scheduler.add(self._arrivals.popleft())
            cancelled = list(self._cancellations)
            self._cancellations.clear()
            if not (busy or self._scheduler.running or self._scheduler.waiting):
                atexit.unregister(self.close)
                self._thread = None
                return False
        for sequence in cancelled:
            self._send_update(sequence, finish="cancelled")
        return True

    def _step(self, previous: _RunningStep | None) -> _RunningStep | None:
        """Starts the layers of the next step before it reads the last one, so the devices never wait for the host.

        The sampler is started after that read: by then grammars and penalties know every earlier token.
        """
        started = time.monotonic()
        if step := self._scheduler.schedule():
            self.executor.forward(step)
        if previous:
            self._finish_step(previous)
            started = time.monotonic()
        if not step:
            return None
        draws = self._draws(step)
        wait = self.executor.sample(step, draws)
        for sequence in draws:
            sequence.pending = 1
        return _RunningStep(step, wait, started)

    def _draws(self, step: Step) -> Draws:
        draws: dict[Sequence, np.ndarray | None] = {}
        for sequence, _, _, is_last in step.chunks:
            request = sequence.request
            if is_last and request.max_new_tokens and not sequence.ended:
                try:
                    draws[sequence] = request.constraint.allowed() if request.constraint else None
                except Exception as error:  # one request's grammar must not fail the others
                    self._send_update(sequence, finish="error", error=error)
        return draws

    def _finish_step(self, running: _RunningStep) -> None:
        """Waits for a step's result, and passes it on to the listeners."""
        step = running.step
        result = running.wait()
        for sequence, logprobs in result.prompt_logprobs.items():
            sequence.prompt_logprobs += logprobs
            sequence.unscored = sequence.unscored[len(logprobs) :]
        for sequence, logits in result.logits.items():
            sequence.logits += logits
            sequence.unscored = sequence.unscored[len(logits) :]
        for sequence, tokens in result.tokens.items():
            sequence.pending = 0
            for token in tokens:
                if not sequence.ended:
                    self._add_token(sequence, token)
        for sequence, _, _, is_last in step.chunks:
            if is_last and not sequence.request.max_new_tokens:
                self._send_update(sequence, finish="length")
        if self.on_step:
            self.on_step(StepReport(len(step.chunks), step.tokens, time.monotonic() - running.started))

    def _add_token(self, sequence: Sequence, token: Token | None) -> None:
        request = sequence.request
        if token is None:
            cause = "the logits are not finite (float16 can overflow: try bfloat16), or every token is ruled out"
            return self._send_update(sequence, finish="error", error=NoTokenError(f"no token can be chosen: {cause}"))
        sequence.tokens.append(token.id)
        if token.id in request.eos_token_ids:
            return self._send_update(sequence, token, "eos")
        if sequence.generated == request.max_new_tokens:
            return self._send_update(sequence, token, "length")
        try:
            if request.constraint:
                request.constraint.advance(token.id)
        except Exception as error:
            return self._send_update(sequence, finish="error", error=error)
        self._send_update(sequence, token)

    def _send_update(
        self,
        sequence: Sequence,
        token: Token | None = None,
        finish: Finish | None = None,
        error: Exception | None = None,
    ) -> None:
        """Calls the sequence's listener. With `finish`, this ends the sequence, and later calls do nothing."""
        if sequence.ended:
            return
        if finish:
            sequence.ended = True
            self._scheduler.remove(sequence)
        prompt, logits = sequence.take_prompt_scores()
        update = Update(sequence.index, token, finish, error, prompt, logits, sequence.queued_seconds or 0)
        try:
            sequence.listener(update)
        except Exception:
            logger.exception("A listener failed, so its request is cancelled")
            self.cancel([sequence])

    def _fail_all(self, error: Exception) -> None:
        failed = [*self._scheduler.running, *self._scheduler.waiting]
        for sequence in failed:
            self._scheduler.remove(sequence)
        self._scheduler.cache.forget_all()
        for sequence in failed:
            self._send_update(sequence, finish="error", error=error)
