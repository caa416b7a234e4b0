"""The grammar of a chat's reply, in the model's own format: free thinking, and then content or calls."""

import re
from collections.abc import Sequence
from itertools import product

from optimum_tpu.text.chat import marks
from optimum_tpu.text.chat.argument_rules import arguments_rule, can_express
from optimum_tpu.text.chat.conversation import Tool, ToolError
from optimum_tpu.text.chat.formats import CallFormat, ReplyFormat
from optimum_tpu.text.chat.marks import ID, NAME
from optimum_tpu.text.lark import Lark
from optimum_tpu.text.schemas import GrammarSource, Json, bare_bones, closed

_ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_GAP = r"/\n{1,2}/?"


def arguments_schema(tool: Tool) -> Json:
    """Returns the schema to which a call of the tool is held."""
    return closed(bare_bones({"type": "object", **tool.parameters}))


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
        schemas = schemas_of_choice(formats, tools)
        if self._format.content_opening:
            return self._messages(self.calls(formats[0], schemas, several=True))
        branches = [branch for calls in formats for branch in self._opened_calls(calls, self._bodies(calls, schemas))]
        return f"({' | '.join(branches)})* TEXT"

    def _messages(self, calls: str) -> str:
        """Returns the rule of a reply whose headers say what follows: content, or calls after an optional preamble."""
        lark = self._lark
        format = self._format
        if format.thinking:  # all of a reply's messages but its last end alike
            headers = " | ".join(map(lark.literal, (format.content_opening, *format.other_marks)))
            calls = f"(({headers}) TEXT {lark.literal(format.thinking.closing + format.next_message)})? {calls}"
        return f"{lark.literal(format.content_opening)} TEXT | {calls}"

    def _opened_calls(self, calls: CallFormat, bodies: dict[str, str]) -> list[str]:
        """Returns a rule for each way in which free text can turn into a call."""
        starts = [calls.before + calls.opening]
        if not calls.opening.startswith(NAME):  # else only what stands before the first call marks it as one
            starts += calls.openings
        tagged = [start for start in dict.fromkeys(starts) if marks.is_tag(marks.atoms(start)[0])]
        untagged = [start for start in starts if start not in tagged]
        return [self._from_its_tag(start, calls, bodies) for start in tagged] + self._from_its_name(untagged, bodies)

    def _from_its_tag(self, start: str, calls: CallFormat, bodies: dict[str, str]) -> str:
        """Returns the rule of a text up to a tag such as `<tool_call>`, and of the calls that must follow."""
        lark = self._lark
        tag, *rest = marks.atoms(start)
        rule = f"{lark.text_until(tag)} {self._call([''.join(rest)], bodies)}"
        if calls.before and start.startswith(calls.before):  # a section, which must be closed too
            rule += f" ({self._between(calls)} {self._call([calls.opening], bodies)})* {lark.literal(calls.after)}"
        return rule

    def _from_its_name(self, starts: list[str], bodies: dict[str, str]) -> list[str]:
        """Returns the rules of a text up to the likes of `{"name": "weather"`. Less than that could be any text."""
        tails: dict[tuple[str, str], list[str]] = {}  # by what stands before the name, and its closing character
        for head, _, tail in (start.partition(NAME) for start in starts):
            tails.setdefault((head, tail[:1]), []).append(tail[1:])
        rules = []
        for ((head, after_name), own_tails), (name, body) in product(tails.items(), bodies.items()):
            words = [*(atom for atom in marks.atoms(head) if not atom.isspace()), name, after_name]
            rules.append(f"{self._lark.text_until_spaced(words)} {self._call(own_tails, {name: body})}")
        return rules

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
        lark = self._lark
        rules = {name: arguments_rule(lark, calls.arguments, schema) for name, schema in schemas.items()}
        return {name: lark.rule(f"{rule} {lark.literal(calls.closing)}") for name, rule in rules.items()}


def schemas_of_choice(formats: Sequence[CallFormat], tools: Sequence[Tool]) -> dict[str, Json]:
    """Returns the schemas for calls that the model chooses to make, of which only strict tools' are held to theirs."""
    schemas = {tool.name: arguments_schema(tool) if tool.strict else _ANY_ARGUMENTS for tool in tools}
    for name, schema in schemas.items():
        if not all(can_express(calls.arguments, schema) for calls in formats):
            needs = (
                "this model writes each argument apart, so the schema must be an object with plainly named `properties`"
            )
            raise ToolError(f"`strict` is not supported for `{name}`: {needs}", "tools")
    return schemas
