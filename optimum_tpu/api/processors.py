"""Translates transformers' logits processors into settings of the sampler on the device.

transformers builds the processors from a call's arguments, so its defaults and their precedence hold by construction.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from optimum_tpu.engine.request import Sampling

# For each warper, the field of `Sampling` that it sets and its own attribute for that.
_WARPERS = {
    hf.TemperatureLogitsWarper: ("temperature", "temperature"),
    hf.TopKLogitsWarper: ("top_k", "top_k"),
    hf.TopPLogitsWarper: ("top_p", "top_p"),
    hf.MinPLogitsWarper: ("min_p", "min_p"),
    hf.TypicalLogitsWarper: ("typical_p", "mass"),
}
# All that the device can apply, in the order in which it does.
_ORDER = [
    hf.SequenceBiasLogitsProcessor,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    *_WARPERS,
]


@dataclass(frozen=True)
class DeviceSettings:
    """What a list of processors asks of each request."""

    sampling: Sampling
    min_new_tokens: int
    no_repeat_ngram_size: int  # or 0


def translate(
    processors: Sequence[Any], do_sample: bool, eos_token_ids: Collection[int], mask: Tensor, vocab_size: int
) -> DeviceSettings | None:
    """Returns the settings that do what the processors do, or None if the device cannot do all of it.

    `mask` is the prompts' `[batch, length]`, and false at padding.
    """
    if not _are_in_order(processors):
        return None
    settings: dict[str, Any] = {"temperature": 1.0 if do_sample else 0.0}
    logit_bias: dict[int, float] = {}
    min_length = 0
    ngram_size = 0
    for processor in processors:
        kind = type(processor)
        if kind in _WARPERS:
            if not do_sample or not _is_plain_warper(processor):
                return None
            field, attribute = _WARPERS[kind]
            settings[field] = getattr(processor, attribute)
        elif kind is hf.SequenceBiasLogitsProcessor:
            token_biases = _single_token_biases(processor, vocab_size)
            if token_biases is None:
                return None
            logit_bias |= token_biases
        elif kind is hf.SuppressTokensLogitsProcessor:
            # As in transformers, an id outside the vocabulary suppresses nothing.
            suppressed = [token for token in processor.suppress_tokens.tolist() if 0 <= token < vocab_size]
            logit_bias |= dict.fromkeys(suppressed, -math.inf)
        elif kind is hf.RepetitionPenaltyLogitsProcessor:
            if _ignores_prompt_tokens(processor, mask):
                return None
            settings["repetition_penalty"] = processor.penalty
        elif kind is hf.NoRepeatNGramLogitsProcessor:
            if do_sample:  # such a call draws from PyTorch's generator, and a seed must go on giving the same reply
                return None
            ngram_size = processor.ngram_size
        else:
            if set(processor.eos_token_id.flatten().tolist()) != set(eos_token_ids):
                return None
            min_length = max(min_length, _min_length(processor))
    seed = int(torch.randint(2**62, ())) if do_sample else 0  # from PyTorch's state, so that `set_seed` holds
    sampling = Sampling(**settings, logit_bias=logit_bias, seed=seed)
    return DeviceSettings(sampling, max(0, min_length - mask.shape[1]), ngram_size)


def _are_in_order(processors: Sequence[Any]) -> bool:
    """Returns whether the device knows every processor, and would apply each once and in this order."""
    kinds = [type(processor) for processor in processors]
    return kinds == [kind for kind in _ORDER if kind in kinds]


def _is_plain_warper(warper: Any) -> bool:
    """Returns whether the warper rules tokens out altogether, and may leave a single one."""
    min_tokens_to_keep = getattr(warper, "min_tokens_to_keep", 1)
    filter_value = getattr(warper, "filter_value", -math.inf)
    return min_tokens_to_keep == 1 and filter_value == -math.inf


def _single_token_biases(processor: Any, vocab_size: int) -> dict[int, float] | None:
    """Returns the bias of each token, or None if transformers has to apply one of them, or to refuse it."""
    given = processor.sequence_bias
    biases = {}
    for tokens, bias in given.items() if isinstance(given, dict) else given:
        is_single_token = len(tokens) == 1 and tokens[0] < vocab_size
        if not (is_single_token and bias < math.inf):
            return None
        biases[tokens[0]] = bias
    return biases


def _ignores_prompt_tokens(penalty: Any, mask: Tensor) -> bool:
    """Returns whether the repetition penalty skips more than the padding on the left of some row."""
    if penalty.prompt_ignore_length is None:
        return False
    left_padding = mask.int().argmax(dim=1)
    return bool((penalty.prompt_ignore_length > left_padding).any())


def _min_length(processor: Any) -> int:
    """Returns the length, padded prompt included, until which the processor rules EOS out."""
    if type(processor) is hf.MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens
