"""Tool calls and reasoning, through the chat route."""

import json

import jsonschema
import pytest
import transformers
from tokenizers import Tokenizer

from tests.models import CHAT_TEMPLATE, byte_tokenizer
from tests.server.harness import HELLO
from tests.server.templates import BARE, CLOCK, MAY_THINK, MUST_THINK, TAGGED, UNKNOWN, WEATHER, XML
from tests.text.chats import is_json

OSLO = ("weather", {"city": "Oslo", "days": 2})
TAGGED_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
TAGGED_CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def calls(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def chat_both_ways(client, **body):
    """The whole reply, having checked that the stream says the same."""
    whole = client.chat(**body)
    chunks = [event["choices"][0] for event in client.events("/v1/chat/completions", messages=HELLO, **body)[:-1]]
    for field in ("content", "reasoning_content"):
        assert "".join(chunk["delta"].get(field) or "" for chunk in chunks) == (whole["message"].get(field) or "")
    streamed = []
    for call in (call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])):
        if call["index"] == len(streamed):
            streamed.append({"name": call["function"]["name"], "arguments": ""})
        streamed[call["index"]]["arguments"] += call["function"]["arguments"]
    whole_calls = [call["function"] for call in whole["message"].get("tool_calls", [])]
    assert [call for call in streamed if is_json(call["arguments"])] == whole_calls
    assert chunks[-1]["finish_reason"] == whole["finish_reason"]
    return whole


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (TAGGED, TAGGED_OSLO),
        (BARE, '{"name": "weather", "parameters": {"city": "Oslo", "days": 2}}'),
        (
            XML,
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
    ids=["tagged", "bare", "xml"],
)
def test_auto_reads_a_call_in_the_templates_form_unless_it_is_cut_short(serve, say, template, reply):
    client = serve(byte_tokenizer(template))
    say(reply)
    choice = chat_both_ways(client, tools=[WEATHER])
    assert (calls(choice), choice["message"]["content"], choice["finish_reason"]) == ([OSLO], None, "tool_calls")
    choice = chat_both_ways(client, tools=[WEATHER], max_tokens=55)
    assert (calls(choice), choice["message"]["content"], choice["finish_reason"]) == ([], reply[:55], "length")
    assert client.chat(tools=[WEATHER], tool_choice="none")["message"]["content"] == reply


def test_text_may_come_before_several_calls(serve, say):
    client = serve(byte_tokenizer(TAGGED))
    say(f"Well.\n{TAGGED_OSLO}\n{TAGGED_CLOCK}")
    choice = chat_both_ways(client, tools=[WEATHER, CLOCK])
    assert (choice["message"]["content"], calls(choice)) == ("Well.", [OSLO, ("clock", {})])
    assert calls(client.chat(tools=[WEATHER, CLOCK], parallel_tool_calls=False)) == [OSLO]
    say(f"{TAGGED_OSLO}\n{TAGGED_CLOCK}")
    assert len(calls(client.chat(tools=[WEATHER, CLOCK], tool_choice="required"))) == 2


def test_the_checkpoints_own_response_template_is_used_with_its_special_tokens(serve, say):
    tokenizer = byte_tokenizer(UNKNOWN)
    call = {"open_pattern": r"\[CALL\](?P<name>\w+)\[ARGS\]", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<pad>", "close": "~"}, "content": {}, "tool_calls": call}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    say('<pad>Hm.~So<|im_start|>.[CALL]weather[ARGS]{"city": "Oslo", "days": 2}')
    choice = chat_both_ways(serve(tokenizer), tools=[WEATHER])
    assert (choice["message"]["reasoning_content"], choice["message"]["content"], calls(choice)) == (
        "Hm.",
        "So.",
        [OSLO],
    )


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, UNKNOWN, TAGGED], ids=["ignores tools", "unknown", "tagged"])
def test_a_required_or_named_call_is_made_by_constraint(serve, template):
    client = serve(byte_tokenizer(template))
    options = {"tools": [WEATHER, CLOCK], "temperature": 2, "n": 4, "seed": 0, "parallel_tool_calls": False}
    if template == CHAT_TEMPLATE:  # there the schemas go into the prompt, which must fit
        options["tools"] = [{"function": {"name": "weather", "arguments": {"const": {"city": "Rome"}}}}, CLOCK]
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names in (("required", {"weather", "clock"}), (named, {"weather"}), ("clock", {"clock"})):
        choices = client.json("/v1/chat/completions", messages=HELLO, tool_choice=choice, **options)["choices"]
        for (name, arguments), reason in ((*calls(x), x["finish_reason"]) for x in choices):
            assert name in names and reason == "tool_calls"
            jsonschema.validate(arguments, WEATHER["function"]["parameters"] if name == "weather" else {"const": {}})
    prompt = client.json("/chat_tokenize", messages=HELLO, tool_choice="required", tool_prompt="Call!", **options)
    assert "Call!" in prompt["templated_text"] and "clock" in prompt["templated_text"]


