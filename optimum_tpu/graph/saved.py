"""Keeps traced graphs on disk as JSON, since tracing a large model takes longer than loading it."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from optimum_tpu import disk_cache
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import SIGNATURES, Op
from optimum_tpu.graph.tensors import TensorType, dtype_name


def remembered(key: str, trace: Callable[[], Graph]) -> Graph:
    """Returns the graph that `trace` makes, from the disk if it has been made before.

    `key` holds all that the graph depends on, apart from the code in this folder and the libraries' versions.
    """
    if (folder := disk_cache.folder("graphs")) is None:
        return trace()
    path = folder / disk_cache.digest(f"{_tracer_version()} {key}".encode())
    if (text := disk_cache.read(path)) is not None:
        return loads(text)
    graph = trace()
    disk_cache.write(path, dumps(graph).encode())
    return graph


@cache
def _tracer_version() -> str:
    return f"{torch.__version__} {transformers.__version__} {disk_cache.source_digest(Path(__file__).parent)}"


def dumps(graph: Graph) -> str:
    number = {node: i for i, node in enumerate(graph.nodes)}
    nodes = [
        {
            "op": node.op.value,
            "inputs": [number[x] for x in node.inputs],
            "type": [node.shape, dtype_name(node.dtype), node.token_dim],
            "settings": _dump_settings(node.settings),
        }
        for node in graph.nodes
    ]
    return json.dumps({"nodes": nodes, "inputs": len(graph.inputs), "outputs": [number[x] for x in graph.outputs]})


def loads(text: str | bytes) -> Graph:
    saved = json.loads(text)
    nodes: list[Node] = []
    for node in saved["nodes"]:
        op = Op(node["op"])
        inputs = tuple(nodes[i] for i in node["inputs"])
        shape, dtype, token_dim = node["type"]
        type = TensorType(tuple(shape), getattr(torch, dtype), token_dim)
        nodes.append(Node(op, inputs, type, _load_settings(op, node["settings"])))
    return Graph(tuple(nodes[: saved["inputs"]]), tuple(nodes[i] for i in saved["outputs"]))


def _dump_settings(settings: Any) -> list | None:
    if settings is None:
        return None
    fields = vars(settings).items()
    values = {name: {"dtype": dtype_name(x)} if isinstance(x, torch.dtype) else x for name, x in fields}
    return [type(settings).__name__, values]


def _load_settings(op: Op, saved: list | None) -> Any:
    if saved is None:
        return None
    class_name, values = saved
    settings_class = next(x for x in _with_subclasses(SIGNATURES[op].settings) if x.__name__ == class_name)
    return settings_class(**{name: _load_value(x) for name, x in values.items()})


def _with_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _load_value(value: Any) -> Any:
    if isinstance(value, dict):
        return getattr(torch, value["dtype"])
    return tuple(value) if isinstance(value, list) else value
