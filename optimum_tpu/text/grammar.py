"""Structured output: JSON schemas, regular expressions and tool calls, compiled by llguidance into token masks."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, hf

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.formats import Thinking
from optimum_tpu.text.schemas import GrammarSource, Json, check_size
from optimum_tpu.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_MAX_ERROR_CHARACTERS = 400


@dataclass(frozen=True)
class GrammarDefinition:
    text: str  # llguidance's JSON


class Grammar:
    """The engine's `Constraint`, for one sequence."""

    def __init__(self, matcher: LLMatcher, definition: GrammarDefinition) -> None:
        self._matcher = matcher
        self._definition = definition

    def __reduce__(self) -> tuple:
        """Goes to another process as its definition, to be compiled again there. A matcher cannot be pickled."""
        return GrammarDefinition, (self._definition.text,)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._definition)

    def allowed(self) -> np.ndarray:
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())
            raise InvalidInputError(f"the grammar cannot be used: {cause[:_MAX_ERROR_CHARACTERS]}")


class GrammarCompiler:
    """Compiles grammars over one model's vocabulary. Each may begin with a block of thinking, which is left free."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._vocabulary: LLTokenizer | None = None
        size = max(vocab_size, len(tokenizer.inner))
        try:
            self._vocabulary = hf.from_tokenizer(tokenizer.inner, size, sorted(eos_token_ids) or None)
        except ValueError as error:
            logger.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)

    def for_text(self, source: GrammarSource, thinking: Thinking | None = None) -> Grammar:
        """Returns the grammar of the texts that fit a JSON schema or a regular expression."""
        return self._from_rule(f"@{_part_name(0)}", [source], thinking)

    def for_calls(
        self, schemas: Mapping[str, GrammarSource], tagged: bool, several: bool, thinking: Thinking | None
    ) -> Grammar:
        """Returns the grammar of a call of one of the functions in `schemas`, which has their arguments by name.

        The call is bare JSON, or `tagged` with <tool_call>. Only tags can set `several` calls apart.
        """
        alternatives = []
        for index, name in enumerate(schemas):
            opening = _string(f'{{"name": {json.dumps(name)}, "arguments": ')
            alternatives.append(f"{opening} @{_part_name(index)}")
        call = f"({' | '.join(alternatives)}) {_string('}')}"
        if tagged:
            call = rf'{self._literal("<tool_call>")} "\n" {call} "\n" {self._literal("</tool_call>")}'
        rule = rf'{call} ("\n" {call})*' if tagged and several else call
        return self._from_rule(rule, list(schemas.values()), thinking)

    def compile(self, definition: GrammarDefinition) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._require_vocabulary(), definition.text, log_level=0, limits=limits)
        grammar = Grammar(matcher, definition)
        grammar.allowed()  # finds a bad grammar now, and takes the first and slowest mask off the engine's thread
        return grammar

    def token_bytes(self, token: int) -> bytes | None:
        """Returns a token's bytes. None means a special token, or a tokenizer that llguidance cannot read."""
        if self._vocabulary is None or self._vocabulary.is_special_token(token):
            return None
        return self._vocabulary.decode_bytes([token])

    def _from_rule(self, rule: str, sources: list[GrammarSource], thinking: Thinking | None) -> Grammar:
        """Compiles a Lark rule. Each source stays a grammar of its own, so that its `$ref`s keep their root."""
        check_size(sources)
        lark = self._after_thinking(rule, thinking) if thinking else f"start: {rule}"
        try:
            parts = [{**_part(source), "name": _part_name(index)} for index, source in enumerate(sources)]
            definition = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        except ValueError as error:
            raise InvalidInputError(f"the grammar cannot be used: {error}") from None
        return self.compile(GrammarDefinition(definition))

    def _after_thinking(self, rule: str, thinking: Thinking) -> str:
        """Returns the Lark grammar of a block of thinking and then `rule`."""
        opening = self._literal(thinking.opening)
        closing = self._literal(thinking.closing)
        block = "thought GAP?" if thinking.begun else f"({opening} thought GAP?)?"
        closes_with_special_token = "<[" in closing
        lazy = "" if closes_with_special_token else "[lazy]"  # such a token ends any text; a string must be looked for
        lines = [
            f"start: {block} {rule}",
            f"thought{lazy}: TEXT {closing}",
            "TEXT: /(?s:.*)/",
            r"GAP: /\n{1,2}/",
        ]
        return "\n".join(lines)

    def _literal(self, text: str) -> str:
        """Returns Lark for a text that may hold special tokens. To llguidance, a string never matches one."""
        vocabulary = self._require_vocabulary()
        tokens = vocabulary.tokenize_str(text, parse_special=True)
        if not any(map(vocabulary.is_special_token, tokens)):
            return _string(text)
        return " ".join(
            f"<[{token}]>" if vocabulary.is_special_token(token) else _string(vocabulary.decode_str([token]))
            for token in tokens
        )

    def _require_vocabulary(self) -> LLTokenizer:
        if self._vocabulary is None:
            raise InvalidInputError("structured output needs a tokenizer that llguidance can read, and this is none")
        return self._vocabulary


def _string(text: str) -> str:
    """Returns Lark for a text, which quotes it as JSON does."""
    return json.dumps(text)


def _part_name(index: int) -> str:
    return f"part{index}"


def _part(source: GrammarSource) -> Json:
    """Returns llguidance's definition of one schema or pattern."""
    if isinstance(source, str):
        definition = LLMatcher.grammar_from_regex(source)
    else:
        definition = LLMatcher.grammar_from_json_schema(
            json.dumps(source),
            # Left free, a model can write white space until it runs out of tokens.
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    return json.loads(definition)["grammars"][0]
