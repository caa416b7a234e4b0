"""An adapter that is given as the model's id is merged as peft loads it."""

import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.errors import CheckpointError, UnsupportedError
from tests.configs import VOCABULARY, small_config
from tests.models import SMALL_LIMITS, reference
from tests.training.loras import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
ADDED = [VOCABULARY, VOCABULARY + 1, VOCABULARY + 2]


@pytest.fixture
def base(tmp_path):
    """Saves a base model, and returns it as transformers loads it."""

    def make(model_type="llama", **overrides):
        module = reference(model_type, layers=1, **overrides)
        module.save_pretrained(tmp_path / "base")
        return type(module).from_pretrained(tmp_path / "base")

    return make


@pytest.fixture
def load(tmp_path, runtime):
    return lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", runtime=runtime, **SMALL_LIMITS)


def assert_equal_logits(ours, theirs):
    size = theirs.get_input_embeddings().weight.shape[0]
    ids = torch.tensor([[4, 9, size - 1, 5, size - 3, 77]])
    assert ours.config.get_text_config().vocab_size == size
    torch.testing.assert_close(ours(ids).logits, theirs(input_ids=ids).logits, atol=3e-4, rtol=0)


def rewrite_tensors(folder, rewrite):
    file = folder / "adapter_model.safetensors"
    save_file(rewrite({name: x.clone() for name, x in load_file(file).items()}), file)


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("llama", TIED, {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"q_proj": 3}}),
        ("llama", TIED, {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["lm_head"], "modules_to_save": ["norm"]}),
        ("llama", TIED, {"target_modules": ["up_proj"], "use_dora": True}),
        ("llama", TIED, {"target_modules": ["up_proj"], "lora_bias": True, "lora_alpha": 3}),
        ("llama", TIED, {"target_modules": ["q_proj"], "trainable_token_indices": [9, 4]}),
        (
            "llama",
            UNTIED,
            {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [4], "lm_head": [7]}},
        ),
        (
            "llama",
            TIED,
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["v_proj"], "init_lora_weights": "pissa", "lora_alpha": 2}),
        ("llama", TIED, {"target_modules": ["v_proj"], "init_lora_weights": "olora", "lora_alpha": 2}),
        ("gpt2", TIED, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "bias": "all"}),
        ("qwen3_moe", {}, {"target_modules": "all-linear"}),
        ("gpt_oss", {}, {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=str,
)
def test_whatever_peft_saves_is_merged(base, load, tmp_path, model_type, overrides, settings):
    theirs = adapted(base(model_type, **overrides), **settings)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_equal_logits(load(), theirs)


@pytest.mark.parametrize(
    ("overrides", "size", "settings"),
    [
        (UNTIED, VOCABULARY + 3, {"target_modules": ["q_proj"]}),
        (UNTIED, VOCABULARY - 3, {"target_modules": ["q_proj", "embed_tokens"]}),
        (UNTIED, VOCABULARY + 3, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, VOCABULARY + 3, {"target_modules": ["q_proj", "embed_tokens"]}),
        (TIED, VOCABULARY + 3, {"target_modules": ["q_proj"], "trainable_token_indices": ADDED}),
    ],
    ids=str,
)
def test_an_adapter_brings_its_own_vocabulary(base, load, tmp_path, overrides, size, settings):
    module = base(**overrides)
    module.resize_token_embeddings(size, mean_resizing=False)
    theirs = adapted(module, **settings)
    theirs.save_pretrained(tmp_path / "adapter")
    assert_equal_logits(load(), theirs)


def test_added_tokens_whose_embeddings_were_not_saved_are_an_error(base, load, tmp_path):
    module = base(**TIED)
    module.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    theirs = adapted(module, target_modules=["q_proj"], trainable_token_indices=ADDED)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(CheckpointError, match="save_embedding_layers=True"):
        load()


def test_gemma_3_s_older_keys(base, load, tmp_path):
    theirs = adapted(base("gemma3"), target_modules=["q_proj"])
    theirs.save_pretrained(tmp_path / "adapter")

    def older(name):
        return name.replace("model.model.language_model.", "model.language_model.model.")

    rewrite_tensors(tmp_path / "adapter", lambda tensors: {older(name): x for name, x in tensors.items()})
    assert any(
        "language_model.model.layers" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors")
    )
    assert_equal_logits(load(), theirs)


def test_experts_that_were_adapted_one_by_one(base, load, tmp_path):
    """As peft saved them while each expert was a module of its own."""
    module = base("mixtral")
    adapted(module, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    experts, hidden, width = module.model.layers[0].mlp.experts.down_proj.shape
    torch.manual_seed(0)
    older = {}
    for expert in range(experts):
        for name, (outputs, inputs) in {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}.items():
            layer = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{name}"
            older |= {
                f"{layer}.lora_A.weight": torch.randn(4, inputs) / 9,
                f"{layer}.lora_B.weight": torch.randn(outputs, 4) / 9,
            }
    rewrite_tensors(tmp_path / "adapter", lambda _: older)
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["w1", "w2", "w3"]}))
    assert_equal_logits(load(), peft.PeftModel.from_pretrained(module, tmp_path / "adapter"))


def test_an_adapter_of_a_multimodal_model_whose_text_model_runs_alone(load, tmp_path):
    config = small_config("qwen3_5")
    config.vision_config.update({"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    module = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    theirs = adapted(module, target_modules="all-linear")
    theirs.save_pretrained(tmp_path / "adapter")
    assert_equal_logits(load(), theirs)


def test_a_peft_model_in_memory_runs_as_it_is(accelerate, base):
    theirs = adapted(base("gpt2"), target_modules=["c_attn"], fan_in_fan_out=True, bias="all")
    assert_equal_logits(accelerate(theirs), theirs)


@pytest.mark.parametrize(
    "setting", [{"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "corda"}, {"layer_replication": [[0, 1]]}]
)
def test_what_cannot_be_worked_out_again_is_refused_by_name(base, load, tmp_path, setting):
    adapted(base(), target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    ((name, value),) = setting.items()
    with pytest.raises(UnsupportedError, match=re.escape(f"`{value if isinstance(value, str) else name}`")):
        load()
