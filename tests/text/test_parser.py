"""Replies as models really write them: each gives the right calls or is text, and no markup reaches the content."""

import json
import random
from dataclasses import replace

import pytest

from optimum_tpu.text.chat.conversation import Message, Tool, ToolError
from optimum_tpu.text.chat.deltas import CallArguments
from tests.models import CHAT_TEMPLATE
from tests.server.templates import BARE, MAY_THINK, TAGGED, UNKNOWN, XML, chat_template
from tests.text.chats import (
    QUESTION,
    Reply,
    allows,
    chat_model,
    decoder_for,
    deltas_of,
    read,
    tokens_until_eos,
    trl_model,
)

TYPES = {"s": {"type": "string"}, "n": {"type": "number"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
CLOCK = Tool(
    "clock",
    "",
    {"type": "object", "properties": TYPES | {"ref": {"$ref": "#/$defs/i"}}, "$defs": {"i": {"type": "integer"}}},
)
TOOLS = {"tools": [CLOCK]}
FRAGMENTS = ["a", " b", "\n", "<", "<tool", "}", "{", '"', "🙂", "</think", "<think ", "\\"]
SPELLINGS = {"tagged": (TAGGED, "<tool_call>\n{}\n</tool_call>"), "bare": (BARE, "{}")}
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def thinker():
    return chat_model(MAY_THINK)


@pytest.fixture(scope="module")
def xml():
    return trl_model("qwen3_coder")


def in_xml(*parameters):
    return f"<tool_call>\n<function=clock>\n{''.join(parameters)}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_reply_is_read_as_it_was_written_and_a_cut_call_is_text(name):
    (template, spelling), rng = SPELLINGS[name], random.Random(0)
    model = chat_model("{# </think> #}" + template)
    for _ in range(100):
        thought, content, value = ("".join(rng.choices(FRAGMENTS, k=rng.randint(0, 6))) for _ in range(3))
        call = spelling.format(json.dumps({"name": "clock", "arguments": {"x": {"y": value}}}))
        opening = f"<think>{thought}</think>.{content}"
        expected = Reply(f".{content}".strip(), thought.strip(), [("clock", {"x": {"y": value}})])
        assert read(model, opening + call, **TOOLS) == expected
        cut = call[: rng.randrange(1, len(call))]
        assert read(model, opening + cut, cut_short=True, **TOOLS) == Reply(f".{content}{cut}", thought.strip())


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    "call",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": "clock", "arguments": {oops}}',
        '{"name": "clock", "arguments": [1]}',
        '{"name": "clock", "arguments": {"x": NaN}}',
        '{"name": "clock", "arguments": {"x": ' + "[" * 2000 + "}}",
        "[3]",
    ],
    ids=lambda call: call[:40],
)
def test_a_call_that_is_not_valid_is_text(name, call):
    template, spelling = SPELLINGS[name]
    for text in (f"So {spelling.format(call)}", f"So {spelling.format(call)} and on"):
        assert read(chat_model(template), text, **TOOLS) == Reply(text)


def test_tagged_json_may_have_its_keys_in_any_order():
    text = '<tool_call>{"arguments": {"s": "a"}, "name": "clock"}</tool_call>'
    assert read(chat_model(TAGGED), text, **TOOLS).calls == [("clock", {"s": "a"})]


def test_bare_calls_may_be_joined_or_followed_by_prose():
    model, call = trl_model("llama3_1"), '{"name": "clock", "parameters": {}}'
    assert read(model, f"<|python_tag|>{call}; {call}", **TOOLS) == Reply(calls=[("clock", {})] * 2)
    assert read(model, f"{call}\nThat will tell.", **TOOLS) == Reply("That will tell.", calls=[("clock", {})])
    assert read(model, f"{call}; {call}", parallel_tool_calls=False, **TOOLS) == Reply(calls=[("clock", {})])


def test_a_call_in_xml_is_text_wherever_it_is_cut(xml):
    call = in_xml(parameter("x", 1))
    assert read(xml, call, **TOOLS).calls == [("clock", {"x": "1"})]
    for end in range(1, len(call)):
        assert read(xml, call[:end], cut_short=True, **TOOLS) == Reply(call[:end])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "x </parameter> y", "x </parameter> y"),
        ("s", "\n    a\n", "\n    a\n"),
        ("s", "007", "007"),
        ("s", "</function>", "</function>"),
        ("n", "12345678901234567890", 12345678901234567890),
        ("n", "many", "many"),
        ("ref", "3", 3),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("other", "{'a': [True, 'it\\'s']}", {"a": [True, "it's"]}),
    ],
)
def test_a_bare_value_is_taken_whole_and_gets_its_schemas_type(xml, key, written, value):
    assert read(xml, in_xml(parameter(key, written)), **TOOLS) == Reply(calls=[("clock", {key: value})])


