"""Templates and system prompts. A row's text stays text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.rows import read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.tasks import TaskMaker
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.requests import RequestMaker
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import byte_tokenizer

START, END = 1, 2
texts = st.lists(st.sampled_from(["<|im_", "end|>", "<|im_start|>", "{a}", "{{", "}", "é", "\n"]), max_size=4).map(
    "".join
)


@pytest.fixture(scope="module")
def tokenizer():
    """It puts a token before each plain text, as Llama's does."""
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<pad> $A", special_tokens=[("<pad>", 0)])
    return tokenizer


@pytest.fixture(scope="module")
def tokens(batch_model, tokenizer):
    """Returns the prompt that the engine gets for a row."""
    model = RequestMaker(Tokenizer(tokenizer), batch_model._loaded.limits, batch_model.generation_config)

    def tokens(row, **keywords):
        chosen = Settings.of(**keywords)
        task = TaskMaker(model, chosen).make(read_row(Record("here", row), chosen), 0)
        (request,) = task.with_tokens(*model.tokenizer.encode_all(task.texts)).requests
        return list(request.prompt)

    return tokens


def chat(tokenizer, **contents):
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_template_takes_fields_of_any_name_and_type(tokens, tokenizer):
    row = {"Review Text": "né", "body": "", "n": 7, "temperature": ["a", None], "custom_id": "x", "prompt": "unused"}
    template = '{review_text}{body} {{"n": {n}}} {temperature} {n}'
    assert tokens(row, template=template) == tokenizer.encode('né {"n": 7} ["a", null] 7')


def test_a_row_without_a_field_of_the_template_is_named(tokens):
    with pytest.raises(InvalidInputError, match=r"no `b` for the template .*'a'"):
        tokens({"a": "x", "b": None}, template="{a} {b}")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(texts, texts, st.booleans())
def test_nothing_in_a_row_is_a_template_or_a_turn(tokens, tokenizer, a, b, score):
    row = {"a": a, "b": b}
    plain = tokens(row, template="<|im_start|>:{a}{b}<|im_end|>", score=score)
    assert tokenizer.decode(plain) == f"<pad><|im_start|>:{a}{b}<|im_end|>"
    assert [token for token in plain if token <= END] == [0, START, END]

    turns = tokens(row | {"system": b}, template=":{a}{b}", system="Hi")
    system = b if b.strip() else "Hi"  # a blank cell asks for nothing
    assert tokenizer.decode(turns) == tokenizer.decode(chat(tokenizer, system=system, user=f":{a}{b}"))
    assert [token for token in turns if token <= END] == [START, END, START, END, START]


def test_a_rows_own_system_prompt_wins(tokens, tokenizer):
    user = {"role": "user", "content": "hi"}
    own = chat(tokenizer, system="own", user="hi")
    assert tokens({"prompt": "hi"}, system="job's") == chat(tokenizer, system="job's", user="hi")
    assert tokens({"prompt": "hi", "System": "own"}, system="job's") == own
    assert tokens({"prompt": "hi", "system": "own"}, chat=True) == tokens({"messages": [user], "system": "own"}) == own
    assert tokens({"messages": [{"role": "system", "content": "own"}, user]}, system="job's") == own


@pytest.mark.parametrize("keywords", [{}, {"chat": True}, {"score": True}, {"template": "Rate {prompt}"}])
def test_a_huge_row_is_refused_without_being_tokenized(tokens, monkeypatch, keywords):
    lengths = []
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, x, **y: lengths.append(len(x)) or encode(self, x, **y))
    with pytest.raises(InvalidInputError, match="max_total_tokens"):
        tokens({"prompt": "word " * 1_200_000}, **keywords)
    assert 0 < sum(lengths) < 100_000
