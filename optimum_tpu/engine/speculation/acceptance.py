"""How likely a sequence's next draft is to be accepted."""

from dataclasses import dataclass

# Evidence fades slowly as the text grows, so that a sequence whose drafts failed is tried again, but seldom. It fades
# faster as new evidence comes, so that drafting soon stops when the text turns hard.
_KEPT_PER_TOKEN = 0.995
_KEPT_PER_OUTCOME = 0.95


@dataclass
class Acceptance:
    """Counts accepted and rejected drafts. With no evidence, the chance is a half."""

    _accepted: float = 0.0
    _rejected: float = 0.0
    _length: int = 0  # of the sequence, when it was last counted

    def chance(self, length: int) -> float:
        kept = _KEPT_PER_TOKEN ** (length - self._length)
        return (1 + kept * self._accepted) / (2 + kept * (self._accepted + self._rejected))

    def count(self, length: int, drafted: int, accepted: int) -> None:
        """Takes a step's outcome. The drafts after the first that failed were never put to the test."""
        kept = _KEPT_PER_OUTCOME * _KEPT_PER_TOKEN ** (length - self._length)
        self._accepted = kept * self._accepted + accepted
        self._rejected = kept * self._rejected + (accepted < drafted)
        self._length = length
