"""What callers ask of the engine, and what it answers."""

import math
import secrets
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from numbers import Integral, Real
from operator import attrgetter
from types import UnionType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from optimum_tpu.engine.hidden import HiddenStates, States
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.errors import DeviceError, InvalidInputError, UnsupportedError

MAX_TOP_LOGPROBS = 20
NO_TOKEN = -1  # drawn for a row whose scores are NaN, or all -inf
Finish = Literal["length", "eos", "cancelled", "error"]
# The built-in types come first, since a check against an abstract class takes microseconds.
_WHOLE = int | Integral
_NUMBER = float | int | Real


class NoSuchVariantError(UnsupportedError):
    """The model cannot take a request's embeddings, or cannot give its hidden states. Other requests go on."""


class NoTokenError(DeviceError):
    """One request's scores left nothing to draw. The engine and the other requests go on."""


def _check(owner: object, name: str, kind: UnionType, holds: Callable[[Any], bool], expected: str) -> None:
    value = getattr(owner, name)
    if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
        raise InvalidInputError(f"`{name}` must be {expected}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. The defaults are greedy.

    The steps apply in transformers' order: bias, penalties, temperature, top-k, top-p, min-p, typical-p.
    A draw depends only on `seed`, `choice` and the number of tokens generated so far.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0  # counts the prompt too, as in transformers
    frequency_penalty: float = 0.0  # these two count generated tokens only, as in OpenAI's API
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    choice: int = 0  # tells apart several completions under one seed

    def __post_init__(self) -> None:
        _check(self, "temperature", _NUMBER, lambda x: 0 <= x < 1e30, "0 or more")
        _check(self, "top_k", _WHOLE, lambda x: x >= 0, "a whole number, 0 or more")
        _check(self, "top_p", _NUMBER, lambda x: 0 <= x <= 1, "between 0 and 1")
        _check(self, "min_p", _NUMBER, lambda x: 0 <= x <= 1, "between 0 and 1")
        _check(self, "typical_p", _NUMBER, lambda x: 0 < x <= 1, "above 0 and at most 1")
        _check(self, "repetition_penalty", _NUMBER, lambda x: 1e-30 < x < 1e30, "above 0")
        _check(self, "frequency_penalty", _NUMBER, lambda x: abs(x) < 1e30, "finite")
        _check(self, "presence_penalty", _NUMBER, lambda x: abs(x) < 1e30, "finite")
        _check(self, "seed", _WHOLE, lambda x: True, "a whole number")
        if not all(isinstance(token, Integral) for token in self.logit_bias):
            raise InvalidInputError("`logit_bias` keys must be token ids")
        if not all(abs(bias) <= sys.float_info.max or bias == -math.inf for bias in self.logit_bias.values()):
            raise InvalidInputError("`logit_bias` values must be finite or -inf")


class Constraint(Protocol):
    """Limits one request's tokens, as a grammar does.

    The engine's thread calls it between two steps, so each step has a launch of its own while the request runs.
    A class that can find many masks faster together has a static `prepare_all(constraints)`, which is called first.
    Its request gets drafts only if it has a `copy()`, to advance along them.
    """

    def allowed(self) -> np.ndarray | None:
        """Returns the tokens that may come next, or None for all of them.

        They are int32 `[ceil(vocabulary / 32)]`, with bit `t % 32` of word `t // 32` set for token `t`.
        """

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int  # 0 only runs the prompt, for its logprobs or logits
    sampling: Sampling = field(default_factory=Sampling)
    eos_token_ids: Collection[int] = ()
    min_new_tokens: int = 0  # EOS is masked until then
    logprobs: int | None = None  # report each token's logprob, with this many of the likeliest tokens beside it
    prompt_logprobs: bool = False  # report the same for the prompt
    logits: int = 0  # report raw logits at this many of the prompt's last positions
    drawn_logits: bool = False  # report the raw logits from which each token is drawn
    constraint: Constraint | None = None
    adapter: str | None = None  # the name of one that is loaded
    # By position, float32 `[H]` in place of the embedding of the prompt's token. Penalties still count that token.
    embeddings: Mapping[int, np.ndarray] = field(default_factory=dict)
    hidden_states: HiddenStates | None = None
    speculation: Speculation | None = None  # in place of the engine's own
    drawn_before: int = 0  # tokens at the prompt's end that another request drew, whose noise this one carries on

    def __post_init__(self) -> None:
        if not len(self.prompt):
            raise InvalidInputError("the prompt is empty: it needs at least one token")
        _check(self, "max_new_tokens", _WHOLE, lambda x: x >= 0, "a whole number, 0 or more")
        _check(self, "min_new_tokens", _WHOLE, lambda x: x >= 0, "a whole number, 0 or more")
        _check(self, "logits", _WHOLE, lambda x: 0 <= x <= len(self.prompt), "within the prompt's length")
        if self.logprobs is not None:
            _check(self, "logprobs", _WHOLE, lambda x: 0 <= x <= MAX_TOP_LOGPROBS, f"0 to {MAX_TOP_LOGPROBS}")
        if self.hidden_states:
            positions = self.hidden_states.positions
            if not 0 <= positions.start < positions.stop <= len(self.prompt):
                raise InvalidInputError("`hidden_states` must be of one position or more, within the prompt's length")
        if bool(self.logits) + self.drawn_logits + self.prompt_logprobs > 1:
            raise InvalidInputError("ask for only one of `logits`, `drawn_logits` and `prompt_logprobs`")

    @property
    def is_read_each_step(self) -> bool:
        """A constraint must see each token before the next is drawn, and logits are too large to pile up."""
        return self.constraint is not None or self.drawn_logits

    @property
    def can_be_drafted(self) -> bool:
        return not self.drawn_logits and (self.constraint is None or hasattr(self.constraint, "copy"))


Top = tuple[tuple[int, float], ...]  # the likeliest tokens' ids and logprobs, likeliest first


class Token(NamedTuple):
    """A token with its logprobs, which are the model's own, before any bias, penalty or temperature."""

    id: int
    logprob: float | None = None
    top: Top = ()


@dataclass(slots=True)  # not frozen, which would make it five times as slow to build
class Update:
    """News of one request. Its last update, and only that one, has `finish`."""

    index: int  # the request's place among those submitted together
    tokens: Sequence[int] = ()  # all that one launch drew. An EOS token is reported too, and an error has none.
    logprobs: Sequence[float] = ()  # of the same tokens, if asked for
    tops: Sequence[Top] = ()  # likewise
    finish: Finish | None = None
    error: Exception | None = None
    prompt: tuple[Token, ...] | None = None  # in the first update, if asked for; the first token has no logprob
    logits: Sequence[np.ndarray] = ()  # float32 [vocabulary]: the prompt's in the first update, or the tokens'
    hidden_states: States | None = None  # in the first update, if asked for
    queued_seconds: float = 0.0  # from submission to the first step
    cached_tokens: int = 0  # of the prompt, which the prefix cache had

    def scored_tokens(self) -> list[Token]:
        """Returns the tokens, each with what was asked for of its logprobs."""
        return list(map(Token, self.tokens, self.logprobs or repeat(None), self.tops or repeat(())))

    def __reduce__(self) -> tuple:
        """Pickles it in a quarter of the usual time."""
        return Update, _fields_of_update(self)


_fields_of_update = attrgetter(*Update.__slots__)


Listener = Callable[[Update], None]
