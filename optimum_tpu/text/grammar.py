"""Structured output: JSON schemas, regular expressions and tool calls, compiled by llguidance into token masks."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, hf

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.settings import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH

Source = Mapping[str, Any] | str  # a JSON schema, or a regular expression
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Thinking:
    """The block that may precede the constrained text."""

    opening: str
    closing: str
    begun: bool = False  # the prompt ends inside it


class Grammar:
    """The engine's `Constraint`, for one sequence."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> np.ndarray:
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidInputError(f"the grammar cannot be used: {' '.join(self._matcher.get_error().split())[:400]}")


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos: Collection[int]) -> None:
        self.vocabulary: LLTokenizer | None = None
        try:
            self.vocabulary = hf.from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), sorted(eos) or None)
        except ValueError as error:
            logger.warning("Structured output is off, because llguidance cannot read the tokenizer: %s", error)

    def text(self, source: Source, thinking: Thinking | None = None) -> Grammar:
        return self._compile("@part0", [source], thinking)

    def calls(self, tools: Mapping[str, Source], tagged: bool, several: bool, thinking: Thinking | None) -> Grammar:
        """A call of one of `tools`, as bare JSON or between <tool_call> tags. Only tags can set several apart."""
        # Each schema stays a grammar of its own, so that its `$ref`s keep their root.
        heads = [json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ') for name in tools]
        call = "({}) {}".format(" | ".join(f"{head} @part{i}" for i, head in enumerate(heads)), '"}"')
        if tagged:
            call = rf'{self._literal("<tool_call>")} "\n" {call} "\n" {self._literal("</tool_call>")}'
        rule = rf'{call} ("\n" {call})*' if tagged and several else call
        return self._compile(rule, list(tools.values()), thinking)

    def _compile(self, rule: str, sources: list[Source], thinking: Thinking | None) -> Grammar:
        check_size(sources)
        lark = f"start: {rule}"
        if thinking:
            opening, closing = self._literal(thinking.opening), self._literal(thinking.closing)
            block = "thought GAP?" if thinking.begun else f"({opening} thought GAP?)?"
            lazy = "" if "<[" in closing else "[lazy]"  # a special token ends any text; a string must be looked for
            lark = f"start: {block} {rule}\nthought{lazy}: TEXT {closing}\nTEXT: /(?s:.*)/\nGAP: /\\n{{1,2}}/"
        try:
            parts = [{**_part(source), "name": f"part{i}"} for i, source in enumerate(sources)]
            definition = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        except ValueError as error:
            raise InvalidInputError(f"the grammar cannot be used: {error}") from None
        limits = LLParserLimits(verbose_errors=False)
        grammar = Grammar(LLMatcher(self._tokenizer(), definition, log_level=0, limits=limits))
        grammar.allowed()  # finds a bad grammar now, and takes the first and slowest mask off the engine's thread
        return grammar

    def _literal(self, text: str) -> str:
        """To llguidance, a string never matches a special token."""
        tokenizer = self._tokenizer()
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        if not any(map(tokenizer.is_special_token, tokens)):
            return json.dumps(text)
        return " ".join(
            f"<[{token}]>" if tokenizer.is_special_token(token) else json.dumps(tokenizer.decode_str([token]))
            for token in tokens
        )

    def _tokenizer(self) -> LLTokenizer:
        if self.vocabulary is None:
            raise InvalidInputError("structured output needs a tokenizer that llguidance can read, and this is none")
        return self.vocabulary


def _part(source: Source) -> dict[str, Any]:
    if isinstance(source, str):
        definition = LLMatcher.grammar_from_regex(source)
    else:
        # Left free, a model can write white space until it runs out of tokens.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        definition = LLMatcher.grammar_from_json_schema(json.dumps(source), defaults=spacing)
    return json.loads(definition)["grammars"][0]


def check_size(sources: list[Source]) -> None:
    level: list[Any] = sources
    for _ in range(MAX_SCHEMA_DEPTH):
        nested = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, (dict, list)))
        level = [child for children in nested for child in children]
    if any(isinstance(x, (dict, list)) for x in level):
        raise InvalidInputError(f"a schema can nest objects and arrays at most {MAX_SCHEMA_DEPTH} deep")
    if (size := sum(len(json.dumps(source)) for source in sources)) > MAX_SCHEMA_CHARACTERS:
        raise InvalidInputError(f"a request's schemas can have at most {MAX_SCHEMA_CHARACTERS} characters, not {size}")
