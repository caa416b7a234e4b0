"""Vertex AI's predictions: several bodies in one request, and a text for each."""

from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.any_body import AnyBody
from optimum_tpu.server.protocols.base import Body
from optimum_tpu.server.protocols.chat import ChatExchange
from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.server.protocols.completions import CompletionBody
from optimum_tpu.server.protocols.tgi import GenerateExchange
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece


def _check_number(instances: Any, info: ValidationInfo) -> Any:
    """Refuses too many instances before any of them is validated."""
    if isinstance(instances, list) and info.context:
        info.context.check("max_client_batch_size", "their number", len(instances))
    return instances


class VertexBody(Body):
    instances: Annotated[list[AnyBody], Field(min_length=1, fail_fast=True), BeforeValidator(_check_number)]


class VertexExchange:
    """A request to Vertex AI's route, whose instances are each an exchange of their own."""

    def __init__(self, body: VertexBody, model: ServedModel) -> None:
        self._instances = [_instance_exchange(instance, model) for instance in body.instances]
        self.decoders = [decoder for instance in self._instances for decoder in instance.decoders]
        self.prompt_characters = sum(instance.prompt_characters for instance in self._instances)

    def reply(self, outputs: list[list[Piece]]) -> Json:
        remaining = iter(outputs)
        predictions = []
        for instance in self._instances:
            own_outputs = islice(remaining, len(instance.decoders))
            renumbered = [_with_index(pieces, index) for index, pieces in enumerate(own_outputs)]
            predictions.append(instance.prediction(renumbered))
        return {"predictions": predictions}


def _instance_exchange(body: AnyBody, model: ServedModel) -> GenerateExchange | ChatExchange:
    if isinstance(body, CompletionBody):
        raise InvalidInputError("an instance has `inputs` or `messages`, not `prompt`")
    if body.stream or (isinstance(body, ChatBody) and body.n > 1):
        raise InvalidInputError("a prediction is one whole text, so an instance takes neither `stream` nor `n`")
    return ChatExchange(body, model) if isinstance(body, ChatBody) else GenerateExchange(body, model)


def _with_index(pieces: list[Piece], index: int) -> list[Piece]:
    return [replace(piece, index=index) for piece in pieces]
