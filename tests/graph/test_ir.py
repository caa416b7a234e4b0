"""A node or a graph that makes no sense is refused where it is made, and a sound one survives the disk."""

from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph import saved
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.capture.capture import capture
from optimum_tpu.graph.check import checked
from optimum_tpu.graph.ir import Graph, MalformedGraphError, Node, closed
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.ops import SIGNATURES, Op
from optimum_tpu.graph.passes import parts
from optimum_tpu.graph.settings import Along, Output, Permutation, Slice
from tests.models import small_config

X = b.placeholder("x", (2, 3), torch.float32)
ROW = b.placeholder("row", (4,), torch.float32)
INTEGERS = b.placeholder("integers", (2, 3), torch.int32)


@pytest.fixture(scope="module")
def captured():
    """It has sinks, a window and experts."""
    return capture(skeleton.from_config(small_config("gpt_oss"), torch.bfloat16))


def test_every_operator_has_a_signature():
    assert SIGNATURES.keys() == set(Op)


@pytest.mark.parametrize(
    ("op", "inputs", "settings", "message"),
    [
        ("atention", (X,), None, "not an operator"),
        ("neg", (X,), None, "not an operator"),
        (Op.SUM, (X,), {"dimm": 0}, "takes Along"),
        (Op.SUM, (X,), None, "takes Along"),
        (Op.NEG, (X,), Along(0), "takes NoneType"),
        (Op.ADD, (X,), None, "takes the inputs"),
        (Op.NEG, (X, X), None, "takes the inputs"),
        (Op.MIX, (X, X, X), Attention(1, 1, 3, 3, torch.float32, 1.0, sinks=True), "sinks"),
    ],
)
def test_a_node_must_fit_its_signature(op, inputs, settings, message):
    with pytest.raises(MalformedGraphError, match=message):
        Node(op, inputs, X.type, settings)


def test_inputs_have_names_and_settings_are_frozen():
    node = b.take(X, 0, INTEGERS)
    assert (node.input("x"), node.input("index")) == (X, INTEGERS)
    assert node.replacing(x=ROW).inputs == (ROW, INTEGERS)
    with pytest.raises(FrozenInstanceError):
        node.settings.dim = 1


def several_outputs():
    batch = Batch(*(b.placeholder("", shape, torch.int32) for shape in Batch.shapes(2, 1, 1)))
    result, _ = b.mix_with_state(Attention(1, 1, 3, 3, torch.float32, 1.0), (X, X, X), X.type, (ROW,), batch)
    return result.input("x")


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (Node(Op.ADD, (X, ROW), X.type), "wrong shape"),
        (Node(Op.RESHAPE, (ROW,), X.type), "wrong shape"),
        (Node(Op.PERMUTE, (X,), X.type, Permutation((1, 0))), "wrong shape"),
        (Node(Op.SLICE, (X,), X.type, Slice(1, 1, 4, 1)), "wrong shape"),
        (Node(Op.CAT, (X, X), X.type, Along(0)), "wrong shape"),
        (Node(Op.SUM, (X,), X.type, Along(1)), "wrong shape"),
        (Node(Op.LINEAR, (X, X), X.type), "wrong shape"),
        (Node(Op.ADD, (X, INTEGERS), X.type), "wrong number format"),
        (Node(Op.WHERE, (INTEGERS, X, X), X.type), "wrong number format"),
        (Node(Op.NEG, (several_outputs(),), X.type), "several outputs"),
        (Node(Op.OUTPUT, (X,), X.type, Output(0, False)), "several outputs"),
    ],
    ids=str,
)
def test_a_type_that_does_not_follow_from_the_inputs_is_seen(node, problem):
    with pytest.raises(MalformedGraphError, match=problem):
        checked(closed(node), "the test")


def test_an_output_takes_over_only_memory_of_its_own_type():
    with pytest.raises(MalformedGraphError, match="cannot take the memory"):
        checked(Graph((X, ROW), (ROW,), donated=(X,)), "the test")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("quantize", "quantizing"),
        ("shard", "sharding"),
        ("pack", "packing"),
        ("fuse", "fusion"),
        ("align", "alignment"),
    ],
)
def test_a_faulty_pass_is_named(captured, monkeypatch, function, name):
    sound = getattr(parts, function)

    def faulty(*arguments):
        graph = sound(*arguments)
        (logits,) = graph.outputs
        return replace(graph, outputs=(logits.replacing(logits.type.resized(1, 7)),))

    monkeypatch.setattr(parts, function, faulty)
    with pytest.raises(MalformedGraphError, match=f"after {name}, "):
        parts.Parts.of(captured, devices=2, rounding="int8", aligned=True)


def test_a_saved_graph_comes_back_the_same(captured):
    def described(graph):
        number = {node: i for i, node in enumerate(graph.nodes)}
        return [(node.op, node.type, node.settings, [number[x] for x in node.inputs]) for node in graph.nodes]

    assert described(saved.loads(saved.dumps(captured))) == described(captured)
