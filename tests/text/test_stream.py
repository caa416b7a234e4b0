"""Streamed text equals whole text."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from optimum_tpu.engine.request import Request, Update
from optimum_tpu.text.stream import Detokenizer, ReplyDecoder, StopStrings
from optimum_tpu.text.tokenizer import Tokenizer as OurTokenizer
from tests.models import byte_tokenizer

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)
BYTES = byte_tokenizer()


@QUICK
@given(st.text("a é😀\n", max_size=6), st.text("a é😀中\n", max_size=12))
def test_characters_that_arrive_a_byte_at_a_time_come_out_whole(prompt, text):
    detokenizer = Detokenizer(BYTES.decode, BYTES.encode(prompt))
    pieces = [detokenizer.push(token) for token in BYTES.encode(text)]
    assert "".join(pieces) == text and detokenizer.flush() == ""


@QUICK
@given(st.lists(st.integers(0, len(BYTES) + 2), max_size=8), st.booleans())
def test_decoding_without_transformers_wrapping_gives_its_text(tokens, skip):
    assert OurTokenizer(BYTES).decode(tokens, skip) == BYTES.decode(tokens, skip_special_tokens=skip)


def test_a_tokenizer_that_decodes_in_its_own_way_is_asked():
    class Shouting(type(BYTES)):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    tokenizer = OurTokenizer(Shouting(tokenizer_object=BYTES.backend_tokenizer))
    assert tokenizer.decode(BYTES.encode("hi")) == "HI"


@QUICK
@given(st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_a_sentencepiece_continuation_keeps_its_leading_spaces(tokens):
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "b": 1, "▁": 2, "▁▁": 3}, "b"))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    detokenizer = Detokenizer(tokenizer.decode, [0])
    assert "a" + "".join(map(detokenizer.push, tokens)) == tokenizer.decode([0, *tokens])


@QUICK
@given(st.lists(st.text("ab", max_size=3), max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_complete_stop_string_however_it_is_cut(pieces, stops):
    text, stopper = "".join(pieces), StopStrings(stops)
    passed = "".join(map(stopper.push, pieces)) + stopper.flush()
    complete = (
        text[: end - len(stop)]
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    assert passed == next(complete, text)


@pytest.mark.parametrize("min_new_tokens", [0, 3])
@pytest.mark.parametrize("keep_stop", [False, True])
def test_pieces_join_to_the_text_up_to_the_first_stop_string_after_the_least_tokens(keep_stop, min_new_tokens):
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab", k=rng.randint(1, longest)))

    for _ in range(500):
        texts = [word(3) for _ in range(8)]
        stops = [word(6) + "a" for _ in range(2)]
        request = Request([0], 7, min_new_tokens=min_new_tokens)
        decoder = ReplyDecoder(request, lambda ids, texts=texts: "".join(texts[id] for id in ids), stops, keep_stop)
        pieces = []
        while not decoder.finished:
            ids = range(len(pieces) + 1, 8)[: rng.randint(1, 4)]
            pieces += decoder.push(Update(0, ids, finish="length" if 7 in ids else None))
        expected, reason = "".join(texts[1:]), "length"
        protected = len("".join(texts[1 : 1 + min_new_tokens]))
        for end in range(protected + 1, len(expected) + 1):
            if found := [stop for stop in stops if expected[:end].endswith(stop)]:
                expected, reason = expected[: end if keep_stop else end - max(map(len, found))], "stop"
                break
        assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (expected, reason)
