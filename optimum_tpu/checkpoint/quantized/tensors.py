"""What readers do with saved tensors: check them, and make parts of their scales."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.quantized.matrix import Parts, scales_as_floats
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.formats import Element, Format
from optimum_tpu.graph.tensors import TensorType, dtype_name

Block = tuple[int, int]  # the outputs and the inputs that share a scale


def checked(
    files: Tensors, name: str, *shapes: Sequence[int | None], dtypes: Collection[torch.dtype] = ()
) -> TensorType:
    """Returns the type of a tensor that must be there, in one of any shapes and types given. A size of None is free."""
    if name not in files:
        raise CheckpointError(f"the checkpoint lacks {name}, which is part of a quantized matrix")
    found = files.type(name)
    if dtypes and found.dtype not in dtypes:
        wanted = " or ".join(map(dtype_name, dtypes))
        raise CheckpointError(f"the checkpoint's {name} is {dtype_name(found.dtype)}, but its format needs {wanted}")
    if shapes and not any(_matches(found.shape, shape) for shape in shapes):
        wanted = " or ".join(str(list(shape)).replace("None", "any") for shape in shapes)
        raise CheckpointError(f"the checkpoint's {name} is {list(found.shape)}, but its format needs {wanted}")
    return found


def _matches(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(wanted in (size, None) for size, wanted in zip(shape, pattern))


def find_block(files: Tensors, name: str, shape: Sequence[int], stated: Sequence[int] | None = None) -> Block:
    """Returns the block for which the tensor `name` has scales, in a matrix `[..., outputs, inputs]`.

    That is the whole matrix, a row, a column, or the block that the config states. The size is never inferred from the
    shapes, since the last block may be partial.
    """
    *stack, outputs, inputs = shape
    saved = checked(files, name).shape
    if all(size == 1 for size in saved):
        return outputs, inputs
    grid = (*saved, *[1] * (len(shape) - len(saved)))
    blocks = [(outputs, inputs), (1, inputs), (outputs, 1)]
    for height, width in [stated, *blocks] if stated else blocks:
        if grid == (*stack, ceil_div(outputs, height), ceil_div(inputs, width)):
            return height, width
    others = f"blocks of {list(stated)}" if stated else "blocks (the config states no size)"
    raise CheckpointError(
        f"the checkpoint's {name} is {list(saved)}, but for a matrix of {list(shape)} those scales "
        f"are neither for the tensor, nor for its channels, nor for {others}"
    )


def block_format(
    element: Element, width: int, inputs: int, scale_dtype: torch.dtype, rounds_activations: bool = False
) -> Format:
    """Returns the format of values without zero points, of which `width` inputs share a scale."""
    if width >= inputs and element.bits == 8:
        return Format.by_row(element, rounds_activations)
    return Format(element, min(width, inputs), scale_dtype, rounds_activations=rounds_activations)


def block_scales(format: Format, shape: Sequence[int], block: Block, read: Callable[[], Tensor]) -> Parts:
    """Returns the part that a grid of scales gives to a matrix in a `block_format`."""

    def for_each_row() -> Tensor:
        grid = read()
        grid = grid.reshape(*grid.shape, *[1] * (len(shape) - grid.ndim))
        if grid.dtype != format.scale_dtype or not format.group:
            grid = scales_as_floats(grid)
        if grid.shape[-2] in (1, shape[-2]):
            return grid
        return grid.index_select(-2, torch.arange(shape[-2]) // block[0])

    return {"scales" if format.group else "row_scales": for_each_row}
