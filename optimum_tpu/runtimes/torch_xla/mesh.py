"""How arrays lie on torch_xla's devices, and how a traced program gets at one device's share of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch_xla
from torch import Tensor
from torch_xla import _XLAC
from torch_xla.distributed.spmd import ShardingType

from optimum_tpu.graph.ir import Node


@dataclass(frozen=True)
class Mesh:
    """The `devices` that a model takes, of the process's `total`.

    An SPMD program runs on them all. Where the model takes fewer, each group does the same work.
    """

    devices: int
    total: int
    spmd: bool

    @property
    def groups(self) -> list[list[int]]:
        return np.arange(self.total).reshape(-1, self.devices).tolist()

    def shape(self, node: Node) -> tuple[int, ...]:
        return node.type.resized(0, node.shape[0] * self.total).shape if self._is_split(node) else node.shape

    def place(self, node: Node, value: Callable[[int], Tensor]) -> Tensor:
        if not self.spmd:
            return _XLAC._xla_tensors_from_aten([value(0)], [str(torch_xla.device())])[0]
        distinct = self.devices if self._is_split(node) else 1
        shards = [value(device) for device in range(distinct)]
        shards *= self.total // len(shards)
        return _XLAC._global_tensor_from_cpu_shards(shards, self._sharding(node), self.shape(node))

    def upload(self, node: Node, whole: Tensor) -> Tensor:
        return self.place(node, lambda device: whole.chunk(self.devices)[device] if self._is_split(node) else whole)

    def enter(self, node: Node, whole: Tensor) -> Tensor:
        """Returns one device's share. `enable_manual_sharding` would want the data, which a placeholder lacks."""
        if not self.spmd:
            return whole
        _XLAC._xla_annotate_custom_sharding(whole, self._sharding(node))
        return _XLAC._spmd_full_to_shard_shape(whole)

    def leave(self, node: Node, share: Tensor) -> Tensor:
        """Returns the whole array as a new tensor: torch_xla drops an output that is an input or another output."""
        share = share.expand(node.shape)
        if not self.spmd:
            return share
        _XLAC._mark_manual_sharding(share, _XLAC.OpSharding([], [], [], ShardingType.MANUAL))
        return _XLAC._spmd_shard_to_full_shape(share, self._sharding(node), self.shape(node), node.dtype)

    def _is_split(self, node: Node) -> bool:
        return node.per_device and self.devices > 1

    def _sharding(self, node: Node) -> _XLAC.OpSharding:
        if not self._is_split(node):
            return _XLAC.OpSharding([], [], [], ShardingType.REPLICATED)
        tiles = np.arange(self.total).reshape(-1, *[1] * (node.ndim - 1))
        return _XLAC.OpSharding(tiles.tolist(), [], [], ShardingType.TILED)