def test_a_call_in_xml_that_lacks_a_mark_never_gets_wrong_arguments(xml):
    call = in_xml(parameter("s", "a"), parameter("n", 1))
    assert read(xml, call.removeprefix("<tool_call>\n"), **TOOLS) == Reply(calls=[("clock", {"s": "a", "n": 1})])
    for broken in (call.replace("</parameter>\n", "", 1), "".join(call.rsplit("</parameter>\n", 1))):
        assert read(xml, broken, **TOOLS) == Reply(broken)


@pytest.mark.parametrize("template", [TAGGED, XML], ids=["json", "xml"])
def test_arguments_are_given_while_they_are_written(template):
    model = chat_model(template)
    start = '{"name": "clock", "arguments": {"s": "' if template is TAGGED else "<function=clock><parameter=s>"
    deltas = decoder_for(model, **TOOLS)._parser.push(f"<tool_call>\n{start}so far")
    assert "".join(delta.text for delta in deltas if isinstance(delta, CallArguments)) == '{"s": "so far'


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.clock<|message|>",
        "<|channel|>commentary to=functions.clock code<|message|>",
        " to=functions.clock<|channel|>commentary json<|message|>",
    ],
)
def test_channels_are_read_in_each_spelling(header):
    model = chat_model(trl_model("gptoss").tokenizer.inner.chat_template, special=["<|constrain|>"])
    thought = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant"
    assert read(model, f"{thought}<|channel|>final<|message|>Four.<|return|>") == Reply("Four.", "Easy.")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    assert read(model, f"{thought}{preamble}{header}{{}}<|call|>", **TOOLS) == Reply("Wait.", "Easy.", [("clock", {})])
    assert allows(model, f"{thought}{preamble}{header}{{}}<|call|>", tools=[replace(CLOCK, strict=True)])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (
            "{% if loop.first %}<|tool_calls_section_begin|>{% endif %}<|tool_call_begin|>"
            "{{ message.tool_calls[loop.index0].id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"
            "<|tool_call_end|>{% if loop.last %}<|tool_calls_section_end|>{% endif %}",
            '<|tool_calls_section_begin|><|tool_call_begin|>functions.clock:7<|tool_call_argument_begin|>{"n": 1}'
            '<|tool_call_end|><|tool_call_begin|>functions.clock:8<|tool_call_argument_begin|>{"n": 1}'
            "<|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            '{% if loop.first %}[TOOL_CALLS][{% endif %}{{ (f | tojson)[:-1] }}, "id": '
            '"{{ message.tool_calls[loop.index0].id }}"}{{ "]" if loop.last else ", " }}',
            '[TOOL_CALLS][{"name": "clock", "arguments": {"n": 1}}, {"name": "clock", "arguments": {"n": 1}}]',
        ),
    ],
    ids=["the name in the id, as Kimi has it", "a list with ids, as Mistral had it"],
)
def test_formats_with_ids(call, text):
    model = chat_model(chat_template(call))
    assert read(model, f"So.{text}", **TOOLS) == Reply("So.", calls=[("clock", {"n": 1})] * 2)
    assert allows(model, text, tool_choice="required", **TOOLS)


def test_a_template_that_ignores_tools_gets_calls_in_either_kind_of_json():
    model = chat_model(CHAT_TEMPLATE)
    for text in (CALL, '{"name": "clock", "arguments": {}}'):
        assert read(model, text, **TOOLS) == Reply(calls=[("clock", {})])


def test_a_response_templates_closing_pattern_may_hold_eos():
    field = {
        "open_pattern": r"@(?P<name>\w+)\(",
        "close_pattern": r"\)<\|im_end\|>",
        "content": "json",
        "repeats": True,
    }
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    declared = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": field}}
    model = chat_model(UNKNOWN, response_template=declared)
    assert read(model, 'So @clock({"n": 1})', **TOOLS) == Reply("So", calls=[("clock", {"n": 1})])
    with pytest.raises(ToolError, match="strict"):
        decoder_for(model, tools=[replace(CLOCK, strict=True)])