def test_auto_is_refused_where_no_call_could_be_read(serve):
    response = serve(byte_tokenizer(UNKNOWN)).post("/v1/chat/completions", messages=HELLO, tools=[CLOCK])
    assert (response.status_code, response.json()["error"]["code"]) == (422, "tool_error")
    assert "unknown form" in response.json()["error"]["message"]


def test_a_call_goes_back_into_the_chat_unchanged_with_its_result(serve, say):
    client = serve(byte_tokenizer(TAGGED))
    say(TAGGED_OSLO)
    message = client.chat(tools=[WEATHER])["message"]
    (call,) = message["tool_calls"]
    assert message["content"] is None and isinstance(call["function"]["arguments"], str)
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}]
    assert TAGGED_OSLO in client.json("/chat_tokenize", messages=messages, tools=[WEATHER])["templated_text"]
    say("Wet.")
    assert client.chat(messages, tools=[WEATHER])["message"]["content"] == "Wet."


def with_think_tokens(template):
    """As Qwen3's are: single tokens, which are added but not special."""
    definition = byte_tokenizer().backend_tokenizer.to_str().replace('"þ"', '"<think>"').replace('"ÿ"', '"</think>"')
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(definition), chat_template=template, eos_token="<|im_end|>"
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, with_think_tokens])
@pytest.mark.parametrize(("template", "opening"), [(MAY_THINK, "<think>\n"), (MUST_THINK, "")], ids=["may", "must"])
def test_reasoning_is_set_apart_and_a_grammar_starts_after_it(serve, say, make_tokenizer, template, opening):
    tokenizer = make_tokenizer(template)
    client, thought = serve(tokenizer), f"{opening}Let me {{see.\n</think>\n\n"
    as_json = {"response_format": {"type": "json_object"}}
    say(thought + '{"a": 1}', tokenizer)
    for options in ({}, as_json):
        message = chat_both_ways(client, **options)["message"]
        assert (message["reasoning_content"], message["content"]) == ("Let me {see.", '{"a": 1}')
    say(thought + TAGGED_CLOCK, tokenizer)
    assert calls(client.chat(tools=[CLOCK], tool_choice="required")) == [("clock", {})]
    for forbidden in (thought + "No.", opening + "It ends here."):
        say(forbidden, tokenizer)
        assert client.post("/v1/chat/completions", messages=HELLO, **as_json).status_code == 424


def test_thinking_can_be_switched_off(serve, say):
    client = serve(byte_tokenizer(MAY_THINK))
    say("<think>x</think>{}")
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert client.json("/chat_tokenize", messages=HELLO, **off)["templated_text"].endswith("</think>\n\n")
        response = client.post("/v1/chat/completions", messages=HELLO, response_format={"type": "json_object"}, **off)
        assert response.status_code == 424


@pytest.mark.parametrize(
    ("template", "role"),
    [(MUST_THINK, "system"), ("{# developer #}" + MUST_THINK, "developer")],
    ids=["renamed", "kept"],
)
def test_the_effort_and_the_developer_role_reach_the_template(serve, template, role):
    messages = [{"role": "developer", "content": "Be brief."}]
    reply = serve(byte_tokenizer(template)).json("/chat_tokenize", messages=messages, reasoning_effort="low")
    assert reply["templated_text"] == f"<|im_start|>{role}\nBe brief.<|im_end|><|im_start|>assistant\nlow<think>\n"
