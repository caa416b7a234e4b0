"""The routes. Each only says which translation its body gets."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response

from optimum_tpu import __version__
from optimum_tpu.server.bodies import BodyRoute
from optimum_tpu.server.exchange import StreamedExchange, TypedEventExchange
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.protocols.agents.messages.body import CountTokensBody, MessagesBody
from optimum_tpu.server.protocols.agents.messages.reply import MessagesExchange, count_tokens
from optimum_tpu.server.protocols.agents.responses.body import ResponsesBody
from optimum_tpu.server.protocols.agents.responses.reply import ResponsesExchange
from optimum_tpu.server.protocols.any_body import AnyBody
from optimum_tpu.server.protocols.chat import ChatExchange, tokenize_chat
from optimum_tpu.server.protocols.chat_body import ChatBody
from optimum_tpu.server.protocols.completions import CompletionBody, CompletionExchange
from optimum_tpu.server.protocols.embeddings import EmbeddingsBody, EmbeddingsExchange
from optimum_tpu.server.protocols.tgi import GenerateBody, GenerateExchange, tokenize
from optimum_tpu.server.protocols.vertex import VertexBody, VertexExchange
from optimum_tpu.server.responses import json_response, streamed_response, typed_event_response, whole_response
from optimum_tpu.server.service import service_of
from optimum_tpu.text.schemas import Json

router = APIRouter(route_class=BodyRoute)


async def _generate(request: Request, prepare: Callable[[ServedModel], StreamedExchange], stream: bool) -> Response:
    """Answers a request for generation, as a stream or whole."""
    if stream:
        return await streamed_response(service_of(request), prepare, request.scope["path"])
    return await whole_response(service_of(request), prepare)


async def _generate_typed(
    request: Request, prepare: Callable[[ServedModel], TypedEventExchange], stream: bool
) -> Response:
    """Answers a request for generation, as a stream of typed events or whole."""
    respond = typed_event_response if stream else whole_response
    return await respond(service_of(request), prepare)


async def _compute(request: Request, function: Callable[[ServedModel], Any]) -> Response:
    """Answers a request that needs a worker thread, but not the engine."""
    service = service_of(request)
    model = service.usable_model().for_counting()
    service.admit()
    return await service.run_in_worker(lambda: json_response(function(model)))


@router.post("/generate")
async def generate(body: GenerateBody, request: Request) -> Response:
    """Generates text, and streams it if `stream` is true."""
    return await _generate(request, partial(GenerateExchange, body), body.stream)


@router.post("/generate_stream")
async def generate_stream(body: GenerateBody, request: Request) -> Response:
    """Generates text, with a server-sent event for each token."""
    return await generate(body.model_copy(update={"stream": True}), request)


@router.post("/")
async def generate_at_root(body: GenerateBody, request: Request) -> Response:
    """As `/generate`, but the reply is in a list, and `return_full_text` defaults to true."""
    return await _generate(request, partial(GenerateExchange, body, at_root=True), body.stream)


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatBody, request: Request) -> Response:
    """OpenAI's chat completions."""
    return await _generate(request, partial(ChatExchange, body), body.stream)


@router.post("/v1/completions")
async def completions(body: CompletionBody, request: Request) -> Response:
    """OpenAI's completions."""
    return await _generate(request, partial(CompletionExchange, body), body.stream)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingsBody, request: Request) -> Response:
    """OpenAI's embeddings, pooled as the checkpoint's sentence-transformers files say."""
    return await whole_response(service_of(request), partial(EmbeddingsExchange, body))


@router.post("/v1/responses")
async def responses(body: ResponsesBody, request: Request) -> Response:
    """OpenAI's Responses API, without stored state or hosted tools."""
    return await _generate_typed(request, partial(ResponsesExchange, body), body.stream)


@router.post("/v1/messages")
async def messages(body: MessagesBody, request: Request) -> Response:
    """Anthropic's Messages API, without hosted tools."""
    return await _generate_typed(request, partial(MessagesExchange, body), body.stream)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: CountTokensBody, request: Request) -> Response:
    """The length of the prompt that the messages make."""
    return await _compute(request, partial(count_tokens, body))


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
    return await whole_response(service_of(request), partial(VertexExchange, body))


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
@router.head("/", include_in_schema=False)
@router.head("/ping", include_in_schema=False)
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """200, or 503 while the model loads and when the engine has stalled or failed."""
    service_of(request).check_health()
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    return Response(await service_of(request).engine_client.render_metrics(), media_type="text/plain; version=0.0.4")


@router.get("/info")
async def info(request: Request) -> Json:
    """The model, the server's limits, and the verdict on each tuned kernel."""
    model = service_of(request).usable_model()
    settings = model.settings
    max_total_tokens = model.limits.max_total_tokens
    return {
        "model_id": model.info.name,
        "model_sha": model.info.commit,
        "model_pipeline_tag": "text-generation" if model.limits.has_head else "feature-extraction",
        "max_input_tokens": min(model.max_prompt_tokens, max_total_tokens - 1),
        "max_total_tokens": max_total_tokens,
        "max_concurrent_requests": settings.max_concurrent_requests,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_client_batch_size": settings.max_client_batch_size,
        "validation_workers": settings.validation_workers,
        "kernels": [asdict(verdict) for verdict in model.info.verdicts],
        "router": "optimum-tpu",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }


@router.get("/v1/models")
async def models(request: Request) -> Json:
    """The model, and each of its adapters."""
    model = service_of(request).usable_model()
    return {"object": "list", "data": [_description(model.named(name)) for name in (None, *model.adapter_names)]}


@router.get("/v1/models/{name:path}", include_in_schema=False)
async def describe_model(name: str, request: Request) -> Json:
    return _description(service_of(request).usable_model().named(name))


def _description(model: ServedModel) -> Json:
    return {"id": model.name, "object": "model", "created": model.info.created, "owned_by": model.info.name}
