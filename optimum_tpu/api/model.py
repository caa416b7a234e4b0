"""The model object: `forward()` and `generate()` as in transformers, with the work done by the engine."""

import inspect
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from optimum_tpu.api import forward, generation
from optimum_tpu.api.assisted import speculation_of
from optimum_tpu.api.cache import CacheHandle, as_handle
from optimum_tpu.api.calls import Calls, RowAdapters
from optimum_tpu.api.changing import ChangingMixin
from optimum_tpu.api.lookahead import Lookahead
from optimum_tpu.api.prompts import Prompts
from optimum_tpu.api.weightless import NO_GRADIENTS, WeightlessModel, refused_method
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer

# What the installed transformers calls the cache. Callers may use either name.
_CACHE = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
# The keyword by which transformers' loops ask `forward` to go on from the last token before a row's padding.
_FILL_PADDING = "_fill_padding"
_LOOKAHEAD = "_lookahead"  # the keyword by which a `Lookahead` passes through transformers' loop to `forward`
_REFUSED_ARGUMENTS = ("output_attentions", "output_router_logits", "assistant_early_exit")


class _Output(CausalLMOutputWithPast):
    """Gives the cache as `cache` in releases of transformers that know only `past_key_values`."""

    def __getattr__(self, name: str) -> Any:
        if name == "cache":
            return self.past_key_values
        raise AttributeError(name)


def _is_given(value: Any) -> bool:
    return value is not None and value is not False


def _has_token_types(token_type_ids: Tensor | None) -> bool:
    """Returns whether any type is not 0. Some tokenizers give zeros, which change nothing."""
    return token_type_ids is not None and bool(token_type_ids.any())


def _returns_scores(config: Any) -> bool:
    return bool(config.return_dict_in_generate and (config.output_scores or config.output_logits))


def _batch_size(inputs: Any) -> int:
    """Returns the number of rows, or 1 for inputs that are absent or will be refused."""
    return len(inputs) if isinstance(inputs, Tensor) and inputs.ndim else 1


def _refuse_arguments(arguments: dict[str, Any]) -> None:
    """Raises for the first of these unsupported arguments that is given."""
    for name, value in arguments.items():
        if _is_given(value):
            raise UnsupportedError(f"`{name}` is not supported: the model gives logits, hidden states or tokens")


