"""Gives a module's tensors by its own names, through the renames and merges that transformers applies at load."""

import copy
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.quantizers import AutoHfQuantizer

from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.fp8 import Fp8Files
from optimum_tpu.errors import CheckpointError, UnsupportedError

_DEQUANTIZED = ("fp8", "mxfp4")


def dequantizer(config: Any) -> Any:
    """What expands a quantized checkpoint's tensors, or None for a plain checkpoint."""
    settings = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method", "bitsandbytes")
    if method not in _DEQUANTIZED:
        raise UnsupportedError(
            f"checkpoints quantized with `{getattr(method, 'value', method)}` cannot be read: "
            'load the original one, with quantize="int8" to halve its size'
        )
    return AutoHfQuantizer.from_config({**settings, "dequantize": True}, pre_quantized=True)


def tied_names(module: Any) -> dict[str, list[str]]:
    """Each parameter's names, itself first."""
    groups = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        groups[id(parameter)].append(name)
    return {name: sorted(group, key=lambda other: other != name) for group in groups.values() for name in group}


def untie(module: Any, name: str) -> None:
    """Gives this name a parameter of its own."""
    owner, _, attribute = name.rpartition(".")
    parameter = nn.Parameter(module.get_parameter(name).clone(), requires_grad=False)
    setattr(module.get_submodule(owner), attribute, parameter)


@dataclass(eq=False)
class _Recipe:
    target: str
    converter: Any  # None for a tensor that is used as it was saved
    sources: list[tuple[str, str | None]] = field(default_factory=list)  # saved name, and the pattern that it matched


class Weights:
    def __init__(self, module: Any, files: TensorFiles, needed: Collection[str], tied: dict[str, list[str]]) -> None:
        """Fetches what `needed` takes, or raises if anything is missing: no weight is ever left random."""
        self._module, self._expected = module, module.state_dict()
        self._files: TensorFiles | Fp8Files = files
        quantizer = dequantizer(module.config)
        if quantizer and quantizer.quantization_config.quant_method == "fp8":
            # transformers would infer the block size from the shapes, which is wrong where the last block is partial.
            self._files = Fp8Files(files, quantizer.quantization_config.weight_block_size, module.dtype)
            quantizer = None
        self._converted: dict[str, Any] = {}  # the results of the last conversion, which may be several
        self._recipes = self._plan(quantizer)
        self._saved_as: dict[str, list[str]] = {}
        for name in sorted(self._expected.keys() & needed, key=dot_natural_key):
            self._saved_as[name] = [alias for alias in tied.get(name, [name]) if alias in self._recipes]
            if not self._saved_as[name]:
                raise CheckpointError(f"the checkpoint has no tensor for {name}")
        recipes = {self._recipes[alias] for aliases in self._saved_as.values() for alias in aliases}
        self._files.fetch([source for recipe in recipes for source, _ in recipe.sources])

    def wrongly_tied(self) -> dict[str, str]:
        """Maps each name that was saved with values of its own to the name that the config ties it to."""
        differing: dict[str, str] = {}
        for name in self._expected:  # in the module's order, where an embedding comes before its head
            if name in self._saved_as and name not in differing:
                first, *others = self._saved_as[name]
                differing |= {other: first for other in others if not torch.equal(self._read(first), self._read(other))}
        return differing

    def read(self, name: str) -> Tensor:
        if name not in self._saved_as:
            return self._module.get_buffer(name)  # one that is computed, not saved
        tensor, shape = self._read(self._saved_as[name][0]), self._expected[name].shape
        if tensor.shape != shape:
            raise CheckpointError(
                f"the checkpoint's {name} is {list(tensor.shape)}, but its config needs {list(shape)}"
            )
        if self._expected[name].is_floating_point() and (tensor.itemsize == 1 or not tensor.is_floating_point()):
            raise UnsupportedError(
                f"the checkpoint's {name} is quantized ({tensor.dtype}) in a way that cannot be read"
            )
        return tensor

    def _plan(self, quantizer: Any) -> dict[str, _Recipe]:
        mapping = get_model_conversion_mapping(self._module, hf_quantizer=quantizer)
        renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
        converters = [step for step in mapping if isinstance(step, WeightConverter)]
        converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix = self._module.base_model_prefix
        recipes: dict[str, _Recipe] = {}
        for source in sorted(self._files.names, key=dot_natural_key):
            target, pattern = rename_source_key(source, renamings, converters, prefix, self._expected)
            if target not in self._expected and source in self._expected:
                target, pattern = source, None
            if target in self._expected:
                converter: Any = converter_of.get(pattern)
                recipe = recipes.setdefault(target, _Recipe(target, converter))
                recipe.sources.append((source, pattern))
                for other in converter.target_patterns[1:] if converter else ():
                    recipes[target.replace(converter.target_patterns[0], other)] = recipe
        return recipes

    def _read(self, name: str) -> Tensor:
        recipe = self._recipes[name]
        if recipe.converter is None:
            return self._files.read(recipe.sources[0][0])
        if name not in self._converted:
            self._converted = {}
            converter = copy.deepcopy(recipe.converter)
            for source, pattern in recipe.sources:
                converter.add_tensor(recipe.target, source, pattern, partial(self._files.read, source))
            try:
                self._converted = converter.convert(recipe.target, model=self._module, config=self._module.config)
                self._converted[name]
            except Exception as error:
                raise CheckpointError(
                    f"the tensors that make up {name} are incomplete or misshapen: {error}"
                ) from error
        tensor = self._converted[name]
        return (tensor[0] if isinstance(tensor, list) else tensor).detach()
