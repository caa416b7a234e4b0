"""Embeddings equal sentence-transformers', from the pipeline, the server and a batch job."""

import json
import shutil
from dataclasses import replace

import numpy as np
import openai
import pyarrow.parquet
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import processors

from optimum_tpu import AutoModelForCausalLM, InvalidInputError, UnsupportedError, pipeline
from optimum_tpu.api.model import Model
from optimum_tpu.batch import run_batch
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.cli import main
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from tests.loading.test_load import edit_config
from tests.models import SMALL_LIMITS, byte_tokenizer, reference
from tests.server.harness import Client

TEXTS = ["A", "Glaciers MOVE, but slowly.", " Ünïcode, and a text that takes more than two pages. "]
LONG_TEXT = "word " * 30
PROMPTS = {"query": "Find: ", "document": ""}
MOST_TOKENS = 100


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A decoder without a head, whose tokenizer ends each text with EOS, as embedding models are published."""
    folder = tmp_path_factory.mktemp("bare")
    tokenizer = byte_tokenizer()
    closing = processors.TemplateProcessing(single="$A <|im_end|>", special_tokens=[("<|im_end|>", 2)])
    tokenizer.backend_tokenizer.post_processor = closing
    tokenizer.save_pretrained(folder)
    reference("llama", vocab_size=len(tokenizer), tie_word_embeddings=False).model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def decoder(bare, runtime):
    return AutoModelForCausalLM.from_pretrained(bare, runtime=runtime, **SMALL_LIMITS)


@pytest.fixture
def publish(bare, decoder, tmp_path):
    """Adds sentence-transformers' files as its older releases wrote them. Returns our model, and theirs."""

    def publish(pooling=None, encoder=None, general=None, modules=("Pooling", "Normalize")):
        folder = tmp_path / "model"
        shutil.copytree(bare, folder)
        (folder / "1_Pooling").mkdir()
        paths = {"Transformer": ""} | {kind: f"{index}_{kind}" for index, kind in enumerate(modules, 1)}
        files = {
            "modules.json": [
                {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for index, (kind, path) in enumerate(paths.items())
            ],
            "1_Pooling/config.json": {"word_embedding_dimension": 64} | (pooling or {"pooling_mode_lasttoken": True}),
            "sentence_bert_config.json": {"max_seq_length": MOST_TOKENS} | (encoder or {}),
            "config_sentence_transformers.json": {"prompts": PROMPTS} | (general or {}),
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return with_files(decoder, folder), lambda: SentenceTransformer(str(folder), device="cpu")

    return publish


def with_files(decoder, folder):
    """The model that is compiled already, as if it had been loaded from this folder."""
    return Model(replace(decoder._loaded, source=Repository(str(folder), LoadOptions())))


def features(model, **keywords):
    return pipeline("feature-extraction", model, **keywords)


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), theirs, atol=2e-4)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"pooling": {"pooling_mode_mean_tokens": True}, "modules": ["Pooling"]},
        {"pooling": {"pooling_mode_mean_tokens": True, "include_prompt": False}},
        {"pooling": {"pooling_mode_weightedmean_tokens": True, "include_prompt": False}, "modules": ["Pooling"]},
        {"pooling": {"pooling_mode_mean_sqrt_len_tokens": True}, "modules": ["Pooling"]},
        {"pooling": {"pooling_mode_max_tokens": True}, "encoder": {"do_lower_case": True}},
        {"pooling": {"pooling_mode_cls_token": True, "include_prompt": False}},
        {"general": {"default_prompt_name": "query", "truncate_dim": 24}},
    ],
    ids=str,
)
def test_each_recipe(publish, files):
    model, theirs = publish(**files)
    ours, theirs = features(model, pool=True), theirs()
    assert_close(ours(TEXTS), theirs.encode(TEXTS))
    assert_close(ours(TEXTS[1], prompt_name="query"), theirs.encode(TEXTS[1], prompt_name="query"))
    assert_close(ours(LONG_TEXT, truncation=True), theirs.encode(LONG_TEXT))


