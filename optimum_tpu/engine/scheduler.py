"""Chooses the tokens of each step. There is no tensor here."""

import time
from collections.abc import Iterator
from itertools import islice

from optimum_tpu.engine.cache import CacheManager
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafts import Draft, gather
from optimum_tpu.engine.speculation.planning import plan
from optimum_tpu.engine.step import Chunk, Step
from optimum_tpu.engine.turns import Turns


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.cache = CacheManager(limits)
        self.waiting = Turns()
        self.running: dict[Sequence, None] = {}  # oldest first, so decoding sequences mostly precede the prompts
        self.prefix_hit_tokens = 0
        self.preemptions = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._free_batch_indices = list(range(limits.max_batch_size))
        self._without_room: Sequence | None = None
        self._used_pages_then = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        if sequence in self.running:
            self._release(sequence)

    def schedule(self) -> Step | None:
        """Returns the next step, if there is work. The caller must run it: its tokens already count as computed."""
        chunks: list[Chunk] = []
        admitted: list[Sequence] = []
        # A prompt that stops early for a snapshot is charged in full, so that its rest fits into the next step and
        # no younger sequence has to sit that step out.
        budget = self.limits.max_step_tokens
        preemptions = self.preemptions
        self._make_way()
        for sequence in list(self.running):
            if budget > 0 and sequence in self.running and (chunk := self._next_chunk(sequence, budget)):
                chunks.append(chunk)
                budget -= sequence.length - chunk.start
        while budget > 0 and self.preemptions == preemptions and (newcomer := self._admit_next()):
            chunk = self._next_chunk(newcomer, budget)
            assert chunk, "a sequence is admitted only if it has room"
            chunks.append(chunk)
            admitted.append(newcomer)
            budget -= newcomer.length - chunk.start
        if not chunks:
            return None

        tokens = sum(stop - start for _, start, stop, _ in chunks)
        draws = [chunk for chunk in chunks if chunk.is_last and chunk.sequence.request.max_new_tokens]
        only_decodes = len(draws) == tokens and not admitted
        drafts = self._reserve_drafts(draws) if only_decodes else {}
        repeats = self._reserve_repeats(draws) if only_decodes and not drafts else 1
        for sequence, start, stop, _ in draws:
            if sequence in drafts:  # it moves on in `settle`. Until then nothing that it needs is freed or published.
                sequence.computed = start
            else:
                sequence.length = min(stop + repeats, sequence.max_length)
                sequence.computed = sequence.length - 1
        if drafts:
            chunks = _with_drafts(chunks, drafts)
            draws = [Chunk(x, place, place + 1, True) for x, start, stop, _ in chunks for place in range(start, stop)]
            tokens = len(draws)
        pages, slots, copies = self.cache.locate(chunks, drafts)
        return Step(chunks, tokens, draws, repeats, admitted, pages, slots, copies, drafts)

    def must_be_read(self, step: Step) -> bool:
        """Tells whether the next step needs this one's tokens: to know where it starts, or to draft from them."""
        if step.drafts:
            return True
        is_prefill_over = not step.admitted and len(step.draws) == len(step.chunks)
        return is_prefill_over and bool(plan(self.running, self.limits))

    def settle(self, step: Step, drawn: list[list[int]]) -> Iterator[tuple[Sequence, list[int]]]:
        """Yields the new tokens of each sequence that has not ended, from those of each of the step's draws."""
        if not step.drafts:
            yield from ((x, tokens) for (x, *_), tokens in zip(step.draws, drawn) if not x.ended)
            return
        rows = iter(drawn)
        for sequence, start, stop, _ in step.chunks:
            tokens = [token for (token,) in islice(rows, stop - start)]
            if not sequence.ended:
                draft = step.drafts.get(sequence)
                yield sequence, self._accept(sequence, draft.tokens, tokens) if draft else tokens

    def _accept(self, sequence: Sequence, drafts: list[int], drawn: list[int]) -> list[int]:
        """Moves the sequence past the drafts that were drawn. Returns them, and the token that was drawn after them."""
        accepted = next((index for index, draft in enumerate(drafts) if draft != drawn[index]), len(drafts))
        sequence.acceptance.count(sequence.length, len(drafts), accepted)
        sequence.length += accepted + 1
        if self.cache.settle(sequence, are_all_accepted=accepted == len(drafts)):  # or its next chunk runs them again
            sequence.computed = sequence.length - 1
        self.drafted_tokens += len(drafts)
        self.accepted_tokens += accepted
        return drawn[: accepted + 1]

    def _reserve_drafts(self, decodes: list[Chunk]) -> dict[Sequence, Draft]:
        """Returns the drafts that a decode step is to verify, and makes room for them. Nobody is preempted for it."""
        if any(sequence.length > len(sequence.tokens) for sequence, _, _, _ in decodes):
            return {}
        drafts = gather(plan([chunk.sequence for chunk in decodes], self.limits), self.limits.vocab_size)
        return {x: draft for x, draft in drafts.items() if self.cache.reserve(x, x.length + len(draft.tokens))}

    def _reserve_repeats(self, decodes: list[Chunk]) -> int:
        """Returns how often a decode step is to run, and makes room for that. Nobody is preempted for it."""
        # A constraint must see each token before the next is drawn, and logits are too large to pile up on the devices.
        if any(sequence.request.constraint or sequence.request.drawn_logits for sequence, _, _, _ in decodes):
            return 1
        repeats = self.limits.pace.repeats(len(decodes), sum(chunk.stop for chunk in decodes))
        if repeats == 1:
            return 1
        counts = [min(repeats, sequence.max_length - stop) for sequence, _, stop, _ in decodes]
        has_room = all(self.cache.reserve(chunk.sequence, chunk.start + count) for chunk, count in zip(decodes, counts))
        return max(counts) if has_room else 1

    def _make_way(self) -> None:
        """Preempts one sequence of a submission that has more than its share, if the one that is next cannot start."""
        submission = self.waiting.over_its_share()
        if submission and (not self._free_batch_indices or self._has_no_room(self.waiting.first())):
            self._preempt(next(sequence for sequence in reversed(self.running) if sequence.submission is submission))

    def _has_no_room(self, sequence: Sequence) -> bool:
        """Tells whether the sequence was turned away, and since then none has ended and no window has made room."""
        return sequence is self._without_room and self.cache.used_pages >= self._used_pages_then

    def _admit_next(self) -> Sequence | None:
        """Starts the sequence whose turn it is, from its longest cached prefix, if there is room for it."""
        if not self.waiting or not self._free_batch_indices:
            return None
        sequence = self.waiting.first()
        if self._has_no_room(sequence):
            return None
        matched = self.cache.match(sequence)
        if self.cache.will_match_more(sequence, matched):
            return None
        if not self.cache.admit(sequence, matched):
            self._without_room = sequence
            self._used_pages_then = self.cache.used_pages
            return None
        sequence.computed = matched
        sequence.batch_index = self._free_batch_indices.pop()
        if sequence.queued_seconds is None:
            sequence.queued_seconds = time.monotonic() - sequence.submitted
            sequence.cached_tokens = matched
            self.prefix_hit_tokens += matched
        self.waiting.note_start(sequence)
        self.running[sequence] = None
        return sequence

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk | None:
        """Takes up to `budget` of a running sequence's tokens. Room is made at the cost of the youngest sequences."""
        start = sequence.computed
        length = sequence.length
        has_drawn_its_last = length == sequence.max_length and sequence.request.max_new_tokens
        if start == length or has_drawn_its_last:  # that token is never run, since nothing follows it
            return None
        if start + 1 == length and start % self.limits.page_size:  # inside a page, a cache has nothing to do
            sequence.computed = length
            return Chunk(sequence, start, length, True)
        furthest = min(length, start + budget)
        while not self.cache.reserve(sequence, furthest):
            youngest = next(reversed(self.running))
            self._preempt(youngest)
            if youngest is sequence:
                return None
        stop = self.cache.chunk_stop(sequence, furthest)
        sequence.computed = stop
        self.cache.commit(sequence)
        return Chunk(sequence, start, stop, stop == length)

    def _preempt(self, sequence: Sequence) -> None:
        """Sends a sequence back to the head of the queue, from where it will be computed again."""
        self._release(sequence)
        self.waiting.prepend(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._without_room = None
        sequence.computed = 0
        self._free_batch_indices.append(sequence.batch_index)
        del self.running[sequence]
        self.waiting.note_stop(sequence)


def _with_drafts(decodes: list[Chunk], drafts: dict[Sequence, Draft]) -> list[Chunk]:
    """Puts the chunks that grow last. Kernels have a quicker way for the single tokens with which a step begins."""
    plain = [chunk for chunk in decodes if chunk.sequence not in drafts]
    return plain + [Chunk(x, x.length - 1, x.length + len(draft.tokens), True) for x, draft in drafts.items()]
