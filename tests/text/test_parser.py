"""However a reply is cut into pieces, it is read the same, and none of its text is lost."""

import json
import random

import pytest

from optimum_tpu.text.chat.conversation import Tool, ToolCall
from optimum_tpu.text.chat.formats import BARE_CALL, TAGGED_CALL, XML_CALL, Thinking, make_response_template
from optimum_tpu.text.chat.parser import ReplyParser, TextDelta

CLOCK = Tool("clock", "", {"type": "object", "properties": {}})
FRAGMENTS = ["a", " b", "\n", "<", "<tool", "}", "{", '"', "🙂", "</think", "<think "]
SPELLINGS = {"tagged": (TAGGED_CALL, "<tool_call>\n{}\n</tool_call>"), "bare": (BARE_CALL, "{}")}


def read(form, text, rng, cut_short=False):
    parser = ReplyParser(make_response_template(Thinking("<think>", "</think>"), form), "", [CLOCK])
    deltas = []
    while text:
        size = rng.randint(1, 6)
        deltas += parser.push(text[:size])
        text = text[size:]
    deltas += parser.finish(cut_short)
    texts = [delta for delta in deltas if isinstance(delta, TextDelta)]
    reasoning, content = ("".join(x.text for x in texts if x.kind == kind) for kind in ("reasoning", "content"))
    return reasoning, content, [delta.arguments for delta in deltas if isinstance(delta, ToolCall)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_reply_is_read_as_it_was_written_and_a_cut_call_is_text(name):
    (form, spelling), rng = SPELLINGS[name], random.Random(0)
    for _ in range(200):
        thought, content, value = ("".join(rng.choices(FRAGMENTS, k=rng.randint(0, 6))) for _ in range(3))
        call = spelling.format(json.dumps({"name": "clock", "arguments": {"x": {"y": value}}}))
        opening = f"<think>{thought}</think>{content}"
        assert read(form, opening + call, rng) == (thought.strip(), content.strip(), [{"x": {"y": value}}])
        cut = call[: rng.randrange(len(call))]
        assert read(form, opening + cut, rng, cut_short=True) == (thought.strip(), (content + cut).strip(), [])


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    "call",
    [
        '{"name": "other", "arguments": {}}',
        '{"name": "clock", "arguments": {oops}}',
        '{"name": "clock", "arguments": [1]}',
        '{"name": "clock", "arguments": {"x": NaN}}',
        "[3]",
    ],
)
def test_a_call_that_is_not_valid_is_text(name, call):
    form, spelling = SPELLINGS[name]
    for text in (f"So {spelling.format(call)}", f"So {spelling.format(call)} and on"):
        assert read(form, text, random.Random(0)) == ("", text, [])


def test_a_call_in_xml_is_text_wherever_it_is_cut():
    call, rng = (
        "<tool_call>\n<function=clock>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
        random.Random(0),
    )
    assert read(XML_CALL, call, rng) == ("", "", [{"x": "1"}])
    for end in range(len(call)):
        assert read(XML_CALL, call[:end], rng, cut_short=True) == ("", call[:end].strip(), [])


def test_a_think_tag_inside_the_reply_is_its_own_text():
    assert read(TAGGED_CALL, "Write <think>x</think>.", random.Random(0)) == ("", "Write <think>x</think>.", [])
