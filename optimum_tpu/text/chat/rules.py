"""The grammar of a chat's reply, in the model's own format: free thinking, and then content or calls."""

import json
import re
from collections.abc import Sequence

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.conversation import Tool, ToolError
from optimum_tpu.text.chat.formats import CallFormat, JsonArguments, LiteralArguments, ReplyFormat, TaggedArguments
from optimum_tpu.text.chat.marks import ID, NAME
from optimum_tpu.text.lark import Lark
from optimum_tpu.text.schemas import GrammarSource, Json, closed, resolved, types_of, without_prose

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_GAP = r"/\n{1,2}/?"
_FLAT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$schema"}


def arguments_schema(tool: Tool) -> Json:
    """Returns the schema to which a call of the tool is held."""
    return closed(without_prose({"type": "object", **tool.parameters}))


def can_express(calls: CallFormat, schema: Json) -> bool:
    """Tells whether a grammar can hold a call to the schema. Outside JSON, it must describe each key by itself."""
    schema = resolved(schema, schema)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_flat = schema.keys() <= _FLAT_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
    is_flat = is_flat and all(isinstance(key, str) and key in properties for key in required)
    return isinstance(calls.arguments, JsonArguments) or is_flat


class ReplyRules:
    def __init__(self, lark: Lark, format: ReplyFormat) -> None:
        self._lark = lark
        self._format = format

    def start(self, *branches: str) -> str:
        """Returns the rule of a reply that may think, and goes on with one of the branches."""
        lark = self._lark
        rest = f"({' | '.join(branches)}) {lark.optional_special_tokens(self._format.turn_end)}"
        if not (thinking := self._format.thinking):
            return rest
        thought = f"{lark.text_until(thinking.closing)} {_GAP} {lark.literal(self._format.next_message)}"
        if thinking.begun:
            return f"{thought} {rest}"
        return f"({_GAP if thinking.on_a_new_line else ''} {lark.literal(thinking.opening)} {thought})? {rest}"

    def content(self, source: GrammarSource) -> str:
        return f"{self._lark.literal(self._format.content_opening)} {self._lark.part(source)}"

    def calls(self, calls: CallFormat, schemas: dict[str, Json], several: bool) -> str:
        """Returns the rule of a run of calls, of the functions that `schemas` names."""
        lark = self._lark
        # Where a header chooses between content and a call, the model must be able to write the one that it knows.
        openings = calls.openings if self._format.content_opening else [calls.opening]
        call = self._call(openings, self._bodies(calls, schemas))
        more = f"({self._between(calls)} {call})*" if several and calls.between is not None else ""
        gap = _GAP if marks.tags(calls.opening + calls.before) else ""
        return f"{gap} {lark.literal(calls.before)} {call} {more} {lark.literal(calls.after)} {gap}"

    def content_or_calls(self, formats: Sequence[CallFormat], tools: Sequence[Tool]) -> str:
        """Returns the rule of free content, in which a call of a strict tool fits its schema once it has opened."""
        lark = self._lark
        schemas = schemas_of_choice(formats, tools)
        if self._format.content_opening:
            return f"{lark.literal(self._format.content_opening)} TEXT | {self.calls(formats[0], schemas, True)}"
        branches = [branch for calls in formats for branch in self._opened_calls(calls, self._bodies(calls, schemas))]
        return f"({' | '.join(branches)})* TEXT"

    def _opened_calls(self, calls: CallFormat, bodies: dict[str, str]) -> list[str]:
        """Returns a rule for each way in which free text can turn into a call."""
        lark = self._lark
        starts = [calls.before + calls.opening]
        if not calls.opening.startswith(NAME):  # else only what stands before the first call marks it as one
            starts += calls.openings
        branches = []
        for start in dict.fromkeys(starts):
            first, *rest = marks.atoms(start)
            if marks.is_tag(first):
                more = f"({self._between(calls)} {self._call([calls.opening], bodies)})*"
                ending = f"{more} {lark.literal(calls.after)}" if calls.before and start == starts[0] else ""
                branches.append(f"{lark.text_until(first)} {self._call([''.join(rest)], bodies)} {ending}")
            elif start == calls.opening or not start.startswith("{"):
                # Any text may begin like this, so it is a call only from the end of a function's name.
                head, _, tail = start.removeprefix("{").partition(NAME)
                for name, body in bodies.items():
                    words = [*(atom for atom in marks.atoms(head) if not atom.isspace()), name, tail[:1]]
                    branches.append(f"{lark.text_until_spaced(words)} {self._spelled(tail[1:], name)} {body}")
        return branches

    def _between(self, calls: CallFormat) -> str:
        return self._lark.literal(calls.between) if calls.between and calls.between.strip() else _GAP

    def _call(self, openings: Sequence[str], bodies: dict[str, str]) -> str:
        branches = [f"{self._spelled(opening, name)} {body}" for opening in openings for name, body in bodies.items()]
        return self._lark.rule(" | ".join(branches))

    def _spelled(self, mark: str, name: str) -> str:
        """Returns the mark for one function, in the pieces in which a JSON answer that begins alike would be read."""
        parts = re.findall(r'"[^"]*"|[{}]|[^"{}]+|"', mark) if mark.startswith("{") else [mark]
        literals = ([self._lark.literal(text) for text in part.replace(NAME, name).split(ID)] for part in parts)
        return " ".join(" /[A-Za-z0-9]{1,9}/ ".join(texts) for texts in literals)

    def _bodies(self, calls: CallFormat, schemas: dict[str, Json]) -> dict[str, str]:
        """Returns, for each function, the rule of its call after the opening."""
        closing = self._lark.literal(calls.closing)
        return {name: self._lark.rule(f"{self._arguments(calls, x)} {closing}") for name, x in schemas.items()}

    def _arguments(self, calls: CallFormat, root: Json) -> str:
        lark = self._lark
        notation = calls.arguments
        if isinstance(notation, JsonArguments):
            return lark.part(root)
        schema = resolved(root, root)
        properties = schema.get("properties", {})
        separator = lark.literal(notation.separator) if isinstance(notation, LiteralArguments) else ""
        # The rules for the arguments that are left: where one has been written already, and where none has.
        later = first = '""'
        if (others := schema.get("additionalProperties", True)) is not False:
            other = self._argument(notation, lark.word_except(properties), others, root)
            later = lark.rule(f"({separator} {other})*")
            first = lark.rule(f"({other} {later})?")
        for key, value in reversed(properties.items()):
            argument = self._argument(notation, lark.literal(key), value, root)
            is_required = key in schema.get("required", ())
            first = lark.rule(f"{argument} {later}" + ("" if is_required else f" | {first}"))
            later = lark.rule(f"({separator} {argument}){'' if is_required else '?'} {later}")
        if isinstance(notation, LiteralArguments):
            return f"{lark.literal(notation.opening)} {first} {lark.literal(notation.closing)}"
        return first

    def _argument(self, notation: LiteralArguments | TaggedArguments, key: str, schema: object, root: Json) -> str:
        """Returns the rule of one key and its value: a string in the notation's way, and anything else as JSON."""
        lark = self._lark
        if isinstance(notation, TaggedArguments):
            key = f"{lark.literal(notation.before_key)} {key}"
            before_string, after_string = notation.before_string, notation.after_value
            before_json, after_json = notation.before_other, notation.after_value
        else:
            before_string, after_string = notation.assignment + notation.quote, notation.quote
            before_json, after_json = notation.assignment, ""
        has_bare_strings = isinstance(notation, TaggedArguments) or len(notation.quote) > 1
        strings, others = _strings_and_others(schema, root) if has_bare_strings else ([], resolved(schema, root))
        branches = [f"{lark.literal(before_string)} {self._bare_string(x, after_string)}" for x in strings]
        if others is not None:
            definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
            branches.append(f"{lark.literal(before_json)} {lark.part(definitions | others)} {lark.literal(after_json)}")
        return lark.rule(f"{key} ({' | '.join(branches)})")

    def _bare_string(self, schema: Json, closing: str) -> str:
        """Returns the rule of a string without quotes, and of the mark that closes it."""
        lark = self._lark
        if "enum" in schema:
            return f"({' | '.join(map(json.dumps, schema['enum']))}) {lark.literal(closing)}"
        if limits := [keyword for keyword in ("pattern", "minLength", "maxLength") if keyword in schema]:
            return lark.text_until(closing, **{keyword: schema[keyword] for keyword in limits})
        return lark.text_until(closing)


