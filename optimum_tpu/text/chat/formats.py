"""How a chat model writes its thinking and its tool calls, as response templates for transformers' parser.

Many checkpoints ship no such template. For those, the form is found by rendering a call with the chat template.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from optimum_tpu.text.chat.conversation import Message, Tool, ToolCall
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.tokenizer import ChatTemplateError, Tokenizer

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# The forms of a tool call, each as a field of a response template.
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGGED_CALL: Json = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
BARE_CALL: Json = {
    "open_pattern": r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"(?:arguments|parameters)":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": _NAMED_CALL,
}
XML_CALL: Json = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"(?s)<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": _NAMED_CALL,
}


@dataclass(frozen=True)
class Thinking:
    """The marks around the block of reasoning that may begin a reply."""

    opening: str
    closing: str
    begun: bool = False  # the prompt ends inside the block


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools."""

    shows_tools: bool  # it puts them in the prompt
    call_form: Json | None  # how it writes a call, if in one of the forms above


class ChatFormat:
    """What a model's chat template and response template say of the way it converses."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._template_source = str(tokenizer.inner.chat_template or "")
        self.response_template: Json | None = getattr(tokenizer.inner, "response_template", None)  # the checkpoint's

    @cached_property
    def thinking(self) -> Thinking | None:
        """How the model marks its reasoning, if it reasons."""
        for name in reversed(REASONING_FIELDS):
            field = self._response_fields.get(name, {})
            if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                return Thinking(field["open"], field["close"])
        return Thinking("<think>", "</think>") if "</think>" in self._template_source else None

    @cached_property
    def tool_support(self) -> ToolSupport:
        return _probe_tool_support(self.tokenizer)

    @property
    def response_template_has_calls(self) -> bool:
        return "tool_calls" in self._response_fields

    @property
    def can_parse_calls(self) -> bool:
        """Whether a call that the model writes of its own accord can be read."""
        return self.response_template_has_calls or self.tool_support.call_form is not None

    def mentions(self, word: str) -> bool:
        """Whether the chat template has the word, as it must to know a role or a variable."""
        return re.search(rf"\b{word}\b", self._template_source) is not None

    def thinking_after(self, prompt: str) -> Thinking | None:
        """Returns the thinking that may follow a prompt.

        A chat template may open the block for the model, or close it as well to switch thinking off.
        """
        prompt = prompt.rstrip()
        if self.thinking is None or prompt.endswith(self.thinking.closing.strip()):
            return None
        return replace(self.thinking, begun=prompt.endswith(self.thinking.opening.strip()))

    @property
    def _response_fields(self) -> Json:
        return self.response_template["fields"] if self.response_template else {}


def make_response_template(thinking: Thinking | None, call_form: Json | None) -> Json:
    """Returns the response template of a reply that may think, and may call in the given form."""
    fields: Json = {"content": {}}
    if thinking:
        # Further on, the same characters are the reply's own text.
        fields["reasoning_content"] = {
            "open_pattern": rf"\A\s*{re.escape(thinking.opening)}",
            "close": thinking.closing,
        }
    if call_form:
        fields["tool_calls"] = {**call_form, "repeats": True}
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _probe_tool_support(tokenizer: Tokenizer) -> ToolSupport:
    """Renders a trial tool and a call of it, and looks at what the template wrote."""
    schema = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
    tool = Tool("trial_function", "A trial.", schema)
    question = Message("user", "A trial question.")
    reply = Message("assistant", "", tool_calls=[ToolCall("trialcall", tool.name, {"x": 1})])

    def render(*messages: Message) -> str:
        return tokenizer.render_chat([message.for_template() for message in messages], tools=[tool.for_template()])

    prompt = ""
    answer = ""
    with suppress(ChatTemplateError):
        prompt = render(question)
        _, _, answer = render(question, reply).rpartition(question.content)
    if tool.name not in prompt:
        return ToolSupport(shows_tools=False, call_form=None)
    return ToolSupport(shows_tools=True, call_form=_call_form(prompt, answer, tool.name))


def _call_form(prompt: str, answer: str, name: str) -> Json | None:
    """Returns the form of the call of `name` in `answer`. Some templates only describe it, in the prompt."""
    if re.search(XML_CALL["open_pattern"], answer):
        return XML_CALL
    if re.search(r"<tool_call>\s*\{", prompt + answer):
        return TAGGED_CALL
    is_bare_and_in_no_list = re.search(r"(?<!\[)" + BARE_CALL["open_pattern"], answer)
    if is_bare_and_in_no_list or name not in answer:
        return BARE_CALL
    return None
