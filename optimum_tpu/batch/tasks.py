"""One row's work: the requests that it makes of the engine, and the answer that their updates add up to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Protocol

from optimum_tpu.batch.choices import ChoiceBuilder, TokenwiseBuilder, WholeTextBuilder
from optimum_tpu.batch.embedding import EmbeddingTask
from optimum_tpu.batch.outcomes import Answer, Choice, Reply
from optimum_tpu.batch.readers.inputs import UNKNOWN_END
from optimum_tpu.batch.replies import ReplyOptions
from optimum_tpu.batch.rows import Prompt, Row
from optimum_tpu.batch.scoring import ScoringTask, texts_to_score
from optimum_tpu.batch.settings import Settings
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.chat.formats import Thinking
from optimum_tpu.text.chat.reply import ReplyPlan, plan_reply
from optimum_tpu.text.embedding import Embedder, EmbeddingOptions
from optimum_tpu.text.logprobs import chat_logprobs, completion_logprobs
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece
from optimum_tpu.text.tokenizer import PromptText

_DEFAULT_SEED = 0
_CACHED_PLANS = 32  # most jobs have one, and a grammar takes milliseconds to compile
_FLAWS = {
    "length": "the answer was cut by length, so it does not fit the schema: raise --max-new-tokens",
    "stop": "a stop string cut the answer, so it does not fit the schema",
}


class Task(Protocol):
    requests: list[Request]
    needs_each_update: bool  # it may end a request before the engine does, so it must see each update at once

    def take(self, update: Update) -> Answer | None:
        """Takes a request's next update. Returns the row's answer, as soon as there is one."""

    def has_ended(self, index: int) -> bool:
        """Whether it needs no more of this request, though others go on."""


@dataclass(frozen=True)
class UnencodedTask:
    """A task whose texts have yet to be tokenized."""

    texts: list[PromptText]
    with_tokens: Callable[..., Task]  # makes the task from the token ids of each text


@dataclass
class _GenerationTask:
    requests: list[Request]
    builders: list[ChoiceBuilder]
    needs_each_update: bool
    is_chat: bool
    has_schema: bool
    choices: dict[int, Choice] = field(default_factory=dict)

    def has_ended(self, index: int) -> bool:
        return index in self.choices

    def take(self, update: Update) -> Reply | None:
        if choice := self.builders[update.index].take(update):
            self.choices[update.index] = choice
        if len(self.choices) < len(self.requests):
            return None
        choices = [self.choices[index] for index in range(len(self.requests))]
        flaw = _flaw_of(choices) if self.has_schema else None
        return Reply(len(self.requests[0].prompt), choices, self.is_chat, flaw)


def _flaw_of(choices: list[Choice]) -> str | None:
    """Returns why a choice does not fit its schema, if one was cut short."""
    return next((_FLAWS[choice.ending] for choice in choices if choice.ending != "eos"), None)


class TaskMaker:
    """Makes the tasks of one job. Rows that ask for the same form of reply share its grammar."""

    def __init__(self, model: TextModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._speaks_openai = settings.output_format == "openai"
        self._text_plan = lru_cache(_CACHED_PLANS)(partial(_text_plan, model))
        self._chat_plan = lru_cache(_CACHED_PLANS)(partial(_chat_plan, model))
        if settings.embed:
            self._embedder = lru_cache(_CACHED_PLANS)(partial(Embedder, model, model.embedding_recipe))
            self._embedder(EmbeddingOptions(settings.prompt_name, settings.dimensions))  # which checks them just once

    def make(self, row: Row, position: int) -> UnencodedTask:
        if self._settings.score:
            return UnencodedTask(texts_to_score(row, self._model), partial(ScoringTask, self._model, row.adapter))
        if self._settings.embed:
            assert not isinstance(row.prompt, Conversation)
            embedder = self._embedder(row.embedding)
            return UnencodedTask([embedder.write(row.prompt)], partial(EmbeddingTask, embedder, row.adapter))
        options = self._settings.reply.overridden_by(row.reply)
        text, plan = self._prepare(row.prompt, options)
        parameters = _parameters_of_choices(row, position, self._settings, options.n or 1, plan)
        is_chat = isinstance(row.prompt, Conversation)
        stop = parameters[0].stop

        def with_tokens(prompt: list[int]) -> Task:
            requests = [self._model.request(prompt, of_choice) for of_choice in parameters]
            builders = [self._builder(request, plan, stop, is_chat) for request in requests]
            has_schema = options.json_schema is not None
            return _GenerationTask(
                requests, builders, needs_each_update=bool(stop), is_chat=is_chat, has_schema=has_schema
            )

        return UnencodedTask([text], with_tokens)

    def _prepare(self, prompt: Prompt, options: ReplyOptions) -> tuple[PromptText, ReplyPlan]:
        """Returns the prompt's text and the plan of its reply, which is taken apart only if the row needs that."""
        model = self._model
        if isinstance(prompt, Conversation) and (options.json_schema or options.asks_for_tools or self._speaks_openai):
            written = model.write(options.applied_to(prompt))
            return written, self._chat_plan(options, model.chat_format.reply.after(written.text).thinking)
        if options.asks_for_tools:
            raise InvalidInputError("`tools` need a conversation: pass --chat, or give `messages`")
        return model.write(prompt), self._text_plan(options)

    def _builder(self, request: Request, plan: ReplyPlan, stop: Sequence[str] | None, is_chat: bool) -> ChoiceBuilder:
        if not stop and request.logprobs is None:
            return WholeTextBuilder(request, plan)
        spell = _completion_logprobs if self._speaks_openai and not is_chat else _chat_logprobs
        return TokenwiseBuilder(request, plan, stop, partial(spell, self._model, request.logprobs))


def _text_plan(model: RequestMaker, options: ReplyOptions) -> ReplyPlan:
    schema = options.schema
    return ReplyPlan(None if schema is None else model.grammars.for_text(schema), model.tokenizer.decode)


def _chat_plan(model: RequestMaker, options: ReplyOptions, thinking: Thinking | None) -> ReplyPlan:
    """Returns the plan for any conversation whose prompt leaves the model's thinking in this state."""
    format = replace(model.chat_format.reply, thinking=thinking)
    return plan_reply(model, options.applied_to(Conversation.from_user("")), format, options.schema)


def _chat_logprobs(model: RequestMaker, top: int | None, pieces: list[Piece]) -> list[Json]:
    return chat_logprobs([x.token for x in pieces if x.token and x.finish_reason != "eos"], top, model)


def _completion_logprobs(model: RequestMaker, top: int | None, pieces: list[Piece]) -> Json:
    return completion_logprobs([(x.token, x.offset) for x in pieces if x.token], top, model)


def _parameters_of_choices(
    row: Row, position: int, settings: Settings, count: int, plan: ReplyPlan
) -> list[GenerationParameters]:
    """Returns the job's parameters, overridden by the row's, for each of its choices.

    Rows that share the job's seed draw apart, by position. A row's own seed draws the same wherever it stands.
    """
    parameters = settings.parameters.overridden_by(row.parameters)
    seed = _DEFAULT_SEED if parameters.seed is None else parameters.seed
    first = position if row.parameters.seed is None else 0
    choices = (first + index * UNKNOWN_END for index in range(count))
    return [replace(parameters, seed=seed, choice=x, grammar=plan.grammar, adapter=row.adapter) for x in choices]
