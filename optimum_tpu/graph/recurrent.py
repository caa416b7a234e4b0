"""The mixing layers that keep one state for a sequence of any length."""

from dataclasses import dataclass, replace

import torch

from optimum_tpu.graph import splits
from optimum_tpu.graph.mixing import LayerShare, MixingLayer
from optimum_tpu.graph.splits import Split
from optimum_tpu.graph.tensors import dtype_name


@dataclass(frozen=True)
class History(MixingLayer):
    """Gives each token its own row of x `[T, channels]` and the rows before it, as `[T, size, channels]`.

    The oldest row comes first, and those before a sequence's start are zeros. A short convolution is then ordinary
    arithmetic. Channels never meet, so each device keeps whichever its other layers need.
    """

    channels: int
    size: int
    dilation: int  # the distance between two rows, in tokens
    dtype: torch.dtype

    input_names = ("x",)

    @property
    def reach(self) -> int:
        """How many tokens back the oldest row lies."""
        return (self.size - 1) * self.dilation


@dataclass(frozen=True)
class Recurrence(MixingLayer):
    """Linear attention: each head keeps a matrix S `[key_size, value_size]`, and does this for each token.

        S = exp(log_decay) * S
        u = beta * (v - k @ S) under the delta rule, and else v
        S = S + outer(k, u)
        y = q @ S

    It takes q and k `[T, key_heads, key_size]`, v `[T, heads, value_size]`, log_decay `[T, heads, decay_size]` and
    beta `[T, heads, 1]`, all in float32. That covers the gated delta rule, Kimi's KDA and Mamba 2.
    """

    heads: int
    key_heads: int  # each serves a run of the heads
    key_size: int
    value_size: int
    decay_size: int  # 1, or `key_size` where each row of S decays at its own rate
    delta_rule: bool
    dtype: torch.dtype  # of the model, which says how exact the products must be

    @property
    def input_names(self) -> tuple[str, ...]:
        names = ("q", "k", "v", "log_decay")
        return (*names, "beta") if self.delta_rule else names

    def share(self, devices: int) -> LayerShare:
        """Gives each device its own heads."""
        values, keys = (Split.of(1, indices) for indices in splits.heads(self.heads, self.key_heads, devices))
        parts = tuple(keys if name in ("q", "k") else values for name in self.input_names)
        return LayerShare(replace(self, heads=values.size, key_heads=keys.size), parts, values)

    def __str__(self) -> str:
        kind = "delta rule" if self.delta_rule else "recurrence"
        return f"{kind} ({self.heads} heads of {self.key_size} × {self.value_size}, {dtype_name(self.dtype)})"


@dataclass(frozen=True)
class SelectiveScan(MixingLayer):
    """Mamba 1: a matrix S `[key_size, channels]`, in which every entry decays at a rate of its own.

        S = exp(step * rate) * S + outer(k, step * v)
        y = q @ S

    It takes q and k `[T, key_size]`, v and step `[T, channels]` and rate `[key_size, channels]`, all in float32.
    """

    channels: int
    key_size: int

    input_names = ("q", "k", "v", "step", "rate")

    def share(self, devices: int) -> LayerShare:
        """Gives each device its own channels."""
        channels = Split.of(1, splits.evenly(self.channels, devices))
        return LayerShare(replace(self, channels=channels.size), (None, None, channels, channels, channels), channels)
