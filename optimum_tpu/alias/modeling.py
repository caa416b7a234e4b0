"""The entry point with the keywords of optimum-tpu 0.2."""

import os
from typing import Any

from optimum_tpu.api import auto
from optimum_tpu.api.model import Model
from optimum_tpu.errors import UnsupportedError


class AutoModelForCausalLM(auto.AutoModelForCausalLM):
    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike,
        task: str | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        **keywords: Any,
    ) -> Model:
        """Loads a model, with `batch_size` as `max_batch_size` and `sequence_length` as `max_total_tokens`."""
        if task not in (None, "text-generation"):
            raise UnsupportedError(f'`task` can only be "text-generation", not {task!r}')
        limits = {"max_batch_size": batch_size, "max_total_tokens": sequence_length}
        model = super().from_pretrained(pretrained_model_name_or_path, **(limits | keywords))
        model.config.update({"task": task, "batch_size": batch_size, "sequence_length": sequence_length})
        return model
