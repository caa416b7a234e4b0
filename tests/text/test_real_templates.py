"""Over the chat templates that trl ships: all that is said reaches the prompt, and a reply reads back as it was."""

import random
from dataclasses import replace
from itertools import count

import jsonschema
import pytest

from optimum_tpu.text.chat.conversation import Conversation, Message, Tool, ToolCall
from optimum_tpu.text.chat.marks import common_start
from optimum_tpu.text.tokenizer import ChatTemplateError
from tests.text.chats import (
    QUESTION,
    TRL_TEMPLATES,
    Reply,
    allowed_tokens,
    allows,
    decoder_for,
    deltas_of,
    tokens_until_eos,
    trl_model,
)

ONE_OF_EACH_FORMAT = (
    "deepseekv3 deepseekv4_1_flash gemma3 gemma4 glm4moe gptoss idefics3 lfm2_2_5 llama3_1 mistral_medium_3_5 "
    "qwen3 qwen3_6"
).split()
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
    "hourly": {"type": "boolean", "description": "How often."},
    "places": {"type": "array", "items": {"type": "integer"}, "description": "Where else."},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "In what."},
}
TOOLS = [
    Tool("weather", "Forecasts.", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
    Tool("weather_now", "Observes.", {"type": "object", "properties": {}}),
]
FRAGMENTS = ["a", "b c", "7", "true", "é🙂", "<", "<tool", "{x}", "[", "to=", ", d", "e\n  f"]


def templates(names):
    return [pytest.param(name, marks=() if name in ONE_OF_EACH_FORMAT else pytest.mark.long) for name in names]


@pytest.fixture(params=templates(TRL_TEMPLATES))
def model(request):
    return trl_model(request.param)


# trl's variants for training write the same calls.
as_published = pytest.mark.parametrize("model", templates(x for x in TRL_TEMPLATES if "train" not in x), indirect=True)


def random_conversation(rng):
    """Returns it with the words that must reach the prompt."""
    words, ids = [], count()

    def word():
        words.append(f"word{len(words)}z")
        return words[-1]

    messages = [Message(rng.choice(["system", "developer"]), word()) for _ in range(rng.choice([0, 1, 1, 2]))]
    messages.append(Message("user", word()))
    for _ in range(rng.randint(0, 5)):
        role = rng.choice(["user", "assistant", "assistant", "calls", "calls", "system", "developer"])
        if role != "calls":
            messages.append(Message(role, word(), name=word() if role == "user" and rng.random() < 0.3 else None))
            continue
        arguments = [
            rng.choice([dict, lambda city: f'{{"city": "{city}'])(city=word()) for _ in range(rng.randint(1, 3))
        ]
        calls = [ToolCall(f"call_{next(ids)}", "weather", x) for x in arguments]
        messages.append(Message("assistant", rng.choice([word, str])(), tool_calls=calls))
        messages += [Message("tool", word(), tool_call_id=call.id) for call in calls]
    if messages[-1].role != "tool":
        messages.append(Message("user", word()))
    tools = [Tool(word(), word(), TOOLS[0].parameters), TOOLS[0]] if rng.random() < 0.6 else []
    return Conversation(messages, tools), words


def test_every_word_of_a_conversation_reaches_the_prompt(model):
    rng = random.Random(0)
    for _ in range(25):
        conversation, words = random_conversation(rng)
        prompt = model.render(conversation)
        assert [word for word in words if word not in prompt] == []


def test_a_role_that_the_template_skips_is_refused_by_name(model):
    try:
        assert "ZEBRA" in model.render(Conversation([*QUESTION, Message("narrator", "ZEBRA")]))
    except ChatTemplateError as error:
        assert "narrator" in str(error) or "rejected" in str(error)


def written(model, reply, tools):
    """The reply as the template writes it after the prompt, and what of it the template kept."""
    chat = model.chat_format
    options = {"reasoning_effort": "high", "tools": tools}
    prompt = model.render(Conversation(QUESTION, **options))
    thinking = chat.reply.thinking
    if thinking and prompt.rstrip().endswith(thinking.closing):  # it is switched off
        thinking = None
    calls = [ToolCall(f"callid00{i}", *call) for i, call in enumerate(reply.calls)]
    message = Message("assistant", reply.content, reasoning_content=thinking and reply.reasoning, tool_calls=calls)
    whole = model.render(Conversation([*QUESTION, message], add_generation_prompt=False, **options))
    prompt, whole = (text.rpartition("Hi")[2] for text in (prompt, whole))
    text = whole.removeprefix(common_start(prompt, whole))
    if (
        thinking and prompt.rstrip().endswith(thinking.opening) and thinking.closing not in text
    ):  # the template drops past thinking
        text = f"{reply.reasoning}{thinking.closing}{text}"
    return text, reply if reply.reasoning in text else replace(reply, reasoning="")


def random_reply(rng, model):
    def text(first):
        return first + "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 4)))

    calls = []
    for _ in range(rng.randint(0, 1 if model.chat_format.reply.calls.between is None else 3)):
        optional = {"days": 12345678901234567890, "hourly": False, "places": [1, -2], "unit": "F"}
        arguments = {"city": text(rng.choice(["O", "1"]))} | {k: v for k, v in optional.items() if rng.random() < 0.5}
        calls.append(rng.choice([("weather", arguments)] * 3 + [("weather_now", {})]))
    has_content = not calls or (rng.random() < 0.5 and not model.chat_format.reply.content_opening)
    return Reply(text("Well") if has_content else "", text("Hmm"), calls)


def in_random_cuts(decoder, text, rng):
    parser, deltas = decoder._parser, []
    while text:
        size = rng.choice([1, 3, 10, 1000])
        deltas += parser.push(text[:size])
        text = text[size:]
    return deltas + parser.finish(cut_short=False)


def test_a_reply_that_the_template_wrote_reads_back_the_same_however_it_is_cut(model):
    rng = random.Random(0)
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    for _ in range(12):
        text, expected = written(model, random_reply(rng, model), TOOLS)
        tokens = tokens_until_eos(model, text)
        if expected.calls and "weather" not in model.tokenizer.decode(tokens):  # the calls got a turn of their own
            expected = replace(expected, calls=[])
        decoder = decoder_for(model, **options)
        reply = Reply.of(deltas_of(decoder, tokens))
        assert replace(reply, content=reply.content.strip()) == expected, text
        shown = decoder._detokenizer._decode(tokens)
        assert Reply.of(in_random_cuts(decoder_for(model, **options), shown, rng)) == reply


@as_published
def test_a_reply_that_is_cut_short_gives_no_call_but_those_that_were_whole(model):
    rng = random.Random(1)
    for _ in range(12):
        text, expected = written(model, random_reply(rng, model), TOOLS)
        tokens = tokens_until_eos(model, text)
        decoder = decoder_for(model, tools=TOOLS, reasoning_effort="high")
        calls = Reply.of(deltas_of(decoder, tokens[: rng.randint(1, len(tokens))], cut_short=True)).calls
        assert calls == expected.calls[: len(calls)]


@as_published
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_grammar_allows_a_call_as_the_template_writes_it_and_none_against_the_schema(model, tool_choice):
    tools = [replace(tool, strict=True) for tool in TOOLS]
    options = {"tools": tools, "tool_choice": tool_choice, "reasoning_effort": "high"}
    if model.chat_format.template.mentions("content_invoke_tool_json"):
        pytest.skip("it writes JSON without spaces, and a grammar's has them")
    notation = model.chat_format.reply.calls.arguments
    for arguments, is_valid in (({"days": 2}, False), ({"city": "a", "days": 2}, True), ({"city": "a", "x": 1}, False)):
        text, _ = written(model, Reply("", "Hmm", [("weather", arguments)]), tools)
        text = text.replace("'", '"') if getattr(notation, "quote", "") == "'" else text  # strings are JSON's there
        assert allows(model, text, **options) == is_valid, text
    assert allows(model, written(model, Reply("Well.", "Hmm"), tools)[0], **options) == (tool_choice == "auto")


@as_published
def test_whatever_a_forced_calls_grammar_allows_is_read_as_a_valid_call(model):
    rng, whole = random.Random(0), 0
    ends = model.tokenizer.encode('"}])', add_special_tokens=False)
    for _ in range(4):
        decoder = decoder_for(model, tools=TOOLS[:1], tool_choice="required", reasoning_effort="none")
        grammar, tokens = decoder.request.constraint, []
        script = []  # a random text never ends, so now and then it is given a mark that might end it
        while len(tokens) < 1500 and 2 not in (allowed := allowed_tokens(grammar)):
            if not (script and script[0] in allowed):
                after_value = getattr(model.chat_format.reply.calls.arguments, "after_value", None)
                script = tokens_until_eos(model, after_value) if after_value and rng.random() < 0.3 else []
            favoured = [x for x in allowed if x in ends or x > 258] if rng.random() < 0.3 else []
            tokens.append(script.pop(0) if script and script[0] in allowed else int(rng.choice(favoured or allowed)))
            grammar.advance(tokens[-1])
        if len(tokens) < 1500:
            whole += 1
            reply = Reply.of(deltas_of(decoder, tokens))
            assert reply.calls and not reply.content, model.tokenizer.decode(tokens, False)
            for _, arguments in reply.calls:
                jsonschema.validate(arguments, TOOLS[0].parameters | {"additionalProperties": False})
    assert whole
