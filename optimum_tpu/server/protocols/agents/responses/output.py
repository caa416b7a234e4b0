"""The items in a response's `output`: for each kind, its JSON and the events that stream it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from optimum_tpu.server.protocols.agents.blocks import Block
from optimum_tpu.server.protocols.agents.responses.tools import OfferedTool, free_text
from optimum_tpu.text.schemas import Json


class OutputItem(ABC):
    """A block as an item, which has one id in every event and in the final response."""

    id_prefix: str

    def __init__(self, block: Block, output_index: int) -> None:
        self._block = block
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._output_index = output_index

    @abstractmethod
    def finished(self) -> Json:
        """Returns the item, once its block has ended."""

    @abstractmethod
    def opening_events(self) -> list[Json]: ...

    @abstractmethod
    def growing_events(self, text: str) -> list[Json]: ...

    @abstractmethod
    def closing_events(self) -> list[Json]: ...

    @property
    def is_sent(self) -> bool:
        """Whether the stream has told of the item, once its block has ended."""
        return True

    @property
    def _status(self) -> str:
        return "completed" if self._block.is_whole else "incomplete"

    def _added(self, item: Json) -> Json:
        return {"type": "response.output_item.added", "output_index": self._output_index, "item": item}

    def _done(self) -> Json:
        return {"type": "response.output_item.done", "output_index": self._output_index, "item": self.finished()}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._output_index, **fields}


class _TextItem(OutputItem):
    """An item whose content is one part of text."""

    part_type: str
    item_fields: ClassVar[Json]
    part_fields: ClassVar[Json] = {}
    event_fields: ClassVar[Json] = {}

    def finished(self) -> Json:
        return self._item(self._status, [self._part(self._block.text)])

    def opening_events(self) -> list[Json]:
        part_added = self._event("content_part.added", content_index=0, part=self._part(""))
        return [self._added(self._item("in_progress", [])), part_added]

    def growing_events(self, text: str) -> list[Json]:
        return [self._event(f"{self.part_type}.delta", content_index=0, delta=text, **self.event_fields)]

    def closing_events(self) -> list[Json]:
        text = self._block.text
        return [
            self._event(f"{self.part_type}.done", content_index=0, text=text, **self.event_fields),
            self._event("content_part.done", content_index=0, part=self._part(text)),
            self._done(),
        ]

    def _item(self, status: str, content: list[Json]) -> Json:
        return {"id": self._id, **self.item_fields, "status": status, "content": content}

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text, **self.part_fields}


class _Message(_TextItem):
    id_prefix = "msg"
    part_type = "output_text"
    item_fields: ClassVar[Json] = {"type": "message", "role": "assistant"}
    part_fields: ClassVar[Json] = {"annotations": [], "logprobs": []}
    event_fields: ClassVar[Json] = {"logprobs": []}


class _Reasoning(_TextItem):
    id_prefix = "rs"
    part_type = "reasoning_text"
    item_fields: ClassVar[Json] = {"type": "reasoning", "summary": []}


class _Call(OutputItem):
    def __init__(self, block: Block, output_index: int, tool: OfferedTool) -> None:
        super().__init__(block, output_index)
        self._head = {"id": self._id, "call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            self._head["namespace"] = tool.namespace


class _FunctionCall(_Call):
    id_prefix = "fc"

    def finished(self) -> Json:
        return self._item(self._status, self._block.text)

    def opening_events(self) -> list[Json]:
        return [self._added(self._item("in_progress", ""))]

    def growing_events(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def closing_events(self) -> list[Json]:
        if not self._block.is_whole:
            return [self._done()]
        return [self._event("function_call_arguments.done", arguments=self._block.text), self._done()]

    def _item(self, status: str, arguments: str) -> Json:
        return {"type": "function_call", **self._head, "status": status, "arguments": arguments}


class _CustomCall(_Call):
    """A call with free text. It is sent only when whole: it has no status, and half a text looks like all of it."""

    id_prefix = "ctc"

    @property
    def is_sent(self) -> bool:
        return self._block.is_whole

    def finished(self) -> Json:
        return self._item(free_text(self._block.text))

    def opening_events(self) -> list[Json]:
        return []

    def growing_events(self, text: str) -> list[Json]:
        return []

    def closing_events(self) -> list[Json]:
        if not self.is_sent:
            return []
        text = free_text(self._block.text)
        return [
            self._added(self._item("")),
            self._event("custom_tool_call_input.delta", delta=text),
            self._event("custom_tool_call_input.done", input=text),
            self._done(),
        ]

    def _item(self, text: str) -> Json:
        return {"type": "custom_tool_call", **self._head, "input": text}


def output_item(block: Block, output_index: int, tools: Mapping[str, OfferedTool]) -> OutputItem:
    """Returns the item for a block. `tools` are by the names of their functions."""
    match block.kind:
        case "content":
            return _Message(block, output_index)
        case "reasoning":
            return _Reasoning(block, output_index)
        case "call":
            tool = tools[block.name]
            return (_CustomCall if tool.takes_free_text else _FunctionCall)(block, output_index, tool)
