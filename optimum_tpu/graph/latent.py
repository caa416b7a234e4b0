"""Attention whose keys and values are projected from one small vector for each token, which is all that it caches."""

from dataclasses import dataclass, fields, replace
from math import inf

from optimum_tpu.graph.mixing import Attention, LayerShare
from optimum_tpu.graph.splits import Split

_MOST_EXPANDED_BYTES = 2**31  # for 16 of DeepSeek's heads at its full length. Fewer at a time leave a GPU idle.


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Multi-head latent attention. The inherited sizes are the model's own, which are those of `expanded`.

    It takes q `[T, heads, key_size]`, k `[T, 1, latent_size + shared_size]`, key_up `[heads, own_size, latent_size]`,
    value_up `[heads, value_size, latent_size]`, and attention's optional inputs. A head's key is `key_up @ latent`
    followed by the shared part, and its value is `value_up @ latent`.
    """

    latent_size: int
    shared_size: int  # the end of a key, which is the same in all heads

    stored_inputs = ("k",)

    @classmethod
    def of(cls, layer: Attention, latent_size: int, shared_size: int) -> "LatentAttention":
        return cls(**_settings(layer), latent_size=latent_size, shared_size=shared_size)

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("q", "k", "key_up", "value_up", *self.optional_inputs)

    @property
    def optional_inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.expanded.input_names if name not in ("q", "k", "v"))

    @property
    def own_size(self) -> int:
        """The length of a key's start, which each head projects from the latent."""
        return self.key_size - self.shared_size

    @property
    def expanded(self) -> Attention:
        """The form in which each head has its keys and values. They last for one step, and so are not rounded."""
        return replace(Attention(**_settings(self)), cache_dtype=None)

    @property
    def absorbed(self) -> Attention:
        """The form in which all heads attend to the latents. The projections apply to q and to the result instead."""
        return replace(
            Attention(**_settings(self)),
            kv_heads=1,
            key_size=self.latent_size + self.shared_size,
            value_size=self.latent_size,
            values_in_keys=True,
        )

    @property
    def break_even(self) -> float:
        """The number of tokens in a chunk above which the expanded form is less arithmetic. It may be infinite.

        A key is expanded once, and then costs each of the chunk's tokens less. That is lost on a layer that selects.
        """
        projected = self.own_size + self.value_size
        saved = 2 * self.latent_size - projected
        return self.latent_size * projected / saved if saved > 0 and not self.selected else inf

    def scratch_bytes(self, step_tokens: int, longest: int) -> int:
        absorbed = self.absorbed
        queries_and_results = step_tokens * self.heads * (absorbed.key_size + absorbed.value_size) * self.dtype.itemsize
        return 2 * queries_and_results + self.expanded_bytes(step_tokens, longest)  # each in two layouts

    def expanded_bytes(self, step_tokens: int, longest: int) -> int:
        """Returns the room for expanded keys and values. Where it does not hold all heads, they take turns."""
        if step_tokens <= self.break_even:
            return 0
        token_bytes = self.heads * (self.key_size + self.value_size) * self.dtype.itemsize
        return min(_MOST_EXPANDED_BYTES, self.expanded_tokens(step_tokens, longest) * token_bytes)

    @staticmethod
    def expanded_tokens(step_tokens: int, longest: int) -> int:
        """Returns how many keys a step may expand: the longest sequence's, and several prompts' in whole pages."""
        return longest + 2 * step_tokens

    def share(self, devices: int) -> LayerShare:
        """Gives each device its own heads, and the whole latent."""
        share = self.expanded.share(devices)
        assert isinstance(share.layer, Attention) and share.result
        per_head = Split(0, share.result.table)
        parts = dict(zip(share.layer.input_names, share.inputs)) | {"k": None, "key_up": per_head, "value_up": per_head}
        local = replace(self, heads=share.layer.heads, kv_heads=share.layer.heads)
        return LayerShare(local, tuple(parts[name] for name in self.input_names), share.result)

    @property
    def _cached_text(self) -> str:
        return f"{self.latent_size} + {self.shared_size}"

    def __str__(self) -> str:
        return f"latent {super().__str__()}"


def _settings(layer: Attention) -> dict:
    return {field.name: getattr(layer, field.name) for field in fields(Attention)}
