"""Chooses the tokens of each step. There is no tensor here."""

import time
from collections.abc import Iterator
from itertools import chain, islice

from optimum_tpu.engine.cache import CacheManager
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafts import Draft, gather
from optimum_tpu.engine.speculation.planning import plan
from optimum_tpu.engine.step import Chunk, Step, StepResult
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
        drafts, repeats = self._reserve_drafts(draws) if only_decodes else ({}, 1)
        if only_decodes and not drafts:
            repeats = self._reserve_repeats(draws)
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
        return is_prefill_over and plan(self.running, self.limits) is not None

    def settle(self, step: Step, result: StepResult) -> Iterator[tuple[Sequence, list[int]]]:
        """Yields the new tokens of each sequence that has not ended. `result` keeps only the logprobs of those."""
        if not step.drafts:
            yield from ((x, tokens) for (x, *_), tokens in zip(step.draws, result.tokens) if not x.ended)
            return
        rows = iter(result.tokens)
        for sequence, start, stop, _ in step.chunks:
            drawn = list(chain.from_iterable(islice(rows, stop - start)))
            if sequence.ended:
                continue
            if draft := step.drafts.get(sequence):
                kept = self._accept(sequence, draft, drawn, step.repeats)
                result.keep_logprobs(sequence, kept)
                drawn = [drawn[index] for index in kept]
            yield sequence, drawn

    def _accept(self, sequence: Sequence, draft: Draft, drawn: list[int], repeats: int) -> list[int]:
        """Moves the sequence past the drafts that were drawn, and the token after them, as the devices did.

        `drawn` has each draw's token of each repeat. Returns the indices there of those that the sequence keeps.
        """
        kept: list[int] = []
        for repeat in range(repeats):
            indices = range(repeat, len(drawn), repeats)
            drafts = draft.from_offset(len(kept))
            accepted = next((depth for depth, x in enumerate(drafts) if x != drawn[indices[depth]]), len(drafts))
            kept += indices[: accepted + 1]
            sequence.acceptance.count(sequence.length, len(drafts), accepted)
            sequence.length += accepted + 1
            self.drafted_tokens += len(drafts)
            self.accepted_tokens += accepted
            if drawn[kept[-1]] in sequence.final_tokens:
                break
        if self.cache.settle(sequence, are_all_accepted=accepted == len(drafts)):  # or its next chunk runs them again
            sequence.computed = sequence.length - 1
        return kept

    def _reserve_drafts(self, decodes: list[Chunk]) -> tuple[dict[Sequence, Draft], int]:
        """Returns the drafts that a decode step is to verify, and how often it runs. Nobody is preempted for room."""
        sequences = [chunk.sequence for chunk in decodes]
        is_all_read = all(sequence.length == len(sequence.tokens) for sequence in sequences)
        if not is_all_read or not (planned := plan(sequences, self.limits)):
            return {}, 1
        drafts = gather(planned, self.limits.vocab_size)

        def most_repeats(sequence: Sequence) -> int:
            return drafts[sequence].steps if sequence in drafts else sequence.max_length - sequence.length

        def reserve(sequence: Sequence, repeats: int) -> bool:
            tokens_per_step = 1 + drafts[sequence].per_step if sequence in drafts else 1
            return self.cache.reserve(sequence, sequence.length - 1 + repeats * tokens_per_step)

        repeats = min(planned.repeats, *map(most_repeats, sequences))
        if drafts and repeats > 1 and all(reserve(sequence, repeats) for sequence in sequences):
            return drafts, repeats
        return {sequence: draft for sequence, draft in drafts.items() if reserve(sequence, 1)}, 1

    def _reserve_repeats(self, decodes: list[Chunk]) -> int:
        """Returns how often a decode step is to run, and makes room for that. Nobody is preempted for it."""
        if any(chunk.sequence.request.is_read_each_step for chunk in decodes):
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
    return plain + [Chunk(x, x.length - 1, x.length + draft.per_step, True) for x, draft in drafts.items()]
