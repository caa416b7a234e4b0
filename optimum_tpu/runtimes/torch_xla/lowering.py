"""What each operator of the graph means on lazy tensors."""

from typing import Any

import torch_xla
from torch import Tensor
from torch_xla import _XLAC

from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import COLLECTIVES, SEVERAL_OUTPUTS, Op
from optimum_tpu.kernels.protocol import Target
from optimum_tpu.runtimes.torch_xla import hlo
from optimum_tpu.runtimes.torch_xla.mesh import Mesh


class Lowering:
    def __init__(self, target: Target, mesh: Mesh) -> None:
        self._target = target
        self._mesh = mesh
        self._device = torch_xla.device()
        self._computations: dict[tuple, Any] = {}  # layers of one kind trace their kernels once

    def __call__(self, node: Node, *inputs: Tensor) -> Tensor | list[Tensor]:
        if node.op is Op.ALL_REDUCE:
            return _XLAC._xla_spmd_all_reduce("sum", inputs[0], 1.0, self._mesh.groups)
        if node.op is Op.OVERWRITE and node.input("rows").shape == node.shape:
            return inputs[1]  # XLA would drop its use of the old array, and with that forget how the array is split
        if node.op in COLLECTIVES or node.op in hlo.KERNELS:
            outputs = _XLAC._xla_user_computation(f"xla::optimum_tpu_{node.op.value}", inputs, self._computation(node))
            return outputs if node.op in SEVERAL_OUTPUTS else outputs[0]
        return evaluate(node, *inputs, device=self._device)

    def _computation(self, node: Node) -> Any:
        key = (node.op, node.settings, node.type, *(x.type for x in node.inputs))
        if key not in self._computations:
            is_kernel = node.op in hlo.KERNELS
            module = hlo.kernel(self._target, node) if is_kernel else hlo.collective(node, self._mesh.groups)
            self._computations[key] = _XLAC._xla_op_computation_from_module_proto(node.op.value, module)
        return self._computations[key]
