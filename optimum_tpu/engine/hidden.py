"""The hidden states that a request wants of its prompt, gathered chunk by chunk."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Pooling = Literal["mean", "weighted_mean", "max"]  # the second weighs position p by p + 1


@dataclass(frozen=True)
class HiddenStates:
    """Asks for float32 `[positions, layers, H]`, or with `pooling` for `[1, layers, H]`."""

    positions: range
    every_layer: bool = False  # else the last alone
    pooling: Pooling | None = None


class HiddenCollector:
    """Pools as the chunks arrive, so that a long prompt's states are never all on the host."""

    def __init__(self, wanted: HiddenStates) -> None:
        self.wanted = wanted
        self.missing = wanted.positions
        self._chunks: list[np.ndarray] = []

    def add(self, states: np.ndarray) -> None:
        """Takes those of the first positions that are missing, `[n, layers, H]`."""
        positions = self.missing[: len(states)]
        self.missing = self.missing[len(states) :]
        match self.wanted.pooling:
            case "max":
                states = states.max(axis=0, keepdims=True)
            case "mean":
                states = states.sum(axis=0, keepdims=True) / len(self.wanted.positions)
            case "weighted_mean":
                total = sum(self.wanted.positions) + len(self.wanted.positions)
                weights = (np.array(positions, np.float32) + 1) / total
                states = np.tensordot(weights[None], states, axes=1)
        self._chunks.append(states)

    def result(self) -> np.ndarray:
        states = np.concatenate(self._chunks)
        if self.wanted.pooling == "max":
            return states.max(axis=0, keepdims=True)
        return states.sum(axis=0, keepdims=True) if self.wanted.pooling else states
