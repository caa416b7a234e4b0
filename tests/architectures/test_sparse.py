"""Sparse attention gets all that the engine does for full attention, with transformers' results past the budget."""

import json
import re
from types import MethodType

import pytest
import torch
import transformers

from optimum_tpu import AutoModelForCausalLM, UnsupportedError
from optimum_tpu.engine.request import Request
from optimum_tpu.graph import saved
from optimum_tpu.graph.capture import skeleton, sparse
from optimum_tpu.graph.capture.capture import capture
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.sparse import Indexer
from tests.architectures.families import HAS_INDEXER_SEAM, needs_indexer_seam
from tests.architectures.test_hybrids import greedy
from tests.checkpoint.quantized.test_fp8 import quantized
from tests.engine.running import decode_error, engine_of, tokens_of
from tests.loading.test_load import edit_config, edit_tensors
from tests.models import logit_error, prompts, reference, small_config

pytestmark = pytest.mark.filterwarnings("ignore")
IS_SPARSE = "cannot be run correctly: its attention is sparse"


def skeleton_of(model_type, dtype=torch.float32, **overrides):
    return skeleton.from_config(small_config(model_type, **overrides), dtype)


def layers_of(graph):
    return [node.settings for node in graph.find(Op.MIX)]


@pytest.fixture(scope="module", params=["glm_moe_dsa", pytest.param("qwen4_text", marks=pytest.mark.long)])
def module(request):
    if not HAS_INDEXER_SEAM:
        pytest.skip(needs_indexer_seam.kwargs["reason"])
    two_layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2}
    return reference(request.param, **two_layers if request.param == "glm_moe_dsa" else {})


@pytest.fixture(scope="module")
def cramped(accelerate, module):
    """Its whole cache is one sequence's worth."""
    return accelerate(module, cache_tokens=64, max_total_tokens=64, max_step_tokens=4)


def test_chunked_prompts_and_decoding(cramped, module, rounding):
    assert logit_error(cramped, module) < rounding
    assert decode_error(cramped, module) < rounding


def test_a_prefix_hit_finds_the_index_keys_of_that_prefix(cramped, module):
    prefix, *endings = prompts(20, 7, 7, seed=4)
    before = engine_of(cramped).stats().prefix_hit_tokens
    for ending in endings:
        assert tokens_of(cramped, [Request(prefix + ending, 4)]) == [greedy(module, prefix + ending, 4)]
    assert engine_of(cramped).stats().prefix_hit_tokens > before


def test_a_preempted_request_goes_on_as_if_it_were_alone(cramped, module):
    rows, before = prompts(14, 15, 30, seed=5), engine_of(cramped).stats().preemptions
    assert tokens_of(cramped, [Request(row, 20) for row in rows]) == [greedy(module, row, 20) for row in rows]
    assert engine_of(cramped).stats().preemptions > before


@needs_indexer_seam
def test_glm_caches_its_latents_and_the_16_bit_keys_of_only_the_layers_that_choose():
    graph = capture(skeleton_of("glm_moe_dsa", torch.bfloat16))
    layers = layers_of(Parts.of(saved.loads(saved.dumps(graph)), devices=4).layers)
    assert list(map(type, layers)) == [Indexer, LatentAttention, LatentAttention, Indexer, LatentAttention]
    assert {(layer.selected, layer.dtype) for layer in layers} == {(8, torch.bfloat16)}


@pytest.mark.skipif(HAS_INDEXER_SEAM, reason="this transformers has the functions")
@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_is_refused_where_transformers_lacks_its_functions(model_type):
    with pytest.raises(UnsupportedError, match=IS_SPARSE):
        capture(skeleton_of(model_type))


@needs_indexer_seam
@pytest.mark.long
@pytest.mark.parametrize("name", sparse.STAND_INS)
def test_a_function_that_goes_by_another_name_ends_in_a_refusal(monkeypatch, name):
    monkeypatch.delitem(sparse.STAND_INS, name)
    with pytest.raises(UnsupportedError, match="cannot be run correctly"):
        capture(skeleton_of("deepseek_v32" if "indexer" in name else "qwen4_text", layers=1))


def with_an_indexer_of_its_own(scores=lambda products: products.relu().sum(2), keys=lambda k: k, **selection):
    """Returns a Qwen4 whose indexer pools pairs of keys, edits them with `keys`, and scores with `scores`."""
    module = skeleton_of("qwen4_text", num_hidden_layers=1, layer_types=["indexed_attention"])
    functions = transformers.models.qwen4.modeling_qwen4

    def forward(self, hidden_states, attention_mask, **_):
        groups, _ = functions.prepare_compression_groups(hidden_states[..., :16], attention_mask, group_size=2)
        products = hidden_states.unflatten(2, (4, 16)) @ keys(groups.mean(2)).transpose(1, 2)[:, None]
        return functions.select_compression_indices(
            scores(products), attention_mask, 8, **{"group_size": 2} | selection
        )

    indexer = module.model.layers[0].self_attn.indexer
    indexer.forward = MethodType(forward, indexer)
    return module


