"""The types of the fields that both protocols have: objects told apart by their `type`, and lists of texts."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, WrapValidator

from optimum_tpu.server.protocols.base import Body
from optimum_tpu.text.chat.conversation import paragraphs

MAX_PARTS = 16_384  # of a history: its messages, items, blocks and parts together
_NESTING_FIELDS = ("content", "output", "summary")
_NESTING_DEPTH = 3  # a message, its blocks, and the parts of a tool's result


class Part(Body):
    """A part of a history. Clients send a reply back with fields of their own, so those are let through."""

    model_config = ConfigDict(extra="ignore")


def by_type(union: Any, default: str | None = None) -> WrapValidator:
    """Returns the validator that reads an object as the member of `union` that its `type` names."""
    members = get_args(union) or (union,)
    classes = {name: member for member in members for name in get_args(member.model_fields["type"].annotation)}

    def validate(value: Any, _: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("expected an object")
        name = value.get("type") or default
        if not isinstance(name, str):
            raise ValueError("expected a string as `type`")
        if name not in classes:
            raise ValueError(f"the type {name[:64]!a} is not supported, only {', '.join(classes)}")
        return classes[name].model_validate(value | {"type": name})

    return WrapValidator(validate)


def text_as_list(value: Any) -> Any:
    """Returns the list of one part that a plain string is short for."""
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def check_part_count(history: Any) -> Any:
    """Refuses a history of too many parts before any of them is read, which takes far longer than to count them."""
    lists = [history] if isinstance(history, list) else []
    count = 0
    for _ in range(_NESTING_DEPTH):
        count += sum(map(len, lists))
        if count > MAX_PARTS:
            raise ValueError(f"can have at most {MAX_PARTS} messages, items and parts together")
        objects = (part for parts in lists for part in parts if isinstance(part, dict))
        lists = [part[name] for part in objects for name in _NESTING_FIELDS if isinstance(part.get(name), list)]
    return history


class TextPart(Part):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Texts = Annotated[
    list[Annotated[TextPart, by_type(TextPart)]],
    Field(fail_fast=True),
    BeforeValidator(text_as_list),
]


def text_of(parts: Sequence[TextPart]) -> str:
    return paragraphs(part.text for part in parts)
