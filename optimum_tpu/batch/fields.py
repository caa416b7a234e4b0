"""The names of a row's fields, and how a file's own spellings are matched to them."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from optimum_tpu.batch.parameters import PARAMETER_NAMES

# These label a row or wrap its fields. The first two are ours; the others are those of OpenAI's batch files.
ENVELOPE_NAMES = frozenset({"id", "parameters", "custom_id", "url", "body"})
_FIXED_NAMES = PARAMETER_NAMES | ENVELOPE_NAMES | {"completion"}
_MAX_LISTED_NAMES = 12


@lru_cache(1024)
def canonical(name: str) -> str:
    """Returns a name without regard to case and spacing: `Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_names(column: str | None) -> tuple[str, ...]:
    """Returns the names of the fields that may hold the prompt, given the job's `column`."""
    return (canonical(column),) if column else ("prompt", "messages")


@cache
def used_names(column: str | None) -> frozenset[str]:
    """Returns the names of all the fields that a job reads."""
    return _FIXED_NAMES.union(prompt_names(column))


def names_a_prompt(names: Iterable[Any], column: str | None) -> bool:
    """Whether a row with these fields has a prompt, or is a request of OpenAI's that holds one."""
    found = {canonical(str(name)) for name in names}
    return not found.isdisjoint(prompt_names(column)) or found >= {"custom_id", "body"}


def no_prompt_message(column: str | None, found: Iterable[Any]) -> str:
    """Returns the complaint about a row that has the fields `found`, and no prompt."""
    wanted = f"`{column}`" if column else "`prompt` or `messages`"
    listed = ", ".join(repr(f"{name!s:.40}") for name in islice(found, _MAX_LISTED_NAMES))
    return f"there is no {wanted} (the fields with a value are: {listed or 'none'}); --column names another field"
