"""Shards the nodes from `dispatch` to `combine`. A device holds only its own experts' rows, and partial sums."""

from dataclasses import replace

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.cuts import cut, over_own_inputs
from optimum_tpu.graph.passes.recipes import Recipe, type_of_part
from optimum_tpu.graph.splits import ExpertPlan, Part, Split


def expert_recipes(node: Node, parts: list[Part], devices: int) -> list[Recipe]:
    """Returns the recipes for a node with one of `EXPERTS`, of whose columns `parts` are wanted."""
    planner = _ExpertPlanner(node, devices)
    if node.op is Op.COMBINE:
        return [planner.combine()]
    if node.settings.down:
        return [planner.down_product()]
    if None in parts:
        parts = [None]
    recipe_for = planner.dispatch if node.op is Op.DISPATCH else planner.up_product
    return [recipe_for(part) for part in parts]


class _ExpertPlanner:
    def __init__(self, node: Node, devices: int) -> None:
        self.node = node
        self.devices = devices
        self.plan = ExpertPlan.of(node.settings.count, node.settings.width, devices, node.settings.divisible)

    def dispatch(self, part: Part) -> Recipe:
        return Recipe(part, [_last_of_three(part), None], lambda x, ids: self._local(part, x, ids=ids))

    def up_product(self, part: Part) -> Recipe:
        def build(rows: Node, weight: Node, ids: Node) -> Node:
            return self._local(part, rows, cut(weight, 0, self.plan.experts), ids=ids)

        return Recipe(part, [None, _last_of_three(part), None], build)

    def down_product(self) -> Recipe:
        """Plans partial sums over a device's own hidden units, which `combine` adds up."""

        def build(rows: Node, weight: Node, ids: Node) -> Node:
            rows, weight = over_own_inputs(rows, weight, self.plan.width, self.plan.counted)
            return self._local(None, rows, cut(weight, 0, self.plan.experts), ids=ids)

        return Recipe(None, [Split.of(1, self.plan.width), None, None], build)

    def combine(self) -> Recipe:
        def build(rows: Node, gates: Node, ids: Node) -> Node:
            return b.all_reduce(self._local(None, rows, gates, ids=ids), self.devices)

        return Recipe(None, [None, None, None], build)

    def _local(self, part: Part, *others: Node, ids: Node) -> Node:
        """Returns the node for a device's own experts, which it numbers from 0."""
        node = self.node
        share = ids.shape[1] / node.settings.count
        settings = replace(node.settings, count=self.plan.experts.shape[1], share=share)
        if self.devices > 1:
            ids = b.take(b.table(self.plan.local_ids), 0, ids)
        return Node(node.op, (*others, ids), type_of_part(node, part), settings)


def _last_of_three(columns: Part) -> Part:
    """Returns the part of x `[T, k, F]`, or of a weight `[experts, in, out]`, that gives these columns of the rows."""
    return Split(2, columns.table) if columns else None
