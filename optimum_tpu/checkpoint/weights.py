"""Gives a module's tensors by its own names: whole, or in parts where the checkpoint has them quantized."""

import hashlib
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from optimum_tpu.checkpoint.conversions import find_conversions, is_skipped
from optimum_tpu.checkpoint.orientation import is_transposed
from optimum_tpu.checkpoint.quantized.assembly import assembled
from optimum_tpu.checkpoint.quantized.files import QuantizedFiles
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.methods import scheme_of
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError, UnsupportedError
from optimum_tpu.graph.formats import PartName, Stored
from optimum_tpu.graph.tensors import TensorType

logger = logging.getLogger(__name__)
_PACKED_ENDINGS = (".qweight", ".weight_packed", "_blocks", ".W_q", ".trellis", ".q_weight")  # in place of a weight


class Weights:
    """The tensors of a module, as a checkpoint's files hold them."""

    def __init__(
        self,
        module: Any,
        files: Tensors,
        needed: Collection[str],
        tied: dict[str, list[str]],
        expanded: Collection[str] = (),
        may_lack: bool = False,
    ) -> None:
        """Fetches what `needed` takes, or raises if anything is missing: no weight is ever left random.

        The weights in `expanded` are given only whole, however they were saved. With `may_lack`, what is missing is
        left out of `names` instead.
        """
        self._module = module
        self._expected = module.state_dict()
        self._expanded = expanded
        self._files = QuantizedFiles(files, scheme_of(module.config), module.dtype)
        self._conversions = find_conversions(module, self._files.names)
        self._last_converted: dict[str, Tensor] = {}  # one conversion may make several tensors

        self._saved_as: dict[str, list[str]] = {}  # for each needed name, those tied to it that the files hold
        for name in sorted(self._expected.keys() & needed, key=dot_natural_key):
            if aliases := [alias for alias in tied.get(name, [name]) if alias in self._conversions]:
                self._saved_as[name] = aliases
            elif not may_lack:
                raise self._absence(name)
        used = [self._conversions[alias] for aliases in self._saved_as.values() for alias in aliases]
        self._files.fetch(dict.fromkeys(source for conversion in used for source in conversion.sources))
        self._transpose_linear_layers()

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """How the files hold each weight that can be read in parts."""
        stored = {}
        first_with_order: dict[bytes, str] = {}
        for name, matrix in self._matrices.items():
            order_of = None
            if "order" in matrix.parts:
                order = matrix.read("order").contiguous().numpy()
                digest = hashlib.sha256(repr(order.shape).encode() + order.tobytes()).digest()
                order_of = first_with_order.setdefault(digest, name)
            stored[name] = Stored(matrix.format, matrix.transposed, order_of)
        return stored

    @property
    def names(self) -> set[str]:
        """The needed tensors that it has."""
        return set(self._saved_as)

    @property
    def unexpected_names(self) -> list[str]:
        """The tensors that have no place in the module, but for those that transformers skips without a word."""
        unplaced = self.unclaimed_names - self._files.part_names
        return sorted(name for name in unplaced if not is_skipped(self._module, name))

    @property
    def unclaimed_names(self) -> set[str]:
        """The tensors in the files of which none of the module's is made."""
        claimed = {source for conversion in set(self._conversions.values()) for source in conversion.sources}
        return set(self._files.names) - claimed

    def saved_name(self, name: str) -> str:
        """Returns the name in the files of one of the module's tensors, or of the first that it is made of."""
        return self._conversions[self._saved_as[name][0]].first_source

    def wrongly_tied(self) -> dict[str, str]:
        """Maps each name that was saved with values of its own to the name that the config ties it to."""
        differing: dict[str, str] = {}
        for name in self._expected:  # in the module's order, where an embedding comes before its head
            if name not in self._saved_as or name in differing:
                continue
            first, *others = self._saved_as[name]
            for other in others:
                if not torch.equal(self._read_saved(first), self._read_saved(other)):
                    differing[other] = first
        return differing

    def read(self, name: str, part: PartName | None = None) -> Tensor:
        """Returns one of the module's tensors, with its shape and type checked, or a part of one in `stored`."""
        if part:
            return self._matrices[name].read(part)
        if name not in self._saved_as:
            return self._module.get_buffer(name)  # one that is computed, not saved
        tensor = self._read_saved(self._saved_as[name][0])
        self._check_type(name, tensor)
        return tensor

    def check(self, name: str) -> None:
        """Raises what `read` would. Only a tensor that has to be converted or expanded is read for that."""
        if name in self._matrices:
            return
        conversion = self._conversions[self._saved_as[name][0]]
        if conversion.converter or conversion.first_source in self._files.matrices:
            self.read(name)
        else:
            self._check_type(name, self._files.type(conversion.first_source))

    def _check_type(self, name: str, found: Tensor | TensorType) -> None:
        is_quantized = found.dtype.itemsize == 1 or not found.dtype.is_floating_point
        if self._expected[name].is_floating_point() and is_quantized:
            raise UnsupportedError(f"the checkpoint's {name} is quantized ({found.dtype}) in a way that cannot be read")
        self._check_shape(name, found.shape)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        expected = self._expected[name].shape
        if shape != expected:
            raise CheckpointError(f"the checkpoint's {name} is {list(shape)}, but its config needs {list(expected)}")

    def _transpose_linear_layers(self) -> None:
        """Turns the packed layers that the module holds as GPT-2 does. They are packed like any other."""
        for name, conversion in self._conversions.items():
            matrix = self._files.matrices.get(conversion.first_source)
            if matrix and len(matrix.shape) == 2 and not matrix.turned and not conversion.converter:
                transposed = is_transposed(self._module, name)
                self._files.matrices[conversion.first_source] = replace(matrix, transposed=transposed)

    def _absence(self, name: str) -> Exception:
        """Returns the error for a weight that the files do not supply."""
        layer = ".".join(name.split(".")[1:-1])
        for saved_name in self._files.names:
            if layer in saved_name and saved_name.endswith(_PACKED_ENDINGS):
                return UnsupportedError(
                    f"the checkpoint has no tensor for {name}, and its {saved_name} is quantized in a way that cannot "
                    "be read: check that config.json has the checkpoint's quantization_config"
                )
        return CheckpointError(f"the checkpoint has no tensor for {name}")

    def _read_saved(self, name: str) -> Tensor:
        """Returns what the files hold under this one of the module's names, whatever is tied to it."""
        conversion = self._conversions[name]
        if conversion.converter is None:
            return self._files.read(conversion.first_source)
        if name not in self._last_converted:
            self._last_converted = {}  # frees their memory before the next are made
            self._last_converted = conversion.run(self._files.read, name)
        return self._last_converted[name]

    @cached_property
    def _matrices(self) -> dict[str, Matrix]:
        """The weights that stay quantized. Any other that was saved so is named in a warning."""
        matrices = {}
        widened = []
        for name, (saved_as, *_) in self._saved_as.items():
            if name in self._expanded or self._files.matrices.keys().isdisjoint(self._conversions[saved_as].sources):
                continue
            matrix = self._in_parts(saved_as)
            if matrix:
                matrices[name] = matrix
            else:
                widened.append(name)
        if widened:
            others = f" and {len(widened) - 1} more weights" if len(widened) > 1 else ""
            logger.warning(
                f"Expanding {widened[0]}{others} to {self._module.dtype}, which takes more memory than the files do. "
                "A weight stays quantized if it is made of whole rows in one format, with scales that inputs share."
            )
        return matrices

    def _in_parts(self, name: str) -> Matrix | None:
        """Returns the module's weight as one quantized matrix, if its sources make one of the right shape."""
        conversion = self._conversions[name]
        if not conversion.sources.keys() <= self._files.matrices.keys():
            return None
        sources = {source: self._files.matrices[source] for source in conversion.sources}
        if conversion.converter is None:
            self._check_shape(name, sources[conversion.first_source].plain_shape)
        return assembled(conversion, name, sources, self._expected[name].shape, is_transposed(self._module, name))
