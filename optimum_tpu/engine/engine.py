"""Takes requests from any thread to one of its own, so callers share a batch and Ctrl-C never lands inside a step."""

import atexit
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue

from optimum_tpu.engine import warm_up
from optimum_tpu.engine.adapters import check_adapter
from optimum_tpu.engine.pause import Pause
from optimum_tpu.engine.request import Listener, Request, Update
from optimum_tpu.engine.runner import StepListener, StepRunner
from optimum_tpu.engine.scheduler import Scheduler
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.engine.step import Executor
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.errors import DeviceError, first_line
from optimum_tpu.forks import refuse_a_fork

_LINGER_SECONDS = 0.05  # a caller's own decode loop is back sooner, and need not start a thread for each token


@dataclass(frozen=True)
class Stats:
    waiting: int
    running: int
    running_max_tokens: int  # the length that the running sequences may reach, summed
    used_pages: int
    prefix_hit_tokens: int
    preemptions: int
    compilations: int
    drafted_tokens: int
    accepted_tokens: int  # of those


def _explained(error: Exception) -> Exception:
    if "RESOURCE_EXHAUSTED" not in str(error):  # XLA's status, under either runtime
        return error
    cause = first_line(error)
    return DeviceError(f"the devices ran out of memory: lower cache_tokens, or stop what else uses them ({cause})")


def _is_another_choice(request: Request, other: Request) -> bool:
    """Tells whether two requests have the same prompt and limits, so that a long prompt is read once for all."""
    return (
        request.prompt is other.prompt
        and request.max_new_tokens == other.max_new_tokens
        and request.sampling.logit_bias == other.sampling.logit_bias
    )


