"""Keeps track of where each sequence's state lies, in every group of layers. It deals in integers only."""

from array import array

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.retention import Group, PageGroup, SlotGroup
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, PageCopy, Slots


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.pages = PageGroup(limits.pages, limits.page_size)
        self.slots = SlotGroup(limits.state_slots, limits.page_size) if limits.state_slots else None
        self._groups: list[Group] = [self.pages, self.slots] if self.slots else [self.pages]

    @property
    def used_pages(self) -> int:
        return len(self.pages.pool.holders) - self.pages.pool.free

    def match(self, sequence: Sequence) -> int:
        """Returns the longest prefix from which every group can resume. A hit in some groups alone would be wrong."""
        length = sequence.reusable
        unasked = list(self._groups)
        while unasked:
            group = unasked.pop(0)
            if (shorter := group.match(sequence, length)) < length:
                length = shorter
                unasked = [other for other in self._groups if other is not group]
        return length

    def will_match_more(self, sequence: Sequence, matched: int) -> bool:
        """Tells whether a longer prefix is there after this step. Pages can be shared within a step, but not slots."""
        return self.slots is not None and self.slots.is_coming(sequence, matched)

    def admit(self, sequence: Sequence, matched: int) -> bool:
        """Takes hold of the matched prefix, unless the rest of the sequence would not fit beside those that run."""
        if not all(group.has_room(sequence, matched) for group in self._groups):
            return False
        for group in self._groups:
            group.resume(sequence, matched)
        if self.slots:  # where this prompt parts from an earlier one, as after a system prompt, others will too
            self.slots.want_snapshot(sequence, self.pages.match(sequence, sequence.reusable))
        return True

    def chunk_stop(self, sequence: Sequence, stop: int) -> int:
        """Returns where to end the sequence's next chunk, which the step has room to run up to `stop`."""
        return self.slots.chunk_stop(sequence, stop) if self.slots else stop

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """Makes room for the next chunk, or returns False."""
        for group in self._groups:  # noqa: SIM110 - `all` takes twice as long, and this runs for every token
            if not group.reserve(sequence, stop):
                return False
        return True

    def commit(self, sequence: Sequence) -> None:
        """Publishes what other sequences can share once the sequence's chunk is in the step."""
        for group in self._groups:
            group.commit(sequence)

    def locate(self, chunks: list[Chunk]) -> tuple[list[array], Slots | None, list[PageCopy]]:
        """Closes a step, and returns the pages and the slots of its chunks, and the pages to copy first."""
        pages = [self.pages.tables[chunk.sequence] for chunk in chunks]
        slots = self.slots.advance(chunks) if self.slots else None
        return pages, slots, self.pages.take_copies()

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)

    def forget_all(self) -> None:
        """Empties the prefix cache."""
        for group in self._groups:
            group.pool.forget_all()
