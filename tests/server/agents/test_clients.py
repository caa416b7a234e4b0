"""Unmodified clients against the server's own process, whose checkpoint calls a tool and then answers."""

import asyncio
import json
import os

import pytest

from optimum_tpu.loading.memory import _DEFAULTS
from tests.server.agents.script import ANSWER, CITY, save_scripted_checkpoint
from tests.server.agents.wire import message, respond
from tests.server.harness import Client, Process

pytestmark = [pytest.mark.long, pytest.mark.optimized]  # long histories take more time to run than to compile
streamed_or_whole = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
KEY = "dummy"
CONTEXT = 24_576
QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}
FUNCTION = {"name": "weather", "description": "Looks at the sky", "parameters": CITY}
ANTHROPIC_TOOL = {"name": "weather", "description": "Looks at the sky", "input_schema": CITY}


@pytest.fixture(scope="module")
def url(tmp_path_factory, runtime):
    folder = tmp_path_factory.mktemp("scripted")
    checkpoint = save_scripted_checkpoint(folder / "checkpoint", CONTEXT)
    limits = f"--max-total-tokens {CONTEXT} --max-batch-total-tokens {2 * CONTEXT} --max-batch-prefill-tokens 256"
    with Process(folder / "log", checkpoint, runtime, *limits.split(), "--skip-warmup", API_KEY=KEY) as process:
        yield process.url_after("Ready at")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Leaves the clients no proxy, no account and no tracing. They are imported after this."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("OPENAI_", "ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def weather(city: str) -> str:
    """Looks at the sky."""
    return "sunny" if city == "Oslo" else "unknown"


@pytest.fixture
def openai_client(url):
    import openai

    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@streamed_or_whole
def test_openais_chat(openai_client, stream):
    def ask(messages):
        body = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return openai_client.chat.completions.create(**body).choices[0].message
        with openai_client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0].message

    first = ask([QUESTION])
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    assert ask([QUESTION, first, result]).content == ANSWER


@streamed_or_whole
def test_openais_responses(openai_client, stream):
    def ask(items):
        body = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return openai_client.responses.create(**body)
        with openai_client.responses.stream(**body) as events:
            return events.get_final_response()

    reasoning, call = ask([QUESTION]).output
    assert reasoning.content[0].text == "Look it up."
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    assert ask([QUESTION, reasoning, call, result]).output_text == ANSWER


@streamed_or_whole
def test_anthropics_messages(url, stream):
    import anthropic

    def ask(messages):
        body = {"model": "any", "messages": messages, "tools": [ANTHROPIC_TOOL]}
        with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as client:
            if stream:
                with client.messages.stream(max_tokens=1024, **body) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(max_tokens=1024, **body)
            counted = client.messages.count_tokens(**body).input_tokens
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        return reply

    first = ask([QUESTION])
    thinking, call = first.content
    assert (thinking.thinking, first.stop_reason) == ("Look it up.", "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    last = ask([QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (last.content[0].text, last.stop_reason) == (ANSWER, "end_turn")


@streamed_or_whole
@pytest.mark.parametrize("model_class", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(url, model_class, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
            model = getattr(agents, model_class)("any", client)
            agent = agents.Agent(
                "Forecaster", instructions="Be brief", model=model, tools=[agents.function_tool(weather)]
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"], max_turns=2)
            result = agents.Runner.run_streamed(agent, QUESTION["content"], max_turns=2)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == ANSWER


def langchain_model(url, protocol):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    if protocol == "messages":
        return ChatAnthropic(model="any", base_url=url, api_key=KEY, max_retries=0)
    options = {"use_responses_api": protocol == "responses", "max_retries": 0}
    return ChatOpenAI(model="any", base_url=f"{url}/v1", api_key=KEY, **options)


each_protocol = pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])


@streamed_or_whole
@each_protocol
def test_langchain(url, protocol, stream):
    from langchain_core.tools import tool

    forecast = tool(weather)
    model = langchain_model(url, protocol).bind_tools([forecast])

    def ask(messages):
        if not stream:
            return model.invoke(messages)
        first, *chunks = model.stream(messages)
        return sum(chunks, first)

    first = ask([QUESTION])
    (call,) = first.tool_calls
    assert ask([QUESTION, first, forecast.invoke(call)]).text == ANSWER


@each_protocol
def test_langchain_knows_a_prompt_past_the_context(url, protocol):
    from langchain_core.exceptions import ContextOverflowError

    with pytest.raises(ContextOverflowError):
        langchain_model(url, protocol).invoke("a" * CONTEXT)


# Each of these takes a turn: it sends the history, adds the reply and any result to it, and returns how many tokens
# the prompt had and how many of them were cached.


def chat_turn(client, system, history, result):
    tools = [{"type": "function", "function": FUNCTION}]
    reply = client.json("/v1/chat/completions", messages=[{"role": "system", "content": system}, *history], tools=tools)
    history.append(reply["choices"][0]["message"])
    for call in history[-1].get("tool_calls", []):
        history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def responses_turn(client, system, history, result):
    reply = respond(client, instructions=system, input=history, tools=[{"type": "function", **FUNCTION}])
    history += reply["output"]
    if call_id := history[-1].get("call_id"):
        history.append({"type": "function_call_output", "call_id": call_id, "output": result})
    return reply["usage"]["input_tokens"], reply["usage"]["input_tokens_details"]["cached_tokens"]


def messages_turn(client, system, history, result):
    texts = [f"x-anthropic-billing-header: cc_entrypoint=cli; cch={len(history):05x};", system]
    blocks = [{"type": "text", "text": text} for text in texts]
    reply = message(client, system=blocks, messages=history, tools=[ANTHROPIC_TOOL])
    history.append({"role": "assistant", "content": reply["content"]})
    if call_id := reply["content"][-1].get("id"):
        history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}
        )
    usage = reply["usage"]
    return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]


@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_the_twentieth_turn_on_20000_tokens_of_history_is_served_from_the_prefix_cache(url, take_turn):
    client = Client(url, KEY)
    page_size = max(device.page_size for device in _DEFAULTS.values())
    history = []
    previous_prompt = 0
    for turn in range(20):
        if turn % 2 == 0:  # the model has answered
            history += [QUESTION, {"role": "system", "content": f"Reminder {turn}"}]
        hits = client.metrics()["optimum_tpu_prefix_hit_tokens_total"]
        prompt, cached = take_turn(client, take_turn.__name__, history, result=f"sunny on day {turn}. " * 125)
        assert cached > previous_prompt - page_size
        assert cached == client.metrics()["optimum_tpu_prefix_hit_tokens_total"] - hits
        previous_prompt = prompt
    assert cached > 20_000
