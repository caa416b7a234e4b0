"""Decides how the reply to a conversation is constrained, decoded and parsed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from optimum_tpu.engine.request import Request
from optimum_tpu.text.chat.argument_rules import can_express
from optimum_tpu.text.chat.conversation import Conversation, Tool, ToolError
from optimum_tpu.text.chat.declared import TAGGED_JSON_FIELD, DeclaredCalls
from optimum_tpu.text.chat.decoder import ChatDecoder
from optimum_tpu.text.chat.formats import BARE_JSON, TAGGED_JSON, CallFormat, ReplyFormat
from optimum_tpu.text.chat.parser import ReplyParser
from optimum_tpu.text.chat.patterns import ReplyPatterns
from optimum_tpu.text.chat.rules import ReplyRules, arguments_schema, schemas_of_choice
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.schemas import GrammarSource
from optimum_tpu.text.stream import Decode
from optimum_tpu.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from optimum_tpu.text.grammar import Grammar


@dataclass(frozen=True)
class Chat:
    """A conversation that is ready for the engine."""

    prompt_text: str
    decoders: list[ChatDecoder]  # one for each choice, with its request


@dataclass(frozen=True)
class ReplyPlan:
    """How a reply is constrained, decoded and parsed. Conversations that differ only in their messages can share it."""

    grammar: "Grammar | None"
    decode: Decode
    patterns: ReplyPatterns | None = None  # None if the reply can hold nothing but content
    tools: Sequence[Tool] = ()
    several_calls: bool = True

    def parser(self) -> ReplyParser | None:
        return ReplyParser(self.patterns, self.tools, self.several_calls) if self.patterns else None

    def decoder(self, request: Request, stop: Sequence[str] | None) -> ChatDecoder:
        return ChatDecoder(request, self.decode, stop or (), self.parser())


def prepare_chat(
    model: RequestMaker,
    conversation: Conversation,
    parameters: GenerationParameters,
    response_format: GrammarSource | None = None,
    choices: int = 1,
) -> Chat:
    """Makes the requests for a conversation's replies, whose content must fit `response_format`."""
    prompt_text = model.render(conversation)
    prompt = model.tokenizer.encode_rendered(prompt_text)
    format = model.chat_format.reply.after(prompt_text, conversation.continued)
    plan = plan_reply(model, conversation, format, response_format)
    requests = [model.request(prompt, replace(parameters, grammar=plan.grammar, choice=x)) for x in range(choices)]
    return Chat(prompt_text, [plan.decoder(request, parameters.stop) for request in requests])


def plan_reply(
    model: RequestMaker, conversation: Conversation, format: ReplyFormat, response_format: GrammarSource | None
) -> ReplyPlan:
    """Returns the plan for a reply in `format`, which is the model's as it stands after the prompt."""
    calls = _call_formats(model, conversation)
    grammar = _grammar(model, conversation, format, calls, response_format)
    declared = None if grammar or not conversation.callable_tools else _declared_calls(model)
    special_tokens = model.tokenizer.special_tokens.values()
    patterns = ReplyPatterns(format, special_tokens, calls, declared, calls_follow_content=response_format is None)
    if patterns.is_plain:
        return ReplyPlan(grammar, model.tokenizer.decode)
    decode = _decoding(model.tokenizer, patterns)
    return ReplyPlan(grammar, decode, patterns, conversation.callable_tools, conversation.parallel_tool_calls)


def _call_formats(model: RequestMaker, conversation: Conversation) -> list[CallFormat]:
    """Returns the formats in which the reply may call, the model's own first."""
    own = model.chat_format.reply.calls
    tools = conversation.callable_tools
    if not tools:
        return []
    if conversation.must_call:
        is_usable = own and all(can_express(own.arguments, arguments_schema(tool)) for tool in tools)
        return [own if own and is_usable else BARE_JSON]
    if own and not model.chat_format.template.writes_calls:  # the model has been shown one, but may know the other
        return [TAGGED_JSON, BARE_JSON]
    return [own] if own else []


def _declared_calls(model: RequestMaker) -> DeclaredCalls | None:
    format = model.chat_format.reply
    field = format.response_template["fields"].get("tool_calls") if format.response_template else None
    if field is None and format.calls and format.calls.opening.strip() == TAGGED_JSON.opening.strip():
        field = TAGGED_JSON_FIELD
    eos_texts = [model.tokenizer.decode([id], skip_special_tokens=False) for id in model.eos_token_ids]
    return DeclaredCalls(field, eos_texts) if field else None


def _grammar(
    model: RequestMaker,
    conversation: Conversation,
    format: ReplyFormat,
    calls: list[CallFormat],
    response_format: GrammarSource | None,
) -> "Grammar | None":
    """Returns the grammar of the reply, or None if it is free."""
    tools = conversation.callable_tools
    if not (conversation.must_call or response_format is not None or any(tool.strict for tool in tools)):
        return None
    if tools and not calls:
        unknown = "this model's calls are known only from its response template"
        raise ToolError(f"`strict` and `response_format` need `tool_choice` to force a call: {unknown}", "tools")
    lark = model.grammars.new_lark()
    rules = ReplyRules(lark, format)
    several = conversation.parallel_tool_calls and conversation.required_tool is None
    if conversation.must_call:
        branches = [rules.calls(calls[0], {tool.name: arguments_schema(tool) for tool in tools}, several)]
    elif response_format is not None:
        schemas = schemas_of_choice(calls, tools)
        branches = [rules.content(response_format), *(rules.calls(x, schemas, several) for x in calls)]
    else:
        branches = [rules.content_or_calls(calls, tools)]
    return model.grammars.from_lark(lark, rules.start(*branches))


def _decoding(tokenizer: Tokenizer, patterns: ReplyPatterns) -> Decode:
    """Returns a function that decodes without special tokens, except those that the parser looks for."""
    shown = set(patterns.shown_tokens)
    skipped = {id for id, text in tokenizer.special_tokens.items() if text not in shown}

    def decode(tokens: list[int]) -> str:
        return tokenizer.decode([id for id in tokens if id not in skipped], skip_special_tokens=False)

    return decode
