"""The formats that have a line of JSON for each row: ours, and that of OpenAI's batches."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.outcomes import Choice, Embedding, Outcome, Reply
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.outputs.results import answer_fields, entry_of, kept_name
from optimum_tpu.batch.summary import Entry
from optimum_tpu.batch.values import as_text, for_json
from optimum_tpu.text.schemas import Json

_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # JSON allows them, yet readers split there
_OPENAI_ID = "batch_req_"  # and the row's position


def as_line(result: Result) -> bytes:
    text = json.dumps(result, ensure_ascii=False, allow_nan=False)
    text = text if text.isascii() else text.translate(_LINE_BREAKS)
    return text.encode(errors="backslashreplace") + b"\n"  # which spells a lone surrogate as JSON does


class LineFormat(ABC):
    suffix = ".jsonl"

    @abstractmethod
    def result(self, outcome: Outcome) -> Result: ...

    @abstractmethod
    def entry(self, result: Mapping[str, Any]) -> Entry | None: ...

    def read_line(self, line: bytes) -> Entry | None:
        """Returns the entry of the result on a line, or None if it holds none."""
        with suppress(ValueError, RecursionError):
            result = json.loads(line.decode("utf-8-sig"))
            return self.entry(result) if isinstance(result, dict) else None
        return None

    def has_error(self, line: bytes) -> bool:
        entry = self.read_line(line)
        return entry is not None and entry.error is not None

    def new_part(self) -> "_LinesPart":
        return _LinesPart()

    def read_part(self, file: Any) -> list[Entry | None]:
        return [self.read_line(line) for line in file.read().splitlines() if line.strip()]

    def without_errors(self, content: bytes) -> bytes:
        return b"".join(line for line in content.splitlines(keepends=True) if not self.has_error(line))


class _LinesPart:
    def __init__(self) -> None:
        self.size = 0
        self._lines: list[bytes] = []

    def add(self, result: Result) -> None:
        self._lines.append(as_line(result))
        self.size += len(self._lines[-1])

    def content(self) -> bytes:
        return b"".join(self._lines)


class JsonLines(LineFormat):
    def __init__(self, fields: Fields) -> None:
        self._has_id_column = fields.id_column is not None

    def result(self, outcome: Outcome) -> Result:
        kept = {kept_name(name): for_json(value) for name, value in outcome.kept.items()}
        return {"id": self._id(outcome), "row": outcome.position, **kept, **answer_fields(outcome)}

    def entry(self, result: Mapping[str, Any]) -> Entry | None:
        return entry_of(result)

    def _id(self, outcome: Outcome) -> Any:
        id = outcome.id
        if self._has_id_column:
            return for_json(id)
        if id is None:
            return outcome.position
        if isinstance(id, Integral):
            return int(id)
        return id if isinstance(id, float) and math.isfinite(id) else str(id)


class OpenAILines(LineFormat):
    def __init__(self, model: str) -> None:
        self._model = model

    def result(self, outcome: Outcome) -> Result:
        custom_id = as_text(outcome.position if outcome.id is None else outcome.id)
        line = {"id": f"{_OPENAI_ID}{outcome.position}", "custom_id": custom_id}
        if isinstance(outcome.answer, Reply):
            body = _reply_body(outcome.answer, outcome.position)
        elif isinstance(outcome.answer, Embedding):
            body = _embedding_body(outcome.answer)
        else:
            return line | {"response": None, "error": {"code": "invalid_request", "message": outcome.error}}
        body["model"] = outcome.adapter or self._model
        response = {"status_code": 200, "request_id": f"req_{outcome.position}", "body": body}
        return line | {"response": response, "error": None}

    def entry(self, result: Mapping[str, Any]) -> Entry | None:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            position = int(result["id"].removeprefix(_OPENAI_ID))
            if result["error"]:
                return Entry(position, str(result["error"]["message"]))
            body = result["response"]["body"]
            was_cut = any(choice["finish_reason"] == "length" for choice in body.get("choices", ()))
            usage = body["usage"]
            return Entry(position, None, was_cut, int(usage["prompt_tokens"]), int(usage.get("completion_tokens", 0)))
        return None


def _reply_body(reply: Reply, position: int) -> Json:
    return {
        "id": f"{'chatcmpl' if reply.is_chat else 'cmpl'}-{position}",
        "object": "chat.completion" if reply.is_chat else "text_completion",
        "created": int(time.time()),
        "choices": [_openai_choice(choice, index, reply.is_chat) for index, choice in enumerate(reply.choices)],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def _embedding_body(answer: Embedding) -> Json:
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": answer.embedding}],
        "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
    }


def _openai_choice(choice: Choice, index: int, is_chat: bool) -> Json:
    own: Json
    if is_chat:
        own = {"message": choice.message, "logprobs": None if choice.logprobs is None else {"content": choice.logprobs}}
    else:
        own = {"text": choice.message["content"], "logprobs": choice.logprobs}
    return {"index": index, **own, "finish_reason": choice.finish_reason}
