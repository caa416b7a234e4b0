"""Runs the passes, and cuts one device's graph into what is computed at load, the layers and the head."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from math import prod

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.graph import build as b
from optimum_tpu.graph import costs
from optimum_tpu.graph.adapters import AdapterSlots
from optimum_tpu.graph.check import checked
from optimum_tpu.graph.formats import Stored
from optimum_tpu.graph.ir import Graph, Node, closed, sources
from optimum_tpu.graph.layers import KernelLayer, kernel_layers, untuned
from optimum_tpu.graph.ops import PRODUCTS, Op
from optimum_tpu.graph.passes.adapters import adapt, expand_low_rank
from optimum_tpu.graph.passes.alignment import align
from optimum_tpu.graph.passes.folded_heads import unfold_heads
from optimum_tpu.graph.passes.fusion import fuse, narrow_sums
from optimum_tpu.graph.passes.latents import cache_latents
from optimum_tpu.graph.passes.narrow_cache import ScalesOf, scale_cache
from optimum_tpu.graph.passes.packing import pack
from optimum_tpu.graph.passes.quantize import quantize
from optimum_tpu.graph.passes.sharding import shard


@dataclass(frozen=True)
class Parts:
    layers: Graph  # tokens and positions `[T]`, and weights, to hidden states `[T, H]` and then any taps
    head: Graph  # hidden states, and weights, to this device's logits
    weights: dict[str, Node]  # how each array that is placed on the devices follows from the checkpoint's tensors
    vocab_size: int

    @classmethod
    def of(
        cls,
        captured: Graph,
        devices: int,
        stored: Mapping[str, Stored] | None = None,
        rounding: str | None = None,
        aligned: bool = False,
        latents: bool = True,
        cache_scales: ScalesOf | None = None,
        adapters: AdapterSlots | None = None,
    ) -> "Parts":
        """Runs the passes. Without `latents`, a latent's keys and values are cached, for a benchmark to compare."""
        graph = checked(captured, "capture")
        if adapters:  # first, so that a latent whose projection is a target is not absorbed
            graph = checked(adapt(graph, adapters), "adapting")
        if latents:
            graph = checked(cache_latents(graph, devices), "finding latents")
        if cache_scales:
            graph = checked(scale_cache(graph, cache_scales), "scaling the cache")
        if stored or rounding:
            graph = checked(quantize(graph, stored or {}, rounding), "quantizing")
        graph = checked(shard(unfold_heads(graph), devices), "sharding")
        if stored or rounding:
            graph = checked(pack(graph, aligned), "packing")
        graph = checked(narrow_sums(fuse(graph)), "fusion")
        if adapters:
            graph = checked(expand_low_rank(graph), "expanding adapters")
        if aligned:
            graph = checked(align(graph), "alignment")
        graph, weights = _fold_weights(graph)
        layers, head = _cut_off_head(graph)
        logits, *_ = captured.outputs
        return cls(checked(layers, "folding"), checked(head, "folding"), weights, logits.shape[1])

    def layers_for(self, plain: "Parts") -> Graph:
        """Returns the layers of a variant, as they run on the arrays and the kernels of the plain model."""
        names = _matching_names(self.weights, plain.weights)
        if None in names.values() or self.head.inputs[0].type != plain.head.inputs[0].type:
            raise UnsupportedError("it would need its weights laid out in another way")

        plain_inputs = {x.name: x for x in (*plain.head.inputs, *plain.layers.inputs)}
        inputs = [plain_inputs[shared] if (shared := names.get(x.name)) else x for x in self.layers.inputs]
        layers = Graph(tuple(dict.fromkeys(inputs)), self.layers.applied(*inputs)).deduplicated()
        return untuned(layers, set(kernel_layers(layers)).difference(plain.kernel_layers))

    @property
    def kernel_layers(self) -> list[KernelLayer]:
        """Each distinct layer that a tuned kernel might serve."""
        return list(dict.fromkeys(kernel_layers(self.layers) + kernel_layers(self.head)))

    def untuned(self, layers: Collection[KernelLayer]) -> "Parts":
        """Returns the parts with these layers held to the portable path."""
        return replace(self, layers=untuned(self.layers, layers), head=untuned(self.head, layers))

    @property
    def vocab_width(self) -> int:
        """The number of logits that each device computes for a token, padding included."""
        (logits,) = self.head.outputs
        return logits.shape[1]

    @property
    def weight_bytes(self) -> int:
        """The size of the weights on each device."""
        return sum(node.nbytes for node in self.weights.values())

    def step_bytes(self, tokens: int) -> float:
        """Returns the size of the matrices that a step reads on each device, if tokens are routed at random."""
        return costs.read_bytes((self.layers, self.head), tokens)

    @property
    def token_flops(self) -> float:
        """The arithmetic on each device for a token of a prompt, attention aside."""
        return costs.token_flops(self.layers)

    @property
    def tensors(self) -> dict[str, Node]:
        """The tensors that the checkpoint must supply, a quantized one as its values. A vision tower's are not."""
        leaves = (node for node in sources(*self.weights.values()) if node.op is Op.WEIGHT)
        return {node.name: node for node in leaves if node.settings.part in (None, "values")}

    @property
    def parameter_count(self) -> int:
        return sum(prod(node.shape) for node in self.tensors.values() if node.settings.trained)


def _matching_names(ours: dict[str, Node], theirs: dict[str, Node]) -> dict[str, str | None]:
    """Maps the name of each of our arrays to that of theirs which is made in the same way, or to None."""
    merged = Graph((), (*theirs.values(), *ours.values())).deduplicated().outputs
    their_names = dict(zip(merged, theirs))
    return {name: their_names.get(node) for name, node in zip(ours, merged[len(theirs) :])}


def _fold_weights(graph: Graph) -> tuple[Graph, dict[str, Node]]:
    """Makes an input of whatever follows from the checkpoint alone, which is then cut, fused and rounded at load."""
    loaded: set[Node] = set()
    for node in graph.body:
        if not node.dynamic and (node.op in (Op.WEIGHT, Op.TABLE) or not loaded.isdisjoint(node.inputs)):
            loaded.add(node)
    used = dict.fromkeys(x for node in graph.body if node.dynamic for x in node.inputs if x in loaded)
    weights = {f"weight{index}": node for index, node in enumerate(used)}
    inputs = [b.placeholder(name, node.shape, node.dtype, node.per_device) for name, node in weights.items()]
    outputs = Graph((*graph.inputs, *used), graph.outputs).applied(*graph.inputs, *inputs)
    return Graph(graph.inputs, outputs), weights


def _cut_off_head(graph: Graph) -> tuple[Graph, Graph]:
    """Returns the layers and the head, so that the head can run on only the tokens whose logits are wanted."""
    logits, *taps = graph.outputs
    cut = _head_input(logits)
    hidden = b.placeholder("hidden", (1, prod(cut.shape)), cut.dtype, cut.per_device, token_dim=0)
    (logits,) = Graph((cut,), (logits,)).applied(b.reshape(hidden, cut.shape, cut.token_dim))
    return closed(b.reshape(cut, hidden.shape, 0), *taps, first=graph.inputs), closed(logits, first=(hidden,))


def _head_input(logits: Node) -> Node:
    """Returns the input of the last product, if the logits depend on the tokens through it alone."""
    node = logits
    while node.op is not Op.MIX and len(varying := {x for x in node.inputs if x.token_dim is not None}) == 1:
        if node.op in PRODUCTS:
            return varying.pop()
        node = varying.pop()
    return logits
