"""Unpacks the numbers that checkpoints save several to a byte or to a 32-bit word."""

import torch
from torch import Tensor


def nibbles(packed: Tensor) -> Tensor:
    """Returns the 4-bit codes of `[..., words]` along the last dimension, lowest bits first: 0 to 15, in int8."""
    octets = packed.contiguous().view(torch.uint8)
    codes = torch.empty(*octets.shape, 2, dtype=torch.uint8)
    torch.bitwise_and(octets, 0xF, out=codes[..., 0])
    torch.bitwise_right_shift(octets, 4, out=codes[..., 1])
    return codes.flatten(-2).view(torch.int8)


def integers(words: Tensor, bits: int) -> Tensor:
    """Returns the fields of `[..., words]`, lowest first, as signed int8: each was saved plus half of its range."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return nibbles(octets).sub_(8) if bits == 4 else octets.bitwise_xor_(0x80).view(torch.int8)
