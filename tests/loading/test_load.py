"""Checkpoints load as people really save them, and a broken one is an error, never a random weight."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_tpu import AutoModelForCausalLM, CheckpointError, InvalidInputError, UnsupportedError
from optimum_tpu.checkpoint.files import TensorFiles
from tests.models import SMALL_LIMITS, prompts, reference, small_config

IDS = torch.tensor(prompts(24))


@pytest.fixture
def load(runtime):
    return lambda folder, **options: AutoModelForCausalLM.from_pretrained(
        folder, runtime=runtime, **SMALL_LIMITS | options
    )


@pytest.fixture
def folder(tmp_path):
    reference("llama", layers=1).save_pretrained(tmp_path)
    return tmp_path


def assert_equals_transformers(model, folder, module=None):
    module = module or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(model(IDS).logits, module(IDS).logits.detach(), atol=1e-4, rtol=1e-4)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))


def edit_tensors(folder, edit):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("base", [None, ""])
@pytest.mark.parametrize("role", ["model", "draft"])
def test_an_adapter_that_names_no_base_model_is_refused(load, folder, role, base):
    adapted = peft.get_peft_model(reference("llama", layers=1), peft.LoraConfig(r=2, target_modules=["v_proj"]))
    adapted.save_pretrained(folder / "adapter")
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    model, draft = (path.parent, None) if role == "model" else (folder, path.parent)
    with pytest.raises(CheckpointError, match="has no base_model_name_or_path"):
        load(model, draft_model=draft)


LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 50.0, "torch_dtype": "bfloat16", "transformers_version": "4.44.0"},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "dtype": "float16"},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"rope_scaling": {"type": "llama3", **LLAMA_3}, "rope_theta": 500.0},
    ],
)
def test_every_spelling_of_rope(load, folder, spelling):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    edit_config(folder, drop=("rope_parameters", "dtype"), **spelling)
    model = load(folder)
    assert_equals_transformers(model, folder)
    assert not torch.allclose(model(IDS).logits, plain, atol=1e-2)


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 24),
        (
            {
                "rope_type": "longrope",
                "short_factor": [1.5] * 8,
                "long_factor": [4.0] * 8,
                "original_max_position_embeddings": 24,
            },
            96,
        ),
    ],
)
def test_rope_that_changes_with_length_is_capped_where_it_would_change(load, folder, scaling, length, caplog):
    edit_config(folder, rope_parameters={"rope_theta": 1e4, **scaling}, max_position_embeddings=length)
    model = load(folder)
    assert "limited to 24 tokens" in caplog.text
    assert_equals_transformers(model, folder)
    with pytest.raises(InvalidInputError, match="limit of 24"):
        model.generate(IDS[:, :22], max_new_tokens=5)


def test_angles_stay_float32_in_a_bfloat16_model(load, folder):
    """bfloat16 cannot tell position 5,000 from 5,001."""
    edit_config(folder, max_position_embeddings=8192)
    model = load(folder, dtype="bfloat16", max_step_tokens=512, max_total_tokens=5120)
    model(torch.full((1, 5120), 7), logits_to_keep=1)
    engine = model._loaded.engine
    cache = engine.executor.programs.runtime.read(engine.executor.programs.arrays["cache0"]).astype("float32")
    keys = torch.tensor(cache).flatten(0, 1)[4990:5010, :32]
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = (
        module(torch.full((1, 20), 7), position_ids=torch.arange(4990, 5010)[None]).past_key_values.layers[0].keys
    )
    torch.testing.assert_close(keys, expected[0].transpose(0, 1).flatten(1).detach(), atol=0.06, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["safetensors shards", "bin", "old bin", "bin shards"])
def test_every_file_format(load, tmp_path, form, dtype):
    reference("llama", layers=1).to(dtype).save_pretrained(
        tmp_path, max_shard_size="40KB" if "shards" in form else "1GB"
    )
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for path in list(tmp_path.glob("model*")) if "bin" in form else ():
        target = path.with_name("pytorch_" + path.name.replace("safetensors", "bin"))
        if path.suffix == ".json":
            target.write_text(path.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin"))
        else:
            torch.save(load_file(path), target, _use_new_zipfile_serialization=form != "old bin")
        path.unlink()
    (tmp_path / "consolidated.safetensors").write_text("not in the index, and so never opened")
    assert_equals_transformers(load(tmp_path), tmp_path, module)


def test_a_pickle_that_would_run_code_is_not_run(load, folder):
    class Touch:
        def __reduce__(self):
            return open, (str(folder / "touched"), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pytorch_model"):
        load(folder)
    assert not (folder / "touched").exists()


@pytest.mark.parametrize("stored", ["head", "embedding", "both"])
def test_a_tied_head_is_one_tensor_however_it_was_saved(load, folder, stored, caplog):
    def tie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors.pop({"head": "model.embed_tokens.weight", "embedding": "lm_head.weight"}.get(stored), None)

    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, tie)
    model = load(folder)
    assert "tie_word_embeddings" not in caplog.text
    assert len({"lm_head.weight", "model.embed_tokens.weight"} & model._loaded.blueprint.parts.tensors.keys()) == 1
    assert_equals_transformers(model, folder)


def test_a_stored_head_that_the_config_ties_to_another_tensor_is_used_with_a_warning(load, folder, caplog):
    untied = transformers.AutoModelForCausalLM.from_pretrained(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert_equals_transformers(load(folder, tie_word_embeddings=False), None, untied)
    assert "tie_word_embeddings" not in caplog.text
    model = load(folder)
    assert "lm_head.weight" in caplog.text and "tie_word_embeddings=False" in caplog.text
    assert_equals_transformers(model, None, untied)
    assert_equals_transformers(model, folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target", ["v_proj", "lm_head", "embed_tokens"])
def test_an_adapter_is_merged_with_the_stored_head(load, folder, target):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules=[target], init_lora_weights=False)).eval()
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    edit_config(folder, tie_word_embeddings=True)
    assert_equals_transformers(load(folder / "adapter"), None, adapted)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight", "model.layers.0.self_attn.k_proj.weight"])
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_bad_tensor_is_named(load, folder, name, fault):
    edit_tensors(folder, lambda x: x.pop(name) if fault == "missing" else x.update({name: x[name][:1].clone()}))
    with pytest.raises(CheckpointError, match=name):
        load(folder)


@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_bad_file_is_named(load, tmp_path, fault):
    reference("llama", layers=1).save_pretrained(tmp_path, max_shard_size="80KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink() if fault == "missing" else shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"{shard.name}.* is {fault}"):
        load(tmp_path)


def test_experts_saved_one_by_one_are_merged_and_none_may_be_missing(load, tmp_path):
    reference("mixtral", layers=1).save_pretrained(tmp_path)
    assert_equals_transformers(load(tmp_path), tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.3.w2.weight"))
    with pytest.raises(CheckpointError, match="down_proj"):
        load(tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "mistral3"])
def test_only_the_text_model_of_a_multimodal_checkpoint_is_read(load, tmp_path, model_type, monkeypatch):
    tower = {"vision_config": small_config("gemma4_vision")} if model_type == "gemma4" else {}  # it has none by default
    module, names, read = reference(model_type, **tower), [], TensorFiles.read
    module.save_pretrained(tmp_path)
    monkeypatch.setattr(TensorFiles, "read", lambda self, name: names.append(name) or read(self, name))
    assert_equals_transformers(load(tmp_path), tmp_path, module)
    assert any("vision" in name for name in load_file(tmp_path / "model.safetensors"))
    assert names and not any("vision" in name for name in names)


def test_an_unknown_recurrence_is_refused_from_its_config_alone(load, tmp_path):
    small_config("recurrent_gemma").save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=r"layers\.0\.temporal_block\.conv_1d"):
        load(tmp_path)


def test_remote_code_runs_only_when_trusted(load, folder, monkeypatch, tmp_path_factory):
    modules = str(tmp_path_factory.mktemp("modules"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n"
        "    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        "    config_class = OwnConfig\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits = output.logits * 2\n"
        "        return output\n"
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits * 2
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"})
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        load(folder)
    torch.testing.assert_close(load(folder, trust_remote_code=True)(IDS).logits, expected.detach(), atol=1e-4, rtol=0)
