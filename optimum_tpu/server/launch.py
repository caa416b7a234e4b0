"""Runs the server. It listens at once, loads and compiles meanwhile, and drains when it is told to stop."""

import gc
import logging
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.app import create_app
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import load_text_model

_KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancers keep a connection, or they would send on a closed one
_LAST_STEP_SECONDS = 5
_PENDING_CONNECTIONS = 2048
_SWITCH_SECONDS = 0.0002
logger = logging.getLogger(__name__)


def serve(model_id: str, options: LoadOptions, settings: Settings) -> None:
    """Serves a model until SIGTERM or Ctrl-C. Raises what loading raised."""
    service = Service(settings)
    listener = _listen(settings)
    server = _make_server(service)
    url = _url(settings, listener)
    loading: Future[ServedModel] = Future()

    def load() -> None:
        try:
            model = _load(model_id, options, settings)
            tune_interpreter()
            service.open(model)
        except Exception as error:
            loading.set_exception(error)
            server.should_exit = True
        else:
            loading.set_result(model)
            logger.info("Ready at %s", url)

    # uvicorn raises the signal again once it has drained, which by default would end the process as a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    signal.signal(signal.SIGINT, server.handle_exit)
    logger.info("Listening on %s; /health says 503 until the model is ready", url)
    threading.Thread(target=load, name="optimum-tpu loader", daemon=True).start()
    server.run([listener])
    closed = loading.done() and loading.result().close(timeout=_LAST_STEP_SECONDS)
    if not closed:
        logging.shutdown()
        os._exit(0)  # a download, a compilation or a stalled step cannot be interrupted, and Python would wait for it


def tune_interpreter() -> None:
    """Sets the process up for serving, once the model is loaded."""
    gc.collect()
    gc.freeze()  # or every full collection walks the frameworks' million objects, and all streams pause for it
    # The engine gives up the interpreter lock for each launch. A busy event loop would keep it for 5 ms each time.
    sys.setswitchinterval(_SWITCH_SECONDS)


@contextmanager
def in_background(service: Service) -> Iterator[str]:
    """Serves from a thread of this process, and yields the URL."""
    listener = _listen(service.settings)
    server = _make_server(service)
    url = _url(service.settings, listener)
    thread = threading.Thread(target=server.run, args=([listener],), name="optimum-tpu server", daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def _load(model_id: str, options: LoadOptions, settings: Settings) -> ServedModel:
    repository = Repository(model_id, options)
    model = load_text_model(repository, options)
    logger.info(
        "Loaded %s on %s: sequences of %d tokens, %d at once, a cache of %d",
        model_id,
        model.loaded,
        model.limits.max_total_tokens,
        model.limits.max_batch_size,
        model.limits.cache_tokens,
    )
    if not settings.skip_warmup:
        model.loaded.warm_up()
    return ServedModel(model_id, model.loaded, model.tokenizer, settings, _commit(repository))


def _commit(repository: Repository) -> str | None:
    """Returns the model's commit. A folder has one too if it lies in the Hub's cache."""
    if not repository.is_local:
        return repository.commit
    match = re.search(r"/snapshots/([0-9a-f]{40})/", f"{repository.folder}/")
    return match[1] if match else None


def _listen(settings: Settings) -> socket.socket:
    host = settings.hostname
    try:
        listener = socket.create_server(
            (host, settings.port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=_PENDING_CONNECTIONS,
            dualstack_ipv6=host == "::",
        )
    except (OSError, OverflowError, ValueError) as error:
        raise InvalidInputError(f"cannot listen on {host}:{settings.port} ({error}): see --hostname, --port") from None
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it tokens are delayed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(settings: Settings, listener: socket.socket) -> str:
    host = f"[{settings.hostname}]" if listener.family == socket.AF_INET6 else settings.hostname
    _, port, *_ = listener.getsockname()
    return f"http://{host}:{port}"


def _make_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,  # a URL can hold a key
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=service.settings.graceful_termination_timeout,
    )
    return uvicorn.Server(config)
