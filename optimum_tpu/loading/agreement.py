"""What the hosts of a slice settle before they load a model, since they must all run the very same programs."""

import hashlib
from dataclasses import replace

import torch

from optimum_tpu import __version__
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading.blueprint import Blueprint
from optimum_tpu.loading.placement import Read
from optimum_tpu.runtimes.hosts import Hosts


def agree_on_sizes(blueprint: Blueprint, hosts: Hosts) -> Blueprint:
    """Returns the blueprint with the memory of the host that has the least, and checks that all hosts have the same."""
    if hosts.has_model:
        raise UnsupportedError("on several hosts a process loads one model: start the program again for the next")
    hosts.has_model = True
    free, workspace = min(hosts.gather([blueprint.memory.free, blueprint.memory.workspace]))
    blueprint = replace(blueprint, memory=replace(blueprint.memory, free=free, workspace=workspace))
    nodes = (*blueprint.parts.layers.nodes, *blueprint.parts.head.nodes)
    graph = [(node.op, node.type, node.settings) for node in nodes]
    _require_equal(hosts, "model, options or version of optimum-tpu", (__version__, blueprint.limits, graph))
    return blueprint


def agree_on_findings(findings: object, is_model_changed: bool, hosts: Hosts) -> None:
    """Checks that all hosts found the same in the files. If that changes the model, it may be sized again."""
    _require_equal(hosts, "set of weights", findings)
    if is_model_changed:
        hosts.has_model = False


def compare_weights(blueprint: Blueprint, read: Read, hosts: Hosts) -> None:
    """Checks that all hosts have the same weights. A corner of one matrix tells revisions or random modules apart."""
    tensors = blueprint.parts.tensors
    matrices = [name for name, node in tensors.items() if node.ndim > 1 and node.settings.trained]
    corner = read(min(matrices, key=lambda name: tensors[name].nbytes), None).flatten()[:256]
    _require_equal(hosts, "set of weights", corner.to(torch.float32).tolist())


def _require_equal(hosts: Hosts, what: str, value: object) -> None:
    digests = hosts.gather(hashlib.sha256(repr(value).encode()).hexdigest())
    if odd := [index for index, digest in enumerate(digests) if digest != digests[0]]:
        raise InvalidInputError(f"host {odd[0]} has another {what} than host 0: run the same command on every host")
