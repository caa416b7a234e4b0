"""Decides how many drafts are worth their time. Like the pace, it is reckoned and never timed."""

from collections import abc, defaultdict
from typing import NamedTuple

from optimum_tpu.engine.limits import Limits, repeats_with_drafts
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS, Drafter

# What a launch that verifies leaves behind is not known until it is read. So the devices wait while the host works.
_TURNAROUND_SECONDS = 0.002
_TURNAROUND_SECONDS_PER_SEQUENCE = 1e-5


class Plan(NamedTuple):
    per_step: dict[Sequence, int]  # how many drafts a step verifies, for the sequences that get any
    repeats: int  # at most

    def tokens_wanted(self, sequence: Sequence) -> int:
        """Returns how far ahead to guess, so that every step has drafts even if all are accepted."""
        return min(self.repeats * (self.per_step[sequence] + 1) - 1, _room_for_drafts(sequence))


def plan(sequences: abc.Collection[Sequence], limits: Limits) -> Plan | None:
    """Returns the numbers of drafts at which these decode fastest, or None if plain steps would."""
    if len(sequences) >= limits.most_verified or not any(sequence.speculation for sequence in sequences):
        return None
    plain_seconds = limits.pace.seconds(len(sequences), sum(sequence.length for sequence in sequences))
    turnaround_seconds = _TURNAROUND_SECONDS + len(sequences) * _TURNAROUND_SECONDS_PER_SEQUENCE
    # A recurrent state cannot be cut back on the devices.
    may_repeat = not limits.state_slots and not any(sequence.request.is_read_each_step for sequence in sequences)
    tokens: float = len(sequences)
    step_seconds = plain_seconds
    drafting_seconds = 0.0
    counts: dict[Sequence, int] = {}
    best = None
    best_token_seconds = plain_seconds / tokens
    for depth, chances in _drafts_that_pay(sequences, limits, plain_seconds):
        counts = counts | dict.fromkeys(chances, depth)
        tokens += sum(chances.values())
        step_seconds += len(chances) * limits.pace.per_sequence
        drafting_seconds += sum(drafter.seconds(own, depth) for drafter, own in by_drafter(chances).items())
        # Guesses beyond a rejection are worth little, so only a drafter that takes no time is asked for them.
        repeats = repeats_with_drafts(step_seconds) if may_repeat and not drafting_seconds else 1
        token_seconds = (step_seconds + drafting_seconds + turnaround_seconds / repeats) / tokens
        if token_seconds < best_token_seconds:
            best = Plan(counts, repeats)
            best_token_seconds = token_seconds
    return best


def by_drafter(sequences: abc.Iterable[Sequence]) -> dict[Drafter, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        assert sequence.speculation
        groups[sequence.speculation.drafter].append(sequence)
    return groups


def _drafts_that_pay(
    sequences: abc.Collection[Sequence], limits: Limits, plain_seconds: float
) -> abc.Iterator[tuple[int, dict[Sequence, float]]]:
    """Yields each depth, with the sequences whose draft there pays and fits in the step, and its chance to be kept."""
    chances = {x: x.acceptance.chance(len(x.tokens)) for x in sequences if x.speculation}

    def pays(sequence: Sequence, depth: int) -> bool:
        """Tells whether the draft at this depth gives more tokens than its share of the step's time would."""
        return chances[sequence] ** depth * plain_seconds > len(sequences) * limits.pace.per_sequence

    likeliest_first = sorted(chances, key=chances.__getitem__, reverse=True)
    candidates = [x for x in likeliest_first if pays(x, 1) and _can_draft(x)]
    room = limits.most_verified - len(sequences)
    for depth in range(1, MAX_DRAFTS + 1):
        candidates = [x for x in candidates if depth <= _most_drafts(x) and pays(x, depth)][:room]
        if not candidates:
            return
        room -= len(candidates)
        yield depth, {x: chances[x] ** depth for x in candidates}


def _can_draft(sequence: Sequence) -> bool:
    """A prompt's last token may be all that is left of it, and its scores or states may still be wanted."""
    assert sequence.speculation
    return sequence.length > len(sequence.request.prompt) and sequence.speculation.drafter.can_draft(sequence)


def _most_drafts(sequence: Sequence) -> int:
    assert sequence.speculation
    return min(sequence.speculation.max_drafts, _room_for_drafts(sequence))


def _room_for_drafts(sequence: Sequence) -> int:
    """Returns how many fit before the sequence's end, with the token that is drawn after the last."""
    return sequence.max_length - sequence.length - 1
