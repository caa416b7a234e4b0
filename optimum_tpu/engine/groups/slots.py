"""The policy for layers that keep one state for each sequence."""

from collections.abc import Container

from optimum_tpu.arithmetic import round_down
from optimum_tpu.engine.groups.group import Group
from optimum_tpu.engine.pool import Pool
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, Slots


class SlotGroup(Group):
    """`PerSequence`: a sequence holds one slot, which each step overwrites.

    Such a state cannot be cut back to a prefix. So the prefix cache keeps snapshots: where a prompt's chunk ends on a
    page boundary, its slot is published, and the next chunk reads it and writes another. A sequence therefore holds
    two slots at most, and a pool of twice the batch size always has room.

    A chunk with drafts writes another slot too. If a draft fails, the sequence goes back to the one that was read.
    """

    def __init__(self, slots: int, page_size: int) -> None:
        super().__init__(Pool(slots), page_size)
        self.slots: dict[Sequence, int] = {}  # of each sequence that has computed any token
        self._tentative: dict[Sequence, int] = {}  # where the state after its drafts goes
        self._forks: dict[Sequence, int] = {}  # the length of the prefix that each shares with an earlier sequence
        self._coming: set[bytes] = set()  # the keys of the snapshots that the step being scheduled will leave
        self._zeros = slots  # the arrays have one slot more than the pool, which is never written

    def match(self, sequence: Sequence, longest: int) -> int:
        boundaries = range(round_down(longest, self.page_size), 0, -self.page_size)
        return next((length for length in (longest, *boundaries) if self._find(sequence, length) is not None), 0)

    def resume(self, sequence: Sequence, matched: int) -> None:
        if matched:
            slot = self._find(sequence, matched)
            assert slot is not None
            self.pool.hold(slot)
            self.slots[sequence] = slot

    def want_snapshot(self, sequence: Sequence, length: int) -> None:
        self._forks[sequence] = round_down(length, self.page_size)

    def chunk_stop(self, sequence: Sequence, stop: int) -> int:
        """Ends a chunk that could run to `stop` where a snapshot is wanted: at its fork, or its last page's end."""
        if sequence.computed < (fork := self._forks[sequence]) <= stop:
            return fork
        reusable = min(stop, len(sequence.tokens) - 1)  # the same prompt again must run its last token itself
        boundary = round_down(reusable, self.page_size)
        return boundary if boundary > sequence.computed else stop

    def commit(self, sequence: Sequence) -> None:
        if self._is_at_a_snapshot(sequence):
            self._coming.add(self._key(sequence, sequence.computed))

    def is_coming(self, sequence: Sequence, matched: int) -> bool:
        """Tells whether this step leaves a snapshot of a longer prefix of the sequence than `matched`."""
        if not self._coming:
            return False
        boundaries = range(round_down(sequence.reusable, self.page_size), matched, -self.page_size)
        return any(self._key(sequence, length) in self._coming for length in boundaries)

    def _is_at_a_snapshot(self, sequence: Sequence) -> bool:
        return sequence.computed % self.page_size == 0 and sequence.computed <= len(sequence.tokens)

    def advance(self, chunks: list[Chunk], drafting: Container[Sequence]) -> Slots:
        """Moves a whole step's sequences on.

        No slot is freed or published before all are chosen, since a step must not read a slot that it writes for
        another sequence.
        """
        read = [self.slots.get(chunk.sequence, self._zeros) for chunk in chunks]
        write = [
            self.pool.allocate() if slot == self._zeros or x in drafting or not self.pool.is_private(slot) else slot
            for (x, *_), slot in zip(chunks, read)
        ]
        for (sequence, *_), slot in zip(chunks, write):
            if sequence in drafting:
                self._tentative[sequence] = slot
            else:
                self._move(sequence, slot)
        self._coming.clear()
        return Slots(read, write)

    def _move(self, sequence: Sequence, slot: int) -> None:
        if (old := self.slots.get(sequence, slot)) != slot:
            self.pool.release([old])
        self.slots[sequence] = slot
        if self._is_at_a_snapshot(sequence):  # which is past the chunk if the step repeats
            self.pool.remember(slot, self._key(sequence, sequence.computed))

    def settle(self, sequence: Sequence, are_all_accepted: bool) -> None:
        """Keeps the state after the sequence's drafts, or the one before them."""
        unneeded = self._tentative.pop(sequence)
        if are_all_accepted:
            self.slots[sequence], unneeded = unneeded, self.slots[sequence]
        self.pool.release([unneeded])

    def release(self, sequence: Sequence) -> None:
        if sequence in self._tentative:
            self.settle(sequence, are_all_accepted=False)
        del self._forks[sequence]
        if (slot := self.slots.pop(sequence, None)) is None:
            return
        if self._keeps_partial_page(sequence):
            self.pool.remember(slot, self._key(sequence, sequence.computed))
        self.pool.release([slot])
