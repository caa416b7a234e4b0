"""Attention that is written by hand runs as attention, unless anything is done to its scores that no kernel does."""

import pytest
import torch
from torch import nn

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.capture.capture import capture
from tests.engine.running import decode_error
from tests.models import logit_error, reference

SLOPES = [[[0.5]], [[0.25]], [[0.125]], [[0.0]]]


class ByHand(nn.Module):
    """Attention of 4 heads of 16, whose probabilities are `weigh(scores, mask, positions)`."""

    def __init__(self, inner, weigh):
        super().__init__()
        self.inner, self.weigh = inner, weigh

    def forward(self, hidden_states, attention_mask, **_):
        projections = (self.inner.q_proj, self.inner.k_proj, self.inner.v_proj)
        q, k, v = (project(hidden_states).unflatten(2, (4, 16)).transpose(1, 2) for project in projections)
        weights = self.weigh(q @ k.mT, attention_mask, torch.arange(q.shape[2]))
        return self.inner.o_proj((weights @ v).transpose(1, 2).flatten(2)), None


def llama_with(weigh):
    module = reference("llama", layers=1, num_key_value_heads=4)
    module.model.layers[0].self_attn = ByHand(module.model.layers[0].self_attn, weigh)
    return module


def alibi(positions):
    return torch.tensor(SLOPES) * positions


def test_a_scale_slopes_and_a_mask(accelerate, rounding):
    module = llama_with(lambda scores, mask, positions: (scores / 4 + alibi(positions) + mask).softmax(-1))
    model = accelerate(module, tensor_parallel=2, max_step_tokens=4)
    assert logit_error(model, module) < rounding and decode_error(model, module) < rounding


NO_KERNEL_DOES = {
    "no mask": lambda scores, mask, positions: scores.softmax(-1),
    "no softmax": lambda scores, mask, positions: scores + mask,
    "over the queries": lambda scores, mask, positions: (scores + mask).softmax(-2),
    "transposed": lambda scores, mask, positions: (scores.mT + mask).softmax(-1),
    "a cap": lambda scores, mask, positions: (scores.tanh() + mask).softmax(-1),
    "a floor": lambda scores, mask, positions: (scores + mask).maximum(torch.full((), -5.0)).softmax(-1),
    "a weak mask": lambda scores, mask, positions: scores.masked_fill(mask.bool(), -3.0).softmax(-1),
    "a mask of ones": lambda scores, mask, positions: (scores + mask.bool()).softmax(-1),
    "a scaled mask": lambda scores, mask, positions: ((scores + mask) * 0).softmax(-1),
    "scaled slopes": lambda scores, mask, positions: ((scores + alibi(positions)) / 2 + mask).softmax(-1),
    "a curved bias": lambda scores, mask, positions: (scores + alibi(positions).sqrt() + mask).softmax(-1),
    "a clipped bias": lambda scores, mask, positions: (scores + alibi(positions.clamp(max=999)) + mask).softmax(-1),
    "a bias on queries": lambda scores, mask, positions: (scores + alibi(positions).mT + mask).softmax(-1),
    "scaled probabilities": lambda scores, mask, positions: (scores + mask).softmax(-1) * 2,
}


@pytest.mark.parametrize("weigh", NO_KERNEL_DOES.values(), ids=NO_KERNEL_DOES)
def test_anything_else_is_refused(weigh):
    module = llama_with(weigh)
    assert module(torch.tensor([[5, 6, 7]]), use_cache=False).logits.shape == (1, 3, module.config.vocab_size)
    with pytest.raises(UnsupportedError, match=r"relates tokens to each other|without a causal mask"):
        capture(skeleton.from_module(module, torch.float32))
