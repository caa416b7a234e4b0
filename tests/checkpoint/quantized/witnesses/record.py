"""Has libraries that are too heavy to install for every run write a few small matrices, and expand them again.

Each file holds a library's tensors, its own expansion of each matrix under `expected.`, and its config as metadata.
None needs a GPU. From the repository's root, with one of these releases on the path (less any `tests` of its own):

    python -m tests.checkpoint.quantized.witnesses.record LIBRARY

    auto-gptq 0.7.1    autoawq 0.2.7.post3    compressed-tensors 0.13.0    gptqmodel 7.7.0    nvidia-modelopt 0.49.0
"""

import copy
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.models import reference

OUTPUTS, INPUTS, GROUP = 32, 64, 16


def save(name, settings, tensors, expected):
    library = sys.argv[1]
    tensors = tensors | {f"expected.{key}": weight for key, weight in expected.items()}
    metadata = {"settings": json.dumps(settings), "writer": f"{library} {importlib.metadata.version(library)}"}
    path = Path(__file__).with_name(f"{name}.safetensors")
    save_file({key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}, path, metadata)


def save_layer(name, settings, tensors, weight):
    save(name, settings, {f"proj.{key}": tensor for key, tensor in tensors.items()}, {"proj.weight": weight})


def drawn(bits, group=GROUP, symmetric=False, reordered=False, lowest_zero=0):
    """Returns a layer that rounding leaves as it is, its scales and zero points, and each input's group."""
    groups = torch.arange(INPUTS, dtype=torch.int32) // group
    groups = groups[torch.randperm(INPUTS)] if reordered else groups
    scales = torch.randint(1, 8, (OUTPUTS, INPUTS // group)) / 512
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape)
    zeros[0], zeros[1], zeros[7] = lowest_zero, 2**bits - 1, lowest_zero
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight.copy_((torch.randint(2**bits, (OUTPUTS, INPUTS)) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros.float(), groups


def skip_initializer(package):
    """Lets a package's modules be imported without its `__init__`, which needs an older transformers."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def auto_gptq():
    skip_initializer("auto_gptq")
    from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old

    # Only the older layer expands a zero point of 0 as it packed it, and only the newer has reordered groups.
    for name, kind, reordered in [("reordered", qlinear_cuda, True), ("wrapped", qlinear_cuda_old, False)]:
        layer, scales, zeros, groups = drawn(4, reordered=reordered, lowest_zero=1)
        if not reordered:  # the packer spoils the fields above a zero point of 0, and this is the highest of its word
            layer.weight[7] += (zeros[7] * scales[7])[groups]
            zeros[7] = 0
        packed = kind.QuantLinear(4, GROUP, INPUTS, OUTPUTS, bias=False)
        packed.pack(layer.half(), scales, zeros, groups)
        weight = packed(torch.eye(INPUTS, dtype=torch.float16)).T
        assert torch.equal(weight, layer.weight)
        settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": reordered}
        save_layer(f"auto_gptq_{name}", settings, packed.state_dict(), weight)


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, layout, bits, size, symmetric, reordered in [
        ("v1", "gptq", 4, GROUP, False, True),
        ("v2", "gptq_v2", 4, GROUP, False, False),
        ("symmetric", "gptq", 4, -1, True, False),
        ("8_bits", "gptq", 8, GROUP, False, True),
    ]:
        variant = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": reordered}
        config = QuantizeConfig(format=layout, offload_to_disk=False, **variant)
        config.meta_set_versionable("quantizer", [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"])
        packed = TorchLinear(in_features=INPUTS, out_features=OUTPUTS, bias=False, register_buffers=True, **variant)
        packed.pack_original(*drawn(bits, INPUTS if size == -1 else size, symmetric, reordered))
        packed._init_wf_unsqueeze_buffers()
        weight = packed.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        save_layer(f"gptqmodel_{name}", config.to_dict(), packed.state_dict(), weight)


def autoawq():
    skip_initializer("awq")
    skip_initializer("awq.models")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros, _ = drawn(4)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    save_layer("autoawq", AwqConfig(q_group_size=GROUP).to_transformers_dict(), packed.state_dict(), weight)


def compressed_tensors():
    """Later releases no longer write `actorder="group"`, which many published checkpoints have."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, group_size=GROUP, symmetric=False, actorder="group")
    layer, scales, zeros, groups = drawn(4, reordered=True)
    scales = scales.half()
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(layer.weight, scales, weights, (zeros - 8).to(torch.int8), groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    config_groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}
    config = QuantizationConfig(config_groups=config_groups, format="pack-quantized", quantization_status="compressed")
    save_layer(
        "compressed_tensors_actorder", config.model_dump(), tensors, compressor.decompress_weight(tensors, weights)
    )


def nvidia_modelopt():
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def expanded(values, scales, global_scale):
        packed = NVFP4QTensor((*values.shape[:-1], 2 * values.shape[-1]), torch.float32, values.contiguous())
        return packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})

    blocks = copy.deepcopy(quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
    for entry in blocks["quant_cfg"]:
        if "block_sizes" in entry.get("cfg", {}):
            entry["cfg"]["block_sizes"] = {-1: 16, -2: 16}
    mixed = copy.deepcopy(quantization.NVFP4_DEFAULT_CFG)
    mixed["quant_cfg"].append({"quantizer_name": "*down_proj*put_quantizer", "enable": False})
    mixed["quant_cfg"].append({"quantizer_name": "*self_attn.?_proj.[iw]*", "cfg": {"num_bits": (4, 3), "axis": None}})
    down = "model.layers.0.mlp.down_proj.weight"
    stack = "model.layers.0.mlp.experts.down_proj"
    for name, model_type, recipe, matrices in [
        ("fp8", "llama", quantization.FP8_DEFAULT_CFG, [down]),
        ("fp8_channels", "llama", quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG, [down]),
        ("fp8_blocks", "llama", blocks, [down]),
        ("nvfp4", "llama", quantization.NVFP4_DEFAULT_CFG, [down]),
        ("mixed", "llama", mixed, [down, "model.layers.0.self_attn.k_proj.weight"]),
        ("fp8_stack", "gpt_oss", quantization.FP8_DEFAULT_CFG, [stack]),
        ("fp8_channels_stack", "gpt_oss", quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG, [stack]),
        ("nvfp4_stack", "gpt_oss", quantization.NVFP4_DEFAULT_CFG, [stack]),
    ]:
        experts = {"num_local_experts": 2, "intermediate_size": 16} if model_type == "gpt_oss" else {}
        module = reference(model_type, layers=1, **{"hidden_size": 32, "intermediate_size": 48} | experts)
        module.config.architectures = [type(module).__name__]
        originals = {matrix: module.get_parameter(matrix).clone() for matrix in matrices}
        quantization.quantize(module, recipe, lambda module: module(torch.arange(32)[None]))
        expected = {}
        for matrix, original in originals.items():
            quantizer = f"{matrix}_quantizer" if matrix != stack else f"{matrix}_weight_quantizer"
            if module.get_submodule(quantizer).num_bits == (4, 3):  # it simulates NVFP4 only on a GPU
                expected[matrix] = module.get_submodule(quantizer)(original)
        with tempfile.TemporaryDirectory() as folder:
            export_hf_checkpoint(module, export_dir=folder)
            tensors = load_file(f"{folder}/model.safetensors")
            settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
            own_file = json.loads(Path(folder, "hf_quant_config.json").read_text())
        for matrix in originals.keys() - expected.keys():
            if matrix == stack:
                values, scales, global_scale = (
                    tensors[stack + key] for key in ("", "_weight_scale", "_weight_scale_2")
                )
                expected[matrix] = expanded(values.mT, scales.mT, global_scale).mT
            else:
                expected[matrix] = expanded(*(tensors[matrix + key] for key in ("", "_scale", "_scale_2")))
        for matrix, original in originals.items():
            assert (expected[matrix] - original).norm() < 0.15 * original.norm()
        layers = tuple(matrix.removesuffix("weight") for matrix in matrices)
        tensors = {key: tensor for key, tensor in tensors.items() if key.startswith(layers)}
        spelling = {"quant_method": "modelopt", **own_file} if name in ("fp8", "nvfp4_stack") else settings
        save(f"modelopt_{name}", spelling, tensors, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1].replace("-", "_")]()
