"""The names of a row's fields, and how a file's own spellings are matched to them."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Literal

from optimum_tpu.batch.parameters import PARAMETER_NAMES
from optimum_tpu.batch.replies import REPLY_NAMES

logger = logging.getLogger(__name__)
Work = Literal["generate", "score", "embed"]
_OPTIONS = {
    "generate": frozenset({"system", "parameters", *PARAMETER_NAMES, *REPLY_NAMES}),
    "score": frozenset({"system", "completion"}),
    "embed": frozenset({"prompt_name"}),
}
ID_NAMES = ("custom_id", "id")  # the first is OpenAI's, and wins
OPENAI_NAMES = frozenset({"custom_id", "method", "url", "body"})
_MAX_LISTED_NAMES = 12
_MAX_UNUSED_NAMES = 100  # rows of JSON can each have keys of their own


@lru_cache(1024)
def canonical(name: str) -> str:
    """Returns a name without regard to case and spacing: `Max New Tokens` is `max_new_tokens`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class Fields:
    """The fields that a job reads."""

    column: str | None = None
    in_template: tuple[str, ...] = ()
    id_column: str | None = None
    kept: tuple[str, ...] = ()
    work: Work = "generate"
    ignored: frozenset[str] = frozenset()  # as options. They can still hold the prompt, or be kept.
    has_adapters: bool = False  # without them, `adapter` is a field like any other

    @cached_property
    def prompt(self) -> tuple[str, ...]:
        """The names of the fields that the template needs, or else of those that may hold the prompt."""
        if self.in_template:
            return tuple(dict.fromkeys(map(canonical, self.in_template)))
        return (canonical(self.column),) if self.column else ("prompt", "messages")

    @cached_property
    def id(self) -> tuple[str, ...]:
        return (canonical(self.id_column),) if self.id_column else ID_NAMES

    @cached_property
    def options(self) -> frozenset[str]:
        """The names of the fields that say what to do with the prompt."""
        names = _OPTIONS[self.work] | {"adapter"} if self.has_adapters else _OPTIONS[self.work]
        return names.difference(self.prompt, self.ignored)

    @cached_property
    def _always_used(self) -> frozenset[str]:
        return self.options.union(self.prompt, self.id, map(canonical, self.kept))

    def is_openai_request(self, names: set[str]) -> bool:
        return names >= {"custom_id", "body"} and not self.in_template and "body" not in self.prompt

    def used(self, spellings: Iterable[Any]) -> list[Any]:
        """Returns those among a row's fields that the job reads."""
        names = {spelling: canonical(str(spelling)) for spelling in spellings}
        used = self._always_used
        if self.is_openai_request(set(names.values())):
            used |= OPENAI_NAMES
        return [spelling for spelling, name in names.items() if name in used]

    def has_prompt(self, spellings: Iterable[Any]) -> bool:
        """Whether a row with these fields has a prompt, or is a request of OpenAI's that holds one."""
        names = {canonical(str(spelling)) for spelling in spellings}
        if self.in_template:
            return names.issuperset(self.prompt)
        return not names.isdisjoint(self.prompt) or self.is_openai_request(names)

    def no_prompt_message(self, found: Iterable[Any]) -> str:
        """Returns the complaint about a row that has the fields `found`, and no prompt."""
        found = list(found)
        listing = f"the fields with a value are: {_listed(found) or 'none'}"
        if missing := _missing(self.in_template, found):
            return f"there is no `{missing}` for the template ({listing}); a brace that is meant as text is doubled"
        wanted = f"`{self.column}`" if self.column else "`prompt` or `messages`"
        return f"there is no {wanted} ({listing}); --column names another field"

    def missing_copy_message(self, found: Iterable[Any]) -> str | None:
        """Returns the complaint about an input that lacks a field to copy to the output, if it does."""
        found = list(found)
        id_columns = (self.id_column,) if self.id_column else ()
        for flag, names in (("--id-column", id_columns), ("--keep", self.kept)):
            if missing := _missing(names, found):
                return f"there is no `{missing}` for {flag} (the fields are: {_listed(found) or 'none'})"
        return None


class UnusedFields:
    """Warns of each field that a job does not use, once. It may be a misspelt option."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self._seen: set[Any] = set()
        self._has_named_system = False

    def note(self, spellings: Iterable[Any]) -> None:
        spellings = list(spellings)
        if self._seen.issuperset(spellings) or len(self._seen) > _MAX_UNUSED_NAMES:
            return
        known = self._seen.union(self._fields.used(spellings))
        self._seen.update(spellings)
        if unused := [spelling for spelling in spellings if spelling not in known]:
            logger.warning(f"These fields are not used: {_listed(unused)}. --keep copies a field to the output.")

    def note_system(self) -> None:
        if not self._has_named_system:
            logger.warning("The field `system` is not used where the prompt is plain text. --chat would use it.")
        self._has_named_system = True


def _missing(wanted: Iterable[str], found: Iterable[Any]) -> str | None:
    names = {canonical(str(spelling)) for spelling in found}
    return next((name for name in wanted if canonical(name) not in names), None)


def _listed(names: list[Any]) -> str:
    listed = ", ".join(repr(f"{name!s:.40}") for name in islice(names, _MAX_LISTED_NAMES))
    more = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {more} more" if more > 0 else listed
