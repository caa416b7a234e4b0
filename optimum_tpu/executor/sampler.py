"""Turns the sampling settings of a step's rows into uploads, and runs just the stages that they need."""

from collections.abc import Mapping
from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampling import NO_TOKEN
from optimum_tpu.executor.stages import SAMPLER

_NO_PENALTIES = (1.0, 0.0, 0.0)


def _penalties(sequence: Sequence) -> tuple[float, float, float]:
    sampling = sequence.request.sampling
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _needs_slot(sequence: Sequence) -> bool:
    request = sequence.request
    holds_back_eos = request.eos_token_ids and sequence.generated < request.min_new_tokens
    return bool(holds_back_eos or request.sampling.logit_bias or _penalties(sequence) != _NO_PENALTIES)


def _key(sequence: Sequence) -> bytes:
    sampling = sequence.request.sampling
    return blake2b(b"%d %d %d" % (sampling.seed, sampling.choice, sequence.generated), digest_size=8).digest()


class Sampler:
    def __init__(self, programs: Programs) -> None:
        self._programs, self._limits = programs, programs.stages.limits
        self._vocabulary = programs.stages.width * self._limits.devices  # with its padding

    def draw(self, sequences: list[Sequence], rows: int, masks: Mapping[Sequence, np.ndarray | None]) -> None:
        """Replaces the head's greedy tokens, unless every row is plainly greedy."""
        settings = [sequence.request.sampling for sequence in sequences]
        slotted = [_needs_slot(sequence) for sequence in sequences]
        masked = any(masks[sequence] is not None for sequence in sequences)
        if not (masked or any(slotted) or any(s.temperature for s in settings)):
            return
        # All at once, so that no later sampling value causes a compilation.
        self._programs.compile([("load_slot", 0), *((name, rows) for name in SAMPLER)])
        run, scores = self._programs.run, "logits"

        def column(name: str, off: float) -> np.ndarray:
            values = [getattr(s, name) if s.temperature else off for s in settings]
            return np.array(values + [off] * (rows - len(values)), np.float32)[:, None]

        if any(slotted):
            self._adjust(sequences, slotted, rows)
            scores = "scores"
        if masked:
            run("constrain", rows, scores=scores, words=self._words([masks[x] for x in sequences], rows))
            scores = "scores"
        run("spread", rows, scores=scores, temperature=column("temperature", 1).clip(min=1e-30))
        top_k, top_p, min_p, typical_p = (
            column("top_k", 0),
            column("top_p", 1),
            column("min_p", 0),
            column("typical_p", 1),
        )
        if top_k.any():
            run("top_k", rows, limit=top_k)
        if min_p.any() or (top_p < 1).any():
            run("top_p", rows, p=top_p, min_p=min_p)
        if (typical_p < 1).any():
            run("typical", rows, limit=typical_p)
        keys = np.frombuffer(b"".join(map(_key, sequences)).ljust(rows * 8, b"\0"), np.int32).reshape(rows, 2)
        noise = np.array([bool(s.temperature) for s in settings] + [0] * (rows - len(settings)), np.float32)
        run("draw", rows, keys=keys, noise=noise[:, None])

    def _adjust(self, sequences: list[Sequence], slotted: list[bool], rows: int) -> None:
        slots, newest = np.full(rows, self._limits.max_batch_size, np.int32), np.full(rows, NO_TOKEN, np.int32)
        penalties = np.full((rows, 3), _NO_PENALTIES, np.float32)
        for row, sequence in enumerate(sequences):
            if slotted[row]:
                slots[row], penalties[row] = sequence.slot, _penalties(sequence)
                if sequence.slot_loaded and sequence.generated != sequence.request.min_new_tokens:
                    newest[row] = sequence.tokens[-1]
                else:
                    self._load_slot(sequence)
        self._programs.run("adjust", rows, scores="logits", slots=slots, newest=newest, penalties=penalties)

    def _load_slot(self, sequence: Sequence) -> None:
        """Needed when a sequence gets its slot, and again when EOS becomes allowed."""
        request, tokens = sequence.request, np.array(sequence.tokens)
        seen, bias = np.zeros(self._vocabulary, np.int32), np.zeros(self._vocabulary, np.float32)
        seen[tokens[: len(request.prompt)]] = 1
        np.add.at(seen, tokens[len(request.prompt) :], 2)
        bias[list(request.sampling.logit_bias)] = list(request.sampling.logit_bias.values())
        if sequence.generated < request.min_new_tokens:
            bias[[token for token in request.eos_token_ids if 0 <= token < len(bias)]] = -np.inf
        seen_row, bias_row = (x.reshape(self._limits.devices, -1) for x in (seen, bias))
        self._programs.run("load_slot", slot=np.array([sequence.slot], np.int32), seen_row=seen_row, bias_row=bias_row)
        sequence.slot_loaded = True

    def _words(self, masks: list[np.ndarray | None], rows: int) -> np.ndarray:
        words = np.full((rows, self._vocabulary // 32), -1, np.int32)
        for row, mask in zip(words, masks):
            if mask is not None:
                row[: len(mask)], row[len(mask) :] = mask[: len(row)], 0
        devices = self._limits.devices
        return words.reshape(rows, devices, -1).swapaxes(0, 1).reshape(devices * rows, -1)
