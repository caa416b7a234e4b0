"""Brings given embeddings into a step, and hidden states out of it. Both need a variant of the stage `layers`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np

from optimum_tpu.engine.hidden import HiddenStates, States
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Step
from optimum_tpu.graph.variants import Variant


def variant_for(takes_embeddings: bool, wanted: Iterable[HiddenStates | None]) -> Variant:
    """Returns the cheapest variant of the layers that gives all the hidden states that are wanted."""
    every_layer = [states.every_layer for states in wanted if states]
    if not every_layer:
        return Variant(takes_embeddings)
    return Variant(takes_embeddings, taps="all" if any(every_layer) else "last")


@dataclass(frozen=True)
class HiddenTraffic:
    """What a step exchanges with the host besides tokens. A place is a token's index in the step."""

    embeddings: dict[int, np.ndarray]  # by place
    wanted: dict[Sequence, range]  # the places whose hidden states each sequence lacks

    @classmethod
    def of(cls, step: Step) -> "HiddenTraffic":
        embeddings = {}
        wanted = {}
        for sequence, positions, shift in _special_chunks(step):
            given = sequence.request.embeddings
            embeddings.update({position + shift: given[position] for position in positions if position in given})
            if sequence.hidden and not sequence.ended:
                missing = sequence.hidden.missing
                places = range(max(positions.start, missing.start) + shift, min(positions.stop, missing.stop) + shift)
                if places:
                    wanted[sequence] = places
        return cls(embeddings, wanted)

    @property
    def variant(self) -> Variant:
        return variant_for(bool(self.embeddings), (sequence.request.hidden_states for sequence in self.wanted))

    def uploads(self, bucket: int) -> dict[str, np.ndarray]:
        if not self.embeddings:
            return {}
        places = list(self.embeddings)
        rows = np.stack(list(self.embeddings.values()))
        embeddings = np.zeros((bucket, rows.shape[1]), np.float32)
        embeddings[places] = rows
        is_embedded = np.zeros(bucket, np.int32)
        is_embedded[places] = 1
        return {"embeddings": embeddings, "is_embedded": is_embedded}

    def share_out(self, joined: np.ndarray, shapes: list[tuple[int, ...]]) -> dict[Sequence, States]:
        """Returns each sequence's part, in float32, of the step's states. They lie side by side, with these shapes."""
        *edges, _ = accumulate(map(prod, shapes))
        layers = [x.reshape(-1, *shape) for x, shape in zip(np.split(joined, edges, axis=1), shapes)]
        shares = {}
        for sequence, places in self.wanted.items():
            own_layers = layers if _wants_every_layer(sequence) else layers[-1:]
            shares[sequence] = [x[places.start : places.stop].astype(np.float32) for x in own_layers]
        return shares


def _special_chunks(step: Step) -> Iterator[tuple[Sequence, range, int]]:
    """Yields the sequence and positions of each chunk that may take part, and what turns a position into a place."""
    for (sequence, start, stop, _), end in step.with_ends():
        if sequence.hidden or sequence.request.embeddings:
            yield sequence, range(start, stop), end - stop


def _wants_every_layer(sequence: Sequence) -> bool:
    return sequence.hidden is not None and sequence.hidden.wanted.every_layer
