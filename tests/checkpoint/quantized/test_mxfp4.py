"""An MXFP4 checkpoint gives the logits that transformers does when it expands the same files."""

import pytest
import torch
import transformers

from optimum_tpu import CheckpointError, UnsupportedError
from tests.checkpoint.quantized.folders import LONG, load, products_in, weights_in
from tests.loading.test_load import edit_config, edit_tensors
from tests.models import logit_error, reference

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture
def folder(tmp_path):
    """Its bytes are drawn, since transformers' packer needs a GPU."""

    def quantize(tensors):
        torch.manual_seed(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)

    reference("gpt_oss", layers=2).save_pretrained(tmp_path)
    edit_tensors(tmp_path, quantize)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    return tmp_path


@pytest.mark.parametrize("devices", [pytest.param(1, marks=[LONG, pytest.mark.optimized]), 4])
def test_logits_equal_transformers(folder, runtime, need_devices, devices):
    need_devices(devices)
    expanding = transformers.Mxfp4Config(dequantize=True)
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", quantization_config=expanding)
    model = load(folder, runtime, tensor_parallel=devices)
    assert logit_error(model, module.float().requires_grad_(False), (3, 6)) < 1e-5
    assert products_in(model) == {"fp4 in groups of 32, experts": 4, "plain": 6}


@pytest.mark.parametrize("name", [f"{DOWN}_blocks", f"{DOWN}_scales"])
@pytest.mark.parametrize(
    "change", [None, lambda x: x[..., :1].clone(), torch.Tensor.float], ids=["lost", "cut", "cast"]
)
def test_a_faulty_tensor_is_named(folder, name, change):
    edit_tensors(folder, lambda x: x.update({name: change(x[name])}) if change else x.pop(name))
    with pytest.raises(CheckpointError, match=name):
        weights_in(folder)


def test_blocks_that_the_config_does_not_announce_are_refused(folder):
    edit_config(folder, drop=["quantization_config"])
    with pytest.raises(UnsupportedError, match=f"{DOWN}_blocks is quantized.*quantization_config"):
        weights_in(folder)
