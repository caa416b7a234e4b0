"""Greedy search on the engine, ahead of transformers' loop, which then finds each step's logits waiting."""

from collections import deque
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.engine.waiting import next_item


class Lookahead:
    """Runs a call's requests, and keeps the logits of each step until the loop asks for them.

    The loop still chooses the tokens. A row that takes another than the engine did is no longer served from here.
    """

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine = engine
        self._updates: SimpleQueue[Update] = SimpleQueue()
        self._tokens = [list(request.prompt) for request in requests]  # that each row's next logits follow
        self._steps = [deque[tuple[np.ndarray, int]]() for _ in requests]  # logits, and the token drawn from them
        self._running = set(range(len(requests)))
        with_logits = [replace(request, drawn_logits=True) for request in requests]
        self._handles = engine.submit(with_logits, self._updates.put)

    def next_logits(self, row: int, tokens: list[int]) -> np.ndarray | None:
        """Returns the logits `[vocabulary]` that follow a row's tokens, or None if the engine went on from others."""
        steps = self._steps[row]
        if tokens != self._tokens[row]:
            self._engine.cancel([self._handles[row]])
            self._running.discard(row)
            steps.clear()
        while not steps and row in self._running:
            self._take(next_item(self._updates))
        if not steps:
            return None
        logits, token = steps.popleft()
        self._tokens[row].append(token)
        return logits

    def close(self) -> None:
        self._engine.cancel(self._handles)

    def _take(self, update: Update) -> None:
        """Queues an update's steps. An error only ends the row here: the loop then runs it, and meets any real one."""
        if update.index in self._running:
            self._steps[update.index] += zip(update.logits, update.tokens)
            if update.finish:
                self._running.remove(update.index)
