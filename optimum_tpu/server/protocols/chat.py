"""OpenAI's `/v1/chat/completions`."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.encoding import BLANK, encode, template
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.base import Body, Positive, TopLogprobs, finite, parse_if_string, refused_if_set
from optimum_tpu.server.protocols.openai import Envelope, OpenAIBody, finish_reason
from optimum_tpu.server.protocols.tgi import token_listing
from optimum_tpu.server.settings import MAX_MESSAGES, MAX_TOOLS
from optimum_tpu.text.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from optimum_tpu.text.chat.deltas import CallEnd, TextDelta
from optimum_tpu.text.chat.reply import prepare_chat
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder

_TEXT_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class ContentPart(Body):
    model_config = ConfigDict(extra="ignore")
    type: str
    text: str

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") != "text":
            raise ValueError(f"only parts of type text are supported, not {value.get('type')!s:.40}")
        return value


class CalledFunction(Body):
    model_config = ConfigDict(extra="ignore")
    name: str
    arguments: Annotated[Json, BeforeValidator(parse_if_string)] = Field(default_factory=dict)


class ChatToolCall(Body):
    model_config = ConfigDict(extra="ignore")
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


class ChatMessage(Body):
    model_config = ConfigDict(extra="ignore")  # clients send a reply back with fields of their own
    role: str
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        return Message(
            role=self.role,
            content=self.content if isinstance(self.content, str) else "".join(part.text for part in self.content),
            name=self.name,
            reasoning_content=self.reasoning_content,
            tool_calls=[call.to_call() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
        )


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: Json = Field(
        {"type": "object", "properties": {}, "additionalProperties": False},
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
    )
    strict: bool = False


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function

    def to_tool(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters)


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatBody(OpenAIBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: str | NamedTool = Field("auto", description="auto, none, required, or a function or its name")
    tool_prompt: str | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    store: Annotated[bool, refused_if_set("no reply is kept")] = False
    # These label a request for OpenAI's own accounts, and change no reply.
    metadata: Json | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def to_conversation(self) -> Conversation:
        tool_choice, required_tool = self._tool_choice()
        return Conversation(
            messages=[message.to_message() for message in self.messages],
            tools=[tool.to_tool() for tool in self.tools],
            tool_choice=tool_choice,
            required_tool=required_tool,
            tool_prompt=self.tool_prompt,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            template_variables=self.chat_template_kwargs,
        )

    def _tool_choice(self) -> tuple[ToolChoice, str | None]:
        """Returns whether the model may or must call, and the function's name if the request gives one."""
        match self.tool_choice:
            case "auto" | "none" | "required":
                return self.tool_choice, None
            case NamedTool(function=function):
                return "required", function.name
            case name:  # TGI's spelling
                return "required", name


class ChatExchange:
    """A request to `/v1/chat/completions`."""

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        self._body = body
        self._model = model
        body.check_limits(model.settings)
        if body.top_logprobs and not body.logprobs:
            raise InvalidInputError("`top_logprobs` needs `logprobs` to be true")
        parameters = replace(
            body.shared_parameters(),
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        self._chat = prepare_chat(model, body.to_conversation(), parameters, body.grammar_source(), body.n)
        self.decoders: list[ReplyDecoder] = list(self._chat.decoders)
        self.prompt_characters = len(self._chat.prompt_text)
        self._begun: set[int] = set()  # the choices that have been sent their role
        self._sent_calls = [0] * body.n
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        self._envelope = Envelope(body, model, self.decoders, id_prefix="chatcmpl", object_type=object_type)
        plain_choice = {"delta": {BLANK: BLANK}, "index": BLANK, "logprobs": None, "finish_reason": None}
        self._plain_chunk = template(self._envelope.chunk(plain_choice))

    def reply(self, outputs: list[list[Piece]]) -> Json:
        return self._envelope.reply([{"message": self._message(pieces), **self._choice(pieces)} for pieces in outputs])

    def prediction(self, outputs: list[list[Piece]]) -> str:
        """Returns the reply as the one text that Vertex AI takes."""
        (pieces,) = outputs
        message = self._message(pieces)
        return json.dumps(message["tool_calls"]) if "tool_calls" in message else message["content"]

    def events(self, piece: Piece) -> list[str]:
        delta = self._delta([piece])
        if "tool_calls" in delta:
            delta["tool_calls"] = self._numbered(delta["tool_calls"], piece.index)
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            delta = {"role": "assistant", "content": "", **delta}
        elif len(delta) == 1 and not piece.finish_reason and not self._body.logprobs:
            ((field, value),) = delta.items()
            return [self._plain_chunk % (encode(field), encode(value), piece.index)]
        choice = {"delta": delta, **self._choice([piece])}
        has_news = delta or choice["logprobs"] or piece.finish_reason
        return self._envelope.events(choice if has_news else None, piece)

    def _message(self, pieces: list[Piece]) -> Json:
        fields = self._delta(pieces)
        return {"role": "assistant", "content": None if "tool_calls" in fields else "", **fields}

    def _delta(self, pieces: list[Piece]) -> Json:
        """Reads the next pieces of one sequence, and returns the fields that they add to its message."""
        fields: Json = {}
        for delta in (delta for piece in pieces for delta in piece.deltas):
            if isinstance(delta, TextDelta):
                name = _TEXT_FIELDS[delta.kind]
                fields[name] = fields.get(name, "") + delta.text
            elif isinstance(delta, CallEnd):
                fields.setdefault("tool_calls", []).append(_call_entry(delta))
        return fields

    def _numbered(self, calls: list[Json], choice: int) -> list[Json]:
        """Returns the calls as a stream sends them: each with its place among all those of its choice."""
        first = self._sent_calls[choice]
        self._sent_calls[choice] += len(calls)
        return [{"index": index, **call} for index, call in enumerate(calls, first)]

    def _choice(self, pieces: list[Piece]) -> Json:
        """Returns a choice's fields beside its message. The pieces must have been read: a call changes the reason."""
        index = pieces[0].index
        reason = finish_reason(pieces[-1])
        if reason == "stop" and self._chat.decoders[index].call_count:
            reason = "tool_calls"
        logprobs = self._logprobs(pieces) if self._body.logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, pieces: list[Piece]) -> Json:
        tokens = [piece.token for piece in pieces if piece.token and piece.finish_reason != "eos"]
        entries = []
        for token in tokens:
            top = [self._token_entry(id, logprob) for id, logprob in token.top]
            entries.append({**self._token_entry(token.id, token.logprob), "top_logprobs": top})
        return {"content": entries}

    def _token_entry(self, id: int, logprob: float | None) -> Json:
        model = self._model
        return {"token": model.token_text(id), "logprob": finite(logprob), "bytes": list(model.token_bytes(id))}


def tokenize_chat(body: ChatBody, model: ServedModel) -> Json:
    """Returns the reply of `/chat_tokenize`."""
    prompt = model.render(body.to_conversation())
    tokens = token_listing(prompt, model.tokenizer, add_special_tokens=False)  # the template wrote them
    return {"tokenize_response": tokens, "templated_text": prompt}


def _call_entry(call: CallEnd) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
