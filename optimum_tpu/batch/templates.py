"""A job's prompt template: text with the names of fields in braces."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any, Self

from optimum_tpu.batch.fields import canonical
from optimum_tpu.batch.values import as_text, quoted
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.escaping import FilledText

_ADVICE = "write a field as {name}, and a brace that is meant as text twice"


@dataclass(frozen=True)
class Template:
    """A template, split at its fields. Values are only joined in, so nothing in one is ever taken for a field."""

    texts: tuple[str, ...]  # before each field, and after the last
    names: tuple[str, ...]

    @classmethod
    def parse(cls, source: str) -> Self:
        try:
            parts = list(Formatter().parse(source))
        except ValueError as error:
            raise InvalidInputError(f"the `template` cannot be read ({error}): {_ADVICE}") from None
        texts = [""]
        names = []
        for text, name, format, conversion in parts:
            texts[-1] += text
            if name is None:
                continue
            if format or conversion or not name.strip():
                raise InvalidInputError(f"the `template` has no plain name after {quoted(texts[-1][-30:])}: {_ADVICE}")
            names.append(name)
            texts.append("")
        if not names:
            raise InvalidInputError(f"the `template` names no field, so all rows would be alike: {_ADVICE}")
        return cls(tuple(texts), tuple(names))

    def fill(self, values: Mapping[str, Any]) -> FilledText:
        """Returns the text for a row's values, which are under their canonical names."""
        parts = [self.texts[0]]
        for name, text in zip(self.names, self.texts[1:]):
            parts += (as_text(values[canonical(name)]), text)
        return FilledText(parts)
