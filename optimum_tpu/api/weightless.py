"""transformers' methods that concern weights, for a model that keeps its own on the engine's devices."""

import logging
from typing import Any, NoReturn, Self

import torch
from transformers import PreTrainedModel

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.loading.loaded import Loaded

logger = logging.getLogger(__name__)
NO_GRADIENTS = "there are no gradients, so train with transformers or accelerate"


def refused_method(name: str, way_out: str = "use transformers' own model for that") -> Any:
    """Returns a function that raises, whatever it is given."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"`{name}` is not supported, since the weights are sharded and compiled: {way_out}")

    return refuse


class WeightlessModel(PreTrainedModel):
    """A module without parameters. Each method answers from the loaded model, changes nothing, or is refused."""

    _loaded: Loaded

    def get_input_embeddings(self) -> torch.nn.Embedding:
        """Returns a copy of the embedding layer, which is read from the devices at each call."""
        return self._loaded.input_embedding()

    def close(self) -> None:
        """Frees the devices. Dropping the last reference to the model does the same."""
        self._loaded.close()

    @property
    def device(self) -> torch.device:
        """Where inputs and outputs live."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self._loaded.dtype

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """Returns the model unchanged: it stays on its devices, in the type that it was loaded in."""
        dtypes = [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.dtype)]
        if any(dtype != self.dtype for dtype in dtypes):
            logger.warning(f"The model stays in {self.dtype}: pass `dtype` when you load it.")
        return self

    def cuda(self, *_: Any) -> Self:
        return self

    def half(self) -> Self:
        return self.to(torch.float16)

    def bfloat16(self) -> Self:
        return self.to(torch.bfloat16)

    def float(self) -> Self:
        return self.to(torch.float32)

    def train(self, mode: bool = True) -> Self:
        if mode:
            refused_method("train", NO_GRADIENTS)()
        return super().train(False)

    def num_parameters(self, *_: Any, **__: Any) -> int:
        return self._loaded.parameter_count

    def get_memory_footprint(self, *_: Any, **__: Any) -> int:
        """Returns the bytes of weights on all devices."""
        return self._loaded.weight_bytes

    def extra_repr(self) -> str:
        return f"{self.config.model_type} on {self._loaded}"

    # These need the weights as PyTorch tensors. As inherited, they would act on a model that has none.
    save_pretrained = refused_method("save_pretrained")
    push_to_hub = refused_method("push_to_hub")
    state_dict = refused_method("state_dict")
    set_input_embeddings = refused_method("set_input_embeddings")
    get_output_embeddings = refused_method("get_output_embeddings")
    set_output_embeddings = refused_method("set_output_embeddings")
    resize_token_embeddings = refused_method("resize_token_embeddings")
    gradient_checkpointing_enable = refused_method("gradient_checkpointing_enable")
    enable_input_require_grads = refused_method("enable_input_require_grads")
    add_adapter = refused_method("add_adapter", "train it with peft, and give it to `load_adapter`")
    generate_batch = refused_method("generate_batch")
    init_continuous_batching = refused_method("init_continuous_batching")
    __deepcopy__ = refused_method("__deepcopy__")
