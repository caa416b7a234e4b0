"""A row as a reader finds it, and how the names of its fields are matched."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Record:
    place: str  # the file and the line, for messages
    value: Any = None  # a mapping of fields, or a bare prompt
    problem: str | None = None  # why it could not be read


@lru_cache(1024)
def canonical(name: str) -> str:
    """`Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_names(column: str | None) -> tuple[str, ...]:
    return (canonical(column),) if column else ("prompt", "messages")


def no_prompt(column: str | None, found: Iterable[Any]) -> str:
    wanted = f"`{column}`" if column else "`prompt` or `messages`"
    names = ", ".join(repr(str(name)[:40]) for name in list(found)[:12]) or "none"
    return f"there is no {wanted} (the fields with a value are: {names}); --column names another field"
