"""What a sharding plan is made of: for each node, the ways in which a device computes parts of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.splits import Part
from optimum_tpu.graph.tensors import TensorType


class Unused:
    """Stands for an input of which a recipe needs nothing."""


@dataclass(frozen=True)
class Recipe:
    """How a device computes one part of a node, from these parts of its inputs."""

    gives: Part
    needs: Sequence[Part | Unused]
    build: Callable[..., Node]  # takes the parts that are used

    def used(self, node: Node) -> list[tuple[Node, Part]]:
        """Lists the node's inputs that `build` takes, each with its part."""
        needs = zip(node.inputs, self.needs, strict=True)
        return [(x, part) for x, part in needs if not isinstance(part, Unused)]


def type_of_part(node: Node, part: Part) -> TensorType:
    return node.type.resized(part.dim, part.size) if part else node.type
