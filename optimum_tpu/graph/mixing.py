"""The layers in which tokens meet. Each is the settings of an `Op.MIX` node, and a `Mixer` computes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from optimum_tpu.graph import splits
from optimum_tpu.graph.retention import AllTokens, Paged, Window
from optimum_tpu.graph.splits import Part, Split
from optimum_tpu.graph.tensors import dtype_name


class LayerShare(NamedTuple):
    """What each device computes of a layer, and from which parts of its inputs."""

    layer: "MixingLayer"
    inputs: tuple[Part, ...]
    result: Part


@dataclass(frozen=True, kw_only=True)
class MixingLayer(ABC):
    """A layer that keeps a state between steps. Its result, and each input that varies, has the tokens first."""

    tuned: bool = True  # whether a tuned kernel may serve it
    writes: bool = True  # False if an earlier layer keeps the same state, and has already written this step's

    # The inputs that alone determine the state, if there are such. Layers that agree in them share one state.
    stored_inputs: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def input_names(self) -> tuple[str, ...]: ...

    def share(self, devices: int) -> LayerShare:
        """Divides the layer among devices. By default each computes the whole."""
        return LayerShare(self, (None,) * len(self.input_names), None)

    def scratch_bytes(self, step_tokens: int, longest: int) -> int:
        """Returns the size of a step's temporaries, if they are far larger than the layer's inputs."""
        return 0

    def cached_in(self, dtype: torch.dtype) -> "MixingLayer":
        """Returns the layer with its keys and values cached in 8 bits. Any other state keeps its type."""
        return self


@dataclass(frozen=True)
class Attention(MixingLayer):
    """Causal attention.

    It takes q `[T, heads, key_size]`, k `[T, kv_heads, key_size]`, v `[T, kv_heads, value_size]`, sinks and
    slopes `[heads]`, and indices `[T, selected]`.
    """

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    scale: float
    softcap: float | None = None
    window: int | None = None  # a token sees this many tokens, itself included
    chunk: int | None = None  # or only the tokens in its own chunk of this size
    sinks: bool = False
    alibi: bool = False  # a score falls by its head's slope for each token between the query and the key
    selected: int | None = None  # a token sees only this many, at the positions in its indices. -1 stands for none.
    values_in_keys: bool = False  # each value is the start of its key, so only the keys are stored
    cache_dtype: torch.dtype | None = None  # of 8 bits, to which keys and values are rounded
    reads: bool = True  # False only fills the cache, and gives zeros

    stored_inputs: ClassVar[tuple[str, ...]] = ("k", "v")

    @property
    def input_names(self) -> tuple[str, ...]:
        optional = {"sinks": self.sinks, "slopes": self.alibi, "indices": self.selected}
        return ("q", "k", "v", *(name for name, is_taken in optional.items() if is_taken))

    @property
    def queries_per_kv(self) -> int:
        """The number of query heads that one key-value head serves."""
        return self.heads // self.kv_heads

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type to which keys and values are rounded when they are cached."""
        return self.cache_dtype or self.dtype

    @property
    def retention(self) -> Paged:
        if self.window:
            return Window(self.window)
        return Window(self.chunk, slides=False) if self.chunk else AllTokens()

    def share(self, devices: int) -> LayerShare:
        """Gives each device its own heads."""
        query_heads, kv_heads = splits.heads(self.heads, self.kv_heads, devices)
        queries = Split.of(1, query_heads)
        keys = Split.of(1, kv_heads)
        per_head = Split.of(0, query_heads)
        parts = {"q": queries, "k": keys, "v": keys, "sinks": per_head, "slopes": per_head, "indices": None}
        local = replace(self, heads=queries.size, kv_heads=keys.size)
        return LayerShare(local, tuple(parts[name] for name in self.input_names), queries)

    def cached_in(self, dtype: torch.dtype) -> "Attention":
        return replace(self, cache_dtype=dtype)

    @property
    def _cached_text(self) -> str:
        return str(self.kv_heads)

    def __str__(self) -> str:
        traits = [f"{self.heads} heads of {self.key_size}", f"{self._cached_text} cached", dtype_name(self.dtype)]
        traits += [f"{name} {value}" for name in ("window", "chunk", "softcap") if (value := getattr(self, name))]
        if self.sinks:
            traits.append("sinks")
        if self.cache_dtype:
            traits.append(f"a cache in {dtype_name(self.cache_dtype)}")
        return f"attention ({', '.join(traits)})"
