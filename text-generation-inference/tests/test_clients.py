"""Unmodified clients get transformers' text and logprobs."""

import json

import huggingface_hub
import openai
import pydantic
import pytest

from tests.server.harness import HELLO, PATIENCE
from tests.server.templates import WEATHER

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the clients, about their own older calls
PROMPT = "A prompt of several chunks and pages."


class Answer(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    sure: bool


def close(values):
    return pytest.approx(values, abs=1e-4)


@pytest.fixture
def hub(server):
    return huggingface_hub.InferenceClient(server.url, api_key=server.key, timeout=PATIENCE)


@pytest.fixture
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as client:
        yield client


def test_inference_client_generates_text(hub, greedy):
    expected, options = greedy(PROMPT, 12), {"max_new_tokens": 12, "return_full_text": False, "details": True}
    reply = hub.text_generation(PROMPT, decoder_input_details=True, top_n_tokens=2, **options)
    details = reply.details
    assert (reply.generated_text, details.finish_reason) == (expected.text, "length")
    assert [token.id for token in details.prefill + details.tokens] == expected.prompt + expected.ids
    assert [token.logprob for token in details.prefill + details.tokens] == close([None, *expected.logprobs])
    assert [[token["logprob"] for token in top] for top in details.top_tokens] == [close(top) for top in expected.top]
    events = list(hub.text_generation(PROMPT, stream=True, **options))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == expected.text
    with pytest.raises(huggingface_hub.errors.ValidationError, match="watermark"):
        hub.text_generation(PROMPT, watermark=True)


def test_inference_client_reads_health_and_info(server):
    hub = huggingface_hub.InferenceClient(server.url, provider="hf-inference", api_key=server.key)
    assert hub.health_check() and hub.get_endpoint_info()["model_sha"] == "c0" * 20


def test_inference_client_chats(hub, greedy):
    expected = greedy(HELLO, 12)
    assert hub.chat_completion(HELLO, max_tokens=12).choices[0].message.content == expected.text
    chunks = hub.chat_completion(HELLO, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": Answer.model_json_schema()}}
    Answer.model_validate_json(hub.chat_completion(HELLO, response_format=schema).choices[0].message.content)
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="`top_p` must be"):
        hub.chat_completion(HELLO, top_p=2)


def test_text_generation_client(server, greedy):
    text_generation = pytest.importorskip("text_generation")
    client, expected = text_generation.Client(server.url, server.headers, timeout=PATIENCE), greedy(PROMPT, 12)
    reply = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True)
    assert reply.generated_text == expected.text
    assert [x.logprob for x in reply.details.prefill + reply.details.tokens] == close([None, *expected.logprobs])
    events = list(client.generate_stream(PROMPT, max_new_tokens=12))
    assert [event.token.id for event in events] == expected.ids and events[-1].details.generated_tokens == 12
    assert len(client.generate(PROMPT, do_sample=True, typical_p=0.5, best_of=2).details.best_of_sequences) == 1
    with pytest.raises(text_generation.errors.ValidationError, match="max_total_tokens"):
        list(client.generate_stream(PROMPT, max_new_tokens=10_000))


def test_openai_client_chats(gpt, greedy):
    expected, options = greedy(HELLO, 12), {"model": "tgi", "messages": HELLO, "max_completion_tokens": 12}
    gpt.chat.completions.create(**options)  # so that both replies below find the prompt cached, whatever ran before
    reply = gpt.chat.completions.create(logprobs=True, top_logprobs=2, **options)
    type(reply).model_validate(reply.to_dict())  # the client builds its objects without checking them
    (choice,) = reply.choices
    assert choice.message.content == expected.text
    assert [token.logprob for token in choice.logprobs.content] == close(expected.logprobs[-12:])
    assert [[x.logprob for x in token.top_logprobs] for token in choice.logprobs.content] == list(
        map(close, expected.top)
    )
    with gpt.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        for event in stream:
            if event.type == "chunk":
                type(event.chunk).model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot
    assert (streamed.choices[0].message.content, streamed.usage) == (expected.text, reply.usage)


def test_openai_client_parses_structured_output_and_calls(gpt):
    reply = gpt.chat.completions.parse(model="tgi", messages=HELLO, response_format=Answer)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    with gpt.chat.completions.stream(model="tgi", messages=HELLO, tools=[WEATHER], tool_choice="required") as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "weather" and json.loads(call.function.arguments)["city"] in ("Oslo", "Rome")


def test_openai_client_completes_and_scores(gpt, greedy):
    expected = greedy(PROMPT, 12)
    for prompt in (PROMPT, [expected.prompt]):  # the second time, the prefix is in the cache
        (choice,) = gpt.completions.create(model="tgi", prompt=prompt, max_tokens=12, echo=True, logprobs=1).choices
        assert choice.text == PROMPT + expected.text
        assert choice.logprobs.token_logprobs == close([None, *expected.logprobs])
    chunks = gpt.completions.create(model="tgi", prompt=PROMPT, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text


def test_openai_client_lists_the_model_and_understands_errors(gpt, server):
    (model,) = gpt.models.list()
    assert gpt.models.retrieve(model.id).id == server.get("/info").json()["model_id"]
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        gpt.completions.create(model="tgi", prompt=PROMPT, suffix="a")
    assert caught.value.param == "suffix"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