def test_what_today_s_sentence_transformers_saves_goes_through_the_chat_template(bare, decoder, tmp_path):
    theirs = SentenceTransformer(str(bare), device="cpu", prompts=PROMPTS)
    theirs.save(str(tmp_path))
    assert "message" in (tmp_path / "sentence_bert_config.json").read_text()
    ours = features(with_files(decoder, tmp_path), pool=True, return_tensors=True)
    assert_close(ours(TEXTS, prompt_name="query").numpy(), theirs.encode(TEXTS, prompt_name="query"))


def test_without_pool_the_pipeline_is_transformers_own(bare, decoder):
    ours, theirs = features(decoder), transformers.pipeline("feature-extraction", str(bare))
    for found, expected in zip(ours(TEXTS), theirs(TEXTS), strict=True):
        assert_close(found, expected)
    torch.testing.assert_close(ours("Hi", return_tensors=True), theirs("Hi", return_tensors=True), atol=2e-4, rtol=0)
    with pytest.raises(InvalidInputError, match="`dimensions` needs pool=True"):
        ours("Hi", dimensions=8)


def test_a_model_for_text_embeds_by_its_last_token(model, llama):
    ids = torch.tensor([byte_tokenizer().encode("Hi")])
    expected = torch.nn.functional.normalize(llama.model(ids).last_hidden_state[:, -1])[0]
    assert_close(features(model, tokenizer=byte_tokenizer())("Hi", pool=True), expected.numpy())


def test_a_checkpoint_without_a_head_gives_no_text(decoder):
    with pytest.raises(InvalidInputError, match="without a head"):
        decoder.generate(torch.tensor([[5]]), max_new_tokens=1)


def test_nor_does_one_whose_config_names_a_model_with_a_head(bare, runtime, tmp_path):
    shutil.copytree(bare, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, runtime=runtime, **SMALL_LIMITS)
    test_a_checkpoint_without_a_head_gives_no_text(model)


@pytest.mark.parametrize("keywords", [{"adapter_names": ["a"]}, {"pool": True, "tokenize_kwargs": {"max_length": 3}}])
def test_the_pipeline_refuses_what_it_would_not_apply(decoder, keywords):
    for call in (lambda: features(decoder, **keywords)("Hi"), lambda: features(decoder)("Hi", **keywords)):
        with pytest.raises(UnsupportedError, match=r"adapter_names|tokenize_kwargs|max_length"):
            call()


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"modules": ["Pooling", "Dense", "Normalize"]}, "Dense"),
        ({"pooling": {"pooling_mode": ["mean", "max"]}}, "mean and max"),
        ({"encoder": {"config_args": {"is_causal": False}}}, "config_args"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused_by_name(publish, files, named):
    model, _ = publish(**files)
    with pytest.raises(UnsupportedError, match=named):
        features(model)("Hi", pool=True)


def test_a_decoder_that_reads_both_ways_is_refused(accelerate):
    with pytest.raises(UnsupportedError):
        accelerate(reference("gemma3_text", use_bidirectional_attention=True))
    with pytest.raises(UnsupportedError):
        accelerate(reference("llama", is_causal=False))


def test_after_its_warm_up_no_embedding_compiles(decoder):
    engine = decoder._loaded.engine
    engine.warm_up_hidden_states()
    compilations = engine.stats().compilations
    features(decoder, pool=True)(TEXTS)
    assert engine.stats().compilations == compilations


@pytest.mark.parametrize("processes", [0, pytest.param(1, marks=pytest.mark.long)])
def test_openai_s_client(publish, bare, processes):
    model, theirs = publish()
    theirs = theirs()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bare)
    served = TextModel(model._loaded, Tokenizer(tokenizer))
    with (
        in_background(Settings(port=0, http_processes=processes), served, "tiny") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0) as sdk,
    ):

        def embed(input, **options):
            return [x.embedding for x in sdk.embeddings.create(model="any", input=input, **options).data]

        assert_close(embed(TEXTS), theirs.encode(TEXTS))  # by default the client asks for base64
        assert embed(TEXTS[0], encoding_format="float") == embed([tokenizer.encode(TEXTS[0])])
        assert_close(embed(TEXTS, dimensions=8), theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True))
        own = {"prompt_name": "query", "truncate": True}
        assert_close(embed(LONG_TEXT, extra_body=own), theirs.encode([LONG_TEXT], prompt_name="query"))
        usage = sdk.embeddings.create(model="any", input=TEXTS).usage
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, tokenizer(TEXTS)["input_ids"]))

        refusals = [
            ({"input": LONG_TEXT}, 400, "`truncate`"),
            ({"input": []}, 422, "input"),
            ({"input": [[10**6]]}, 422, "outside the vocabulary"),
            ({"input": ["a"] * 129}, 422, "--max-client-batch-size"),
            ({"input": "a", "dimensions": 65}, 422, "1 to 64"),
            ({"input": "a", "prompt_name": "passage"}, 422, "query, document"),
        ]
        for body, status, named in refusals:
            response = Client(url).post("/v1/embeddings", **body)
            assert (response.status_code, named in response.text) == (status, True), response.text
        assert "without a head" in Client(url).post("/v1/completions", prompt="a").text


