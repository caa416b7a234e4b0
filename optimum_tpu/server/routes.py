"""The routes. Each only says which translation its body gets."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response

from optimum_tpu import __version__
from optimum_tpu.server import responses
from optimum_tpu.server.exchange import Json, StreamedExchange
from optimum_tpu.server.protocols.base import AnyBody, ChatBody, CompletionBody, GenerateBody, VertexBody
from optimum_tpu.server.protocols.chat import ChatExchange, tokenize_chat
from optimum_tpu.server.protocols.completions import CompletionExchange
from optimum_tpu.server.protocols.tgi import GenerateExchange, tokenize
from optimum_tpu.server.protocols.vertex import VertexExchange
from optimum_tpu.server.service import Service
from optimum_tpu.text.model import Model

router = APIRouter()


def _service(request: Request) -> Service:
    return request.app.state.service


async def _answer(request: Request, prepare: Callable[[Model], StreamedExchange], stream: bool) -> Response:
    if stream:
        return await responses.streamed(_service(request), prepare, request.scope["path"])
    return await responses.whole(_service(request), prepare)


async def _compute(request: Request, function: Callable[[Model], Any]) -> Response:
    service = _service(request)
    model = service.model
    service.admit()
    return await service.work(lambda: responses.json_response(function(model)))


@router.post("/generate")
async def generate(body: GenerateBody, request: Request) -> Response:
    """Generates text, and streams it if `stream` is true."""
    return await _answer(request, partial(GenerateExchange, body), body.stream)


@router.post("/generate_stream")
async def generate_stream(body: GenerateBody, request: Request) -> Response:
    """Generates text, with a server-sent event for each token."""
    return await generate(body.model_copy(update={"stream": True}), request)


@router.post("/")
async def generate_at_root(body: GenerateBody, request: Request) -> Response:
    """As `/generate`, but the reply is in a list, and `return_full_text` defaults to true."""
    return await _answer(request, partial(GenerateExchange, body, at_root=True), body.stream)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, request: Request) -> Response:
    """OpenAI's chat completions."""
    return await _answer(request, partial(ChatExchange, body), body.stream)


@router.post("/v1/completions")
async def completions(body: CompletionBody, request: Request) -> Response:
    """OpenAI's completions."""
    return await _answer(request, partial(CompletionExchange, body), body.stream)


@router.post("/invocations")
async def invocations(body: Annotated[AnyBody, Body()], request: Request) -> Response:
    """SageMaker's route, which takes the body of `/`, of chat or of completions."""
    if isinstance(body, ChatBody):
        return await chat_completions(body, request)
    if isinstance(body, CompletionBody):
        return await completions(body, request)
    return await generate_at_root(body, request)


@router.post("/vertex")
async def vertex(body: VertexBody, request: Request) -> Response:
    """Vertex AI's route: a text for each instance."""
    return await responses.whole(_service(request), partial(VertexExchange, body))


@router.post("/tokenize")
async def tokenize_text(body: GenerateBody, request: Request) -> Response:
    """The tokens of `inputs`."""
    return await _compute(request, partial(tokenize, body))


@router.post("/chat_tokenize")
async def chat_tokenize(body: ChatBody, request: Request) -> Response:
    """The prompt that the chat template makes, and its tokens."""
    return await _compute(request, partial(tokenize_chat, body))


@router.get("/")
@router.get("/ping")
@router.get("/health")
async def health(request: Request) -> Response:
    """200, or 503 while the model loads and when the engine has stalled or failed."""
    _service(request).check_health()
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    return Response(_service(request).metrics.render(), media_type="text/plain; version=0.0.4")


@router.get("/info")
async def info(request: Request) -> Json:
    """The model, the server's limits, and the verdict on each tuned kernel."""
    model = _service(request).model
    settings, total = model.settings, model.engine.limits.max_total_tokens
    limits = "max_concurrent_requests max_best_of max_stop_sequences max_client_batch_size validation_workers"
    return {
        "model_id": model.name,
        "model_sha": model.commit,
        "model_pipeline_tag": "text-generation",
        "max_input_tokens": min(settings.max_input_tokens or total, total - 1),
        "max_total_tokens": total,
        **{name: getattr(settings, name) for name in limits.split()},
        "kernels": [asdict(verdict) for verdict in model.loaded.blueprint.verdicts],
        "router": "optimum-tpu",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


@router.get("/v1/models")
async def models(request: Request) -> Json:
    """The one model that is served."""
    return {"object": "list", "data": [await describe_model(request)]}


@router.get("/v1/models/{name:path}", include_in_schema=False)
async def describe_model(request: Request) -> Json:
    model = _service(request).model
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": model.name}
