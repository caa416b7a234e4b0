"""The renames and merges that transformers applies to a checkpoint's tensors at load."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from optimum_tpu.errors import CheckpointError


@dataclass(frozen=True, eq=False)
class Conversion:
    """How one or more of a module's tensors are made from those in the files."""

    module: Any
    target: str  # the first of the tensors that it makes
    converter: Any  # None for a tensor that is used as it was saved
    sources: dict[str, str | None] = field(default_factory=dict)  # each saved name, and the pattern that it matched

    @property
    def first_source(self) -> str:
        return next(iter(self.sources))

    @property
    def keeps_a_fitting_tensor(self) -> bool:
        """Whether it changes a tensor only if that was not saved in the module's shape."""
        return self.converter is None or all(getattr(step, "check_dims", False) for step in self.converter.operations)

    def run(self, read: Callable[[str], Tensor], wanted: str) -> dict[str, Tensor]:
        """Returns all that it makes of the sources that `read` gives, which includes `wanted`."""
        if self.converter is None:
            return {self.target: read(self.first_source)}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.target, name, pattern, partial(read, name))
        problem = f"the tensors that make up {wanted} are incomplete or misshapen"
        try:
            converted = converter.convert(self.target, model=self.module, config=self.module.config)
        except Exception as error:
            raise CheckpointError(f"{problem}: {error}") from error
        if wanted not in converted:
            raise CheckpointError(f"{problem}: they give only {', '.join(converted)}")
        return {name: (x[0] if isinstance(x, list) else x).detach() for name, x in converted.items()}


def is_skipped(module: Any, saved_name: str) -> bool:
    """Tells whether transformers drops this tensor without a word, as it does a tower that the module lacks."""
    patterns = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, saved_name) for pattern in patterns)


def find_conversions(module: Any, saved_names: Iterable[str]) -> dict[str, Conversion]:
    """Returns the conversion for each of the module's names that these tensors can supply."""
    expected = module.state_dict()
    mapping = get_model_conversion_mapping(module)
    renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
    converters = [step for step in mapping if isinstance(step, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Conversion] = {}
    for saved_name in sorted(saved_names, key=dot_natural_key):
        target, pattern = rename_source_key(saved_name, renamings, converters, module.base_model_prefix, expected)
        if target not in expected:
            if saved_name not in expected:
                continue
            target = saved_name
            pattern = None
        converter: Any = converter_of.get(pattern)
        conversion = conversions.setdefault(target, Conversion(module, target, converter))
        conversion.sources[saved_name] = pattern
        if converter:
            first_pattern, *other_patterns = converter.target_patterns
            for other_pattern in other_patterns:
                conversions[target.replace(first_pattern, other_pattern)] = conversion
    return conversions
