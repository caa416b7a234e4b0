"""Writes small quantized checkpoints, each with the plain weights that it stands for.

compressed-tensors writes its own. The other libraries are too heavy for that, so `witnesses/` has samples of theirs.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.quantized.files import QuantizedFiles
from optimum_tpu.checkpoint.quantized.methods import scheme_of
from optimum_tpu.graph.formats import Element, Format
from optimum_tpu.options import LoadOptions
from tests.configs import small_config
from tests.matrices import random_matrix

WITNESSES = Path(__file__).with_name("witnesses")
GROUP = 16


@dataclass
class Quantized:
    settings: dict  # the config's `quantization_config`
    tensors: dict  # of the quantized layers, as the files hold them
    weights: dict  # what those stand for, by the plain weights' names

    @property
    def scheme(self):
        config = small_config("llama")
        config.quantization_config = self.settings
        return scheme_of(config)

    def open(self, folder):
        """Saves the tensors, and returns the matrices that their reader finds."""
        save_tensors(self.tensors, folder)
        (folder / "config.json").write_text("{}")
        tensors = TensorFiles(Repository.of(str(folder), LoadOptions()))
        files = QuantizedFiles(tensors, self.scheme, torch.float32)
        files.fetch(self.weights)
        return files.matrices

    def save(self, source, folder, expanded=False):
        """Copies the plain checkpoint in `source`, with these layers for its own: quantized, or else `expanded`."""
        folder.mkdir(exist_ok=True)
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config if expanded else config | {"quantization_config": self.settings})
        )
        others = {name: x for name, x in load_file(source / "model.safetensors").items() if name not in self.weights}
        save_tensors(others | (self.weights if expanded else self.tensors), folder)
        return folder


def save_tensors(tensors, folder):
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def witness(name):
    """Returns what `witnesses/record.py` had a library write."""
    path = WITNESSES / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["settings"])
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    expected = [key for key in tensors if key.startswith("expected.")]
    weights = {key.removeprefix("expected."): tensors.pop(key).float() for key in expected}
    return Quantized(settings, tensors, weights)


def by_compressed_tensors(layers, groups, ignore=()):
    """Has the library round and pack the weights `layers`. `groups` maps a target to a preset, and changes to it."""
    pytest.importorskip("compressed_tensors", reason="it needs a newer PyTorch than the package does")
    from compressed_tensors import ModelCompressor, quantization

    schemes = {}
    for target, (preset, changes) in groups.items():
        scheme = quantization.preset_name_to_scheme(preset, [target])
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
        schemes[target] = scheme
    model = _module_of(layers)
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
    quantization.apply_quantization_config(model, config, show_progress=False)
    rounded = [name for name in layers if hasattr(model.get_submodule(name), "weight_scale")]
    weights = {f"{name}.weight": _calibrate(model.get_submodule(name)) for name in rounded}

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    tensors = {name: x for name, x in model.state_dict().items() if name.rpartition(".")[0] in rounded}
    return Quantized(settings, tensors, weights)


def _module_of(layers):
    """Returns a module with these weights, under the names that a checkpoint has for them."""
    model = nn.Module()
    for name, weight in layers.items():
        owner = model
        *path, last = name.split(".")
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = owner.get_submodule(step)
        layer = nn.Embedding(*weight.shape) if "embed" in last else nn.Linear(*weight.mT.shape, bias=False)
        layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
        owner.add_module(last, layer)
    return model


def _calibrate(layer):
    """Sets a layer's scales from the range of each block, and returns its weight as the library rounds it."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = layer.quantization_scheme.weights
    weight = layer.weight
    outputs, inputs = weight.shape
    block = arguments.block_structure or (
        outputs if arguments.strategy == "tensor" else 1,
        arguments.group_size or inputs,
    )
    low, high = (sign * nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(low, high, arguments, global_scale)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(weight.dtype)
    layer.weight_zero_point.data = zeros.reshape(layer.weight_scale.shape)
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, arguments, global_scale=global_scale)


def as_gptq(layers, version=1, reordered=False, **settings):
    """Returns random layers of these weights' shapes. Those that share their input share its order."""
    layout = {1: "gptq", 2: "gptq_v2"}[version]
    usual = {"quant_method": "gptq", "checkpoint_format": layout, "bits": 4, "group_size": GROUP, "sym": False}
    result = Quantized(usual | {"desc_act": reordered} | settings, {}, {})
    for name, parts, weight in _drawn(layers, Format(Element.INT4, GROUP, torch.float16, has_zeros=True)):
        inputs = torch.arange(weight.shape[1])
        if reordered:
            seed = sum(name.rpartition(".")[0].encode()) + name.endswith(("o_proj", "down_proj"))
            inputs = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(seed))
        result.weights[f"{name}.weight"] = weight[:, inputs]
        result.tensors |= {
            f"{name}.qweight": _words(parts["values"][:, inputs] + 8).T,
            f"{name}.qzeros": _words((parts["zeros"].T + (7 if version == 1 else 8)) % 16),
            f"{name}.scales": parts["scales"].T,
            f"{name}.g_idx": (inputs // GROUP).int(),
        }
    return result


def as_awq(layers, **settings):
    result = Quantized({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"} | settings, {}, {})
    interleaved = (0, 2, 4, 6, 1, 3, 5, 7)
    for name, parts, weight in _drawn(layers, Format(Element.INT4, GROUP, torch.float16, has_zeros=True)):
        result.weights[f"{name}.weight"] = weight
        result.tensors |= {
            f"{name}.qweight": _words(parts["values"].T + 8, interleaved),
            f"{name}.qzeros": _words(parts["zeros"].T + 8, interleaved),
            f"{name}.scales": parts["scales"].T,
        }
    return result


def as_modelopt(layers, algorithm_of):
    """Returns a mix, in which `algorithm_of` gives FP8 or NVFP4 for a layer's name."""
    by_layer = {name: {"quant_algo": algorithm_of(name)} for name in layers}
    result = Quantized(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}, {}, {}
    )
    nvfp4 = Format(Element.FP4, 16, torch.float8_e4m3fn, has_row_scales=True)
    for algorithm, format in [("FP8", Format.by_row(Element.FP8)), ("NVFP4", nvfp4)]:
        chosen = {name: weight for name, weight in layers.items() if algorithm_of(name) == algorithm}
        for name, parts, weight in _drawn(chosen, format):
            values, scale = parts["values"], parts["row_scales"].mean()
            result.weights[f"{name}.weight"] = weight / parts["row_scales"] * scale
            tensors = {"weight": values, "weight_scale": scale}
            if algorithm == "NVFP4":
                pairs = values[:, 0::2].byte() | values[:, 1::2].byte() << 4
                tensors = {"weight": pairs, "weight_scale": parts["scales"], "weight_scale_2": scale}
            result.tensors |= {f"{name}.{key}": x for key, x in (tensors | {"input_scale": torch.ones(())}).items()}
    return result


def _drawn(layers, format):
    for seed, (name, weight) in enumerate(layers.items()):
        yield name, *random_matrix(format, tuple(weight.shape), seed)


def _words(codes, order=tuple(range(8))):
    """Packs the last dimension's codes of 0 to 15 into int32. `order` says which of eight each field holds."""
    fields = codes.long().unflatten(-1, (-1, 8))[..., order]
    return (fields << 4 * torch.arange(8)).sum(-1).int()