@needs_indexer_seam
def test_an_indexer_is_known_by_what_it_computes():
    graph = capture(with_an_indexer_of_its_own(lambda products: (products / 3).relu().sum(2) * 2))
    assert Indexer(heads=4, key_size=16, budget=4, group_size=2, dtype=torch.float32) in layers_of(graph)


@needs_indexer_seam
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param({"scores": lambda x: x.relu().sum(2) * -1}, id="a negative factor"),
        pytest.param(
            {"keys": lambda k: k + torch.arange(k.shape[1])[:, None]}, id="numbered groups", marks=pytest.mark.long
        ),
        pytest.param({"scores": lambda x: x.sum(2)}, id="no ReLU", marks=pytest.mark.long),
        pytest.param({"scores": lambda x: x.relu().amax(2)}, id="the best head", marks=pytest.mark.long),
        pytest.param({"scores": lambda x: x.relu()[:, :, 0]}, id="one head", marks=pytest.mark.long),
        pytest.param({"scores": lambda x: x.relu().sum(2).mT}, id="transposed", marks=pytest.mark.long),
        pytest.param({"group_size": 4}, id="groups of another size", marks=pytest.mark.long),
        pytest.param({"include_tail": False}, id="whole groups alone", marks=pytest.mark.long),
    ],
)
def test_an_indexer_that_computes_anything_else_is_refused(edit):
    with pytest.raises(UnsupportedError, match=IS_SPARSE):
        capture(with_an_indexer_of_its_own(**edit))


# What the published configs have beyond sizes, in their spelling.
_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
_SHARED = {"num_nextn_predict_layers": 1, "ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid"}
PUBLISHED = {
    "deepseek_v32": _SHARED | {"rope_scaling": _YARN, "rope_theta": 10000, "max_position_embeddings": 640},
    "glm_moe_dsa": _SHARED | {"rope_interleave": True, "indexer_rope_interleave": True, "index_topk_pattern": "FSF"},
    "qwen4": {},
}
_DERIVED = {"deepseek_v32": ("layer_types", "rope_parameters"), "glm_moe_dsa": ("layer_types", "indexer_types")}
_MATRICES = re.compile(r"(?<!weights_)(proj|proj_with_mqa|wq_b|wk)\.weight$")
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}


def save_as_published(model_type, folder):
    """Returns the class that reads the checkpoint. Qwen4's has a vision tower."""
    module, factory = reference(model_type), transformers.AutoModelForCausalLM
    if model_type == "qwen4":
        text, factory = module, transformers.AutoModelForImageTextToText
        module = factory.from_config(small_config(model_type, vision_config={"depth": 1, "hidden_size": 64}))
        module.model.language_model, module.lm_head = text.model, text.lm_head
    module.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    stated = {name: x for name, x in config.items() if name not in _DERIVED.get(model_type, ())}
    (folder / "config.json").write_text(json.dumps(stated | PUBLISHED[model_type]))
    return factory


@needs_indexer_seam
@pytest.mark.long
@pytest.mark.parametrize("model_type", PUBLISHED)
def test_an_fp8_checkpoint_with_a_layer_that_predicts_further_tokens_loads(runtime, rounding, tmp_path, model_type):
    factory, in_fp8 = save_as_published(model_type, tmp_path), {}

    def round_matrices(tensors):
        for name in filter(_MATRICES.search, tensors):
            in_fp8[name], in_fp8[f"{name}_scale_inv"], tensors[name] = quantized(tensors[name], (16, 16))

    edit_tensors(tmp_path, round_matrices)
    module = factory.from_pretrained(tmp_path, attn_implementation="eager").requires_grad_(False)
    further = "mtp.layers.0." if model_type == "qwen4" else f"model.layers.{module.config.num_hidden_layers}."
    unread = {
        further + re.sub(r".*layers\.\d+\.", "", name): x.clone() for name, x in in_fp8.items() if "indexer" in name
    }
    assert unread
    edit_tensors(tmp_path, lambda tensors: tensors.update(in_fp8 | unread))
    edit_config(tmp_path, quantization_config=_FP8)
    one_bucket = {"tensor_parallel": 1, "max_step_tokens": 1, "max_batch_size": 1}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, runtime=runtime, **one_bucket)
    assert logit_error(model, module, lengths=(21,)) < rounding