def test_thinking_marks_that_only_the_tokenizer_has():
    model = chat_model(CHAT_TEMPLATE, special=["[THINK]", "[/THINK]"])
    assert read(model, "[THINK]Easy.[/THINK]Four.") == Reply("Four.", "Easy.")


def test_a_think_tag_inside_the_reply_is_its_own_text(thinker):
    assert read(thinker, "Write <think>x</think>.") == Reply("Write <think>x</think>.")


@pytest.mark.parametrize("opening", ["", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize("regex", [None, r" +return 1\n"])
def test_white_space_of_the_contents_own_is_kept(thinker, opening, regex):
    assert read(thinker, f"{opening}    return 1\n", response_format=regex).content == "    return 1\n"


def test_a_call_in_thinking_counts_only_if_it_ends_a_block_that_is_never_closed(thinker):
    assert read(thinker, f"<think>Say {CALL}? No: {CALL}", **TOOLS) == Reply("", f"Say {CALL}? No:", [("clock", {})])
    assert read(thinker, f"<think>Say {CALL}</think>No.", **TOOLS) == Reply("No.", f"Say {CALL}")
    assert read(thinker, f"<think>Say {CALL}", cut_short=True, **TOOLS) == Reply("", f"Say {CALL}")


def test_a_stop_string_ends_the_content_and_not_the_thinking_or_a_call(thinker):
    decoder = decoder_for(thinker, stop=["\n\n"])
    deltas = deltas_of(decoder, tokens_until_eos(thinker, "<think>Plan.\n\nMore.</think>\n\nFour.\n\nExtra"))
    assert (Reply.of(deltas), decoder.matched_stop) == (Reply("Four.", "Plan.\n\nMore."), "\n\n")
    assert read(thinker, f"So:{CALL}", stop=["clock", ":x"], **TOOLS) == Reply("So:", calls=[("clock", {})])
    assert read(thinker, "<think>[END]</think>Four.[END]", stop=["[END]"]) == Reply("Four.", "[END]")
    assert read(thinker, "<think>Plan.</think>Four.", stop=["</think>"]) == Reply("", "Plan.")


def test_a_continued_message_goes_on_where_it_stands(thinker):
    def continued(text):
        return {"messages": [*QUESTION, Message("assistant", text)], "continue_final_message": True}

    assert read(thinker, " a time", **continued("Once upon")) == Reply(" a time")
    assert read(thinker, "hm.</think>Yes.", **continued("<think>So, ")) == Reply("Yes.", "hm.")


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("glm4moe", "\n<think>Hm.</think>\n"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_schema_starts_after_the_thinking_however_that_opens(name, opening):
    model, schema = trl_model(name), {"response_format": {"const": [1]}}
    assert allows(model, f"{opening}[1]", **schema) and not allows(model, f"{opening}[2]", **schema)
    assert read(model, f"{opening}[1]", **schema) == Reply("[1]", "Hm.")


@pytest.mark.parametrize("name", SPELLINGS)
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits(name):
    template, spelling = SPELLINGS[name]
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    model, options = chat_model(template), {"response_format": schema, **TOOLS}
    call = spelling.format('{"name": "clock", "%s": {"n": 1}}' % ("parameters" if name == "bare" else "arguments"))
    assert [allows(model, text, **options) for text in (call, '{"a": 1}', '{"a": 2}', "No.")] == [
        True,
        True,
        False,
        False,
    ]
    assert read(model, call, **options).calls == [("clock", {"n": 1})]


def test_strict_holds_only_its_own_tool_to_the_schema_in_any_spelling(xml):
    limits = {"s": {"type": "string", "pattern": "^[a/]+$", "maxLength": 3}, "maybe": TYPES["maybe"]}
    strict = Tool("clock", "", {"type": "object", "properties": limits, "required": ["s"]}, strict=True)
    tools = {"tools": [strict, Tool("loose", "", {"type": "object", "uniqueItems": True})]}
    for value, is_valid in (("a/a", True), ("aaaa", False), ("b", False)):
        call = in_xml(parameter("s", value), parameter("maybe", "null"))
        for text in (f"So {call} and on", call.removeprefix("<tool_call>\n")):
            assert allows(xml, text, **tools) == is_valid
    assert allows(xml, in_xml(parameter("any", "thing")).replace("clock", "loose"), **tools)
    with pytest.raises(ToolError, match="`strict` is not supported for `clock`"):
        decoder_for(xml, tools=[replace(strict, parameters={"anyOf": [strict.parameters]})])


@pytest.mark.parametrize("format", ["path", "uuid4", "binary", "password"])
def test_what_schema_libraries_add_is_taken(thinker, format):
    schema = {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "string", "format": format}}
    assert allows(thinker, '{"a": "123e4567-e89b-42d3-a456-426614174000"}', response_format=schema)
    assert allows(thinker, '{"a": "b"}', response_format=schema) == (format != "uuid4")


def forced(schema, definitions=None):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], **(definitions or {})}
    return {"tools": [Tool("clock", "", parameters)], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("schema", "written", "value", "forbidden"),
    [
        ({"type": "string"}, "x", "x", "x</parameter><parameter=zzz>y"),
        ({"type": "string", "format": "path"}, "/a", "/a", "<parameter=b>"),
        ({"type": "string", "format": "date"}, '"2024-02-03"', "2024-02-03", '"today"'),
        ({"type": "string", "pattern": "^a|b$"}, '"abc"', "abc", '"cac"'),
        ({"enum": ["1", 2]}, '"1"', "1", "1"),
        ({"enum": ["None", "Low", None]}, "None", "None", "High"),
        ({"type": ["string", "integer"]}, '"1.10"', "1.10", "1.10"),
        ({"allOf": [{"$ref": "#/$defs/level"}]}, "Low", "Low", "High"),
        ({"anyOf": [{"$ref": "#/$defs/level"}, {"type": "null"}]}, "null", None, "High"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 2}, '"ab"', "ab", '"abc"'),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"a": []}]', [{"a": []}], "[[]]"),
        ({"type": "array", "items": {"$ref": "#/properties/a"}}, "[[]]", [[]], "[1]"),
    ],
)
def test_the_grammar_and_the_parser_agree_on_a_bare_value(xml, schema, written, value, forbidden):
    options = forced(schema, {"$defs": {"level": {"type": "string", "enum": ["Low"], "title": "Level"}}})
    call = in_xml(parameter("a", written))
    assert allows(xml, call, **options) and read(xml, call, **options).calls == [("clock", {"a": value})]
    assert not allows(xml, in_xml(parameter("a", forbidden)), **options)


