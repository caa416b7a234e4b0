"""Small random models of any type in transformers, whose logits are sensitive to every part of the architecture."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.configs import VOCABULARY, small_config

SMALL_LIMITS = {"tensor_parallel": 1, "max_step_tokens": 8, "max_batch_size": 4}
REAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m")


def reference(config, seed=0, **overrides):
    """`config` may be a model type. With the usual deviation of 0.02, a wrong mask would hardly move the logits."""
    config = small_config(config, **overrides) if isinstance(config, str) else copy.deepcopy(config)
    causal = type(config) in transformers.AutoModelForCausalLM._model_mapping
    factory = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = factory.from_config(copy.deepcopy(config)).num_parameters()
    if size > 5e7:
        raise ValueError(f"its config does not shrink: {size} parameters are left")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        module = factory.from_config(config, dtype=torch.float32, attn_implementation="eager")
        for parameter in module.parameters():
            if parameter.ndim >= 2:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter) * 0.2 * parameter.where(parameter != 0, 1))
    return module.eval().requires_grad_(False)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def padded(rows, pad=0, side="left"):
    def pad_rows(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, value, side)

    return {"input_ids": pad_rows(rows, pad), "attention_mask": pad_rows([[1] * len(row) for row in rows], 0)}


def logit_error(model, module, lengths=(3, 9, 21), steps=3):
    """The largest difference from the reference, relative to its logits, over packed, chunked prefill and decode."""
    rows = prompts(*(length + steps for length in lengths))
    batch = padded(rows)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    output = model(ids[:, :-steps], mask[:, :-steps])
    logits = [output.logits]
    for end in range(ids.shape[1] - steps + 1, ids.shape[1] + 1):
        output = model(ids[:, end - 1 : end], mask[:, :end], cache=output.cache)
        logits.append(output.logits)
    ours = torch.cat(logits, 1)[mask.bool()]
    theirs = torch.cat([module(torch.tensor([row]), use_cache=False).logits[0] for row in rows])
    return float((ours - theirs).abs().max() / theirs.abs().max())


def assert_drawn_from(draws, probabilities):
    """No token outside the set, every likely token of it, and a chi-squared within four deviations."""
    counts, expected = torch.bincount(torch.tensor(draws), minlength=len(probabilities)), probabilities * len(draws)
    allowed = probabilities > 0
    assert not counts[~allowed].any() and counts[expected > 9].all()
    freedom = int(allowed.sum()) - 1
    assert ((counts - expected)[allowed] ** 2 / expected[allowed]).sum() <= freedom + 4 * (2 * freedom) ** 0.5 + 1e-3


CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """Three special tokens, then a token for each byte."""
    special = ["<pad>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **names)


def save_chat_checkpoint(folder, chat_template=CHAT_TEMPLATE, model_type="llama", **overrides):
    tokenizer = byte_tokenizer(chat_template)
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024} | overrides
    reference(model_type, **settings).save_pretrained(folder)
    return folder
