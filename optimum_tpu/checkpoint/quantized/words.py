"""Unpacks the integers that compressed-tensors, GPTQ and AWQ save several to a 32-bit word."""

import torch
from torch import Tensor

from optimum_tpu.checkpoint.quantized.tensors import nibbles


def integers(words: Tensor, bits: int) -> Tensor:
    """Returns the fields of `[..., words]`, lowest first, as signed int8: each was saved plus half of its range."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return nibbles(octets).sub_(8) if bits == 4 else octets.bitwise_xor_(0x80).view(torch.int8)