def test_a_key_that_the_format_cannot_write_makes_a_forced_call_json():
    model, tools = trl_model("gemma4"), [Tool("clock", "", {"type": "object", "properties": {"dc:title": TYPES["s"]}})]
    call = '{"name": "clock", "arguments": {"dc:title": "a"}}'
    assert allows(model, call, tools=tools, tool_choice="required")
    assert read(model, call, tools=tools, tool_choice="required").calls == [("clock", {"dc:title": "a"})]


def test_128_strict_tools_with_definitions_fit_the_limits(xml):
    def tool(i):
        definitions = {f"d{j}": {"type": "object", "properties": {f"k{i}": TYPES["n"]}} for j in range(6)}
        properties = {f"p{j}": {"type": "integer", "minimum": i * j} for j in range(5)} | {"d": {"$ref": "#/$defs/d0"}}
        return Tool(f"clock{i}", "", {"type": "object", "properties": properties, "$defs": definitions}, strict=True)

    call = in_xml(parameter("d", '{"k127": 1}')).replace("clock", "clock127")
    assert allows(xml, call, tools=[tool(i) for i in range(128)])


def test_a_closed_value_before_a_damaged_mark_is_no_part_of_a_longer_one(xml):
    broken = in_xml(parameter("s", "x"), parameter("n", 1).replace("=", " "))
    assert read(xml, broken, **TOOLS) == Reply(broken)


def test_content_that_goes_on_after_a_call_begins_a_line(thinker):
    assert read(thinker, f"Before.\n{CALL}\n  After.", **TOOLS).content == "Before.\n  After."


def test_any_number_of_calls_may_end_unclosed_thinking(thinker):
    assert read(thinker, "<think>So." + f"\n{CALL}" * 20, **TOOLS) == Reply("", "So.", [("clock", {})] * 20)


def test_json_that_only_mentions_a_tool_stays_content():
    model, call = trl_model("llama3_1"), '{"name": "clock", "parameters": {}}'
    assert read(model, f'{{"k": {call}}}', response_format={"type": "object"}, **TOOLS) == Reply(f'{{"k": {call}}}')
    assert allows(model, 'Its "name": "clock" is odd.', tools=[replace(CLOCK, strict=True)])
