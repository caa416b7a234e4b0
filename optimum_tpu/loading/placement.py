"""Puts the model's parameters on the devices, one after another, so that the host never holds more than a few."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import prod

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from optimum_tpu.executor import sampling
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.runtimes.protocol import Array, Program, Runtime

Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class RandomMatrices:
    """Asks for every matrix to be drawn on the devices. The values do not depend on how many there are."""

    deviation: float
    seed: int
    programs: dict[tuple, Program] = field(default_factory=dict)


def place_parameters(
    parameters: Mapping[str, Node], runtime: Runtime, read: Read, random: RandomMatrices | None = None
) -> dict[str, Array]:
    placed = {}
    total, hidden = sum(node.nbytes() for node in parameters.values()), None if is_progress_bar_enabled() else True
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        for name, node in parameters.items():
            if random and any(_is_matrix(x) for x in Graph((), (node,)).nodes):
                placed[name] = _draw(node, runtime, read, random)
            else:
                placed[name] = _compute(node, runtime, read)
            bar.update(node.nbytes())
    return placed


def _is_matrix(node: Node) -> bool:
    return node.op == "weight" and node.attrs.get("trained", False) and node.ndim >= 2


def _compute(parameter: Node, runtime: Runtime, read: Read) -> Array:
    """What all devices need is computed once, on the host. Files are mapped, so only the parts in use are read."""

    def value(device: int, node: Node, *inputs: Tensor) -> Tensor:
        if node.op == "weight":
            return read(node.attrs["name"]).to(node.dtype)
        if node.op == "table":
            return torch.from_numpy(node.attrs["table"].values[device])
        if node.op == "take" and inputs[1].ndim == 1 and bool((inputs[1].diff() == 1).all()):
            return inputs[0].narrow(node.attrs["dim"], int(inputs[1][0]), len(inputs[1]))
        return evaluate(node, *inputs)

    own = [node for node in Graph((), (parameter,)).nodes if node.per_device]
    shared = tuple(dict.fromkeys(x for node in own for x in node.inputs if not x.per_device)) if own else (parameter,)
    values, rest = Graph((), shared).run(partial(value, 0), ()), Graph(shared, (parameter,))
    return runtime.place(parameter, lambda device: rest.run(partial(value, device), values)[0])


def _draw(parameter: Node, runtime: Runtime, read: Read, random: RandomMatrices) -> Array:
    leaves = tuple(node for node in Graph((), (parameter,)).nodes if node.op in ("weight", "table"))
    recipe = Graph(leaves, (parameter,))
    number = {node: i for i, node in enumerate(recipe.nodes)}
    structure = tuple(
        (x.op, x.shape, x.dtype, x in leaves or (*map(number.get, x.inputs), *x.attrs.items())) for x in recipe.nodes
    )
    inputs = [
        b.placeholder("seed", (1,), torch.int32) if _is_matrix(x) else b.placeholder("", x.shape, x.dtype, x.per_device)
        for x in leaves
    ]
    if structure not in random.programs:  # layers of one kind share a program
        drawn = (_noise(x, seed, random.deviation) if _is_matrix(x) else seed for x, seed in zip(leaves, inputs))
        random.programs[structure] = runtime.compile(Graph(tuple(inputs), recipe.applied(*drawn)))

    def argument(leaf: Node, blank: Node) -> Array:
        if not _is_matrix(leaf):
            return _compute(leaf, runtime, read)
        seed = torch.tensor([zlib.crc32(leaf.attrs["name"].encode(), random.seed)]).int()
        return runtime.place(blank, lambda _: seed)  # after an `upload`, weights would fill the gaps kept for uploads

    return random.programs[structure](*map(argument, leaves, inputs))[0]


def _noise(matrix: Node, seed: Node, deviation: float) -> Node:
    """Uniform, which is cheaper than normal and serves as well."""

    def draw(seed: Tensor) -> Tensor:
        rows, columns = (torch.arange(n, dtype=torch.int32) for n in (prod(matrix.shape[:-1]), matrix.shape[-1]))
        bits = sampling.hash32(sampling.hash32(rows ^ seed)[:, None] + sampling.hash32(columns + seed))
        return ((sampling.uniform(bits) - 0.5) * (deviation * 12**0.5)).to(matrix.dtype).view(matrix.shape)

    return trace(draw, [seed]).outputs[0]
