"""Runs the server. It listens at once, loads and compiles meanwhile, and drains when it is told to stop."""

import logging
import os
import re
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Protocol

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.engine.request import NoSuchVariantError
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.listening import tune_interpreter
from optimum_tpu.server.model import ModelInfo
from optimum_tpu.server.settings import Settings
from optimum_tpu.server.single import SingleServer
from optimum_tpu.server.split.server import SplitServer
from optimum_tpu.text.model import TextModel, load_text_model

_LAST_STEP_SECONDS = 5
logger = logging.getLogger(__name__)


class Server(Protocol):
    """A server in one process or several. It listens once it is made, and answers 503 until it is opened."""

    url: str

    def run(self) -> int:
        """Serves until it is stopped, and returns the exit status. Other threads call the rest meanwhile."""

    def announce(self, info: ModelInfo) -> None:
        """Says which model is coming, so that its grammars and templates can be prepared while it compiles."""

    def open(self, model: TextModel) -> None:
        """Starts to serve the model, and returns once requests are taken."""

    def stop(self, cause: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        """Has `run` return, once the requests under way have ended. It can be a signal's handler."""


def make_server(settings: Settings) -> Server:
    return SplitServer(settings) if settings.http_processes else SingleServer(settings)


def serve(model_id: str, options: LoadOptions, settings: Settings) -> int:
    """Serves a model until SIGTERM or Ctrl-C, and returns the exit status. Raises what loading raised."""
    if any(source.name == model_id for source in options.adapter_sources):
        raise InvalidInputError(f"--lora-adapters names one {model_id}, which requests could not tell from the model")
    server = make_server(settings)
    loading: Future[TextModel] = Future()

    def load() -> None:
        try:
            model, info = _load(model_id, options, settings.chat_template)
            server.announce(info)
            if not settings.skip_warmup:
                _warm_up(model, info)
            tune_interpreter()
            server.open(model)
        except Exception as error:
            loading.set_exception(error)
            server.stop()
        else:
            loading.set_result(model)
            logger.info("Ready at %s", server.url)

    # uvicorn raises the signal again once it has drained, which by default would end the process as a failure.
    signal.signal(signal.SIGTERM, server.stop)
    signal.signal(signal.SIGINT, server.stop)
    logger.info("Listening on %s; /health says 503 until the model is ready", server.url)
    threading.Thread(target=load, name="optimum-tpu loader", daemon=True).start()
    status = server.run()
    closed = loading.done() and loading.result().close(timeout=_LAST_STEP_SECONDS)
    if not closed:
        logging.shutdown()
        os._exit(status)  # a download, a compilation or a stalled step cannot be interrupted, and Python would wait
    return status


@contextmanager
def in_background(settings: Settings, model: TextModel | None = None, name: str = "model") -> Iterator[str]:
    """Serves a model that is loaded already, from a thread, and yields the URL."""
    server = make_server(settings)
    thread = threading.Thread(target=server.run, name="optimum-tpu server", daemon=True)
    thread.start()
    try:
        if model:
            server.announce(ModelInfo.of(model, name))
            server.open(model)
        yield server.url
    finally:
        server.stop()
        thread.join()


def _load(model_id: str, options: LoadOptions, chat_template: str | None = None) -> tuple[TextModel, ModelInfo]:
    repository = Repository(model_id, options)
    model = load_text_model(repository, options, chat_template=chat_template)
    logger.info(
        "Loaded %s on %s: sequences of %d tokens, %d at once, a cache of %d",
        model_id,
        model.loaded,
        model.limits.max_total_tokens,
        model.limits.max_batch_size,
        model.limits.cache_tokens,
    )
    return model, ModelInfo.of(model, model_id, _commit(repository))


def _warm_up(model: TextModel, info: ModelInfo) -> None:
    model.loaded.warm_up()
    if info.can_embed:
        with suppress(NoSuchVariantError):  # a request for embeddings gets it too
            model.engine.warm_up_hidden_states()


def _commit(repository: Repository) -> str | None:
    """Returns the model's commit. A folder has one too if it lies in the Hub's cache."""
    if not repository.is_local:
        return repository.commit
    match = re.search(r"/snapshots/([0-9a-f]{40})/", f"{repository.folder}/")
    return match[1] if match else None
