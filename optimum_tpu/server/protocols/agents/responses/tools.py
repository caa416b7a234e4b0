"""The tools of a request to `/v1/responses`. The model is offered each one as a function."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from optimum_tpu.server.protocols.agents.fields import by_type
from optimum_tpu.server.protocols.base import Body, ToolName
from optimum_tpu.server.settings import MAX_TOOLS
from optimum_tpu.text.chat.conversation import Tool, ToolError, paragraphs
from optimum_tpu.text.schemas import NO_ARGUMENTS, Json

FREE_TEXT = "input"  # the one parameter of the function that stands for a custom tool
_FREE_TEXT_SCHEMA = {
    "type": "object",
    "properties": {FREE_TEXT: {"type": "string"}},
    "required": [FREE_TEXT],
    "additionalProperties": False,
}


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Json = Field(NO_ARGUMENTS)
    strict: bool = False
    defer_loading: bool = False  # every tool is shown

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class FreeText(Body):
    type: Literal["text"]


class GrammarText(Body):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Body):
    """A tool that takes free text. The model is shown the text's grammar, but is not held to it."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Annotated[FreeText | GrammarText, by_type(FreeText | GrammarText)] = FreeText(type="text")
    defer_loading: bool = False

    def to_tool(self) -> Tool:
        grammar = None
        if isinstance(self.format, GrammarText):
            grammar = f"`{FREE_TEXT}` must fit this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(self.name, paragraphs([self.description, grammar]), _FREE_TEXT_SCHEMA)


SingleTool = FunctionTool | CustomTool


class Namespace(Body):
    """A group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[list[Annotated[SingleTool, by_type(SingleTool)]], Field(max_length=MAX_TOOLS, fail_fast=True)]


AnyTool = SingleTool | Namespace


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model knows it, and as the client does."""

    function: Tool
    name: str
    namespace: str | None
    takes_free_text: bool


def function_name(name: str, namespace: str | None) -> str:
    """Returns the name under which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name


def offered_tools(tools: Sequence[AnyTool]) -> dict[str, OfferedTool]:
    """Returns the tools by the names of their functions, with those of each namespace among the others."""
    offered: dict[str, OfferedTool] = {}
    for tool in (member for group in tools for member in _members(group)):
        if tool.function.name in offered:
            raise ToolError(f"two of the `tools` are named `{tool.function.name}`", "tools")
        offered[tool.function.name] = tool
    return offered


def free_text(arguments: str) -> str:
    """Returns a custom tool's input. Arguments of another form go to the tool as they are, for it to refuse."""
    fields = json.loads(arguments)
    return fields[FREE_TEXT] if fields.keys() == {FREE_TEXT} and isinstance(fields[FREE_TEXT], str) else arguments


def _members(group: AnyTool) -> list[OfferedTool]:
    if not isinstance(group, Namespace):
        return [_offer(group)]
    # What is said of the namespace is said once, with its first tool.
    return [_offer(tool, group.name, "" if index else group.description) for index, tool in enumerate(group.tools)]


def _offer(tool: SingleTool, namespace: str | None = None, preface: str = "") -> OfferedTool:
    function = tool.to_tool()
    description = paragraphs([preface, function.description])
    function = replace(function, name=function_name(tool.name, namespace), description=description)
    return OfferedTool(function, tool.name, namespace, takes_free_text=isinstance(tool, CustomTool))
