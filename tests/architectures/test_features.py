"""The features that set architectures apart, on whichever runtime is under test."""

import pytest
import torch

from optimum_tpu.graph.passes.parts import Parts
from tests.models import VOCABULARY, logit_error, padded, prompts, reference

ONE_BUCKET = {"max_step_tokens": 4}
LENGTHS = (6, 8, 9, 21)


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_are_as_close_to_float32_as_transformers_own(accelerate, llama, dtype):
    ids = padded(prompts(16))["input_ids"]
    exact, theirs = llama(ids).logits, reference("llama").to(getattr(torch, dtype))(ids).logits
    ours = accelerate(llama, dtype=dtype)(ids).logits
    assert 0 < (ours - exact).square().mean() < 1.5 * (theirs - exact).square().mean()
