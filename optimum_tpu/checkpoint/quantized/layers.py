"""Finds the tensors of each quantized layer by their names, and refuses those that no reader applies."""

import re
from collections.abc import Collection, Set

from optimum_tpu.checkpoint.quantized.scheme import Layer
from optimum_tpu.errors import CheckpointError, UnsupportedError

# What a layer may hold that has no bearing on its matrix: biases, and statistics for rounding activations or the cache.
_UNRELATED = re.compile(r"\w*bias|.*amax|(input|output|q|k|v|kv)_(scale|global_scale|zero_point)")


def refusal(method: str, variant: str, readable: str = "") -> UnsupportedError:
    """Returns the error for a variant of a method that is otherwise read."""
    others = f" (only {readable} can)" if readable else ""
    return UnsupportedError(
        f"{method} checkpoints with {variant} cannot be read{others}: load the original, with `quantize` to round it"
    )


def pattern(text: str) -> re.Pattern[str]:
    """Compiles a regular expression with which a config selects layers."""
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"`{text}` in the quantization_config is no regular expression: {error}") from error


def names_of(layer: Layer) -> list[str]:
    """Returns the names by which a config may leave a layer out. A head is `lm_head`, whatever it was saved as."""
    return [layer.name, "lm_head"] if layer.is_head else [layer.name]


def group_width(method: str, size: object) -> int | None:
    """Returns the inputs that share a scale by a config's `group_size`, or None for all of them."""
    if not isinstance(size, int) or (size < 1 and size != -1):
        raise refusal(method, f"a `group_size` of {size}")
    return None if size == -1 else size


def find_layers(
    method: str, names: Set[str], marks: Collection[str], others: Collection[str] = ()
) -> dict[str, list[str]]:
    """Maps the plain weight's name to the matrix's tensors, for each layer that has one of the attributes `marks`.

    Raises if such a layer holds a tensor that is neither among `marks` nor `others`, and might change its result.
    """
    layers = {layer for layer, _, attribute in (name.rpartition(".") for name in names) if attribute in marks}
    found: dict[str, list[str]] = {f"{layer}.weight": [] for layer in layers}
    for name in sorted(names):
        layer = name
        while layer and layer not in layers:
            layer = layer.rpartition(".")[0]
        if not layer:
            continue
        attribute = name.removeprefix(f"{layer}.")
        if attribute in marks or attribute in others:
            found[f"{layer}.weight"].append(name)
        elif not _UNRELATED.fullmatch(attribute):
            raise refusal(method, f"a tensor such as {name}")
    return found