class Engine:
    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.limits = executor.limits
        self.on_step: StepListener | None = None
        self.adapter_slots: dict[str, int] = {}  # by name. Once requests may come, only a `change` replaces it.
        self.speculation: Speculation | None = None  # for the requests that bring none
        self._scheduler = Scheduler(self.limits)  # belongs to the engine's thread, as does the runner
        self._runner = StepRunner(self._scheduler, executor)
        self._lock = threading.Lock()  # guards the four below
        self._arrivals: deque[Sequence | Pause] = deque()
        self._cancellations: deque[Sequence] = deque()
        self._thread: threading.Thread | None = None  # ends when idle, so that nothing keeps a dropped engine alive
        self._closed = False
        self._has_news = threading.Condition(self._lock)  # of an arrival, or of closing
        self._heartbeat = 0.0

    def submit(self, requests: Iterable[Request], listener: Listener) -> list[Sequence]:
        """Queues all the requests, or raises and queues none. Returns a handle for each, to cancel it by.

        They share the batch equally with those of each other call. `listener` is called on the engine's thread, and
        must neither block nor take long.
        """
        submission = object()
        sequences: list[Sequence] = []
        for index, request in enumerate(requests):
            if not (sequences and _is_another_choice(request, sequences[-1].request)):
                self.limits.check(request)
                prompt = array("i", request.prompt)
            sequences.append(Sequence(request, prompt, submission, index, listener))
        self._enqueue(sequences)
        return sequences

    def while_idle(self, work: Callable[[], None]) -> None:
        """Calls `work` on the engine's thread, when all earlier requests have ended, and no later one has begun."""

        def unless_closed() -> None:
            if self._closed:
                raise DeviceError("the model was closed")
            work()

        Pause(unless_closed).wait(self._enqueue)

    def change(self, replace_weights: Callable[[], None]) -> None:
        """As `while_idle`, and forgets the prefixes that the old weights left. If it fails, the model is closed."""

        def work() -> None:
            self._scheduler.cache.forget_all()
            try:
                replace_weights()
            except Exception as error:
                self._closed = True
                self.executor.close()
                cause = first_line(_explained(error))
                raise DeviceError(f"only some weights were replaced ({cause}): load the model again") from error

        self.while_idle(work)

    def _enqueue(self, arrivals: Iterable[Sequence | Pause]) -> None:
        refuse_a_fork()
        with self._lock:
            if self._closed:
                raise DeviceError("the model was closed: load it again")
            self._arrivals.extend(arrivals)
            if self._thread is None:
                self._heartbeat = time.monotonic()
                self._thread = threading.Thread(target=self._run, name="optimum-tpu engine", daemon=True)
                atexit.register(self.close)  # the interpreter must not stop in the middle of a step
                self._thread.start()
            self._has_news.notify()

    def cancel(self, handles: Iterable[Sequence]) -> None:
        """Ends them before the next step is chosen. A request that has already ended is left alone."""
        with self._lock:
            self._cancellations.extend(handle for handle in handles if not handle.ended)

    def stream(self, requests: Iterable[Request]) -> Generator[Update, None, None]:
        """Yields updates until every request has ended, and raises a request's error. Closing it cancels the rest."""
        updates: SimpleQueue[Update] = SimpleQueue()
        yield from self._until_ended(self.submit(requests, updates.put), updates)

    def complete(self, requests: Collection[Request]) -> list[list[int]]:
        """Returns each request's new tokens. The caller wakes only when one ends, which leaves the engine its core."""
        replies: list[list[int]] = [[] for _ in requests]
        endings: SimpleQueue[Update] = SimpleQueue()

        def listen(update: Update) -> None:
            replies[update.index] += update.tokens
            if update.finish:
                endings.put(update)

        for _ in self._until_ended(self.submit(requests, listen), endings):
            pass
        return replies

    def _until_ended(self, handles: list[Sequence], updates: SimpleQueue[Update]) -> Iterator[Update]:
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
        if self.limits.has_head:
            self.executor.compile_all()
            for requests in warm_up.batches(self.limits):
                self.complete(requests)

    def warm_up_hidden_states(self) -> None:
        """Does the same for the last layer's hidden states, from which embeddings are made."""
        for requests in warm_up.batches_for_hidden_states(self.limits):
            self.complete(requests)

    @property
    def stalled_seconds(self) -> float:
        """The time since the loop last came round, or 0 when it is idle."""
        return time.monotonic() - self._heartbeat if self._thread else 0.0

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
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
        )

    def close(self) -> None:
        """Fails the requests that are left, and frees the devices."""
        with self._lock:
            self._closed = True
            thread = self._thread
            self._has_news.notify()
        if thread:
            thread.join()
        self.executor.close()

    def _run(self) -> None:
        while self._accept_requests():
            try:
                if self._closed:
                    self._runner.fail_all(DeviceError("the model was closed"))
                else:
                    self._runner.step(self.on_step)
            except Exception as error:
                self.executor.reset()  # a step that failed may have taken the donated cache with it
                self._runner.fail_all(_explained(error))

    def _accept_requests(self) -> bool:
        """Hands new and cancelled requests to the scheduler. Returns False, and retires the thread, when idle."""
        self._heartbeat = time.monotonic()
        with self._lock:
            is_idle = self._runner.is_idle
            if is_idle:
                self._has_news.wait_for(lambda: self._arrivals or self._closed, _LINGER_SECONDS)
                if not self._arrivals:
                    self._cancellations.clear()
                    atexit.unregister(self.close)
                    self._thread = None
                    return False
            arrivals = self._take_arrivals(is_idle)
            cancelled = list(self._cancellations)
            self._cancellations.clear()
        for arrival in arrivals:
            if isinstance(arrival, Pause):
                arrival.run()
            elif not arrival.ended:  # it may have been cancelled behind a pause
                self._schedule(arrival)
        for sequence in cancelled:
            self._runner.end(sequence, "cancelled")
        return True

    def _take_arrivals(self, is_idle: bool) -> list[Sequence | Pause]:
        """Returns those that are not held back by a pause, whose own turn comes when nothing is left before it."""
        taken: list[Sequence | Pause] = []
        while self._arrivals and (isinstance(self._arrivals[0], Sequence) or (is_idle and not taken)):
            taken.append(self._arrivals.popleft())
        return taken

    def _schedule(self, sequence: Sequence) -> None:
        """Looks up the adapter only now, since a change that came before the request may have moved it."""
        request = sequence.request
        try:
            if request.adapter is not None:
                check_adapter(request.adapter, self.adapter_slots)
                sequence.adapter_slot = self.adapter_slots[request.adapter]
            if request.embeddings or request.hidden_states:
                self.executor.prepare(request)
        except Exception as error:  # inside a step, it would fail the others too
            return self._runner.end(sequence, "error", error)
        if request.can_be_drafted:
            sequence.speculation = request.speculation or self.speculation
        self._scheduler.add(sequence)
