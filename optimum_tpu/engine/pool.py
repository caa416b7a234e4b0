"""Who holds each block of a cache, be it a page or a slot, and which prefixes the blocks still remember."""

from collections import OrderedDict
from collections.abc import Sequence


class Pool:
    """A block that nobody holds is free, but keeps its contents, and can be found by its key, until it is reused."""

    def __init__(self, blocks: int) -> None:
        self.holders = [0] * blocks
        self._free = OrderedDict.fromkeys(range(blocks))  # reused from the front
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        block = next(iter(self._free))
        self.hold(block)
        self.forget(block)
        return block

    def hold(self, block: int) -> None:
        self._free.pop(block, None)
        self.holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix outlives its continuation
            assert self.holders[block] > 0
            self.holders[block] -= 1
            if not self.holders[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)  # one that remembers nothing goes first

    def is_private(self, block: int) -> bool:
        """Tells whether its holder may overwrite the block, since nobody else holds it or can find it."""
        return self.holders[block] == 1 and block not in self._key_of

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def remember(self, block: int, key: bytes) -> None:
        """Names a block, in place of any name that it had, unless another block has that name."""
        if key not in self._block_of:
            self.forget(block)
            self._block_of[key] = block
            self._key_of[block] = key

    def forget(self, block: int) -> None:
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]

    def forget_all(self) -> None:
        self._block_of.clear()
        self._key_of.clear()
