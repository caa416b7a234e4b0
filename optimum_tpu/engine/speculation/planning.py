"""Decides how many drafts are worth their time. Like the pace, it is reckoned and never timed."""

from collections import abc, defaultdict

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS, Drafter

# What a step that verifies leaves behind is not known until it is read. So the devices wait while the host works.
_TURNAROUND_SECONDS = 0.001
_TURNAROUND_SECONDS_PER_SEQUENCE = 1e-5


def plan(sequences: abc.Collection[Sequence], limits: Limits) -> dict[Sequence, int]:
    """Returns the numbers of drafts at which these decode fastest. It is empty if plain steps would."""
    room = min(limits.max_step_tokens, limits.row_buckets[-1]) - len(sequences)
    candidates = [sequence for sequence in sequences if sequence.speculation]
    if room <= 0 or not candidates:
        return {}
    chances = {sequence: sequence.acceptance.chance(len(sequence.tokens)) for sequence in candidates}
    candidates.sort(key=chances.__getitem__, reverse=True)
    plain_seconds = limits.pace.seconds(len(sequences), sum(sequence.length for sequence in sequences))

    def pays(sequence: Sequence, depth: int) -> bool:
        """Tells whether the draft at this depth gives more tokens than its share of the step's time would."""
        return chances[sequence] ** depth * plain_seconds > len(sequences) * limits.pace.per_sequence

    candidates = [sequence for sequence in candidates if pays(sequence, 1) and _can_draft(sequence)]
    tokens: float = len(sequences)
    seconds = plain_seconds + _TURNAROUND_SECONDS + len(sequences) * _TURNAROUND_SECONDS_PER_SEQUENCE
    counts: dict[Sequence, int] = {}
    best: dict[Sequence, int] = {}
    best_token_seconds = plain_seconds / tokens
    for depth in range(1, MAX_DRAFTS + 1):
        candidates = [x for x in candidates if depth <= _most_drafts(x) and pays(x, depth)][:room]
        if not candidates:
            break
        room -= len(candidates)
        counts = counts | dict.fromkeys(candidates, depth)
        tokens += sum(chances[sequence] ** depth for sequence in candidates)
        seconds += len(candidates) * limits.pace.per_sequence
        seconds += sum(drafter.seconds(own, depth) for drafter, own in by_drafter(candidates).items())
        if seconds / tokens < best_token_seconds:
            best = counts
            best_token_seconds = seconds / tokens
    return best


def by_drafter(sequences: abc.Iterable[Sequence]) -> dict[Drafter, list[Sequence]]:
    groups = defaultdict(list)
    for sequence in sequences:
        assert sequence.speculation
        groups[sequence.speculation.drafter].append(sequence)
    return groups


def _can_draft(sequence: Sequence) -> bool:
    """A prompt's last token may be all that is left of it, and its scores or states may still be wanted."""
    assert sequence.speculation
    return sequence.length > len(sequence.request.prompt) and sequence.speculation.drafter.can_draft(sequence)


def _most_drafts(sequence: Sequence) -> int:
    """Leaves room for the token that is drawn after the last."""
    assert sequence.speculation
    return min(sequence.speculation.max_drafts, sequence.max_length - sequence.length - 1)
