"""Adapters by request through the server, with unmodified clients, and in a batch job."""

import json

import anthropic
import huggingface_hub
import openai
import pytest
import text_generation
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.batch import run_batch
from optimum_tpu.cli import main
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.models import SMALL_LIMITS, byte_tokenizer
from tests.server.harness import Client
from tests.training.loras import saved, three_adapters, with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
NAMES = ["__base__", "attention", "all", "closing"]
PROMPT = "One prefix that is longer than two pages, for all of them"
CHAT = [{"role": "user", "content": PROMPT}]
TOKENIZER = byte_tokenizer()
NEW = 6


@pytest.fixture(scope="module")
def base(chat_checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(chat_checkpoint)


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    return three_adapters(base, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def theirs(base, folders):
    return with_peft(base, folders)


@pytest.fixture(scope="module")
def expected(theirs):
    """peft's new tokens for each name, after the plain prompt and after the chat."""

    def replies(ids):
        ids = torch.tensor([ids] * len(NAMES))
        found = theirs.generate(ids, adapter_names=NAMES, max_new_tokens=NEW, do_sample=False)
        tokens = dict(zip(NAMES, found[:, -NEW:].tolist()))
        assert len({TOKENIZER.decode(x) for x in tokens.values()}) == len(NAMES)
        assert TOKENIZER.eos_token_id not in found[:, -NEW:]
        return tokens

    chat = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return {"text": replies(TOKENIZER.encode(PROMPT)), "chat": replies(chat)}


@pytest.fixture(scope="module")
def ours(chat_checkpoint, folders, runtime):
    return AutoModelForCausalLM.from_pretrained(chat_checkpoint, runtime=runtime, lora_adapters=folders, **SMALL_LIMITS)


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.long)], ids=["single", "split"])
def url(ours, request):
    settings = Settings(port=0, http_processes=request.param)
    with in_background(settings, TextModel(ours._loaded, Tokenizer(TOKENIZER)), "tiny") as url:
        yield url


@pytest.fixture
def sdk(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0) as client:
        yield client


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_openai_s_client_lists_the_adapters_and_chooses_by_model(sdk, expected):
    assert [model.id for model in sdk.models.list()] == ["tiny", *NAMES[1:]]
    assert sdk.models.retrieve("all").id == "all"
    ids = {"extra_body": {"return_token_ids": True}, "temperature": 0}
    streams = {
        name: sdk.completions.create(model=name, prompt=PROMPT, max_tokens=NEW, stream=True, **ids) for name in NAMES
    }
    for name, stream in streams.items():
        served_as = "tiny" if name == "__base__" else name
        assert [token for chunk in stream for token in chunk.choices[0].token_ids] == expected["text"][name]
        chat = sdk.chat.completions.create(model=served_as, messages=CHAT, max_tokens=NEW, **ids)
        assert (chat.model, chat.choices[0].token_ids) == (served_as, expected["chat"][name])


def test_the_agents_protocols_choose_by_model(url, sdk, expected):
    wanted = text_of(expected["chat"]["all"]).strip()
    response = sdk.responses.create(model="all", input=PROMPT, max_output_tokens=NEW, temperature=0)
    assert (response.model, response.output_text.strip()) == ("all", wanted)
    with anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0) as client:
        message = client.messages.create(model="all", messages=CHAT, max_tokens=NEW)
    assert (message.model, message.content[0].text.strip()) == ("all", wanted)


def test_tgi_s_clients_choose_by_adapter_id(url, expected):
    client = huggingface_hub.InferenceClient(url, token="dummy")
    for name in NAMES:
        adapter_id = None if name == "__base__" else name
        reply = client.text_generation(PROMPT, adapter_id=adapter_id, max_new_tokens=NEW, details=True)
        assert [token.id for token in reply.details.tokens] == expected["text"][name]
    assert (
        text_generation.Client(url).generate(PROMPT, max_new_tokens=NEW).details.tokens[0].id
        == expected["text"]["__base__"][0]
    )


def test_the_server_loads_no_adapter_that_its_operator_did_not_name(url, sdk, base, tmp_path, ours):
    other = saved(base, tmp_path, target_modules=["q_proj"])
    for name in (other, "al"):
        with pytest.raises(openai.NotFoundError, match="tiny, attention, all, closing"):
            sdk.chat.completions.create(model=name, messages=CHAT)
        for named in ({"parameters": {"adapter_id": name}}, {"model": name}):
            refusal = Client(url).post("/generate", inputs=PROMPT, **named)
            assert refusal.status_code == 404 and "attention, all, closing" in refusal.text
    assert ours._loaded.adapter_names == tuple(NAMES[1:])


def test_a_row_of_a_job_names_its_adapter(ours, theirs, expected):
    rows = [{"prompt": PROMPT, "adapter": name} for name in (None, *NAMES, "al")]
    results = sorted(run_batch(ours, rows, tokenizer=TOKENIZER, max_new_tokens=NEW), key=lambda x: x["row"])
    assert [x["text"] for x in results[:-1]] == [text_of(expected["text"][name]) for name in ("__base__", *NAMES)]
    assert "no adapter named 'al'" in results[-1]["error"]

    (score,) = run_batch(ours, [rows[3]], tokenizer=TOKENIZER, score=True)
    ids = torch.tensor([TOKENIZER.encode(PROMPT)])
    assert score["perplexity"] == pytest.approx(theirs(ids, labels=ids, adapter_names=["all"]).loss.exp().item(), 1e-3)


def test_a_job_s_command_takes_adapters_and_resumes_only_with_the_same(
    chat_checkpoint, runtime, folders, expected, tmp_path, capsys
):
    body = {"messages": CHAT, "max_tokens": NEW}
    lines = [{"custom_id": x, "body": body | {"model": x}} for x in ("sql", str(chat_checkpoint))]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def run(folder):
        files = f"--input {tmp_path}/in.jsonl --output {tmp_path}/out.jsonl --output-format openai"
        model = f"--model-id {chat_checkpoint} --runtime {runtime} --num-shard 1 --max-batch-prefill-tokens 8"
        return main(["batch", *files.split(), *model.split(), "--lora-adapters", f"sql={folder}"])

    assert run(folders["all"]) == 0
    bodies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    texts = {x["model"]: x["choices"][0]["message"]["content"].strip() for x in bodies}
    names = {"sql": "all", str(chat_checkpoint): "__base__"}
    assert texts == {model: text_of(expected["chat"][name]).strip() for model, name in names.items()}
    assert run(folders["closing"]) != 0 and "`lora_adapters` was" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_commands_that_cannot_choose_an_adapter_say_the_way(command, capsys):
    assert main([command, "--lora-adapters", "a=b"]) != 0
    assert "--model-id" in capsys.readouterr().err