@pytest.mark.long
def test_a_model_without_such_states_refuses_to_embed_and_stays_healthy(accelerate):
    served = TextModel(accelerate(reference("gemma3n_text"))._loaded, Tokenizer(byte_tokenizer()))
    with in_background(Settings(port=0), served) as url:
        assert "cannot run with hidden states" in Client(url).post("/v1/embeddings", input=[5]).text
        assert Client(url).get("/health").status_code == 200


def test_a_job_embeds_into_parquet_and_resumes(publish, runtime, tmp_path, capsys):
    _, theirs = publish()
    rows = [{"text": text, "prompt_name": name} for text, name in zip([*TEXTS, LONG_TEXT], ["query", None, None, None])]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = f"--input {tmp_path}/in.jsonl --output {tmp_path}/out.parquet --column text --embed --dimensions 16"
    model = f"--model-id {tmp_path}/model --runtime {runtime} --num-shard 1 --max-batch-prefill-tokens 8"
    command = ["batch", *files.split(), *model.split()]
    assert main(command) == 3
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").sort_by("row")
    *embeddings, failed = table["embedding"].to_pylist()
    options = {"truncate_dim": 16, "normalize_embeddings": True}
    assert_close(embeddings, theirs().encode([PROMPTS["query"] + TEXTS[0], *TEXTS[1:]], **options))
    assert failed is None and "`truncate`" in table["error"][3].as_py()
    capsys.readouterr()
    assert main(command) == 3 and "4 from an earlier run" in capsys.readouterr().err
    (tmp_path / "model/1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    assert main(command) not in (0, 3) and "embedding_recipe" in capsys.readouterr().err


def test_a_job_answers_openai_s_lines(publish, bare):
    model, theirs = publish()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bare)
    line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"model": "any", "input": TEXTS[1], "dimensions": 8}}
    (result,) = run_batch(model, [line], tokenizer=tokenizer, embed=True, output_format="openai")
    (entry,) = openai.types.CreateEmbeddingResponse.model_validate(result["response"]["body"]).data
    assert_close(entry.embedding, theirs().encode(TEXTS[1], truncate_dim=8, normalize_embeddings=True))
    for keywords in ({"temperature": 1}, {"chat": True}, {"prompt_name": "passage"}, {"embed": False, "dimensions": 8}):
        with pytest.raises(InvalidInputError, match=[*keywords][-1]):
            list(run_batch(model, [line], tokenizer=tokenizer, **{"embed": True} | keywords))
