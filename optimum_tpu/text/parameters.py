"""What a caller may ask of generation, and the one set of rules that fills in the rest.

It imports no framework, so that a command can refuse a bad parameter before anything is loaded.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from optimum_tpu.engine.request import Sampling
from optimum_tpu.errors import InvalidInputError

if TYPE_CHECKING:
    from transformers import GenerationConfig

    from optimum_tpu.text.grammar import Grammar

DEFAULT_NEW_TOKENS = 256
_TOP_K_OFF = -1  # vLLM's spelling; transformers' is 0
_SAMPLING_FIELDS = tuple(field.name for field in fields(Sampling))


@dataclass(frozen=True)
class GenerationParameters:
    """The parameters of one sequence, under transformers' names. None leaves a parameter to its default."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None  # neither EOS nor a stop string ends the text within this many tokens
    stop: tuple[str, ...] | None = None
    stop_token_ids: tuple[int, ...] = ()  # these end the text as EOS does
    ignore_eos: bool = False

    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None  # the default is a fresh one for each request
    choice: int = 0  # sequences that share a seed draw apart if this differs

    grammar: "Grammar | None" = None  # each request gets a copy, so one grammar serves many
    logprobs: int | None = None  # report each token's logprob, with this many of the likeliest tokens beside it
    prompt_logprobs: bool = False

    adapter: str | None = None  # one of those that the model has loaded

    fill_context: bool = False  # `max_new_tokens` defaults to the rest of the context, not to DEFAULT_NEW_TOKENS
    use_checkpoint_defaults: bool = True  # else sampling starts from greedy decoding with no filter or penalty

    def __post_init__(self) -> None:
        if self.min_new_tokens and self.grammar:
            raise InvalidInputError("`min_tokens` cannot be used with a grammar, which decides where the text ends")
        if self.grammar and (self.ignore_eos or self.stop_token_ids):
            name = "ignore_eos" if self.ignore_eos else "stop_token_ids"
            raise InvalidInputError(f"`{name}` cannot be used with a grammar, which decides where the text ends")
        Sampling(**self._given_sampling())  # refuses a value that is out of range

    def given(self) -> dict[str, Any]:
        """Returns the parameters that were set, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {field.name: values[field.name] for field in fields(self) if values[field.name] != field.default}

    def overridden_by(self, other: "GenerationParameters") -> "GenerationParameters":
        """Returns these parameters with those that `other` sets in their place.

        Two parameters say whether to sample, so either of `other`'s overrides both of these.
        """
        if other == NO_PARAMETERS:
            return self
        overrides = other.given()
        if other.do_sample is not None or other.temperature is not None:
            overrides |= {"do_sample": other.do_sample, "temperature": other.temperature}
        return replace(self, **overrides)

    def new_token_limit(self, room: int) -> int:
        """Returns the most tokens to generate, where the context has `room` tokens left after the prompt."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        room = max(1, room)  # a prompt that leaves none is then refused as too long
        return room if self.fill_context else min(room, DEFAULT_NEW_TOKENS)

    def sampling(self, config: "GenerationConfig") -> Sampling:
        """Returns the engine's sampling settings. The checkpoint's `config` supplies those that are not set."""
        defaults = _checkpoint_sampling(config) if self.use_checkpoint_defaults else {}
        settings = defaults | self._given_sampling()
        settings["temperature"] = self._temperature(default=defaults.get("temperature", 0.0))
        return Sampling(**settings)

    def _temperature(self, default: float) -> float:
        """Decides whether to sample: a temperature of 0 is greedy."""
        if self.do_sample is False:
            return 0.0
        if self.temperature is not None:
            return self.temperature
        if self.do_sample or self._has_filter():  # a filter would do nothing to greedy decoding
            return default or 1.0
        return default

    def _has_filter(self) -> bool:
        """Whether a filter is set to a value at which it rules out tokens."""
        return (
            self.top_k not in (None, 0, _TOP_K_OFF)
            or self.top_p not in (None, 1)
            or self.min_p not in (None, 0)
            or self.typical_p not in (None, 1)
        )

    def _given_sampling(self) -> dict[str, Any]:
        """Returns the fields of `Sampling` that were set."""
        values = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.top_k == _TOP_K_OFF:
            values["top_k"] = 0
        return {name: value for name, value in values.items() if value is not None}


NO_PARAMETERS = GenerationParameters()


def _checkpoint_sampling(config: "GenerationConfig") -> dict[str, Any]:
    """Returns the fields of `Sampling` that transformers' `generate()` would use with no arguments."""
    penalty = {"repetition_penalty": config.repetition_penalty or 1.0}
    if not config.do_sample:
        return penalty
    return {
        "temperature": 1.0 if config.temperature is None else config.temperature,
        "top_k": 50 if config.top_k is None else config.top_k,
        "top_p": 1.0 if config.top_p is None else config.top_p,
        "min_p": config.min_p or 0.0,
        "typical_p": config.typical_p or 1.0,
        **penalty,
    }
