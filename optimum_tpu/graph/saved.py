"""Keeps traced graphs on disk as JSON, since tracing a large model takes longer than loading it."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import transformers

from optimum_tpu import disk_cache
from optimum_tpu.graph.ir import Graph, Node, dtype_name


def dumps(graph: Graph) -> str:
    number = {node: i for i, node in enumerate(graph.nodes)}
    nodes = [
        [node.op, [number[x] for x in node.inputs], node.shape, dtype_name(node.dtype), node.token_dim, node.attrs]
        for node in graph.nodes
    ]
    return json.dumps({"nodes": nodes, "inputs": len(graph.inputs), "outputs": [number[x] for x in graph.outputs]})


def loads(text: str | bytes) -> Graph:
    saved = json.loads(text)
    nodes: list[Node] = []
    for op, inputs, shape, dtype, token_dim, attrs in saved["nodes"]:
        attrs = {name: tuple(value) if isinstance(value, list) else value for name, value in attrs.items()}
        nodes.append(Node(op, tuple(nodes[i] for i in inputs), tuple(shape), getattr(torch, dtype), token_dim, attrs))
    return Graph(tuple(nodes[: saved["inputs"]]), tuple(nodes[i] for i in saved["outputs"]))


@cache
def _tracer_version() -> str:
    return f"{torch.__version__} {transformers.__version__} {disk_cache.source_digest(Path(__file__).parent)}"


def remembered(key: str, trace: Callable[[], Graph]) -> Graph:
    """`key` holds all that the graph depends on, apart from this package and the libraries' versions."""
    if (folder := disk_cache.folder("graphs")) is None:
        return trace()
    path = folder / disk_cache.digest(f"{_tracer_version()} {key}".encode())
    if (text := disk_cache.read(path)) is not None:
        return loads(text)
    graph = trace()
    disk_cache.write(path, dumps(graph).encode())
    return graph
