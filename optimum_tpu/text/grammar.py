"""Structured output: JSON schemas, regular expressions and tool calls, compiled by llguidance into token masks."""

import json
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask, fill_next_token_bitmask_par
from transformers import PreTrainedTokenizerFast

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.lark import Lark
from optimum_tpu.text.schemas import GrammarSource, Json, check_size, enforceable
from optimum_tpu.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_MAX_ERROR_CHARACTERS = 400
_FEWEST_IN_PARALLEL = 4  # for fewer, to wake the threads takes longer than the masks do
_MOST_THREADS = 4  # with 16, a step's masks take twice as long


@dataclass(frozen=True)
class GrammarDefinition:
    text: str  # llguidance's JSON


class Grammar:
    """The engine's `Constraint`, for one sequence."""

    def __init__(self, matcher: LLMatcher, definition: GrammarDefinition, mask: np.ndarray) -> None:
        self._matcher = matcher
        self._definition = definition
        self._mask = mask  # the last that was computed, which copies share
        self._has_advanced = False  # since then

    def __reduce__(self) -> tuple:
        """Goes to another process as its definition, to be compiled again there. A matcher cannot be pickled."""
        return GrammarDefinition, (self._definition.text,)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._definition, self.allowed())

    @staticmethod
    def prepare_all(grammars: Sequence["Grammar"]) -> None:
        """Computes their next masks on several cores, and gives up the interpreter lock only once for that."""
        stale = [grammar for grammar in grammars if grammar._has_advanced and not grammar._matcher.is_error()]
        if len(stale) < _FEWEST_IN_PARALLEL:
            return
        masks = np.empty((len(stale), len(stale[0]._mask)), np.int32)
        fill_next_token_bitmask_par(_executor(), [(x._matcher, row) for row, x in enumerate(stale)], masks)
        for grammar, mask in zip(stale, masks):
            grammar._mask = mask
            grammar._has_advanced = False

    def allowed(self) -> np.ndarray:
        if self._has_advanced:
            self._mask = _next_mask(self._matcher, like=self._mask)
            self._has_advanced = False
        self._check()
        return self._mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._has_advanced = True
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())
            raise InvalidInputError(f"the grammar cannot be used: {cause[:_MAX_ERROR_CHARACTERS]}")


class GrammarCompiler:
    """Compiles grammars over one model's vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._vocabulary: LLTokenizer | None = None
        self._eos_token_ids = eos_token_ids
        size = max(vocab_size, len(tokenizer.inner))
        try:
            self._vocabulary = LLTokenizer(_definition(tokenizer), size, sorted(eos_token_ids) or None)
        except ValueError as error:
            logger.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)

    def for_text(self, source: GrammarSource) -> Grammar:
        """Returns the grammar of the texts that fit a JSON schema or a regular expression."""
        lark = self.new_lark()
        return self.from_lark(lark, lark.part(source))

    def new_lark(self) -> Lark:
        return Lark(self._require_vocabulary(), self._eos_token_ids)

    def from_lark(self, lark: Lark, start: str) -> Grammar:
        """Compiles the rule `start`, which was written with `lark`."""
        check_size(lark.sources)
        try:
            parts = [{**_part(source), "name": f"part{index}"} for index, source in enumerate(lark.sources)]
            definition = json.dumps({"grammars": [{"lark_grammar": lark.text(start)}, *parts]})
        except ValueError as error:
            raise InvalidInputError(f"the grammar cannot be used: {error}") from None
        return self.compile(GrammarDefinition(definition))

    def compile(self, definition: GrammarDefinition) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        vocabulary = self._require_vocabulary()
        matcher = LLMatcher(vocabulary, definition.text, log_level=0, limits=limits)
        (blank,) = allocate_token_bitmask(1, vocabulary.vocab_size)
        grammar = Grammar(matcher, definition, _next_mask(matcher, like=blank))  # the slowest, off the engine's thread
        grammar.allowed()  # refuses a bad grammar now
        return grammar

    def token_bytes(self, token: int) -> bytes | None:
        """Returns a token's bytes. None means a special token, or a tokenizer that llguidance cannot read."""
        if self._vocabulary is None or self._vocabulary.is_special_token(token):
            return None
        return self._vocabulary.decode_bytes([token])

    def _require_vocabulary(self) -> LLTokenizer:
        if self._vocabulary is None:
            raise InvalidInputError("structured output needs a tokenizer that llguidance can read, and this is none")
        return self._vocabulary


def _next_mask(matcher: LLMatcher, like: np.ndarray) -> np.ndarray:
    mask = np.empty_like(like)
    fill_next_token_bitmask(matcher, mask[None])
    return mask


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(_MOST_THREADS, os.cpu_count() or 1))


def _definition(tokenizer: Tokenizer) -> str:
    """Returns the tokenizer's JSON. llguidance encodes the text that a grammar forces, so no space may be added."""
    if not isinstance(tokenizer.inner, PreTrainedTokenizerFast):
        raise ValueError("it is not one of the tokenizers library")
    return tokenizer.inner.backend_tokenizer.to_str().replace('"add_prefix_space":true', '"add_prefix_space":false')


def check_schema(schema: Json) -> None:
    """Refuses a JSON schema that cannot be enforced. It needs no vocabulary, so it can run before a model loads."""
    check_size([schema])
    is_error, messages = LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [_part(schema)]}))
    if is_error:
        raise InvalidInputError(f"the schema cannot be enforced: {messages[0][:_MAX_ERROR_CHARACTERS]}")


def _part(source: GrammarSource) -> Json:
    """Returns llguidance's definition of one schema or pattern."""
    if isinstance(source, str):
        definition = LLMatcher.grammar_from_regex(source)
    else:
        definition = LLMatcher.grammar_from_json_schema(
            json.dumps(enforceable(dict(source))),
            # Left free, a model can write white space until it runs out of tokens.
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    return json.loads(definition)["grammars"][0]
