"""Decides how the reply to a conversation is constrained, decoded and parsed."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from optimum_tpu.text.chat.conversation import Conversation, ToolError
from optimum_tpu.text.chat.decoder import ChatDecoder
from optimum_tpu.text.chat.formats import BARE_CALL, TAGGED_CALL, make_response_template
from optimum_tpu.text.chat.parser import ReplyParser
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.schemas import GrammarSource, Json
from optimum_tpu.text.stream import Decode
from optimum_tpu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from optimum_tpu.text.grammar import Grammar


@dataclass(frozen=True)
class ReplyPlan:
    """What all the replies to one conversation share."""

    conversation: Conversation
    grammar: "Grammar | None"
    response_template: Json | None  # None if the reply can hold nothing but content
    prefix: str  # the end of the prompt, from which the parser starts

    def new_parser(self) -> ReplyParser | None:
        """Returns a parser for one reply, or None if its text is all content."""
        if self.response_template is None:
            return None
        return ReplyParser(
            self.response_template,
            self.prefix,
            tools=self.conversation.callable_tools,
            several_calls=self.conversation.parallel_tool_calls,
        )

    def decode_with(self, tokenizer: Tokenizer) -> Decode:
        """Returns a function that decodes without special tokens, except those that the parser looks for."""
        if self.response_template is None:
            return tokenizer.decode
        delimiters = json.dumps(self.response_template["fields"], ensure_ascii=False).replace("\\", "")
        skipped = {id for id, text in tokenizer.special_tokens.items() if text not in delimiters}

        def decode(tokens: list[int]) -> str:
            return tokenizer.decode([id for id in tokens if id not in skipped], skip_special_tokens=False)

        return decode


@dataclass(frozen=True)
class Chat:
    """A conversation that is ready for the engine."""

    prompt_text: str
    decoders: list[ChatDecoder]  # one for each choice, with its request


def prepare_chat(
    model: RequestMaker,
    conversation: Conversation,
    parameters: GenerationParameters,
    response_format: GrammarSource | None = None,
    choices: int = 1,
) -> Chat:
    """Makes the requests for a conversation's replies, whose content must fit `response_format`."""
    prompt_text = model.render(conversation)
    plan = plan_reply(model, conversation, prompt_text, response_format)
    prompt = model.encode(conversation)
    decode = plan.decode_with(model.tokenizer)
    requests = [model.request(prompt, replace(parameters, grammar=plan.grammar, choice=i)) for i in range(choices)]
    return Chat(prompt_text, [ChatDecoder(x, decode, parameters.stop or (), plan.new_parser()) for x in requests])


def plan_reply(
    model: RequestMaker, conversation: Conversation, prompt: str, response_format: GrammarSource | None = None
) -> ReplyPlan:
    """Returns the plan for a conversation that was rendered as `prompt`. Its content must fit `response_format`."""
    chat_format = model.chat_format
    tools = conversation.callable_tools
    if response_format is not None and tools:
        message = '`response_format` and `tools` exclude each other, unless `tool_choice` is "none"'
        raise ToolError(message, "response_format")

    thinking = chat_format.thinking_after(prompt)
    call_form = chat_format.tool_support.call_form if tools else None
    grammar = None
    if conversation.must_call:
        tagged = call_form is TAGGED_CALL
        call_form = TAGGED_CALL if tagged else BARE_CALL
        schemas = {tool.name: {"type": "object", **tool.parameters} for tool in tools}
        several = conversation.parallel_tool_calls and conversation.required_tool is None
        grammar = model.grammars.for_calls(schemas, tagged, several, thinking)
    elif response_format is not None:
        grammar = model.grammars.for_text(response_format, thinking)
    elif chat_format.response_template and (chat_format.response_template_has_calls or not tools):
        return ReplyPlan(conversation, None, chat_format.response_template, prefix=prompt)

    template = make_response_template(thinking, call_form) if thinking or call_form else None
    prefix = thinking.opening if thinking and thinking.begun else ""
    return ReplyPlan(conversation, grammar, template, prefix)
