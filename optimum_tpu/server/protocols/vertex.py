"""Vertex AI's predictions: several bodies in one request, and a text for each."""

from dataclasses import replace
from itertools import islice

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.exchange import Json, Piece
from optimum_tpu.server.protocols.base import ChatBody, CompletionBody, GenerateBody, VertexBody
from optimum_tpu.server.protocols.chat import ChatExchange
from optimum_tpu.server.protocols.tgi import GenerateExchange
from optimum_tpu.text.model import Model


class VertexExchange:
    def __init__(self, body: VertexBody, model: Model) -> None:
        model.settings.check("max_client_batch_size", "the number of `instances`", len(body.instances))
        self._instances = [_instance(instance, model) for instance in body.instances]
        self.jobs = [job for instance in self._instances for job in instance.jobs]
        self.characters = sum(instance.characters for instance in self._instances)

    def reply(self, outputs: list[list[Piece]]) -> Json:
        rest = iter(outputs)
        predictions = []
        for instance in self._instances:
            own = enumerate(islice(rest, len(instance.jobs)))
            predictions.append(instance.prediction([[replace(x, index=i) for x in pieces] for i, pieces in own]))
        return {"predictions": predictions}


def _instance(body: GenerateBody | ChatBody | CompletionBody, model: Model) -> GenerateExchange | ChatExchange:
    if isinstance(body, CompletionBody):
        raise InvalidInputError("an instance has `inputs` or `messages`, not `prompt`")
    if body.stream or (isinstance(body, ChatBody) and body.n > 1):
        raise InvalidInputError("a prediction is one whole text, so an instance takes neither `stream` nor `n`")
    return ChatExchange(body, model) if isinstance(body, ChatBody) else GenerateExchange(body, model)
