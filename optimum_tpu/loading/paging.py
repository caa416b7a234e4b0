"""What sequences take of the pages, and how the pages' memory is divided among the pools.

Sizes are in the tokens of `cache_tokens`: one is a token's place in every table. A sequence past a window takes fewer
than its length.
"""

from bisect import bisect_right
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import ceil

from optimum_tpu.graph.passes.layout import Layout
from optimum_tpu.graph.retention import LARGEST_PAGE, pages_by_pool

_MOST_PAGES = 512  # for one sequence, before pages are made larger


@dataclass(frozen=True)
class Paging:
    layout: Layout
    smallest_page: int
    step_tokens: int  # at most

    @cached_property
    def token_bytes(self) -> int:
        return sum(self.layout.entry_bytes(table.pool) for table in self.layout.tables)

    def page_size(self, longest: int) -> int:
        size = self.smallest_page
        while size < LARGEST_PAGE and longest > size * _MOST_PAGES:
            size *= 2
        return size

    def cost(self, length: int) -> int:
        """Returns the size of the smallest cache in which a sequence of this length can run."""
        return ceil(sum(pages * cost for pages, cost in zip(self._least_pages(length), self._page_costs(length))))

    def longest(self, cache_tokens: int, context: int) -> int:
        """Returns the longest sequence, of up to `context` tokens, that can run in a cache of this size."""
        return bisect_right(range(1, context + 1), cache_tokens, key=self.cost)

    def default_longest(self, cache_tokens: int, context: int) -> int:
        """Returns `longest`, unless pools that cannot lend to each other would then leave short sequences no room."""
        longest = self.longest(cache_tokens, context)
        if len(self.layout.pools) == 1:
            return longest
        return max(min(longest, cache_tokens), self.longest(cache_tokens // 2, context))

    def evenly(self, pages: int) -> list[int]:
        """Returns the pools that have this many pages for each table."""
        return [pages * sum(table.pool == pool for table in self.layout.tables) for pool in self.layout.pools]

    def divide(self, cache_tokens: int, longest: int) -> list[int]:
        """Returns the pages of each pool.

        The longest sequence gets its own first. Half of the cache, if so much is left, is divided as sequences would
        use it that have left no window, and the rest as the longest would.
        """
        spare = max(0, cache_tokens - self.cost(longest))
        for_short = min(spare, cache_tokens // 2)
        for_long = spare - for_short
        pools = zip(self._least_pages(longest), self._shares(1), self._shares(longest), self._page_costs(longest))
        return [
            least + (for_short * short_share + for_long * long_share) // page_cost
            for least, short_share, long_share, page_cost in pools
        ]

    def _least_pages(self, length: int) -> list[int]:
        return pages_by_pool(self.layout.tables, 1, length, self.page_size(length), self.step_tokens)

    def _page_costs(self, longest: int) -> list[Fraction]:
        """Returns the size of one page of each pool, in tokens."""
        if not self.token_bytes:
            return [Fraction(self.page_size(longest))]
        sizes = (self.page_size(longest) * self.layout.entry_bytes(pool) for pool in self.layout.pools)
        return [Fraction(size, self.token_bytes) for size in sizes]

    def _shares(self, length: int) -> list[Fraction]:
        """Returns each pool's share of what a sequence of this length keeps."""
        sizes = self.layout.kept_bytes(length)
        return [Fraction(size, sum(sizes)) for size in sizes] if self.token_bytes else [Fraction(1)]
