"""The hidden states that a request wants of its prompt, gathered chunk by chunk."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

States = list[np.ndarray]  # of each layer. Some models have several streams, and so `[positions, streams, H]`.
Pooling = Literal["mean", "weighted_mean", "max"]  # the second weighs position p by p + 1


@dataclass(frozen=True)
class HiddenStates:
    """Asks for float32 `[positions, H]` of each layer, or with `pooling` for `[1, H]`."""

    positions: range
    every_layer: bool = False  # else the last alone
    pooling: Pooling | None = None


class HiddenCollector:
    """Pools as the chunks arrive, so that a long prompt's states are never all on the host."""

    def __init__(self, wanted: HiddenStates) -> None:
        self.wanted = wanted
        self.missing = wanted.positions
        self._chunks: list[States] = []

    def add(self, states: States) -> None:
        """Takes those of the first positions that are missing."""
        count = len(states[0])
        self._chunks.append([self._share(layer, self.missing[:count]) for layer in states])
        self.missing = self.missing[count:]

    def result(self) -> States:
        return [self._joined(np.concatenate(chunks)) for chunks in zip(*self._chunks)]

    def _share(self, states: np.ndarray, positions: range) -> np.ndarray:
        """Returns what a chunk adds to the result."""
        everything = self.wanted.positions
        if self.wanted.pooling == "mean":
            states = states / len(everything)
        elif self.wanted.pooling == "weighted_mean":
            weights = (np.array(positions, np.float32) + 1) / (sum(everything) + len(everything))
            states = (states.T * weights).T
        return self._joined(states)

    def _joined(self, rows: np.ndarray) -> np.ndarray:
        if self.wanted.pooling == "max":
            return rows.max(axis=0, keepdims=True)
        return rows.sum(axis=0, keepdims=True) if self.wanted.pooling else rows
