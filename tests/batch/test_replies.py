"""Schemas, tools, several choices and logprobs: a job answers as the server does."""

import json

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from optimum_tpu.batch import run_batch, tasks
from optimum_tpu.server.model import ModelInfo, ServedModel
from optimum_tpu.server.protocols.chat import ChatExchange
from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.server.protocols.completions import CompletionBody, CompletionExchange
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.grammar import Grammar
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import CHAT_TEMPLATE, byte_tokenizer

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["good", "bad", "so-so"]}, "sure": {"type": "boolean"}},
    "required": ["label", "sure"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "rate", "parameters": SCHEMA}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "rate", "arguments": '{"sure": true}'}}
HISTORY = [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "ok", "tool_call_id": "a"}]
UNDER_SCHEMA = {"type": "json_schema", "json_schema": {"name": "label", "schema": SCHEMA, "strict": True}}


@pytest.fixture
def run(batch_model, batch_tokenizer):
    def run(rows, tokenizer=batch_tokenizer, **keywords):
        results = run_batch(batch_model, rows, tokenizer=tokenizer, **keywords)
        return sorted(results, key=lambda result: result.get("row", 0))

    return run


@pytest.fixture(scope="module")
def served(batch_model, batch_tokenizer):
    """Returns the server's reply to a request's body."""
    model = TextModel(batch_model._loaded, Tokenizer(batch_tokenizer))
    served_model = ServedModel(ModelInfo.of(model, "model"), Settings())

    def served(body):
        is_chat = "messages" in body
        parsed = (ChatBody if is_chat else CompletionBody).model_validate(body)
        exchange = (ChatExchange if is_chat else CompletionExchange)(parsed, served_model)
        outputs = [[] for _ in exchange.decoders]
        for update in model.engine.stream(decoder.request for decoder in exchange.decoders):
            if not exchange.decoders[update.index].finished:
                outputs[update.index] += exchange.decoders[update.index].push(update)
        return exchange.reply(outputs)

    return served


def comparable(value):
    """Returns JSON without the ids of calls, which are random, and with room for rounding."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key != "id"}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize(
    "body",
    [
        {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "n": 2, "temperature": 0},
        {"messages": HELLO, "response_format": UNDER_SCHEMA},
        {"messages": HELLO, "response_format": UNDER_SCHEMA, "max_tokens": 5},
        {"messages": HISTORY, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "rate"}}},
        {"messages": HELLO, "tools": TOOLS, "tool_choice": "none", "stop": ["e", "a"]},
        {"prompt": "a", "logprobs": 2},
        {"prompt": "a", "response_format": UNDER_SCHEMA},
    ],
    ids=range(7),
)
def test_an_openai_line_gets_the_servers_reply(run, served, body):
    body = {"max_tokens": 80, "temperature": 1, "seed": 5, **body}
    (line,) = run([{"custom_id": "007", "body": body}], output_format="openai")
    ours = line["response"]["body"]
    theirs = served(body)
    assert (line["custom_id"], line["error"], line["response"]["status_code"]) == ("007", None, 200)
    assert (
        comparable(ours["choices"]) == comparable(theirs["choices"]) and ours["usage"].items() < theirs["usage"].items()
    )
    (ChatCompletion if "messages" in body else Completion).model_validate(ours)


def test_answers_fit_the_jobs_schema_or_the_rows_own_and_each_is_compiled_once(run, monkeypatch):
    plans = []
    plan_reply = tasks.plan_reply
    monkeypatch.setattr(tasks, "plan_reply", lambda *x: plans.append(x) or plan_reply(*x))
    rows = [{"prompt": "a"}] * 4 + [{"prompt": "a", "json_schema": '{"enum": [1, 2]}'}] * 2
    answers = [json.loads(result["text"]) for result in run(rows, chat=True, json_schema=SCHEMA, temperature=2)]
    for answer in answers[:4]:
        jsonschema.validate(answer, SCHEMA)
    assert set(answers[4:]) <= {1, 2} and len(plans) == 2


def test_an_answer_that_is_cut_under_a_schema_is_an_error(run):
    short, stopped = run([{"prompt": "a", "max_tokens": 4}, {"prompt": "a", "stop": ","}], json_schema=SCHEMA)
    assert (short["text"], short["finish_reason"]) == ('{"la', "length") and "--max-new-tokens" in short["error"]
    assert "a stop string cut the answer" in stopped["error"]


def test_thinking_is_kept_apart_from_the_answer(run):
    template = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>") + "{# until </think> #}"
    tokenizer = byte_tokenizer(template)
    # It thinks "hmm" and closes the thinking, which a random model does only when each token is forced.
    reply = iter(tokenizer.encode("hmm</think>"))

    class Steered:
        def __init__(self, grammar):
            self.advance = grammar.advance
            self._grammar = grammar

        def allowed(self):
            mask = self._grammar.allowed().copy()
            if (token := next(reply, None)) is not None:
                kept = mask[token // 32] & (mask.dtype.type(1) << token % 32)
                mask[:] = 0
                mask[token // 32] = kept
            return mask

    with pytest.MonkeyPatch.context() as patch:
        copy = Grammar.copy
        patch.setattr(Grammar, "copy", lambda grammar: Steered(copy(grammar)))
        (result,) = run([{"messages": HELLO}], tokenizer, json_schema=SCHEMA)
    assert result.get("reasoning") == "hmm", result
    jsonschema.validate(json.loads(result["text"]), SCHEMA)


def test_a_call_is_a_field_of_the_result(run):
    row = {"prompt": "a", "tools": json.dumps(TOOLS), "tool_choice": "rate"}
    (result,) = run([row], chat=True)
    (call,) = result["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    assert (call["function"]["name"], result["text"], result["finish_reason"]) == ("rate", "", "tool_calls")
    assert "`tools` need a conversation" in run([row])[0]["error"]


def test_choices_draw_apart_and_each_stops_by_itself(run, batch_tokenizer):
    letters = dict.fromkeys(batch_tokenizer.encode("abcdefgh"), 99)
    keywords = {"logit_bias": letters, "temperature": 1, "max_new_tokens": 30}
    rows = [{"prompt": "a", "n": 3}] * 2
    whole = [choice["text"] for result in run(rows, **keywords) for choice in result["choices"]]
    assert len(set(whole)) == 6 and [x["text"] for x in run([{"prompt": "a"}] * 2, **keywords)] == whole[::3]

    first, second = run(rows, stop="c", **keywords)
    assert [x["text"] for x in first["choices"] + second["choices"]] == [text.partition("c")[0] for text in whole]
    assert first["completion_tokens"] == sum(choice["completion_tokens"] for choice in first["choices"])
