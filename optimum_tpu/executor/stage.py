"""One of the programs that a step is made of, before it is compiled."""

from dataclasses import dataclass, replace

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node, closed


@dataclass(frozen=True)
class Stage:
    graph: Graph
    writes: tuple[str, ...]  # a name for each output

    @classmethod
    def of(cls, outputs: dict[str, Node], in_place: dict[Node, Node] | None = None) -> "Stage":
        """Makes a stage from its named outputs, and the new values of the inputs that it updates in place."""
        in_place = in_place or {}
        outputs = outputs | {old.name: new for old, new in in_place.items()}
        # XLA pairs donated inputs with outputs by their order. In any other order, it would copy the caches around.
        donated = tuple(in_place)
        return cls(replace(closed(*outputs.values(), first=donated), donated=donated), tuple(outputs))


def rows_like(name: str, row: Node, rows: int) -> Node:
    """Returns an input with room for this many rows of a node that has one for each token."""
    return b.placeholder(name, row.type.shape_for(rows), row.dtype, row.per_device)
