"""How a chat model writes its thinking and its tool calls, as response templates for transformers' parser.

Many checkpoints ship no such template. For those, the form is found by rendering a call with the chat template.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from optimum_tpu.server.exchange import Json
from optimum_tpu.text.grammar import Thinking
from optimum_tpu.text.tokenizer import ChatTemplateError, Tokenizer

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGGED: Json = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
BARE: Json = {
    "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"(?:arguments|parameters)":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": _NAMED_CALL,
}
XML: Json = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"(?s)<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED_CALL,
}


@dataclass(frozen=True)
class Dialect:
    source: str  # of the chat template
    own_template: Json | None  # the checkpoint's response template
    thinking: Thinking | None
    shows_tools: bool  # the chat template puts tools in the prompt
    calls: Json | None  # the form of its calls, if it is one of those above

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Dialect":
        source = str(tokenizer.inner.chat_template or "")
        own = getattr(tokenizer.inner, "response_template", None)
        thinking = Thinking("<think>", "</think>") if "</think>" in source else None
        for name in REASONING_FIELDS:
            field = own["fields"].get(name, {}) if own else {}
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                thinking = Thinking(field["open"], field["close"])
        return cls(source, own, thinking, *_try_tools(tokenizer))

    @property
    def reads_calls(self) -> bool:
        return bool(self.calls or (self.own_template and "tool_calls" in self.own_template["fields"]))

    def mentions(self, word: str) -> bool:
        return re.search(rf"\b{word}\b", self.source) is not None

    def thinking_after(self, prompt: str) -> Thinking | None:
        """A chat template may open the block for the model, or close it as well to switch thinking off."""
        if self.thinking is None:
            return None
        opening, closing, prompt = self.thinking.opening, self.thinking.closing, prompt.rstrip()
        return (
            None if prompt.endswith(closing.strip()) else Thinking(opening, closing, prompt.endswith(opening.strip()))
        )


def response_template(thinking: Thinking | None, calls: Json | None) -> Json:
    fields: Json = {"content": {}}
    if thinking:
        # Further on, the same characters are the reply's own text.
        fields["reasoning_content"] = {
            "open_pattern": rf"\A\s*{re.escape(thinking.opening)}",
            "close": thinking.closing,
        }
    if calls:
        fields["tool_calls"] = {**calls, "repeats": True}
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _try_tools(tokenizer: Tokenizer) -> tuple[bool, Json | None]:
    name, question = "trial_function", {"role": "user", "content": "A trial question."}
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tools = [{"type": "function", "function": {"name": name, "description": "A trial.", "parameters": parameters}}]
    call = {"id": "trialcall", "type": "function", "function": {"name": name, "arguments": {"x": 1}}}
    prompt = answer = ""
    with suppress(ChatTemplateError):
        prompt = tokenizer.render_chat([question], tools=tools)
        chat = tokenizer.render_chat(
            [question, {"role": "assistant", "content": "", "tool_calls": [call]}], tools=tools
        )
        answer = chat.rpartition(question["content"])[2]
    if name not in prompt:
        return False, None
    if re.search(XML["open_pattern"], answer):
        return True, XML
    if re.search(r"<tool_call>\s*\{", prompt + answer):
        return True, TAGGED
    in_no_list = re.search(r"(?<!\[)" + BARE["open_pattern"], answer)
    return True, BARE if in_no_list or name not in answer else None
