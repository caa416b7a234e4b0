"""Anthropic's Messages API."""

import pytest

from tests.server.agents.script import CITY, call
from tests.server.agents.wire import message, message_events, streamed_message, without_ids
from tests.server.harness import HELLO, MAX_TOTAL_TOKENS

WEATHER = {"name": "weather", "input_schema": CITY}
NO_THINKING = {"type": "disabled"}


def input_tokens(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["cache_creation_input_tokens"]


def count(client, **body):
    return client.json("/v1/messages/count_tokens", **{"messages": HELLO} | body)["input_tokens"]


def both_ways(client, **body):
    """Returns the whole message, which the stream must add up to."""
    whole = message(client, **body)
    streamed = streamed_message(message_events(client, **body))
    assert without_ids(streamed["content"]) == without_ids(whole["content"])
    assert all(streamed[name] == whole[name] for name in ("stop_reason", "stop_sequence"))
    assert streamed["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    return whole


def test_the_text_and_the_usage_are_those_of_chat(client):
    chat = client.json(
        "/v1/chat/completions", messages=[{"role": "system", "content": "Be brief"}, *HELLO], max_tokens=12
    )
    reply = both_ways(client, system="Be brief", max_tokens=12)
    assert reply["content"] == [{"type": "text", "text": chat["choices"][0]["message"]["content"]}]
    assert input_tokens(reply["usage"]) == chat["usage"]["prompt_tokens"] == count(client, system="Be brief")
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 12)


@pytest.mark.parametrize("display, shown", [("summarized", "Hm."), ("omitted", "")])
def test_thinking_text_and_calls_are_blocks_that_go_back_as_they_came(client, prompts, say, display, shown):
    said = "<think>Hm.</think>Wait." + call() + call(arguments='{"city": "Rome"}')
    say(said)
    body = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    reply = both_ways(client, **body)
    thinking, text, oslo, rome = reply["content"]
    assert (thinking["thinking"], text["text"], reply["stop_reason"]) == (shown, "Wait.", "tool_use")
    assert (oslo["input"], rome["input"]) == ({"city": "Oslo"}, {"city": "Rome"})

    results = [
        {"type": "text", "text": "Go on"},
        {"type": "tool_result", "tool_use_id": oslo["id"], "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": rome["id"], "content": "down", "is_error": True},
    ]
    history = [*HELLO, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
    message(client, messages=history, max_tokens=1, **body)
    turns = ["tool\nrain", "tool\nError: down", "user\nGo on", "assistant\n"]
    assert prompts[-1] == "<|im_end|><|im_start|>".join([prompts[0] + said, *turns])


def test_a_call_that_is_cut_short_is_no_tool_use(client, say):
    say(call())
    body = {"tools": [WEATHER], "max_tokens": call().index("slo")}
    whole = message(client, **body)
    assert [block["type"] for block in whole["content"]] == ["text"]
    assert message_events(client, **body)[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "max_tokens"


def test_a_stop_sequence_is_named(client, say):
    say("One. Two.")
    reply = both_ways(client, stop_sequences=["x", ". T"])
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "One",
        "stop_sequence",
        ". T",
    )
    assert message(client)["stop_reason"] == "end_turn"


def test_a_reply_ends_with_the_context_whatever_max_tokens_asks(client, say):
    say("a" * 20)
    filler = MAX_TOTAL_TOKENS - 5 - count(client, messages=[{"role": "user", "content": ""}])
    reply = message(client, messages=[{"role": "user", "content": "b" * filler}], max_tokens=32_000)
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("aaaaa", "model_context_window_exceeded")


def test_a_prompt_past_the_context_is_still_counted(client):
    assert count(client, messages=[{"role": "user", "content": "Hi" + "a" * 50_000}]) == count(client) + 50_000


def test_a_last_message_of_the_assistants_is_continued(client, prompts):
    message(client, messages=[*HELLO, {"role": "assistant", "content": "Once upon"}], max_tokens=1)
    assert prompts[0].endswith("assistant\nOnce upon")


def test_a_format_and_a_tool_choice_hold(client, prompts):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    reply = message(client, output_config={"format": {"type": "json_schema", "schema": schema}}, thinking=NO_THINKING)
    assert "".join(reply["content"][0]["text"].split()) == '{"a":1}'
    tool = {"name": "one", "input_schema": schema, "input_examples": [{"a": "ZEBRA"}]}
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "one"}):
        (block,) = message(client, tools=[tool], tool_choice=choice, thinking=NO_THINKING)["content"]
        assert (block["name"], block["input"]) == ("one", {"a": 1})
    assert "ZEBRA" in prompts[-1]


def test_message_start_has_the_input_tokens_with_the_cached_ones_apart(client):
    system = "The first event counts the prompt. " * 4
    first, second = (message_events(client, system=system, max_tokens=1)[0]["message"]["usage"] for _ in range(2))
    assert input_tokens(first) == input_tokens(second) == count(client, system=system)
    assert first["input_tokens"] > len(system) > second["input_tokens"] > 0


def test_the_billing_line_never_reaches_the_prompt(client, prompts):
    line = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch={};"
    blocks = [{"type": "text", "text": text} for text in (line.format("0a1b2"), "Be brief")]
    for system in ("Be brief", blocks, line.format("3c4d5") + "\nBe brief"):
        message(client, system=system, max_tokens=1)
    assert len(set(prompts)) == 1 and "Be brief" in prompts[0]


def test_a_later_system_message_stays_where_it_is(client, prompts):
    later = [{"role": "assistant", "content": "Yes?"}, *HELLO, {"role": "system", "content": "ZEBRA"}]
    message(client, system="Be brief", max_tokens=1)
    message(client, system="Be brief", messages=HELLO + later, max_tokens=1)
    assert prompts[1].startswith(prompts[0]) and "ZEBRA" in prompts[1]
