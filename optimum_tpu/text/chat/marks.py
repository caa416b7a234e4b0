"""The marks that a template writes around thinking and calls: how they are compared, and how they are found."""

import re
from itertools import takewhile

import regex

# In a mark, these stand for a function's name and for the id of its call.
NAME = "\ue000"
ID = "\ue001"
NAME_CHARACTER = r"[\w.:/-]"
# Bounded, because text that may still become a mark is searched again with each token.
SPACE = r"\s{0,16}"
_TAG = r"<[^<>\n\ue000\ue001]{1,60}>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|[^\W_]+|\s+|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Cuts a text into tags, words, runs of white space and single characters."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return re.fullmatch(_TAG, atom) is not None


def tags(text: str) -> list[str]:
    return re.findall(_TAG, text)


def common_start(first: str, second: str) -> str:
    return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(atoms(first), atoms(second))))


def common_end(first: str, second: str) -> str:
    pairs = zip(reversed(atoms(first)), reversed(atoms(second)))
    return "".join(reversed([a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))


def pattern(mark: str) -> str:
    """Returns a pattern for the mark, with any white space between its atoms and none around it."""
    parts = SPACE.join(_atom_pattern(atom) for atom in atoms(mark) if not atom.isspace())
    return rf"{parts}(?!{NAME_CHARACTER})" if mark.rstrip().endswith(NAME) else parts


def pattern_at_the_end(mark: str) -> str:
    """Returns a pattern for the mark, or for any start of it with which the reply ends."""
    nested = ""
    for atom in reversed([atom for atom in atoms(mark) if not atom.isspace()]):
        nested = rf"{SPACE}(?:\Z|{_atom_pattern(atom)}{nested})"
    return nested


def _atom_pattern(atom: str) -> str:
    placeholders = {NAME: rf"(?P<name>{NAME_CHARACTER}{{1,128}})", ID: r"[\w-]{1,64}"}
    return placeholders.get(atom) or regex.escape(atom)
