"""Stand-ins for transformers' functions hold for one thread, and what they do not cover is refused."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph.capture import recurrent, skeleton
from optimum_tpu.graph.capture.capture import capture
from tests.models import reference, small_config

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSED = "cannot be run correctly"


def skeleton_of(model_type):
    return skeleton.from_config(small_config(model_type), torch.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("lfm2", "causal_conv1d_fn"),
        ("qwen3_5_text", "torch_chunk_gated_delta_rule"),
        ("kimi_linear", "chunk_kimi_delta_attention"),
        ("mamba2", "mamba2_chunk_scan"),
        ("mamba2", "create_recurrent_attention_mask"),
        ("mamba", "mamba_selective_scan"),
    ],
)
def test_a_function_that_goes_by_another_name_ends_in_a_refusal(monkeypatch, model_type, name):
    monkeypatch.delitem(recurrent.STAND_INS, name)
    with pytest.raises(UnsupportedError, match=REFUSED):
        capture(skeleton_of(model_type))


def test_an_argument_that_a_function_has_gained_is_refused_by_name():
    module = skeleton_of("lfm2")
    layer = module.model.layers[0].conv
    layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"stride": 2}), with_kwargs=True)
    with pytest.raises(UnsupportedError, match="`causal_conv1d_fn` is given `stride`"):
        capture(module)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "bloom"])
def test_a_model_on_another_thread_is_untouched_in_the_middle_of_a_trace(model_type):
    bystander, ids, seen = reference(model_type), torch.tensor([[5, 6, 7, 8]]), []
    modeling_file = vars(sys.modules[type(bystander).__module__])
    expected, functions = bystander(ids).logits, dict(modeling_file)
    module = skeleton_of(model_type)
    with ThreadPoolExecutor(1) as pool:
        module.lm_head.register_forward_pre_hook(lambda *_: seen.append(pool.submit(bystander, ids).result().logits))
        capture(module)
    assert len(seen) == 1 and torch.equal(seen[0], expected)
    assert all(modeling_file[name] is function for name, function in functions.items())


@pytest.mark.parametrize("edit", ["a hook on the experts", "a method of the caller's"])
def test_an_edit_that_a_replaced_method_would_pass_over_is_refused(edit):
    module = reference("llama4_text")
    layer = module.model.layers[1].feed_forward
    if edit == "a hook on the experts":
        layer.experts.register_forward_hook(lambda _, inputs, output: output * 0)
    else:
        layer.forward = partial(type(layer).forward, layer)
    with pytest.raises(UnsupportedError, match=REFUSED):
        capture(skeleton.from_module(module, torch.float32))
