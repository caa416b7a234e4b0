"""Puts the model's weights on the devices, one after another, so that the host never holds more than a few."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import PartName, Stored
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph, Node, sources
from optimum_tpu.graph.ops import Op
from optimum_tpu.loading.noise import noise
from optimum_tpu.progress import progress_bar
from optimum_tpu.runtimes.protocol import Array, Program, Runtime

Read = Callable[[str, PartName | None], Tensor]  # gives one of the module's tensors, or a part of a quantized one


@dataclass(frozen=True)
class RandomMatrices:
    """Asks for every matrix to be drawn on the devices. The values do not depend on how many there are."""

    deviation: float
    seed: int
    stored: Mapping[str, Stored] = field(default_factory=dict)  # those that are drawn quantized
    programs: dict[tuple, Program] = field(default_factory=dict)


def place_weights(
    weights: Mapping[str, Node], runtime: Runtime, read: Read, random: RandomMatrices | None = None
) -> dict[str, Array]:
    placed = {}
    total = sum(node.nbytes for node in weights.values())
    with progress_bar("Loading weights", total, unit="B", unit_scale=True) as bar:
        for name, node in weights.items():
            if random and any(map(_is_matrix, sources(node))):
                placed[name] = _draw(node, runtime, read, random)
            else:
                placed[name] = place_weight(node, runtime, read)
            bar.update(node.nbytes)
    return placed


def _is_matrix(node: Node) -> bool:
    return node.op is Op.WEIGHT and node.settings.trained and (node.ndim >= 2 or bool(node.settings.part))


def place_weight(weight: Node, runtime: Runtime, read: Read) -> Array:
    """Computes a weight on the host. What all devices need is computed once, and then each device's own part."""

    def value(device: int, node: Node, *inputs: Tensor) -> Tensor:
        match node.op, inputs:
            case Op.WEIGHT, ():
                return read(node.name, node.settings.part).to(node.dtype)
            case Op.TABLE, ():
                return torch.from_numpy(node.settings.values[device])
            case Op.TAKE, (x, index) if index.ndim == 1 and bool((index.diff() == 1).all()):
                return x.narrow(node.dim, int(index[0]), len(index))  # files are mapped, so only this part is read
        return evaluate(node, *inputs)

    if own := [node for node in sources(weight) if node.per_device]:
        shared = tuple(dict.fromkeys(x for node in own for x in node.inputs if not x.per_device))
    else:
        shared = (weight,)
    shared_values = Graph((), shared).run(partial(value, 0), ())
    rest = Graph(shared, (weight,))
    return runtime.place(weight, lambda device: rest.run(partial(value, device), shared_values)[0])


def _draw(weight: Node, runtime: Runtime, read: Read, random: RandomMatrices) -> Array:
    """Computes a weight on the devices, with noise in place of the checkpoint's matrices."""
    leaves = tuple(node for node in sources(weight) if node.op in (Op.WEIGHT, Op.TABLE))
    recipe = Graph(leaves, (weight,))
    inputs = [_input_for(leaf) for leaf in leaves]
    formats = {x: random.stored[x.name].format for x in leaves if _is_matrix(x) and x.settings.part}
    structure = (_structure(recipe), *((x.settings.part, format) for x, format in formats.items()))
    if structure not in random.programs:
        values = [
            noise(x, given, random.deviation, formats.get(x)) if _is_matrix(x) else given
            for x, given in zip(leaves, inputs)
        ]
        random.programs[structure] = runtime.compile(Graph(tuple(inputs), recipe.applied(*values)))

    def argument(leaf: Node, blank: Node) -> Array:
        if not _is_matrix(leaf):
            return place_weight(leaf, runtime, read)
        seed = torch.tensor([zlib.crc32(leaf.name.encode(), random.seed)]).int()
        return runtime.place(blank, lambda _: seed)  # after an `upload`, weights would fill the gaps kept for uploads

    (array,) = random.programs[structure](*map(argument, leaves, inputs))
    return array


def _input_for(leaf: Node) -> Node:
    """Returns what a program that draws takes in place of a leaf: a seed for a matrix, and any other as it is."""
    if _is_matrix(leaf):
        return b.placeholder("seed", (1,), torch.int32)
    return b.placeholder("", leaf.shape, leaf.dtype, leaf.per_device)


def _structure(recipe: Graph) -> tuple:
    """Describes a recipe without the names and values of its leaves, so that layers of one kind share a program."""
    number = {node: i for i, node in enumerate(recipe.nodes)}
    leaves = [(x.op, x.type) for x in recipe.inputs]
    body = [(x.op, x.type, x.settings, *map(number.get, x.inputs)) for x in recipe.body]
    return (*leaves, *body)
