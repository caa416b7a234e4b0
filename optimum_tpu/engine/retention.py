"""A small policy for each retention. The layers of one retention form a group, with one pool and one table."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator

from optimum_tpu.arithmetic import ceil_div, round_down
from optimum_tpu.engine.pool import Pool
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, PageCopy, Slots


class Group(ABC):
    def __init__(self, blocks: int, page_size: int) -> None:
        self.pool = Pool(blocks)
        self.page_size = page_size

    @abstractmethod
    def match(self, sequence: Sequence, longest: int) -> int:
        """Returns the longest prefix, of up to `longest` tokens, from which this group can resume the sequence."""

    def has_room(self, sequence: Sequence, matched: int) -> bool:
        """Tells whether all the sequence's tokens would fit now, after a prefix of `matched`."""
        return True

    @abstractmethod
    def resume(self, sequence: Sequence, matched: int) -> None:
        """Takes hold of that prefix."""

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """Makes room for the sequence's tokens up to `stop`, or returns False."""
        return True

    def commit(self, sequence: Sequence) -> None:  # noqa: B027 - a group may have nothing to do
        """Notes that the sequence's `computed` tokens will have run with the step that is being scheduled."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None: ...

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return sequence.prefix_key(length, self.page_size)

    def _find(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.find(self._key(sequence, length))

    def _keeps_partial_page(self, sequence: Sequence) -> bool:
        """Tells whether to keep a sequence's state from inside a page.

        Whoever asks for logits is running a decode loop of their own, and will be back with one more token.
        """
        is_inside_a_page = sequence.computed % self.page_size > 0
        return bool(sequence.request.logits) and is_inside_a_page and sequence.computed <= len(sequence.tokens)


class PageGroup(Group):
    """`AllTokens`: a sequence holds a page for every `page_size` tokens, and shares the full ones.

    A page that is kept part full is about to be written, so it is never shared. The first sequence that resumes from it
    goes on in it, and any other, such as a beam that has forked, in a copy.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        super().__init__(pages, page_size)
        self.tables: dict[Sequence, array] = {}
        self._published: dict[Sequence, int] = {}  # how many of a sequence's pages
        self._copies: list[PageCopy] = []

    def match(self, sequence: Sequence, longest: int) -> int:
        found = sum(1 for _ in self._cached_pages(sequence, longest))
        return min(found * self.page_size, longest)

    def has_room(self, sequence: Sequence, matched: int) -> bool:
        full_pages = self._cached_pages(sequence, round_down(matched, self.page_size))
        shared = sum(self.pool.holders[page] > 0 for page in full_pages)
        return ceil_div(sequence.length, self.page_size) - shared <= self.pool.free

    def resume(self, sequence: Sequence, matched: int) -> None:
        pages = array("i", self._cached_pages(sequence, matched))
        assert len(pages) == ceil_div(matched, self.page_size)
        for page in pages:
            self.pool.hold(page)
        if matched % self.page_size and self.pool.holders[pages[-1]] > 1:
            self.pool.release(pages[-1:])
            copy = PageCopy(source=pages[-1], target=self.pool.allocate())
            self._copies.append(copy)
            pages[-1] = copy.target
        self.tables[sequence] = pages
        self._published[sequence] = matched // self.page_size

    def take_copies(self) -> list[PageCopy]:
        copies = self._copies
        self._copies = []
        return copies

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        pages = self.tables[sequence]
        while len(pages) * self.page_size < stop:
            if not self.pool.free:
                return False
            pages.append(self.pool.allocate())
        return True

    def commit(self, sequence: Sequence) -> None:
        """Publishes the pages that are full.

        A layer writes before it attends, so even a sequence in this same step can share them. A page of generated
        tokens gets its key later, at the latest on release, since they must first be read.
        """
        full_pages = min(sequence.computed, len(sequence.tokens)) // self.page_size
        while (index := self._published[sequence]) < full_pages:
            self.pool.remember(self.tables[sequence][index], self._key(sequence, (index + 1) * self.page_size))
            self._published[sequence] += 1

    def release(self, sequence: Sequence) -> None:
        self.commit(sequence)
        del self._published[sequence]
        pages = self.tables.pop(sequence)
        if self._keeps_partial_page(sequence):
            self.pool.remember(pages[sequence.computed // self.page_size], self._key(sequence, sequence.computed))
        self.pool.release(pages)

    def _cached_pages(self, sequence: Sequence, length: int) -> Iterator[int]:
        """Yields the pages of the first `length` tokens, up to the first one that is missing."""
        for start in range(0, length, self.page_size):
            page = self._find(sequence, min(start + self.page_size, length))
            if page is None:
                return
            yield page


class SlotGroup(Group):
    """`PerSequence`: a sequence holds one slot, which each step overwrites.

    Such a state cannot be cut back to a prefix. So the prefix cache keeps snapshots: where a prompt's chunk ends on a
    page boundary, its slot is published, and the next chunk reads it and writes another. A sequence therefore holds
    two slots at most, and a pool of twice the batch size always has room.
    """

    def __init__(self, slots: int, page_size: int) -> None:
        super().__init__(slots, page_size)
        self.slots: dict[Sequence, int] = {}  # of each sequence that has computed any token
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

    def advance(self, chunks: list[Chunk]) -> Slots:
        """Moves a whole step's sequences on.

        No slot is freed or published before all are chosen, since a step must not read a slot that it writes for
        another sequence.
        """
        read = [self.slots.get(chunk.sequence, self._zeros) for chunk in chunks]
        write = [slot if slot != self._zeros and self.pool.is_private(slot) else self.pool.allocate() for slot in read]
        self.pool.release([old for old, new in zip(read, write) if old not in (new, self._zeros)])
        for (sequence, *_), slot in zip(chunks, write):
            self.slots[sequence] = slot
            if self._is_at_a_snapshot(sequence):  # which is past the chunk if the step repeats
                self.pool.remember(slot, self._key(sequence, sequence.computed))
        self._coming.clear()
        return Slots(read, write)

    def release(self, sequence: Sequence) -> None:
        del self._forks[sequence]
        if (slot := self.slots.pop(sequence, None)) is None:
            return
        if self._keeps_partial_page(sequence):
            self.pool.remember(slot, self._key(sequence, sequence.computed))
        self.pool.release([slot])