class Model(ChangingMixin, WeightlessModel, GenerationMixin):
    """A causal language model that takes and returns tensors on the CPU.

    Threads may call it at once, and then share the engine's batch.
    """

    def __init__(self, loaded: Loaded) -> None:
        # transformers would check that this class supports any other implementation that the config names.
        loaded.config._attn_implementation = "eager"
        loaded.config._experts_implementation = "eager"
        super().__init__(loaded.config)
        self._loaded = loaded
        self._calls = Calls()
        self.generation_config = loaded.generation_config
        self.eval()

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        token_type_ids: Tensor | None = None,
        cache_position: Tensor | None = None,
        output_hidden_states: bool | None = None,
        adapter_names: Sequence[str] | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """Returns the logits of each row's unpadded run, in float32, with zeros at its padding."""
        fill_padding = others.pop(_FILL_PADDING, False)
        lookahead = others.pop(_LOOKAHEAD, None)
        _refuse_arguments({**others, "token_type_ids": _has_token_types(token_type_ids)})
        handle = as_handle(cache if cache is not None else past_key_values)
        new_inputs = input_ids if inputs_embeds is None else inputs_embeds
        adapters = self._adapters_for_pass(adapter_names, _batch_size(new_inputs))
        prompts = Prompts.of(input_ids, inputs_embeds, attention_mask, handle, adapters)
        mask = prompts.mask
        forward.check_position_ids(position_ids, mask)
        forward.check_cache_position(cache_position, mask)

        new_tokens = new_inputs.shape[1]
        computed_columns = new_tokens
        if isinstance(logits_to_keep, int) and logits_to_keep and labels is None:
            computed_columns = min(logits_to_keep, new_tokens)
        logits, hidden = forward.run(
            self._loaded.engine,
            prompts,
            logit_columns=computed_columns,
            hidden_columns=new_tokens if self._wants_hidden_states(output_hidden_states) else 0,
            fill_padding=fill_padding,
            lookahead=lookahead,
        )
        loss: Any = None
        if labels is not None:
            loss = forward.causal_loss(logits, labels, mask[:, -new_tokens:])
            loss.backward = refused_method("backward", NO_GRADIENTS)
        prompts.store_in(handle)

        kept_columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        returned_cache = None if use_cache is False else handle
        hidden_states = tuple(layer.to(self.dtype) for layer in hidden) or None
        output = _Output(loss, logits[:, kept_columns], hidden_states=hidden_states, **{_CACHE: returned_cache})
        return output.to_tuple() if return_dict is False else output

    def _adapters_for_pass(self, adapter_names: Sequence[str] | None, batch_size: int) -> RowAdapters:
        """Returns the adapters that are named, else those of the running `generate()`, else the one that is set."""
        if adapter_names is None and self._calls.adapters:
            return self._calls.adapters
        return self._adapters_of(adapter_names, batch_size)

    def _wants_hidden_states(self, asked: Any) -> bool:
        if not isinstance(asked, int | None):
            raise UnsupportedError("`output_hidden_states` must be true or false: take the layers that you want of all")
        return bool(self.config.output_hidden_states if asked is None else asked)

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """Generates as transformers does. A streamer is ended even if the call fails, or its reader would wait on."""
        named = inspect.signature(super().generate).bind(*arguments, **keywords).arguments
        streamer = named.get("streamer")
        try:
            inputs = (named.get("inputs"), keywords.get("input_ids"), keywords.get("inputs_embeds"))
            batch_size = max(map(_batch_size, inputs))
            choose_adapters = partial(self._adapters_of, keywords.pop("adapter_names", None), batch_size)
            for name in ("cache", "past_key_values"):
                if (cache := keywords.pop(name, None)) is not None:
                    keywords[_CACHE] = as_handle(cache)
            if keywords.get("cache_implementation") == "paged":  # it always is
                del keywords["cache_implementation"]
            with self._calls.generating(choose_adapters):
                return super().generate(*arguments, **keywords)
        except BaseException:
            if streamer is not None:
                streamer.end()
            raise

    # transformers' `generate()` calls the next five, in this order.

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Refuses the keywords of `generate()` that `forward` cannot take."""
        _refuse_arguments({name: model_kwargs.get(name) for name in _REFUSED_ARGUMENTS})
        known = inspect.signature(self.forward).parameters
        for name, value in model_kwargs.items():
            if name not in known and _is_given(value):
                raise InvalidInputError(f"`{name}` is no argument of `generate()` for a model that takes text alone")

    def _prepare_position_ids_for_generation(self, *_: Any, **__: Any) -> None:
        """Leaves the positions to the engine. transformers would count again from 0 after padding on the right."""

    def _prepare_cache_for_generation(self, config: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any) -> None:
        """Puts a handle in `model_kwargs`, and refuses unsupported settings of the final generation config."""
        _refuse_arguments({name: getattr(config, name, None) for name in _REFUSED_ARGUMENTS})
        if config.cache_implementation == "quantized":
            raise UnsupportedError('a `quantized` cache is not supported: load the model with cache_dtype="fp8_e4m3fn"')
        self._check_length(config.max_length, model_kwargs.get("attention_mask"))
        if config.use_cache is not False:
            model_kwargs[_CACHE] = as_handle(model_kwargs.get(_CACHE))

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
        """Runs greedy search or sampling: on the device if it can do all that is asked, else in transformers' loop."""
        config = generation_config
        arguments = (input_ids.cpu(), logits_processor, stopping_criteria, config)
        on_device = self._as_requests(*arguments, model_kwargs)
        if on_device is None:
            return super()._sample(*arguments, synced_gpus, streamer, **model_kwargs)
        if _returns_scores(config):
            with closing(Lookahead(self._loaded.engine, on_device.requests)) as lookahead:
                return super()._sample(*arguments, synced_gpus, streamer, **model_kwargs, **{_LOOKAHEAD: lookahead})
        return self._run_on_device(on_device, config, streamer, model_kwargs)

    def _assisted_decoding(
        self, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **keywords: Any
    ) -> Any:
        """Takes the place of `_sample` for prompt lookup or an assistant, which the engine runs if it can."""
        config = generation_config
        arguments = (input_ids.cpu(), logits_processor, stopping_criteria, config)
        assistant = keywords.get("assistant_model")
        draft = assistant._loaded if isinstance(assistant, Model) and "assistant_tokenizer" not in keywords else None
        speculation = speculation_of(config, self._loaded, draft)
        if speculation and not _returns_scores(config):
            on_device = self._as_requests(*arguments, keywords)
            if on_device is not None:
                streamer = keywords.get("streamer")
                return self._run_on_device(on_device.speculating(speculation), config, streamer, keywords)
        return super()._assisted_decoding(*arguments, **keywords)

    def _as_requests(
        self, ids: Tensor, logits_processor: Any, stopping_criteria: Any, config: Any, model_kwargs: dict[str, Any]
    ) -> generation.Generation | None:
        """Returns the call as requests, or None if it needs transformers' loop."""
        handle = as_handle(model_kwargs.get(_CACHE))
        inputs_embeds = model_kwargs.get("inputs_embeds")
        needs_their_loop = (
            (_returns_scores(config) and (config.do_sample or inputs_embeds is not None))
            or (config.return_dict_in_generate and config.output_hidden_states)
            or handle.get_seq_length() > 0
            or stopping_criteria.max_length is None
            or _has_token_types(model_kwargs.get("token_type_ids"))  # for `forward` to refuse
        )
        if needs_their_loop:
            return None
        adapters = self._adapters_for_pass(None, len(ids))
        given_ids = ids if inputs_embeds is None else None
        prompts = Prompts.of(given_ids, inputs_embeds, model_kwargs.get("attention_mask"), handle, adapters)
        forward.check_position_ids(model_kwargs.get("position_ids"), prompts.mask)
        vocab_size = self._loaded.limits.vocab_size
        return generation.prepare(ids, prompts, logits_processor, stopping_criteria, config, vocab_size)

    def _run_on_device(
        self, on_device: generation.Generation, config: Any, streamer: Any, model_kwargs: dict[str, Any]
    ) -> Any:
        """Runs the requests, records their tokens in the cache, and returns what `generate()` does."""
        sequences = generation.run(self._loaded.engine, on_device, streamer)
        handle = as_handle(model_kwargs.get(_CACHE))
        new_tokens = sequences[:, on_device.ids.shape[1] :]
        on_device.prompts.followed_by(new_tokens[:, :-1]).store_in(handle)  # the last token is never run
        if config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences, **{_CACHE: handle})
        return sequences

    def prepare_inputs_for_generation(self, *arguments: Any, inputs_embeds: Any = None, **keywords: Any) -> dict:
        """Returns the arguments of `forward` for one step of transformers' loops, which read the last column."""
        inputs = super().prepare_inputs_for_generation(*arguments, inputs_embeds=inputs_embeds, **keywords)
        return inputs | {_FILL_PADDING: True}

    def _check_length(self, max_length: int, attention_mask: Tensor | None) -> None:
        """Refuses a call whose longest row could pass the limit. The limit does not count padding."""
        least_padding = 0 if attention_mask is None else int((attention_mask == 0).sum(dim=1).min())
        longest = max_length - least_padding
        limit = self._loaded.limits.max_total_tokens
        if longest > limit:
            raise InvalidInputError(
                f"the prompt and the new tokens come to {longest}, over the limit of {limit} (max_total_tokens): "
                "shorten the prompt or lower max_new_tokens"
            )

    # The pipelines call the rest.

    def last_hidden_state(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Returns the last layer's states `[batch, length, H]` for ids `[batch, length]`, and computes no logits."""
        prompts = Prompts.of(input_ids, None, attention_mask, CacheHandle(), [self._default_adapter])
        outputs = forward.run(
            self._loaded.engine, prompts, logit_columns=0, hidden_columns=input_ids.shape[1], every_layer=False
        )
        return outputs.hidden_states[-1].to(self.dtype)

    def with_tokenizer(self, tokenizer: Any) -> TextModel:
        """Returns a text model on the same engine, with this model's generation config as it stands now."""
        loaded = replace(self._loaded, generation_config=self.generation_config)
        return TextModel(loaded, Tokenizer(tokenizer))

    @property
    def checkpoint_commit(self) -> str | None:
        """The commit that the config and the weights came from, if they came from the Hub."""
        return self._loaded.commit
