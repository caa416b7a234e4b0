"""Makes up what a shape lacks: a tokenizer with a vocabulary of its size, and files of random weights."""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from optimum_tpu.graph.capture import skeleton

_SPACE = "Ġ"  # as a byte-level vocabulary spells it
_END = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_RANDOM_VALUES = 1_000_003  # a prime, so that no two rows of a matrix are equal when they repeat


def made_up_tokenizer(vocab_size: int) -> Any:
    """Returns a byte-level BPE whose merged tokens are the shortest words of lower-case letters."""
    words = (_SPACE + "".join(letters) for size in count(1) for letters in product(ascii_lowercase, repeat=size))
    alphabet = sorted(ByteLevel.alphabet())
    merged = list(islice(words, vocab_size - len(alphabet) - 1))
    vocabulary = {token: id for id, token in enumerate(alphabet + merged)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(word[:-1], word[-1]) for word in merged]))
    backend.pre_tokenizer = ByteLevel()
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_CHAT_TEMPLATE)


def write_checkpoint(config: Any, folder: Path) -> None:
    """Writes the config, a made-up tokenizer, and weights in bfloat16: random matrices, and vectors of ones."""
    config.save_pretrained(folder)
    made_up_tokenizer(config.vocab_size).save_pretrained(folder)
    values = (torch.randn(_RANDOM_VALUES) * config.initializer_range).bfloat16()
    tensors = {}
    for name, weight in skeleton.from_config(config, torch.bfloat16).named_parameters():
        repeated = values.repeat(weight.numel() // len(values) + 1)[: weight.numel()].view(weight.shape)
        tensors[name] = repeated if weight.ndim > 1 else torch.ones_like(repeated)
    save_file(tensors, folder / "model.safetensors")
