"""Builds a grammar in llguidance's Lark, from marks that may hold special tokens and from schemas."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from optimum_tpu.text.schemas import GrammarSource

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class Lark:
    """Each method returns an expression for use in a rule. `TEXT` is any text without a special token."""

    def __init__(self, vocabulary: "LLTokenizer", eos_token_ids: Collection[int]) -> None:
        self.sources: list[GrammarSource] = []
        self._vocabulary = vocabulary
        self._eos_token_ids = eos_token_ids
        self._names: dict[tuple[str, str], str] = {}  # of the definitions, by their kind and body

    def text(self, start: str) -> str:
        """Returns the whole grammar."""
        lines = [f"{name}{'[lazy]' * (kind == 'lazy')}: {body}" for (kind, body), name in self._names.items()]
        return "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *lines])

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def part(self, source: GrammarSource) -> str:
        """Refers to a schema or a pattern. Each stays a grammar of its own, so that its `$ref`s keep their root."""
        if source not in self.sources:
            self.sources.append(source)
        return f"@part{self.sources.index(source)}"

    def literal(self, text: str) -> str:
        """Matches a text, up to an EOS token if it has one. To llguidance, a string never matches a special token."""
        vocabulary = self._vocabulary
        parts = []
        plain: list[int] = []
        tokens = vocabulary.tokenize_str(text, parse_special=True)
        if not any(map(vocabulary.is_special_token, tokens)):
            return _string(text) if text else ""
        for token in (*tokens, None):
            if token is not None and not vocabulary.is_special_token(token):
                plain.append(token)
                continue
            parts += [_string(vocabulary.decode_str(plain))] if plain else []
            plain = []
            if token is None or token in self._eos_token_ids:
                break
            parts.append(f"<[{token}]>")
        return " ".join(parts)

    def optional_special_tokens(self, text: str) -> str:
        """Matches any of the special tokens in a text, in their order. They add nothing to a reply."""
        tokens = filter(self._vocabulary.is_special_token, self._vocabulary.tokenize_str(text, parse_special=True))
        return " ".join(f"<[{token}]>?" for token in takewhile(lambda x: x not in self._eos_token_ids, tokens))

    def text_until(self, mark: str) -> str:
        """Matches any text, and then the first such mark: as its special token, or spelled with others."""
        literal = self.literal(mark)
        spelled = self._define("lazy", f"TEXT {_string(mark)}")
        return f"({spelled} | TEXT {literal})" if "<[" in literal else spelled

    def string_until(
        self, closing: str, other_marks: Sequence[str], pattern: str, min_length: int, max_length: int | None
    ) -> str:
        """Matches a text that is within a JSON schema's limits and holds none of the marks, and then `closing`."""
        limits = [f"~(TEXT {_string(mark.strip())} TEXT)" for mark in (closing, *other_marks)]
        limits.append(f"/(?s:.{{{min_length},{'' if max_length is None else max_length}}})/")
        if pattern:
            limits.append(_searching(pattern))
        text = self._define("TERMINAL", " & ".join(limits))
        if (literal := self.literal(closing)).startswith("<["):
            return f"{text} {literal}"
        line_break = r'"\n"?' if closing.startswith("\n") else ""
        return self._define("lazy", f"{text} {line_break} {_string(closing.lstrip())}")

    def one_of(self, texts: Collection[str]) -> str:
        return f"({' | '.join(map(_string, texts))})"

    def text_until_spaced(self, words: Sequence[str]) -> str:
        """Matches any text, and then the first run of these words, with any white space between them."""
        return self._define("lazy", "TEXT " + r" /\s*/ ".join(map(_string, words)))

    def word_except(self, pattern: str, words: Collection[str]) -> str:
        return self._define("TERMINAL", f"/{pattern}/ & ~{self.one_of(words)}" if words else f"/{pattern}/")

    def _define(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}{len(self._names)}")


def _string(text: str) -> str:
    """Returns Lark for a text, which quotes it as JSON does."""
    return json.dumps(text, ensure_ascii=False)


def _searching(pattern: str) -> str:
    """Returns Lark for the texts in which a schema's pattern is found. The pattern must have no `|`."""
    inner = re.sub(r"\\.|/|\n", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), pattern)
    before = "" if inner.startswith("^") else "(?s:.*)"
    is_anchored = inner.endswith("$") and not inner.endswith(r"\$")
    inner = inner.removeprefix("^").removesuffix("$" if is_anchored else "")
    return f"/{before}(?:{inner}){'' if is_anchored else '(?s:.*)'}/"
