"""The model object: a transformers model without parameters, whose work is done by the engine."""

import inspect
import logging
from dataclasses import fields
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from optimum_tpu.api import forward, generation
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading.load import Loaded

logger = logging.getLogger(__name__)
# What the installed transformers calls the cache. Callers may use either name.
_CACHE = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
_TRAINING = "there are no gradients, so train with transformers or accelerate"
_NEVER = ("output_attentions", "output_hidden_states", "output_router_logits", "inputs_embeds", "assistant_early_exit")


class _Output(CausalLMOutputWithPast):
    def __getattr__(self, name: str) -> Any:
        if name == "cache":
            return self.past_key_values
        raise AttributeError(name)


def _given(value: Any) -> bool:
    return value is not None and value is not False


def _refused(what: str, instead: str = "use transformers' own model for that") -> Any:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(f"`{what}` is not supported, since the weights are sharded and compiled: {instead}")

    return method


class Model(PreTrainedModel, GenerationMixin):
    """Takes and returns tensors on the CPU. Threads may call it at once, and then share the engine's batch."""

    def __init__(self, loaded: Loaded) -> None:
        loaded.config._attn_implementation = loaded.config._experts_implementation = "eager"
        super().__init__(loaded.config)
        self._loaded = loaded
        self.generation_config = loaded.generation_config
        self.eval()

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        token_type_ids: Tensor | None = None,
        cache_position: Tensor | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """Each row gets the logits of its unpadded run, in float32, and zeros at its padding."""
        _refuse_keywords({**others, "token_type_ids": token_type_ids is not None and bool(token_type_ids.any())})
        handle = forward.checked_handle(cache if cache is not None else past_key_values)
        ids, mask = forward.whole_sequences(input_ids, attention_mask, handle)
        forward.check_positions(position_ids, mask)
        forward.check_positions(cache_position, torch.ones_like(mask))
        new = input_ids.shape[1]
        kept = logits_to_keep if isinstance(logits_to_keep, int) and labels is None else 0
        logits = forward.last_logits(self._loaded.engine, ids, mask, min(kept, new) or new)
        loss: Any = None
        if labels is not None:
            loss = forward.causal_loss(logits, labels, mask[:, -new:])
            loss.backward = _refused("backward", _TRAINING)
        logits = logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        handle.ids, handle.mask = ids, mask
        output = _Output(loss=loss, logits=logits, **{_CACHE: None if use_cache is False else handle})
        return output.to_tuple() if return_dict is False else output

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """As in transformers. A streamer is ended even if the call fails, so that its reader does not wait for ever."""
        given = inspect.signature(super().generate).bind(*arguments, **keywords).arguments
        try:
            for name in ("cache", "past_key_values"):
                if (cache := keywords.pop(name, None)) is not None:
                    keywords[_CACHE] = forward.checked_handle(cache)
            if keywords.get("cache_implementation") == "paged":  # it always is
                del keywords["cache_implementation"]
            return super().generate(*arguments, **keywords)
        except BaseException:
            if given.get("streamer") is not None:
                given["streamer"].end()
            raise

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        _refuse_keywords({name: model_kwargs.get(name) for name in _NEVER})
        known = inspect.signature(self.forward).parameters
        if unknown := [name for name, value in model_kwargs.items() if name not in known and _given(value)]:
            raise InvalidInputError(f"`{unknown[0]}` is no argument of `generate()` for a model that takes text alone")

    def _prepare_cache_for_generation(self, config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any) -> None:
        _refuse_keywords({name: getattr(config, name, None) for name in _NEVER})
        if config.cache_implementation == "quantized":
            raise UnsupportedError("a `quantized` cache is not supported: the cache has the model's type")
        mask, limit = model_kwargs.get("attention_mask"), self._loaded.engine.limits.max_total_tokens
        longest = config.max_length - (0 if mask is None else int((mask == 0).sum(1).min()))
        if longest > limit:
            raise InvalidInputError(
                f"the prompt and the new tokens come to {longest}, over the limit of {limit} (max_total_tokens): "
                "shorten the prompt or lower max_new_tokens"
            )
        if config.use_cache is not False:
            model_kwargs[_CACHE] = forward.checked_handle(model_kwargs.get(_CACHE))

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        """Greedy search and sampling: on the device if it can do all that is asked, else in transformers' loop."""
        config, handle = generation_config, forward.checked_handle(model_kwargs.get(_CACHE))
        eos, translated = generation.eos_of(stopping_criteria), None
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if not (wants_scores or handle.get_seq_length() or stopping_criteria.max_length is None):
            ids, mask = forward.whole_sequences(input_ids, model_kwargs.get("attention_mask"), handle)
            typed = model_kwargs.get("token_type_ids")
            if mask[:, -1].all() and (typed is None or not typed.any()):
                translated = generation.translate(logits_processor, bool(config.do_sample), eos, mask)
        if translated is None:
            arguments = (logits_processor, stopping_criteria, config, synced_gpus, streamer)
            return super()._sample(input_ids.cpu(), *arguments, **model_kwargs)
        forward.check_positions(model_kwargs.get("position_ids"), mask)
        new = max(1, stopping_criteria.max_length - ids.shape[1])
        template = Request([0], new, translated[0], eos, min_new_tokens=translated[1])
        pad = int(config._pad_token_tensor) if any(hasattr(x, "eos_token_id") for x in stopping_criteria) else None
        sequences = generation.generate(self._loaded.engine, ids, mask, template, stopping_criteria, pad, streamer)
        if streamer is not None:
            streamer.end()
        handle.ids = sequences[:, :-1].clone()
        handle.mask = torch.nn.functional.pad(mask, (0, handle.ids.shape[1] - mask.shape[1]), value=True)
        return GenerateDecoderOnlyOutput(sequences, **{_CACHE: handle}) if config.return_dict_in_generate else sequences

    def close(self) -> None:
        """Frees the devices. Dropping the last reference to the model does the same."""
        self._loaded.engine.close()

    @property
    def device(self) -> torch.device:
        """Where inputs and outputs live."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return self._loaded.dtype

    def to(self, *arguments: Any, **keywords: Any) -> "Model":
        """The model stays on its devices, in the type that it was loaded in."""
        if any(isinstance(x, torch.dtype) and x != self.dtype for x in (*arguments, *keywords.values())):
            logger.warning(f"The model stays in {self.dtype}: pass `dtype` when you load it.")
        return self

    def cuda(self, *_: Any) -> "Model":
        return self

    def half(self) -> "Model":
        return self.to(torch.float16)

    def bfloat16(self) -> "Model":
        return self.to(torch.bfloat16)

    def float(self) -> "Model":
        return self.to(torch.float32)

    def train(self, mode: bool = True) -> "Model":
        return _refused("train", _TRAINING)() if mode else super().train(False)

    def num_parameters(self, *_: Any, **__: Any) -> int:
        return self._loaded.blueprint.parts.parameter_count

    def get_memory_footprint(self, *_: Any, **__: Any) -> int:
        """The bytes of weights on all devices."""
        return self._loaded.blueprint.parts.weight_bytes * self._loaded.engine.limits.devices

    def extra_repr(self) -> str:
        return f"{self.config.model_type} on {self._loaded}"


for _name in (
    "save_pretrained push_to_hub state_dict load_state_dict get_input_embeddings set_input_embeddings "
    "get_output_embeddings set_output_embeddings resize_token_embeddings gradient_checkpointing_enable "
    "enable_input_require_grads add_adapter load_adapter generate_batch init_continuous_batching __deepcopy__"
).split():
    setattr(Model, _name, _refused(_name))


def _refuse_keywords(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if _given(value):
            raise UnsupportedError(f"`{name}` is not supported: the model takes token ids, and gives logits or tokens")
