"""A checkpoint with recurrent layers gives transformers' text through the server and in a batch job."""

import json

import pytest
import torch
import transformers

from optimum_tpu.cli import main
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.options import LoadOptions
from tests.models import SMALL_LIMITS, byte_tokenizer, save_chat_checkpoint

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
PROMPTS = [f"Answer as briefly as you can. Question {number}?" for number in range(5)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_chat_checkpoint(tmp_path_factory.mktemp("hybrid"), model_type="qwen3_5_text")


@pytest.fixture(scope="module")
def loaded(checkpoint, runtime):
    return load_pretrained(str(checkpoint), LoadOptions(runtime=runtime, **SMALL_LIMITS))


@pytest.fixture(scope="module")
def expected(checkpoint):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(checkpoint), byte_tokenizer()
    ids = torch.tensor([tokenizer.encode(prompt) for prompt in PROMPTS])
    new = model.generate(ids, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id)[:, ids.shape[1] :]
    return tokenizer.batch_decode(new, skip_special_tokens=True)


def test_the_server_with_several_choices_and_a_shared_prefix(client, loaded, expected):
    for prompt, text in zip(PROMPTS, expected):
        choices = client.complete(prompt, max_tokens=6, n=3, temperature=1.0, top_k=1)
        assert [choice["text"] for choice in choices] == [text] * 3
    assert loaded.engine.stats().prefix_hit_tokens


def test_a_batch_job(checkpoint, expected, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    files = ["--input", str(tmp_path / "in.txt"), "--output", str(tmp_path / "out.jsonl")]
    limits = ["--num-shard", "1", "--max-batch-prefill-tokens", "8", "--max-batch-size", "4"]
    assert main(["batch", "--model-id", str(checkpoint), *files, *limits, "--max-new-tokens", "6"]) == 0
    rows = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda row: row["row"])
    assert [row["text"] for row in rows] == expected
