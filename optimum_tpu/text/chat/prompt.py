"""Writes a conversation as a prompt, with the model's chat template."""

import inspect
import json
from collections.abc import Sequence

from transformers.utils.chat_template_utils import render_jinja_template

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation, Message, Tool, ToolError
from optimum_tpu.text.chat.formats import ChatFormat
from optimum_tpu.text.schemas import Json, check_size
from optimum_tpu.text.tokenizer import Tokenizer

_TOOL_PROMPT = 'Answer with a call of one of these functions, as {"name": ..., "arguments": ...}:'


def render_prompt(conversation: Conversation, chat_format: ChatFormat) -> str:
    """Returns the text of the prompt, or refuses a conversation that the template cannot express."""
    messages = [_template_message(message, chat_format) for message in conversation.messages]
    template_tools = None
    if conversation.tools:
        check_size([tool.parameters for tool in conversation.tools])
    if conversation.offered_tools:
        if not conversation.must_call:
            _check_model_can_choose(chat_format)
        if chat_format.tool_support.shows_tools:
            template_tools = [tool.for_template() for tool in conversation.offered_tools]
            addition = conversation.tool_prompt
        else:
            addition = _tool_listing(conversation.offered_tools, conversation.tool_prompt)
        if addition:
            messages[-1]["content"] += f"\n\n{addition}"
    return chat_format.tokenizer.render_chat(
        messages,
        tools=template_tools,
        add_generation_prompt=conversation.add_generation_prompt,
        **_template_variables(conversation, chat_format),
    )


def check_can_chat(tokenizer: Tokenizer) -> None:
    """Refuses a model that has no chat template, or one that takes no message of a user's."""
    render_prompt(Conversation.from_user(""), ChatFormat(tokenizer))


def _template_message(message: Message, chat_format: ChatFormat) -> Json:
    fields = message.for_template()
    if message.role == "developer" and not chat_format.mentions("developer"):
        fields["role"] = "system"
    return fields


def _check_model_can_choose(chat_format: ChatFormat) -> None:
    """Refuses to leave it to the model whether to call, where no call could come of it."""
    if not chat_format.tokenizer.has_chat_template:  # rendering says so
        return
    if not chat_format.tool_support.shows_tools:
        fault = "ignores tools"
    elif not chat_format.can_parse_calls:
        fault = "writes calls in an unknown form"
    else:
        return
    way_out = 'use "required", or name a function'
    message = f'`tool_choice` "auto" is not supported, as this model\'s chat template {fault}: {way_out}'
    raise ToolError(message, "tool_choice")


def _tool_listing(tools: Sequence[Tool], tool_prompt: str | None) -> str:
    """Returns the text that shows the tools to a model whose template ignores them."""
    functions = [tool.for_template()["function"] for tool in tools]
    return f"{tool_prompt or _TOOL_PROMPT}\n{json.dumps(functions, ensure_ascii=False)}"


def _template_variables(conversation: Conversation, chat_format: ChatFormat) -> Json:
    """Returns the variables that the conversation sets in the chat template."""
    variables = dict(conversation.template_variables)
    if variables:
        _check_variable_names(variables, chat_format.tokenizer)
    effort = conversation.reasoning_effort
    if effort is None:
        return variables
    switches = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    known_switches = {name: value for name, value in switches.items() if chat_format.mentions(name)}
    already_off = effort == "none" and chat_format.thinking is None
    if not known_switches and not already_off:
        raise InvalidInputError("`reasoning_effort` is not supported: this model's chat template has no such setting")
    return known_switches | variables


def _check_variable_names(variables: Json, tokenizer: Tokenizer) -> None:
    """Refuses the names of transformers' own keywords, where `chat_template` would run a client's template."""
    reserved = {"self", "messages"}
    for function in (tokenizer.inner.apply_chat_template, render_jinja_template):
        reserved.update(inspect.signature(function).parameters)
    reserved.discard("documents")
    taken = sorted(variables.keys() & reserved)
    if taken:
        raise InvalidInputError(f"`chat_template_kwargs` cannot set `{taken[0]}`")
