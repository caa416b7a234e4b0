"""Turns the sampling settings of a step's rows into uploads, and runs just the stages that they need."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.request import Sampling
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Draws
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampling import NO_TOKEN
from optimum_tpu.executor.stages import SAMPLER

_NO_PENALTIES = (1.0, 0.0, 0.0)
_GREEDY = Sampling(seed=0)
_HUGE_TOP_K = 2**31  # more than any vocabulary, and within what a float holds


class Sampler:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._limits = programs.stages.limits
        self._vocabulary = programs.stages.width * self._limits.devices  # with its padding
        self._loaded: set[int] = set()  # the batch indices whose history on the devices is their sequence's

    def admit(self, sequences: Iterable[Sequence]) -> None:
        """Notes that these sequences have taken over their batch indices."""
        self._loaded.difference_update(sequence.batch_index for sequence in sequences)

    def draw(self, draws: Draws, rows: int) -> None:
        """Replaces the head's greedy tokens, unless every row is plainly greedy."""
        settings = [sequence.request.sampling for sequence in draws]
        adjusted = {row: sequence for row, sequence in enumerate(draws) if _needs_history(sequence)}
        is_masked = any(mask is not None for mask in draws.values())
        if not (is_masked or adjusted or any(sampling.temperature for sampling in settings)):
            return
        # All at once, so that no later sampling value causes a compilation.
        self._programs.compile([("load_history", 0), *((name, rows) for name in SAMPLER)])
        run = self._programs.run
        scores = "logits"
        if adjusted:
            self._adjust(adjusted, rows)
            scores = "scores"
        if is_masked:
            run("constrain", rows, scores=scores, words=self._words(draws.values(), rows))
            scores = "scores"

        settings = [sampling if sampling.temperature else _GREEDY for sampling in settings]
        settings += [_GREEDY] * (rows - len(settings))
        temperature = _column([sampling.temperature or 1 for sampling in settings])
        run("temperature", rows, scores=scores, temperature=temperature.clip(min=1e-30))
        self._filter(settings, rows)
        keys = b"".join(map(_noise_key, draws)).ljust(rows * 8, b"\0")
        noise = _column([sampling is not _GREEDY for sampling in settings])
        run("draw", rows, keys=np.frombuffer(keys, np.int32).reshape(rows, 2), noise=noise)

    def _filter(self, settings: list[Sampling], rows: int) -> None:
        run = self._programs.run
        top_k = _column([min(sampling.top_k, _HUGE_TOP_K) for sampling in settings])
        top_p = _column([sampling.top_p for sampling in settings])
        min_p = _column([sampling.min_p for sampling in settings])
        typical_p = _column([sampling.typical_p for sampling in settings])
        if top_k.any():
            run("top_k", rows, k=top_k)
        if min_p.any() or (top_p < 1).any():
            run("top_p", rows, p=top_p, min_p=min_p)
        if (typical_p < 1).any():
            run("typical", rows, p=typical_p)

    def _adjust(self, adjusted: dict[int, Sequence], rows: int) -> None:
        """Applies the biases and penalties of the sequences in these rows."""
        indices = np.full(rows, self._limits.max_batch_size, np.int32)  # whose history stays empty
        newest = np.full(rows, NO_TOKEN, np.int32)
        penalties = np.full((rows, 3), _NO_PENALTIES, np.float32)
        for row, sequence in adjusted.items():
            indices[row] = sequence.batch_index
            penalties[row] = _penalties(sequence)
            eos_becomes_allowed = sequence.generated == sequence.request.min_new_tokens
            if eos_becomes_allowed or sequence.batch_index not in self._loaded:
                self._load_history(sequence)
            else:
                newest[row] = sequence.tokens[-1]
        self._programs.run("adjust", rows, scores="logits", indices=indices, newest=newest, penalties=penalties)

    def _load_history(self, sequence: Sequence) -> None:
        """Uploads the sequence's biases, and which tokens it has seen so far."""
        request = sequence.request
        prompt, generated = np.split(np.array(sequence.tokens), [len(request.prompt)])
        seen = np.zeros(self._vocabulary, np.int32)
        seen[prompt] = 1
        np.add.at(seen, generated, 2)
        bias = np.zeros(self._vocabulary, np.float32)
        bias[list(request.sampling.logit_bias)] = list(request.sampling.logit_bias.values())
        if sequence.generated < request.min_new_tokens:
            bias[[token for token in request.eos_token_ids if 0 <= token < len(bias)]] = -np.inf
        self._programs.run(
            "load_history",
            index=np.array([sequence.batch_index], np.int32),
            seen_row=seen.reshape(self._limits.devices, -1),
            bias_row=bias.reshape(self._limits.devices, -1),
        )
        self._loaded.add(sequence.batch_index)

    def _words(self, masks: Iterable[np.ndarray | None], rows: int) -> np.ndarray:
        """Returns the masks' bits as `[devices * rows, words on each device]`."""
        words = np.full((rows, self._vocabulary // 32), -1, np.int32)
        for row, mask in zip(words, masks):
            if mask is not None:
                row[: len(mask)] = mask[: len(row)]
                row[len(mask) :] = 0
        devices = self._limits.devices
        return words.reshape(rows, devices, -1).swapaxes(0, 1).reshape(devices * rows, -1)


def _column(values: list) -> np.ndarray:
    return np.array(values, np.float32)[:, None]


def _penalties(sequence: Sequence) -> tuple[float, float, float]:
    sampling = sequence.request.sampling
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _needs_history(sequence: Sequence) -> bool:
    request = sequence.request
    holds_back_eos = request.min_new_tokens and request.eos_token_ids and sequence.generated < request.min_new_tokens
    return bool(holds_back_eos or request.sampling.logit_bias or _penalties(sequence) != _NO_PENALTIES)


def _noise_key(sequence: Sequence) -> bytes:
    sampling = sequence.request.sampling
    return blake2b(b"%d %d %d" % (sampling.seed, sampling.choice, sequence.generated), digest_size=8).digest()
