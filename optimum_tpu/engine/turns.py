"""The queue of waiting sequences, in which the submissions take turns."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain

from optimum_tpu.engine.sequence import Sequence


class Turns:
    """The submission with the fewest running sequences is next, and of equals the oldest.

    Within one submission, and among submissions of one sequence each, that is first come first served.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._length = 0
        self._shares: Counter[Hashable] = Counter()  # the running sequences of each submission that has any
        self._running = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.submission, OrderedDict())[sequence] = None
        self._length += 1

    def prepend(self, sequence: Sequence) -> None:
        self.append(sequence)
        self._queues.move_to_end(sequence.submission, last=False)
        self._queues[sequence.submission].move_to_end(sequence, last=False)

    def discard(self, sequence: Sequence) -> None:
        queue = self._queues.get(sequence.submission)
        if queue and sequence in queue:
            del queue[sequence]
            self._length -= 1
            if not queue:
                del self._queues[sequence.submission]

    def note_start(self, sequence: Sequence) -> None:
        """Takes a sequence out of the queue, and counts it as running."""
        self.discard(sequence)
        self._shares[sequence.submission] += 1
        self._running += 1

    def note_stop(self, sequence: Sequence) -> None:
        self._shares[sequence.submission] -= 1
        self._running -= 1
        if not self._shares[sequence.submission]:
            del self._shares[sequence.submission]

    def first(self) -> Sequence:
        """Returns the sequence whose turn it is. It looks at one submission more than are running, at most."""
        idle = next((submission for submission in self._queues if submission not in self._shares), None)
        submission = min(self._queues, key=self._shares.__getitem__) if idle is None else idle
        return next(iter(self._queues[submission]))

    def over_its_share(self) -> Hashable | None:
        """Returns the submission that runs the most sequences, if that is two or more above the one that is next."""
        if not self._length or self._running == len(self._shares):
            return None
        ((largest, share),) = self._shares.most_common(1)
        return largest if share > self._shares[self.first().submission] + 1 else None
