"""A chat template that writes every part of a conversation, replies in its format, and a checkpoint that says them."""

from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# The assistant's turn opens with `>` after a result that says "sunny", and otherwise with a new line.
TEMPLATE = (
    "{% macro header(previous) %}<|im_start|>assistant"
    "{{ '>' if previous and previous.role == 'tool' and 'sunny' in previous.content else '\n' }}{% endmacro %}"
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }};{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ header(loop.previtem) }}"
    "{% else %}<|im_start|>{{ message.role + '\n' }}{% endif %}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for f in message.tool_calls | default([]) | map(attribute='function') %}"
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ header(messages[-1]) }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ANSWER = "It is sunny in Oslo."
# The tokens that follow each end of a prompt.
_REPLIES = {
    "\n": [
        *("<think>", "Look ", "it up.", "</think>", "<tool_call>\n"),
        *('{"name": "weather", ', '"arguments": {"city": ', '"Os', 'lo"}}', "\n</tool_call>"),
    ],
    ">": ["It is ", "sunny ", "in Oslo."],
}


def call(name="weather", arguments='{"city": "Oslo"}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def save_scripted_checkpoint(folder, context):
    """Saves a Llama whose layer adds nothing, so that its head maps each token to the next one of a reply."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spelled(text):
        return byte_level.pre_tokenize_str(text)[0][0]

    special = {"pad_token": "<pad>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    phrases = [spelled(phrase) for reply in _REPLIES.values() for phrase in reply]
    ids = {token: i for i, token in enumerate([*special.values(), *sorted(byte_level.alphabet()), *phrases])}
    inner = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    inner.pre_tokenizer, inner.decoder = byte_level, decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(ids), max_position_embeddings=context, eos_token_id=2, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    layer = model.model.layers[0]
    for module in (model.model.embed_tokens, layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head):
        torch.nn.init.zeros_(module.weight)
    chains = [[*(ids[spelled(x)] for x in (end, *reply)), tokenizer.eos_token_id] for end, reply in _REPLIES.items()]
    for feature, (token, following) in enumerate(pair for chain in chains for pair in pairwise(chain)):
        model.model.embed_tokens.weight[token, feature] = 1
        model.lm_head.weight[following, feature] = 20  # so far ahead that sampling draws nothing else
    model.save_pretrained(folder)
    return folder
