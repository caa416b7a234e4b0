"""Chooses the reader for a checkpoint, by the method that its config names."""

from typing import Any

from optimum_tpu.checkpoint.quantized.awq import Awq
from optimum_tpu.checkpoint.quantized.compressed_tensors import CompressedTensors
from optimum_tpu.checkpoint.quantized.fp8 import Fp8
from optimum_tpu.checkpoint.quantized.gptq import Gptq
from optimum_tpu.checkpoint.quantized.modelopt import ModelOpt
from optimum_tpu.checkpoint.quantized.mxfp4 import Mxfp4
from optimum_tpu.checkpoint.quantized.scheme import Scheme
from optimum_tpu.checkpoint.quantized.settings import method_of, quantization_settings
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.options import CHECKPOINT_METHODS

_SCHEMES: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "gptq": Gptq,
    "awq": Awq,
}
_MARLIN_METHODS = ("gptq", "awq", "compressed-tensors")  # Marlin is a kernel, which runs checkpoints of these


def scheme_of(config: Any) -> Scheme | None:
    """Returns the reader of the checkpoint's matrices, or None if they are plain. Raises if there is no such reader."""
    settings = quantization_settings(config)
    method = method_of(settings)
    if method is None:
        return None
    if method not in _SCHEMES:
        raise UnsupportedError(
            f"checkpoints quantized with `{method}` cannot be read: load one in {', '.join(sorted(_SCHEMES))}, "
            'or the original one with quantize="int8", "fp8" or "int4"'
        )
    return _SCHEMES[method](settings)


def check_method(config: Any, quantize: str | None) -> None:
    """Raises if `quantize` names a checkpoint's method, as text-generation-inference has it, and this is another."""
    method = method_of(quantization_settings(config))
    accepted = _MARLIN_METHODS if quantize == "marlin" else (quantize,)
    if quantize not in CHECKPOINT_METHODS or method in accepted:
        return
    if method:
        found = f"is quantized with `{method}`: leave it out, since the config tells the method"
    else:
        found = "is not quantized: load one that is, or round this one at load with int4, int8 or fp8"
    raise InvalidInputError(f"quantize (--quantize, QUANTIZE) is {quantize}, but the checkpoint {found}")
