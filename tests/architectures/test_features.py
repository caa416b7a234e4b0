"""The features that set architectures apart, on whichever runtime is under test."""

from pathlib import Path

import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.tools.bench.shapes import shape_config
from tests.models import REAL_MODELS, VOCABULARY, logit_error, padded, prompts, reference, small_config
from tests.tpu_path.audit import blueprint_for

ONE_BUCKET = {"max_step_tokens": 4}
LENGTHS = (6, 8, 9, 21)
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def test_a_window_gives_reference_logits_at_every_step(accelerate):
    module = reference("mistral", sliding_window=8)
    assert logit_error(accelerate(module, **ONE_BUCKET), module, (6, 8, 9, 20), steps=20) < 1e-5


def test_layers_that_share_keys_share_a_cache(accelerate):
    kinds = ["sliding_attention", "full_attention"] * 2
    module = reference("gemma4_text", num_hidden_layers=4, layer_types=kinds, num_kv_shared_layers=2)
    model = accelerate(module, **ONE_BUCKET)
    assert logit_error(model, module, LENGTHS) < 1e-4
    assert sum(name.startswith("cache") for name in model._loaded.engine.executor.programs.arrays) == 2


@pytest.mark.parametrize(("devices", "width"), [(1, 32), (4, 256)], ids=["whole", "by width and by expert"])
def test_experts_with_sinks_and_biases(accelerate, devices, width):
    module = reference("gpt_oss", intermediate_size=width, num_local_experts=5)
    assert logit_error(accelerate(module, tensor_parallel=devices, **ONE_BUCKET), module, LENGTHS) < 1e-5


def test_a_tied_embedding_and_experts_padded_as_for_a_tpu_give_the_same_logits(accelerate, monkeypatch):
    of = Parts.of
    monkeypatch.setattr(Parts, "of", lambda *arguments, **keywords: of(*arguments, **keywords | {"aligned": True}))
    module = reference("mixtral", layers=1, hidden_size=160, tie_word_embeddings=True)
    model = accelerate(module, **ONE_BUCKET)
    assert logit_error(model, module, LENGTHS) < 1e-5
    assert [x.shape for x in model._loaded.blueprint.parts.weights.values() if x.shape[0] == 224] == [(224, 256)]


class Remapped(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.register_buffer("table", torch.arange(2 * VOCABULARY).flip(0).view(2, -1) // 2)

    def forward(self, ids):
        return self.embedding(self.table.T[:, 1][ids])


def test_a_buffer_of_64_bit_integers_can_be_sliced_and_indexed(accelerate):
    module = reference("llama", layers=1)
    module.model.embed_tokens = Remapped(module.model.embed_tokens)
    assert logit_error(accelerate(module, **ONE_BUCKET), module, LENGTHS) < 1e-5


def rounded(module):
    """What int8 should equal: each output channel of each matrix rounded on its own, routers aside."""
    for name, weight in module.named_parameters():
        if weight.ndim >= 2 and not name.endswith(("gate.weight", "embed_tokens.weight")):
            scale = weight.abs().amax(-1, keepdim=True) / 127
            weight.copy_((weight / scale).round() * scale)
    return module


@pytest.mark.parametrize("devices", [1, 4])
def test_int8_equals_transformers_on_rounded_weights_experts_included(accelerate, devices):
    module = reference("mixtral", layers=1)
    model = accelerate(module, tensor_parallel=devices, quantize="int8", **ONE_BUCKET)
    assert logit_error(model, rounded(module), LENGTHS) < 1e-5
    experts = [node.input("weight") for node in model._loaded.blueprint.parts.layers.find(Op.GROUPED_LINEAR)]
    assert [(node.op, node.dtype) for node in experts] == [(Op.INPUT, torch.int8)] * 2


def products(config):
    """The shape and type of each dense matrix of the layers, under int8."""
    layers = blueprint_for(config, "v5e-1", quantize="int8").parts.layers
    return [(node.input("weight").shape, node.input("weight").dtype) for node in layers.find(Op.LINEAR)]


def test_int8_rounds_and_fuses_keys_and_values_however_narrow():
    matrices = products(shape_config("llama-70b", num_hidden_layers=1))
    assert matrices[0] == ((8192 + 2 * 1024, 8192), torch.int8) and {dtype for _, dtype in matrices} == {torch.int8}


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
def test_int8_spares_just_the_routers_however_wide(model_type):
    config = small_config(model_type)
    config = small_config(model_type, **{name: 24 for name in EXPERT_COUNTS if name in vars(config)})
    spared = {shape for shape, dtype in products(config) if dtype != torch.int8}
    assert spared == {(24, 64)}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_are_as_close_to_float32_as_transformers_own(accelerate, llama, dtype):
    ids = padded(prompts(16))["input_ids"]
    exact, theirs = llama(ids).logits, reference("llama").to(getattr(torch, dtype))(ids).logits
    ours = accelerate(llama, dtype=dtype)(ids).logits
    assert 0 < (ours - exact).square().mean() < 1.5 * (theirs - exact).square().mean()


@pytest.mark.long
def test_int8_raises_a_real_models_perplexity_by_under_two_percent(runtime):
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(REAL_MODELS[0]).encode(" ".join(text.split()))[:1536])
    ids = ids.view(12, 128)  # short pieces, or the model would recite the licence
    options = {"runtime": runtime, "tensor_parallel": 1, "quantize": "int8"}
    ours = AutoModelForCausalLM.from_pretrained(REAL_MODELS[0], **options)(ids, labels=ids).loss
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODELS[0], dtype=torch.float32)(
            ids, labels=ids
        ).loss
    print(f"perplexity {exact.exp():.3f} in float32, {ours.exp():.3f} in int8")
    assert ours != exact and (ours - exact).exp() < 1.02
