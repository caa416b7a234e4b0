"""A grammar's masks, however they are computed."""

import random

import numpy as np
import pytest

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.grammar import Grammar, GrammarCompiler
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench.checkpoints import made_up_tokenizer

SCHEMA = {"type": "object", "properties": {"label": {"enum": ["a b", "c"]}, "why": {"type": "string"}}}


def compiler(vocab_size):
    """Returns it with its tokenizer, which puts a space before each text that it encodes."""
    tokenizer = Tokenizer(made_up_tokenizer(vocab_size))
    return GrammarCompiler(tokenizer, vocab_size, [tokenizer.eos_token_id]), tokenizer


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little")).tolist()


def test_forced_text_gets_no_space_from_the_tokenizer():
    grammars, tokenizer = compiler(500)
    assert tokenizer.decode(tokenizer.encode("{")) == " {"
    grammar = grammars.for_text({"const": {"a": "b c"}})
    tokens = []
    while (token := allowed(grammar)[0]) != tokenizer.eos_token_id:
        grammar.advance(token)
        tokens.append(token)
    assert tokenizer.decode(tokens) == '{"a": "b c"}'


@pytest.mark.parametrize("vocab_size", [500, 512])
def test_masks_that_are_computed_together_equal_those_computed_alone(vocab_size):
    grammars, tokenizer = compiler(vocab_size)
    rng = random.Random(0)
    start = grammars.for_text(SCHEMA)
    pairs = [(start.copy(), start.copy()) for _ in range(12)]
    broken = start.copy()
    with pytest.raises(InvalidInputError):
        broken.advance(tokenizer.encode("a")[0])
    for _ in range(30):
        Grammar.prepare_all([broken, *(together for together, _ in pairs)])
        for together, alone in pairs:
            assert allowed(together) == allowed(alone)
            if (token := rng.choice(allowed(alone))) != tokenizer.eos_token_id:
                together.advance(token)
                alone.advance(token)
    assert allowed(start) == allowed(grammars.for_text(SCHEMA))
    with pytest.raises(InvalidInputError):
        broken.allowed()
