"""Reads the value of a flag that takes a text, or the name of a file that holds it."""

import io
import os
import re
from typing import Any

from optimum_tpu.batch.readers.decoding import decoded, decoding_problem
from optimum_tpu.batch.storage import Location, cause_of
from optimum_tpu.errors import InvalidInputError

# A file that is missing must not become a prompt, so a value like this is a name whether or not there is one.
_SUFFIX = r"\.(txt|md|json|ya?ml|jinja2?|j2|tmpl|tpl|template|prompt)"
_FILE_NAME = re.compile(rf"[^\s{{}}]*(/[^\s{{}}]+|{_SUFFIX})|[^\n{{}}]*/[^\n{{}}]*{_SUFFIX}", re.IGNORECASE)


def text_or_file(value: str) -> str:
    if not (_FILE_NAME.fullmatch(value) or os.path.isfile(value)):
        return value
    try:
        content: Any = io.BytesIO(Location.of(value).read())
        text = decoded(io.BufferedReader(content), encoding=None).read()
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {value}, which is taken for a file's name: {cause_of(error)}") from None
    if decoding_problem(text):
        raise InvalidInputError(f"{value} is not UTF-8: save it as that")
    return text.replace("\r\n", "\n").removesuffix("\n")  # as an editor adds them
