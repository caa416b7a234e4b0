"""Chooses the cheapest sampler that serves all of a step's rows, and turns their settings into its uploads."""

from collections.abc import Iterable
from itertools import zip_longest

import numpy as np

from optimum_tpu.engine.request import NO_TOKEN, Request, Sampling
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS
from optimum_tpu.engine.step import Masks, Step
from optimum_tpu.executor.drawing import HISTORY_ENTRIES, SAMPLERS, Settings
from optimum_tpu.executor.noise import turns_of
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampling import GENERATED, IN_PROMPT, IS_EOS, SHORTLIST

_HUGE_TOP_K = 2**31  # more than any vocabulary, and within what a float holds
_COLDEST = 1e-30


class Sampler:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._limits = programs.stages.limits
        self._vocabulary = programs.stages.width * self._limits.devices  # with its padding
        # A row for each batch index, and a last one for padding.
        self._padding = self._limits.max_batch_size
        self._settings = np.array([Settings(history=self._padding)] * (self._padding + 1), np.float32)
        self._plain_from = np.zeros(self._padding + 1)  # the length from which a sequence needs no sampler
        self._unloaded: set[int] = set()  # the batch indices whose sequence needs a history, and has none there yet
        self._is_biased = [False] * self._padding  # whether the biases on the devices are other than zeros
        self._allows_all = np.full(self._vocabulary // 32, -1, np.int32).data
        self._unmasked_rows = 0  # the bucket for which the devices hold masks that allow everything, if any

    def admit(self, sequences: Iterable[Sequence]) -> None:
        """Notes that these sequences have taken over their batch indices."""
        for sequence in sequences:
            index = sequence.batch_index
            request = sequence.request
            self._unloaded.discard(index)
            if _is_adjusted(request) or _eos_allowed_from(request):
                self._unloaded.add(index)
            self._settings[index] = _settings(request, index if index in self._unloaded else self._padding)
            is_always_sampled = request.sampling.temperature or _is_adjusted(request)
            self._plain_from[index] = np.inf if is_always_sampled else _eos_allowed_from(request)

    def prepare(self, step: Step, masks: Masks, rows: int) -> tuple[str, dict[str, np.ndarray]]:
        """Returns the stage that draws the step's tokens, and what to upload for it."""
        indices = [chunk.sequence.batch_index for chunk in step.draws]
        lengths = [chunk.stop for chunk in step.draws]
        if not masks and (self._plain_from[indices] <= lengths).all():
            return "head", {}
        # All at once, so that no later sampling value causes a compilation.
        self._programs.compile([*((name, rows) for name in (*SAMPLERS, "head")), ("load_history", 0), ("load_bias", 0)])
        if not self._unloaded.isdisjoint(indices):
            for chunk in step.draws:
                if chunk.sequence.batch_index in self._unloaded:
                    self._load_history(chunk.sequence)
        settings = self._settings[indices + [self._padding] * (rows - len(indices))]
        uploads = {"settings": settings, "turns": turns_of(step, rows)}
        if masks or self._unmasked_rows != rows:
            uploads["words"] = self._words([masks.get(draw) for draw in step.draws], rows)
            self._unmasked_rows = 0 if masks else rows
        if any(_has_penalty(sequence.request.sampling) for sequence in step.drafts):
            return "sample_after_drafts", uploads | {"drafts": _drafts_before(step, rows)}
        return _cheapest_sampler(Settings(*settings.T)), uploads

    def _load_history(self, sequence: Sequence) -> None:
        """Uploads which tokens the sequence has seen so far, and its biases. From then on the devices count."""
        index = sequence.batch_index
        entries = _history_entries(sequence)
        for start in range(0, len(entries), HISTORY_ENTRIES):
            part = entries[start : start + HISTORY_ENTRIES]
            pairs = np.full((1 + HISTORY_ENTRIES, 2), NO_TOKEN, np.int32)
            pairs[0] = index, start > 0
            pairs[1 : 1 + len(part)] = part
            self._programs.run("load_history", history=pairs)
        logit_bias = sequence.request.sampling.logit_bias
        if logit_bias or self._is_biased[index]:
            bias = np.zeros(self._vocabulary, np.float32)
            bias[list(logit_bias)] = list(logit_bias.values())
            self._programs.run(
                "load_bias", index=np.array([index], np.int32), bias=bias.reshape(self._limits.devices, -1)
            )
            self._is_biased[index] = bool(logit_bias)
        self._unloaded.remove(index)

    def _words(self, masks: Iterable[np.ndarray | None], rows: int) -> np.ndarray:
        """Returns the masks' bits as `[devices * rows, words on each device]`."""
        width = self._vocabulary // 32
        words = np.zeros(rows * width, np.int32)
        target = words.data  # NumPy would give up the interpreter lock for each row, and wait to get it back
        for start, mask in zip_longest(range(0, len(words), width), masks):
            bits = self._allows_all if mask is None else mask.data[:width]
            target[start : start + len(bits)] = bits
        devices = self._limits.devices
        return words.reshape(rows, devices, -1).swapaxes(0, 1).reshape(devices * rows, -1)


def _history_entries(sequence: Sequence) -> np.ndarray:
    """Returns `[n, 2]`: each token whose entry in the sequence's history is not 0, and that entry."""
    prompt, generated = np.split(np.array(sequence.tokens), [len(sequence.request.prompt)])
    eos = np.array([token for token in set(sequence.request.eos_token_ids) if 0 <= token < 2**31], np.int32)
    parts = {IN_PROMPT: np.unique(prompt), IS_EOS: eos, GENERATED: generated}
    tokens, places = np.unique(np.concatenate(list(parts.values())), return_inverse=True)
    amounts = np.repeat(list(parts), [len(part) for part in parts.values()])
    return np.column_stack([tokens, np.bincount(places, amounts)])


def _drafts_before(step: Step, rows: int) -> np.ndarray:
    """Returns `[rows, MAX_DRAFTS]`: the drafts that come before each draw, the nearest first, and then NO_TOKEN."""
    before = np.full((rows, MAX_DRAFTS), NO_TOKEN, np.int32)
    for row, (sequence, _, stop, _) in enumerate(step.draws):
        if draft := step.drafts.get(sequence):
            count = stop - sequence.length
            before[row, :count] = draft.tokens[:count][::-1]
    return before


def _has_penalty(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty)


def _is_adjusted(request: Request) -> bool:
    return _has_penalty(request.sampling) or bool(request.sampling.logit_bias)


def _eos_allowed_from(request: Request) -> int:
    """Returns the length from which the request may draw an EOS token, or 0 if it always may."""
    return len(request.prompt) + request.min_new_tokens if request.min_new_tokens and request.eos_token_ids else 0


def _settings(request: Request, history: int) -> Settings:
    sampling = request.sampling
    greedy = Settings(history, sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
    if not sampling.temperature:
        return greedy
    return greedy._replace(
        noise=1,
        temperature=max(sampling.temperature, _COLDEST),
        top_k=min(sampling.top_k, _HUGE_TOP_K),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
    )


def _cheapest_sampler(settings: Settings) -> str:
    has_top_k = settings.top_k > 0
    has_top_p = settings.top_p < 1
    if (settings.typical_p < 1).any() or (settings.top_k > SHORTLIST).any():
        return "sample_any"
    if has_top_k.any():
        return "sample_any" if (has_top_p & ~has_top_k).any() else "sample_shortlist"
    return "sample_top_p" if has_top_p.any() or settings.min_p.any() else "sample"
