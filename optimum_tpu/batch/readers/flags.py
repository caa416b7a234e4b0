"""Reads the value of a flag that takes a text, or the name of a file that holds it."""

import os
import re

from optimum_tpu.batch.readers.decoding import decoding_problem
from optimum_tpu.batch.readers.sources import Source
from optimum_tpu.batch.storage import Location, cause_of
from optimum_tpu.errors import InvalidInputError

# A file that is missing must not become a prompt, so a value like this is a name whether or not there is one.
_FILE_NAME = re.compile(r"[^\s{}]+\.(txt|md|json|jinja|j2|tmpl|tpl|template|prompt)|\w+://\S+", re.IGNORECASE)


def text_or_file(value: str) -> str:
    if not (_FILE_NAME.fullmatch(value) or os.path.isfile(value)):
        return value
    location = Location.of(value)
    try:
        with Source(location, location.stamp()).open_text(encoding=None) as file:
            text = file.read()
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {value}: {cause_of(error)}") from None
    if decoding_problem(text):
        raise InvalidInputError(f"{value} is not UTF-8: save it as that")
    return text.replace("\r\n", "\n").removesuffix("\n")  # as an editor adds them
