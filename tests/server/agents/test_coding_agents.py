"""Requests of the shapes that coding agents send in the middle of a task, by their documentation and their source.

Each word in capitals must reach the prompt.
"""

import json
import re

import pytest

from tests.server.agents.script import call
from tests.server.agents.wire import message_events, response_events, streamed_items, streamed_message

ARGUMENTS = {"command": "ls"}
SHELL = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {"command": {"type": "string"}, "timeout": {"type": "number", "exclusiveMinimum": 0}},
    "required": ["command"],
    "additionalProperties": False,
}
CACHED = {"cache_control": {"type": "ephemeral"}}


def texts(kind, *words, **fields):
    return [{"type": kind, "text": word, **fields} for word in words]


CODEX = {
    "model": "local",
    "instructions": "RULES",
    "input": [
        {"type": "message", "role": "developer", "content": texts("input_text", "SANDBOX", "SKILLS")},
        {"type": "message", "role": "user", "content": texts("input_text", "FOLDER")},
        {"type": "message", "role": "user", "content": texts("input_text", "TASK")},
        {"type": "reasoning", "summary": [], "content": texts("reasoning_text", "PLAN"), "encrypted_content": None},
        {"type": "message", "role": "assistant", "content": texts("output_text", "NOTE"), "phase": "commentary"},
        {"type": "custom_tool_call", "status": "completed", "call_id": "a", "name": "apply_patch", "input": "DIFF"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": texts("input_text", "DONE")},
    ],
    "tools": [
        {"type": "function", "name": "shell", "description": "RUNS", "strict": False, "parameters": SHELL},
        {
            "type": "custom",
            "name": "apply_patch",
            "description": "EDITS",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"},
        },
        {
            "type": "namespace",
            "name": "mcp__wiki",
            "description": "WIKI",
            "tools": [{"type": "function", "name": "find", "strict": False, "parameters": {"type": "object"}}],
        },
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "client_metadata": {"x-codex-installation-id": "1"},
}
CLAUDE_CODE = {
    "model": "local",
    "max_tokens": 32_000,
    "system": [
        *texts("text", "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=0a1b2;"),
        *texts("text", "WHO", "RULES", **CACHED),
    ],
    "messages": [
        {"role": "user", "content": texts("text", "REMINDER", "TASK")},
        {"role": "system", "content": "SKILLS"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "PLAN", "signature": "optimum-tpu:"},
                {"type": "tool_use", "id": "a", "name": "shell", "input": {"command": "PWD"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": "HOME", "is_error": False}],
        },
        {"role": "system", "content": texts("text", "TODO", **CACHED)},
    ],
    "tools": [{"name": "shell", "description": "RUNS", "input_schema": SHELL, "eager_input_streaming": True}],
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": '{"session_id": "1"}'},
}
_CHAT = {
    "model": "local",
    "tools": [{"type": "function", "function": {"name": "shell", "description": "RUNS", "parameters": SHELL}}],
    "stream_options": {"include_usage": True},
}
_PAST_CALLS = [{"id": "a", "type": "function", "function": {"name": "shell", "arguments": '{"command":"PWD"}'}}]
OPENCODE = _CHAT | {
    "messages": [
        {"role": "system", "content": "WHO", **CACHED},
        {"role": "system", "content": "RULES", **CACHED},
        {"role": "user", "content": "TASK"},
        {"role": "assistant", "content": "", "reasoning_content": "PLAN", "tool_calls": _PAST_CALLS},
        {"role": "tool", "tool_call_id": "a", "content": "HOME", **CACHED},
    ],
    "tool_choice": "auto",
    "max_tokens": 200,  # the `limit.output` of its configuration
}
CLINE = _CHAT | {
    "messages": [
        {"role": "system", "content": "RULES"},
        {"role": "user", "content": texts("text", "TASK", "FILES")},
        {"role": "assistant", "content": None, "tool_calls": _PAST_CALLS},
        {"role": "tool", "tool_call_id": "a", "content": "HOME"},
        {"role": "user", "content": texts("text", "TABS")},
    ],
    "temperature": 0,
}


def responses_call(client, body):
    (item,) = streamed_items(response_events(client, **body))
    return item["name"], json.loads(item["arguments"])


def messages_call(client, body):
    (block,) = streamed_message(message_events(client, "/v1/messages?beta=true", **body))["content"]
    return block["name"], block["input"]


def chat_call(client, body):
    *chunks, _usage, _done = client.events("/v1/chat/completions", **body)
    functions = [x["function"] for chunk in chunks for x in chunk["choices"][0]["delta"].get("tool_calls", [])]
    return functions[0]["name"], json.loads("".join(function.get("arguments", "") for function in functions))


@pytest.mark.parametrize(
    "body, streamed_call",
    [(CODEX, responses_call), (CLAUDE_CODE, messages_call), (OPENCODE, chat_call), (CLINE, chat_call)],
    ids=["codex", "claude-code", "opencode", "cline"],
)
def test_the_model_reads_all_that_an_agent_says_and_calls_its_tool(client, prompts, say, body, streamed_call):
    say(call("shell", json.dumps(ARGUMENTS)))
    assert streamed_call(client, body) == ("shell", ARGUMENTS)
    assert [word for word in re.findall(r"[A-Z]{3,}", json.dumps(body)) if word not in prompts[0]] == []
