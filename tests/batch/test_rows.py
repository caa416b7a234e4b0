"""What a row's fields mean. A parameter is applied, or refused by name."""

import json

import pytest

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.outputs.lines import JsonLines
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.rows import Row, read_id, read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.parameters import GenerationParameters

HELLO = [{"role": "user", "content": "hello"}]
CONVERSATION = Conversation.from_user("hello")


def read(fields, **settings):
    return read_row(Record("here", fields), Settings.of(**settings))


@pytest.mark.parametrize(
    ("fields", "parameters"),
    [
        ({"Max New Tokens": "12.0", "top-p": " 0,9 ", "top_k": " "}, {"max_new_tokens": 12, "top_p": 0.9}),
        ({"max_tokens": 3, "best_of": 1, "answer": 42}, {"max_new_tokens": 3}),
        ({"seed": str(2**63 - 1), "do_sample": "TRUE"}, {"seed": 2**63 - 1, "do_sample": True}),
        ({"stop": "\n"}, {"stop": ("\n",)}),
        ({"stop": "[1]"}, {"stop": ("[1]",)}),
        ({"stop": '["a", "b"]', "logit_bias": '{"5": -1}'}, {"stop": ("a", "b"), "logit_bias": {5: -1}}),
        ({"Min Tokens": "2", "top_k": "-1"}, {"min_new_tokens": 2, "top_k": -1}),
        ({"parameters": {"temperature": 2}}, {"temperature": 2}),
    ],
)
def test_parameters_are_read_from_text_and_under_other_names(fields, parameters):
    record = Record("here", {"prompt": "a", **fields}, from_table=True)
    assert read_row(record, Settings()) == Row("a", GenerationParameters(**parameters))


def test_an_openai_line_is_a_row():
    parts = [{"role": "user", "content": [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]}]
    body = {"model": "any", "messages": parts, "max_completion_tokens": 5, "stop": None, "stream": False}
    line = {"custom_id": "request-1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    assert read_id(Record("", line), Fields()) == "request-1"
    assert read(line) == Row(CONVERSATION, GenerationParameters(max_new_tokens=5))
    assert read(line | {"url": "/v1/completions", "body": {"prompt": "a"}}) == Row("a")


def test_a_conversation_can_come_from_a_cell_a_column_or_the_chat_setting():
    assert read({"messages": '[{"role": "user", "content": "hello"}]'}).prompt == CONVERSATION
    assert read({"dialogue": HELLO, "prompt": "a"}, column="dialogue").prompt == CONVERSATION
    assert read("hello", chat=True).prompt == CONVERSATION


def test_an_id_keeps_its_type_and_defaults_to_the_position():
    values = [{"id": "007"}, {"ID": 0}, {"id": ""}, {"id": float("nan")}, "a", None]
    outcomes = [Outcome(9, "", read_id(Record("", value), Fields()), {}) for value in values]
    assert [JsonLines(Fields()).result(outcome)["id"] for outcome in outcomes] == ["007", 0, 9, "nan", 9, 9]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": 5}, "`prompt` must be text"),
        ({"prompt": "", "text": "a"}, "no `prompt`.*'text'"),
        ({"prompt": "a", "messages": HELLO}, "both"),
        ({"prompt": "a", "Prompt": "b"}, "two fields"),
        ({"messages": "hello"}, "`messages` must be a list"),
        ({"messages": [{"role": "User", "content": "a"}]}, "`role`"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`content`"),
        ({"prompt": "a", "max_new_tokens": "1.000"}, "`max_new_tokens` must be a whole"),
        ({"prompt": "a", "max_new_tokens": 0}, "`max_new_tokens` must be 1 or more"),
        ({"prompt": "a", "max_new_tokens": 2, "max_tokens": 3}, "contradicts"),
        ({"prompt": "a", "temperature": "1,000"}, "`temperature` must be a number"),
        ({"prompt": "a", "top_p": 2}, "`top_p` must be between"),
        ({"prompt": "a", "top_k": True}, "`top_k`"),
        ({"prompt": "a", "best_of": 2}, "`best_of` is not supported"),
        ({"prompt": "a", "n": 0}, "`n` must be 1 to 128"),
        ({"prompt": "a", "logprobs": 21}, "`logprobs` must be true, false, or 0 to 20"),
        ({"prompt": "a", "json_schema": {"label": "positive"}}, "`json_schema` must be a JSON schema"),
        ({"prompt": "a", "json_schema": "{'type': 'string'}"}, "`json_schema` must be a JSON schema"),
        ({"prompt": "a", "json_schema": {}, "response_format": {"type": "json_object"}}, "contradicts"),
        ({"prompt": "a", "response_format": {"type": "regex"}}, "`response_format` must be"),
        ({"prompt": "a", "tools": [{"type": "web_search"}]}, "`tools` must be a list of functions"),
        ({"prompt": "a", "tool_choice": 3}, "`tool_choice` must be"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "`tool_calls`"),
        ({"messages": HELLO, "system": 3}, "`system` must be text"),
        ({"messages": [{"role": "system", "content": "a"}, *HELLO], "system": "b"}, "both a `system`"),
        ({"prompt": "a", "parameters": {"temprature": 1}}, "`temprature` is not supported"),
        ({"custom_id": "a", "body": {"prompt": "a", "suffix": "b"}}, "`suffix` is not supported"),
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}, "`url`"),
    ],
)
def test_a_bad_field_is_named(fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(fields)


@pytest.mark.parametrize(
    ("keywords", "recorded"),
    [
        ({"top_p": 1, "top_k": 0, "min_new_tokens": 0}, {"top_p": 1.0, "top_k": 0, "min_new_tokens": 0}),
        ({"do_sample": False, "seed": 0, "chat": False, "n": 1}, {"do_sample": False, "seed": 0}),
        ({"max_tokens": "3", "top_k": 2**40, "shard": (1, 2)}, {"max_new_tokens": 3, "top_k": 2**40, "shard": [1, 2]}),
        ({"stop": ".", "logit_bias": {5: 1}}, {"stop": ["."], "logit_bias": {"5": 1.0}}),
        ({"stop": '["a", "b"]'}, {"stop": ["a", "b"]}),
        ({"stop": []}, {"stop": []}),
    ],
)
def test_settings_are_recorded_as_in_version_1_of_the_manifest(keywords, recorded):
    assert json.loads(json.dumps(Settings.of(**keywords).given())) == recorded


@pytest.mark.parametrize(
    "keywords",
    [
        {"shard": (2, 2)},
        {"format": "xml"},
        {"encoding": "hex"},
        {"score": True, "seed": 1},
        {"beams": 2},
        {"output_format": "csv"},
        {"keep": 3},
        {"keep": ["a"], "output_format": "openai"},
        {"system": 3},
        {"json_schema": ""},
        {"json_schema": {}, "score": True},
        {"json_schema": {}, "min_new_tokens": 2},
        {"template": "{a}", "column": "a"},
        *({"template": text} for text in ["", "no field", "{a", "a}", "{}", "{a!r}", '{a} as {"label": 1}']),
    ],
)
def test_a_bad_setting_is_named(keywords):
    with pytest.raises(InvalidInputError, match=next(iter(keywords))):
        Settings.of(**keywords)
