"""Keeps track of where each sequence's state lies, in every group of layers. It deals in integers only."""

from array import array
from collections import Counter, abc

from optimum_tpu.engine.groups.group import Group
from optimum_tpu.engine.groups.pages import PageGroup, WindowGroup
from optimum_tpu.engine.groups.slots import SlotGroup
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.pool import Pool
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Chunk, PageCopy, Slots
from optimum_tpu.graph.retention import AllTokens, Window

_POLICIES = {AllTokens: PageGroup, Window: WindowGroup}


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.pools = [Pool(pages) for pages in limits.pool_pages]
        self.page_groups = [
            _POLICIES[type(retention)](limits, table, self.pools[pool])
            for table, (retention, pool) in enumerate(limits.tables)
        ]
        self.slots = SlotGroup(limits.state_slots, limits.page_size) if limits.state_slots else None
        self._groups: list[Group] = [*self.page_groups, self.slots] if self.slots else [*self.page_groups]
        self._copies: list[PageCopy] = []

    @property
    def used_pages(self) -> int:
        return sum(len(pool.holders) - pool.free for pool in self.pools)

    def match(self, sequence: Sequence) -> int:
        """Returns the longest prefix from which every group can resume. A hit in some groups alone would be wrong."""
        return _common_prefix(self._groups, sequence)

    def will_match_more(self, sequence: Sequence, matched: int) -> bool:
        """Tells whether a longer prefix is there after this step. Pages can be shared within a step, but not slots."""
        return self.slots is not None and self.slots.is_coming(sequence, matched)

    def admit(self, sequence: Sequence, matched: int) -> bool:
        """Takes hold of the matched prefix, unless the rest of the sequence would not fit beside those that run."""
        wanted: Counter[Pool] = Counter()
        for pages in self.page_groups:
            wanted[pages.pool] += pages.pages_wanted(sequence, matched)
        if any(count > pool.free for pool, count in wanted.items()):
            return False
        for group in self._groups:
            group.resume(sequence, matched)
        for pages in self.page_groups:  # only now, or a copy could take a page that another group has matched
            self._copies += pages.unshare(sequence, matched)
        if self.slots:  # where this prompt parts from an earlier one, as after a system prompt, others will too
            self.slots.want_snapshot(sequence, _common_prefix(self.page_groups, sequence))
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

    def locate(
        self, chunks: list[Chunk], drafting: abc.Container[Sequence]
    ) -> tuple[list[list[array]], Slots | None, list[PageCopy]]:
        """Closes a step, and returns the pages and the slots of its chunks, and the pages to copy first."""
        pages = []
        for group in self.page_groups:
            pages.append([group.tables[chunk.sequence] for chunk in chunks])
            group.close_step()
        slots = self.slots.advance(chunks, drafting) if self.slots else None
        copies = self._copies
        self._copies = []
        return pages, slots, copies

    def settle(self, sequence: Sequence, are_all_accepted: bool) -> bool:
        """Drops what rejected drafts have left. Returns False if the state of the accepted ones went with it.

        In pages there is nothing to drop, since later tokens write over it.
        """
        if self.slots is None:
            return True
        self.slots.settle(sequence, are_all_accepted)
        return are_all_accepted

    def release(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.release(sequence)

    def forget_all(self) -> None:
        """Empties the prefix cache."""
        for group in self._groups:
            group.pool.forget_all()


def _common_prefix(groups: abc.Sequence[Group], sequence: Sequence) -> int:
    """Asks the groups until they agree. One that can resume from a prefix may not be able to from a shorter one."""
    length = sequence.reusable
    unasked = list(groups)
    while unasked:
        group = unasked.pop(0)
        if (shorter := group.match(sequence, length)) < length:
            length = shorter
            unasked = [other for other in groups if other is not group]
    return length
