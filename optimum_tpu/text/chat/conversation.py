"""Turns a chat request's messages, tools and template variables into a prompt."""

import inspect
import json
from dataclasses import dataclass

from transformers.utils.chat_template_utils import render_jinja_template

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Json
from optimum_tpu.server.protocols.base import ChatBody, Message, NamedTool
from optimum_tpu.text.grammar import check_size
from optimum_tpu.text.model import Model

_TOOL_PROMPT = 'Answer with a call of one of these functions, as {"name": ..., "arguments": ...}:'


@dataclass(frozen=True)
class Conversation:
    prompt: str
    tools: list[Json]  # those that the reply may call
    must_call: bool

    @classmethod
    def of(cls, body: ChatBody, model: Model) -> "Conversation":
        dialect = model.dialect
        check_size([tool.function.parameters for tool in body.tools])
        offered = [] if body.tool_choice == "none" else body.tools
        tools: list[Json] = [
            {"type": "function", "function": {name: value for name, value in tool.function if name != "strict"}}
            for tool in offered
        ]
        must_call = body.tool_choice not in ("auto", "none")
        if tools and not must_call and model.tokenizer.has_chat_template:
            _check_auto(model)
        messages = [_message(message, model) for message in body.messages]
        if tools and not dialect.shows_tools:
            listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages[-1]["content"] += f"\n\n{body.tool_prompt or _TOOL_PROMPT}\n{listing}"
        elif tools and body.tool_prompt:
            messages[-1]["content"] += f"\n\n{body.tool_prompt}"
        shown = tools if tools and dialect.shows_tools else None
        prompt = model.tokenizer.render_chat(messages, tools=shown, **_variables(body, model))
        return cls(prompt, _chosen(tools, body.tool_choice) if must_call else tools, must_call)


def _check_auto(model: Model) -> None:
    if not (model.dialect.shows_tools and model.dialect.reads_calls):
        fault = "writes calls in an unknown form" if model.dialect.shows_tools else "ignores tools"
        way_out = 'use "required", or name a function'
        message = f'`tool_choice` "auto" is not supported, as this model\'s chat template {fault}: {way_out}'
        raise ApiError("tool_error", message, "tool_choice")


def _chosen(tools: list[Json], choice: str | NamedTool) -> list[Json]:
    name = choice if isinstance(choice, str) else choice.function.name
    if chosen := [tool for tool in tools if choice == "required" or tool["function"]["name"] == name]:
        return chosen
    raise ApiError("tool_error", f"`tool_choice` is {name[:128]!r}, but `tools` has no such function", "tool_choice")


def _message(message: Message, model: Model) -> Json:
    fields = {name: value for name, value in message if value}
    content = message.content
    fields["content"] = content if isinstance(content, str) else "".join(part.text for part in content)
    fields["role"] = (
        "system" if message.role == "developer" and not model.dialect.mentions("developer") else message.role
    )
    if message.tool_calls:
        fields["tool_calls"] = [{**dict(call), "function": dict(call.function)} for call in message.tool_calls]
    return fields


def _variables(body: ChatBody, model: Model) -> Json:
    # They travel as keywords beside transformers' own, where `chat_template` would run a client's template.
    functions = (model.tokenizer.inner.apply_chat_template, render_jinja_template)
    reserved = {
        "self",
        "messages",
        *(name for function in functions for name in inspect.signature(function).parameters),
    }
    if taken := sorted(body.chat_template_kwargs.keys() & (reserved - {"documents"})):
        raise InvalidInputError(f"`chat_template_kwargs` cannot set `{taken[0]}`")
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    switches = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    known = {name: value for name, value in switches.items() if model.dialect.mentions(name)}
    if not known and (effort != "none" or model.dialect.thinking):
        raise InvalidInputError("`reasoning_effort` is not supported: this model's chat template has no such setting")
    return known | body.chat_template_kwargs
