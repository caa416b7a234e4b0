"""OpenAI's chat route: what its messages say reaches the conversation, and a call is streamed as it is written."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from optimum_tpu.server.protocols.chat import _StreamedCalls
from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.text.chat.conversation import Message, ToolCall
from optimum_tpu.text.chat.deltas import CallArguments, CallBroken, CallEnd, CallStart
from tests.models import byte_tokenizer
from tests.server.harness import HELLO
from tests.server.templates import CLOCK, MAY_THINK, TAGGED, WEATHER

CHAT = "/v1/chat/completions"
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CACHED = {"cache_control": {"type": "ephemeral"}}


def part(kind, text):
    return {"type": kind, kind: text}


def conversation(*messages, **fields):
    return ChatBody.model_validate({"messages": list(messages), **fields}).to_conversation()


def streamed_choices(client, **body):
    *chunks, end = client.events(CHAT, messages=HELLO, **body)
    assert end == "[DONE]"
    return [chunk["choices"][0] for chunk in chunks]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"content": [part("text", "a"), part("text", ""), part("text", "a") | CACHED]}, {"content": "aa"}),
        ({"content": [part("text", "a: "), part("refusal", "no")]}, {"content": "a: no"}),
        ({"content": "a", "refusal": "no"}, {"content": "a\nno"}),
        ({"content": [part("thinking", "hm"), part("text", "a")]}, {"content": "a", "reasoning_content": "hm"}),
        ({"content": [part("reasoning", "hm")]}, {"reasoning_content": "hm"}),
        ({"reasoning": "hm"}, {"reasoning_content": "hm"}),
        ({"reasoning": "hm", "reasoning_content": "hm", "thinking": "so"}, {"reasoning_content": "hm\nso"}),
        ({"function_call": {"name": "f", "arguments": "{}"}}, {"tool_calls": [ToolCall(None, "f", "{}")]}),
        (
            {"tool_calls": [{"id": "1", "index": 0, "function": {"name": "f", "arguments": '{"a": "b'}}]},
            {"tool_calls": [ToolCall("1", "f", '{"a": "b')]},
        ),
        ({"role": "function", "name": "f", "content": "a"}, {"role": "tool", "name": "f", "content": "a"}),
        ({"tool_plan": "a", "annotations": [], "audio": None, **CACHED}, {"other_fields": {"tool_plan": "a"}}),
    ],
)
def test_each_spelling_of_a_message_reaches_the_conversation(given, expected):
    (message,) = conversation({"role": "assistant"} | given).messages
    assert message == Message(**{"role": "assistant", "content": "", "tool_calls": []} | expected)


def test_a_tool_is_strict_if_it_says_so():
    tools = [CLOCK, {"function": {"name": "f", "strict": True}}]
    assert [tool.strict for tool in conversation(*HELLO, tools=tools).tools] == [False, True]


def test_a_last_message_of_the_assistants_is_continued_unless_it_calls_or_the_request_says_not_to(serve):
    client = serve(byte_tokenizer(TAGGED))

    def prompt(last, **fields):
        return client.json("/chat_tokenize", messages=[*HELLO, last], **fields)["templated_text"]

    begun = {"role": "assistant", "content": "Once upon"}
    new_turn = "<|im_end|><|im_start|>assistant\n"
    assert prompt(begun).endswith("assistant\nOnce upon")
    assert prompt(begun, continue_final_message=True, add_generation_prompt=False) == prompt(begun)
    assert prompt(begun, continue_final_message=False) == prompt(begun) + new_turn
    assert prompt(begun, continue_final_message=False, add_generation_prompt=False) == prompt(begun) + "<|im_end|>"
    assert prompt(begun | {"tool_calls": [CLOCK]}).endswith(TIME + new_turn)


def test_a_past_call_whose_arguments_are_cut_off_is_in_the_prompt(serve):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Osl'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON"}]
    assert "Osl" in serve(byte_tokenizer(TAGGED)).json("/chat_tokenize", messages=messages)["templated_text"]


def test_hints_for_a_hosted_service_change_no_reply(client):
    hints = {"verbosity": "low", "modalities": ["text"], "prompt_cache_retention": "24h", **CACHED}
    hints |= {"reasoning_effort": "max", "tools": [CLOCK | CACHED], "tool_choice": "none"}
    messages = [{"role": "user", "content": [part("text", "Hi") | CACHED], **CACHED}]
    assert client.chat(messages, max_tokens=6, **hints) == client.chat(max_tokens=6)


def test_a_schema_holds_beside_json_object_and_a_strict_one_takes_only_its_own_keys(client, say):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}

    def allows(reply, response_format):
        say(reply)
        return client.post(CHAT, messages=HELLO, response_format=response_format).status_code == 200

    bare = {"type": "json_object", "schema": schema}
    assert allows('{"a": 1}', bare) and not allows('{"a": 2}', bare)
    for strict in (False, True):
        wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
        assert allows('{"a": 1}', wrapped) and allows('{"a": 1, "b": 2}', wrapped) != strict


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_calls_are_streamed_as_they_are_written_and_the_sdk_joins_them_to_the_whole_reply(serve, say, tool_choice):
    client = serve(byte_tokenizer(TAGGED))
    say(f"{OSLO}\n{TIME}")
    body = {"tools": [WEATHER, CLOCK], "tool_choice": tool_choice}
    deltas = [choice["delta"] for choice in streamed_choices(client, **body)]
    assert (deltas[0]["role"], deltas[0]["content"]) == ("assistant", None)
    assert all(delta.get("content") is None for delta in deltas)
    first, *rest = [entry for delta in deltas for entry in delta.get("tool_calls", ()) if entry["index"] == 0]
    assert (first["type"], first["function"]["name"]) == ("function", "weather") and first["id"]
    assert len(rest) > 5 and all(
        entry == {"index": 0, "function": {"arguments": entry["function"]["arguments"]}} for entry in rest
    )

    http_client = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="dummy", http_client=http_client) as sdk:
        state = ChatCompletionStreamState()
        for chunk in sdk.chat.completions.create(model="any", messages=HELLO, stream=True, **body):
            state.handle_chunk(chunk)
    (joined,) = state.get_final_completion().choices
    whole = client.chat(**body)
    functions = [{"name": x.function.name, "arguments": x.function.arguments} for x in joined.message.tool_calls]
    assert functions == [call["function"] for call in whole["message"]["tool_calls"]] and len(functions) == 2
    assert (joined.message.content, joined.finish_reason) == (None, "tool_calls")
    assert client.json("/chat_tokenize", messages=[*HELLO, joined.message.model_dump()])  # the SDK's fields and all


def test_a_streamed_call_that_breaks_cannot_be_run_and_its_text_is_content(serve, say):
    client = serve(byte_tokenizer(TAGGED))
    say(OSLO)
    for length in (OSLO.index("arguments"), OSLO.index("days"), OSLO.index("}}")):
        choices = streamed_choices(client, tools=[WEATHER], max_tokens=length)
        entries = [entry for choice in choices for entry in choice["delta"].get("tool_calls", ())]
        assert bool(entries) == ("city" in OSLO[:length])
        if entries:
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(entry["function"]["arguments"] for entry in entries) or "{}")
        whole = client.chat(tools=[WEATHER], max_tokens=length)
        assert "".join(choice["delta"].get("content") or "" for choice in choices) == whole["message"]["content"]
        assert choices[-1]["finish_reason"] == whole["finish_reason"] == "length"
        assert "tool_calls" not in whole["message"]


def test_a_call_after_broken_ones_has_an_index_of_its_own_however_the_deltas_are_grouped():
    deltas = [CallStart("1", "f"), CallBroken(), CallStart("2", "g"), CallArguments('{"a'), CallBroken()]
    deltas += [CallStart("3", "h"), CallArguments("{"), CallArguments("}"), CallEnd("3", "h", "{}")]
    for cut in range(len(deltas)):
        calls = _StreamedCalls()
        entries = calls.entries(deltas[:cut]) + calls.entries(deltas[cut:])
        assert [(entry["index"], entry["id"]) for entry in entries if "id" in entry] == [(0, "2"), (1, "3")]
        arguments = ["".join(x["function"]["arguments"] for x in entries if x["index"] == index) for index in (0, 1)]
        assert arguments == ['{"a', "{}"]


def test_usage_counts_the_cached_tokens_once_and_the_reasoning_of_every_choice(serve, say):
    client = serve(byte_tokenizer(MAY_THINK))
    say("<think>abcde</think>Yes")
    body = {"messages": [{"role": "user", "content": "Is this counted as cached? " * 3}], "n": 2}
    first, second = (client.json(CHAT, **body)["usage"] for _ in range(2))
    cached = [usage["prompt_tokens_details"]["cached_tokens"] for usage in (first, second)]
    assert cached[0] < 64 <= cached[1] < second["prompt_tokens"]
    reasoning = second["completion_tokens_details"]["reasoning_tokens"]
    assert 2 * len("abcde") <= reasoning <= 2 * len("<think>abcde</think>")
    assert client.events(CHAT, stream_options={"include_usage": True}, **body)[-2]["usage"] == second
