"""The model that is measured, and the ways to load it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from optimum_tpu.api.model import Model
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.loading import description
from optimum_tpu.loading.load import load_pretrained, load_random
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench.checkpoints import made_up_tokenizer, write_checkpoint
from optimum_tpu.tools.bench.shapes import SHAPES, shape_config


@dataclass(frozen=True)
class Subject:
    """A checkpoint, or one of `SHAPES` with random weights."""

    name: str
    options: LoadOptions
    overrides: dict[str, Any] = field(default_factory=dict)  # of a shape's config

    @property
    def is_shape(self) -> bool:
        return self.name in SHAPES

    @property
    def is_quantized(self) -> bool:
        return bool(getattr(self.config(), "quantization_config", None))

    def config(self) -> Any:
        if self.is_shape:
            return shape_config(self.name, **self.overrides)
        repository, _ = description.find_base(self.name, self.options)
        return description.read_config(repository)

    def load(self, latents: bool = True, **changed_options: Any) -> Loaded:
        """Puts the model on the devices. Without `latents`, a shape caches its keys and values expanded."""
        options = replace(self.options, **changed_options)
        if self.is_shape:
            return load_random(self.config(), options, latents)
        return load_pretrained(self.name, options)

    def load_ours(self, **changed_options: Any) -> Model:
        """Returns the model behind transformers' interface, as `load_theirs` does."""
        return Model(self.load(**changed_options))

    def tokenizer(self) -> Tokenizer:
        if self.is_shape:
            return Tokenizer(made_up_tokenizer(self.config().vocab_size))
        return Tokenizer.load(self.name, self.options)

    @contextmanager
    def checkpoint(self) -> Iterator[str]:
        """Yields a model id. A shape is written to a folder for the purpose."""
        if not self.is_shape:
            yield self.name
            return
        if self.is_quantized:
            raise UnsupportedError(f"this workload needs files, and the shape {self.name} has none: use --model-id")
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(self.config(), Path(folder))
            yield folder

    def load_theirs(self, dtype: torch.dtype) -> Any:
        """Returns transformers' own model."""
        if self.is_shape:
            return transformers.AutoModelForCausalLM.from_config(self.config(), dtype=dtype)
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.name, dtype=dtype, trust_remote_code=self.options.trust_remote_code, **self.options.hub
        )
