"""Wraps transformers' tokenizer, so that it is safe across threads and gives clear errors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from transformers import PreTrainedTokenizerFast

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.escaping import RenderedText
from optimum_tpu.text.tokenizer_files import load_tokenizer


class ChatTemplateError(InvalidInputError):
    """The model has no chat template, or its template rejects the conversation."""


@dataclass(frozen=True)
class TokenSpan:
    """A token, and the characters of the text that it stands for."""

    id: int
    start: int
    stop: int


@dataclass(frozen=True)
class PromptText:
    """A text that can be encoded."""

    text: str
    add_special_tokens: bool  # a chat template has written its own, and more would double BOS

    def __post_init__(self) -> None:
        _check_unicode(self.text)


class Tokenizer:
    """Wraps transformers' tokenizer, which is `inner`."""

    def __init__(self, tokenizer: Any) -> None:
        self.inner = tokenizer
        # The first call switches off any truncation or padding that the files set. After that calls only read, and
        # threads cannot meet in the Rust tokenizer's "Already borrowed".
        tokenizer("")
        self._decodes_in_rust = _leaves_decoding_to_rust(tokenizer)

    @classmethod
    def load(cls, model_id: str | Repository, options: LoadOptions) -> "Tokenizer":
        return cls(load_tokenizer(model_id, options))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    @property
    def eos_token_id(self) -> int | None:
        return self.inner.eos_token_id

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each special token, by its id."""
        return {id: token.content for id, token in self.inner.added_tokens_decoder.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the text's token ids. If it is a `RenderedText`, none of them spans one of its breaks."""
        if not _breaks(text):
            _check_unicode(text)
            return self.inner(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        ids = [id for encoding, skipped, _ in self._encode_apart(text) for id in encoding["input_ids"][skipped:]]
        before, after = self._added_around if add_special_tokens else ([], [])
        return before + ids + after

    def encode_all(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        """Encodes several texts, on all the cores."""
        encoded: dict[int, list[int]] = {}
        for adds in (True, False):
            texts = {i: x.text for i, x in enumerate(prompts) if x.add_special_tokens == adds and not _breaks(x.text)}
            if texts:
                batch = self.inner(
                    [*texts.values()], add_special_tokens=adds, return_attention_mask=False, verbose=False
                )
                encoded.update(zip(texts, batch["input_ids"]))
        return [encoded.get(i) or self.encode(x.text, x.add_special_tokens) for i, x in enumerate(prompts)]

    @cached_property
    def _added_around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before any text, and after it."""
        encoding = self.inner("a", return_special_tokens_mask=True)
        ids = encoding["input_ids"]
        own = [index for index, is_added in enumerate(encoding["special_tokens_mask"]) if not is_added]
        return ids[: own[0]], ids[own[-1] + 1 :]

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a text that the chat template wrote. It has its special tokens, and more would double BOS."""
        return self.encode(text, add_special_tokens=False)

    def _encode_apart(self, text: str, **options: bool) -> Iterator[tuple[Any, int, int]]:
        """Encodes the parts between a text's breaks.

        Each but the first follows a line break, or SentencePiece would put a space before it. So with each encoding
        come the number of tokens to skip, and the place in the text at which it begins.
        """
        _check_unicode(text)
        line_break = self.encode("\n", add_special_tokens=False)
        options |= {"add_special_tokens": False, "verbose": False}
        for start, stop in pairwise([0, *_breaks(text), len(text)]):
            encoding = self.inner("\n" + text[start:stop], **options) if start else None
            if encoding and encoding["input_ids"][: len(line_break)] == line_break:
                yield encoding, len(line_break), start - 1
            else:
                yield self.inner(text[start:stop], **options), 0, start

    def spans(self, text: str, add_special_tokens: bool = True) -> list[TokenSpan]:
        """Returns the tokens of `text`, each with its place in it."""
        if not self.inner.is_fast:
            raise InvalidInputError("this model's tokenizer does not say where its tokens lie in the text")
        _check_unicode(text)
        if _breaks(text):
            parts = list(self._encode_apart(text, return_offsets_mapping=True))
        else:
            whole = self.inner(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
            parts = [(whole, 0, 0)]
        return [
            TokenSpan(id, shift + start, shift + stop)
            for encoding, skipped, shift in parts
            for id, (start, stop) in zip(encoding["input_ids"][skipped:], encoding["offset_mapping"][skipped:])
        ]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self._decodes_in_rust:  # transformers' wrapping takes several times as long as the decoding
            return self.inner.backend_tokenizer.decode(tokens, skip_special_tokens)
        return self.inner.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)

    def replace_chat_template(self, source: str) -> None:
        """Drops the checkpoint's response template too, since it describes the replies to another prompt."""
        self.inner.chat_template = source
        self.inner.response_template = None

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Returns the chat template's text for messages in transformers' form."""
        if not self.has_chat_template:
            raise ChatTemplateError("this model has no chat template: give it a plain prompt, or use a chat model")
        variables = {"add_generation_prompt": True, **variables}
        try:
            return self.inner.apply_chat_template(list(messages), tokenize=False, **variables)
        except Exception as error:  # a template can raise anything
            raise ChatTemplateError(f"the chat template rejected the messages: {error}") from error


def _breaks(text: str) -> Sequence[int]:
    return text.breaks if isinstance(text, RenderedText) else ()


def _leaves_decoding_to_rust(tokenizer: Any) -> bool:
    """Tells whether the tokenizer's class decodes just as transformers' wrapper of the Rust library does."""
    methods = ("decode", "_decode")
    return all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in methods)


def _check_unicode(text: str) -> None:
    """Refuses a lone surrogate, which JSON can spell and the tokenizer cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"the text is not valid Unicode at character {error.start}") from None
