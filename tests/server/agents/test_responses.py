"""OpenAI's Responses API."""

import json

import pytest

from tests.server.agents.script import CITY, call
from tests.server.agents.wire import respond, response_events, streamed_items, without_ids

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: ZEBRA"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits", "format": GRAMMAR}
FILES = {"type": "namespace", "name": "files", "description": "On disk", "tools": [PATCH, WEATHER]}


def past_call(call_id):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": json.dumps({"city": call_id})}


def result(call_id):
    return {"type": "function_call_output", "call_id": call_id, "output": f"rain in {call_id}"}


def both_ways(client, **body):
    """Returns the whole response, which the stream must end with and add up to."""
    whole = respond(client, **body)
    events = response_events(client, **body)
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{whole['status']}"
    final = events[-1]["response"]
    assert final["id"] == events[0]["response"]["id"]
    assert final["output"] == streamed_items(events)  # with their ids
    assert without_ids(final["output"]) == without_ids(whole["output"])
    assert final["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    return whole


def test_the_text_and_the_usage_are_those_of_chat(client):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    chat = client.json("/v1/chat/completions", messages=messages, max_tokens=12)
    response = both_ways(client, instructions="Be brief", input="Hi", max_output_tokens=12)
    (item,) = response["output"]
    assert item["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert response["usage"]["output_tokens"] == 12
    assert item["status"] == response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_reasoning_text_and_calls_are_items_that_go_back_as_they_came(client, prompts, say):
    reply = "<think>Hm.</think>Wait." + call() + call(arguments='{"city": "Rome"}')
    say(reply)
    response = both_ways(client, tools=[WEATHER])
    reasoning, text, *calls = response["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    assert text["content"][0]["text"] == "Wait."
    assert [json.loads(x["arguments"]) for x in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert response["status"] == "completed" and response["usage"]["output_tokens_details"]["reasoning_tokens"]

    history = [{"role": "user", "content": "Hi"}, *response["output"], *(result(x["call_id"]) for x in calls)]
    respond(client, input=history, tools=[WEATHER], max_output_tokens=1)
    assert prompts[-1].startswith(prompts[0] + reply + "<|im_end|><|im_start|>tool\nrain")


@pytest.mark.parametrize("tool, function", [(PATCH, "patch"), (FILES, "files__patch")])
def test_a_custom_tool_is_offered_called_with_free_text_and_answered(client, prompts, say, tool, function):
    text = '+ "é"\n'
    reply = call(function, json.dumps({"input": text}, ensure_ascii=False))
    say(reply)
    (item,) = both_ways(client, tools=[tool])["output"]
    assert all(word in prompts[0] for word in (function, "Edits", "ZEBRA", tool["description"]))
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", text)
    assert item.get("namespace") == (None if tool is PATCH else "files")

    output = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}
    respond(client, input=[{"role": "user", "content": "Hi"}, item, output], tools=[tool], max_output_tokens=1)
    assert prompts[-1].startswith(prompts[0] + reply + "<|im_end|><|im_start|>tool\nDone")


@pytest.mark.parametrize("tool, field", [(WEATHER, "city"), (PATCH, "input")])
def test_a_call_that_is_cut_short_is_never_completed(client, say, tool, field):
    reply = call(tool["name"], json.dumps({field: "Oslo"}))
    say(reply)
    body = {"tools": [tool], "max_output_tokens": reply.index("slo")}
    whole = respond(client, **body)
    events = response_events(client, **body)
    assert without_ids(events[-1]["response"]["output"]) == without_ids(whole["output"])
    assert [item["type"] for item in whole["output"]] == ["message"]
    assert {item.get("status") for item in streamed_items(events)} == {"incomplete"}


@pytest.mark.parametrize("tool", [WEATHER, PATCH])
def test_a_malformed_call_is_text_and_the_next_call_is_still_one(client, say, tool):
    say(call(tool["name"], '{"city": "Oslo" ZEBRA}') + call(tool["name"]))
    whole = respond(client, tools=[tool])["output"]
    events = response_events(client, tools=[tool])
    final = events[-1]["response"]["output"]
    assert without_ids(final) == without_ids(whole)
    assert final == [item for item in streamed_items(events) if item.get("status") != "incomplete"]
    text, last = whole
    assert "ZEBRA" in text["content"][0]["text"] and last["name"] == tool["name"]


@pytest.mark.parametrize("role", ["assistant", "user", "developer"])
def test_a_message_between_a_call_and_its_result_does_not_part_them(client, prompts, role):
    between = {"role": role, "content": "ZEBRA"}
    history = [{"role": "user", "content": "Hi"}, past_call("a"), past_call("b"), between, result("a"), result("b")]
    respond(client, input=history, tools=[WEATHER], max_output_tokens=1)
    calls = call(arguments='{"city": "a"}') + call(arguments='{"city": "b"}')
    assert calls + "<|im_end|><|im_start|>tool\nrain in a<|im_end|><|im_start|>tool\nrain in b" in prompts[0]
    assert "ZEBRA" in prompts[0]


def test_a_calls_arguments_are_streamed_as_they_come(client, say):
    say(call())
    events = response_events(client, tools=[WEATHER])
    assert sum(event["type"] == "response.function_call_arguments.delta" for event in events) > 1


def test_a_past_call_that_was_cut_off_is_taken_back(client, prompts):
    history = [{"role": "user", "content": "Hi"}, past_call("a") | {"arguments": '{"city": "ZEBRA'}, result("a")]
    respond(client, input=history, max_output_tokens=1)
    assert "ZEBRA" in prompts[0]


def test_a_text_format_holds(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": True}}
    response = respond(client, text=text, reasoning={"effort": "none"})
    assert json.loads(response["output"][0]["content"][0]["text"]) in ({"a": 1}, {"a": 2})
    assert response["text"]["format"]["schema"] == schema


def test_a_tool_choice_forces_a_call_or_hides_the_tools(client, prompts):
    clock = {"type": "function", "name": "clock"}
    body = {"tools": [WEATHER, clock], "reasoning": {"effort": "none"}}
    (item,) = respond(client, tool_choice={"type": "function", "name": "clock"}, **body)["output"]
    assert (item["name"], json.loads(item["arguments"])) == ("clock", {})
    assert respond(client, tool_choice="none", max_output_tokens=1, **body)["tool_choice"] == "none"
    assert "weather" in prompts[0] and "weather" not in prompts[1]


def test_nothing_is_said_to_be_stored(client):
    response = respond(client, store=True, metadata={"a": "b"}, max_output_tokens=1)
    assert response["store"] is False and response["metadata"] == {"a": "b"}
    assert client.get(f"/v1/responses/{response['id']}").status_code == 404