def schemas_of_choice(formats: Sequence[CallFormat], tools: Sequence[Tool]) -> dict[str, Json]:
    """Returns the schemas for calls that the model chooses to make, of which only strict tools' are held to theirs."""
    schemas = {tool.name: arguments_schema(tool) if tool.strict else _ANY_ARGUMENTS for tool in tools}
    for name, schema in schemas.items():
        if not all(can_express(calls, schema) for calls in formats):
            needs = "this model writes each argument apart, so the schema must be an object with `properties` alone"
            raise ToolError(f"`strict` is not supported for `{name}`: {needs}", "tools")
    return schemas


def _strings_and_others(schema: object, root: Json, depth: int = 0) -> tuple[list[Json], Json | None]:
    """Divides a schema into those of its strings, and one for all its other values, if it has any."""
    schema = resolved(schema, root)
    types = types_of(schema, root)
    if types and "string" not in types:
        return [], schema
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        strings, others = ([x for x in values if isinstance(x, str) == wanted] for wanted in (True, False))
        return [{"enum": strings}] if strings else [], {"enum": others} if others else None
    branches = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(branches, list) and not depth:
        divided = [_strings_and_others(branch, root, depth + 1) for branch in branches]
        rest = [others for _, others in divided if others is not None]
        return [x for strings, _ in divided for x in strings], {"anyOf": rest} if rest else None
    if unsupported := schema.keys() & {"format", "anyOf", "oneOf", "allOf"}:
        raise ToolError(f"`{min(unsupported)}` cannot be enforced on a string that this model writes bare", "tools")
    other_types = sorted((types or {"object", "array", "number", "boolean", "null"}) - {"string"})
    return [schema], schema | {"type": other_types} if other_types else None
