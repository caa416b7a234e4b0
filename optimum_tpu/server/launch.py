"""Runs the server. It listens at once, loads and compiles meanwhile, and drains when it is told to stop."""

import gc
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.engine.engine import Engine
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.server.app import create_app
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import Model
from optimum_tpu.text.tokenizer import Tokenizer

_KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancers keep a connection, or they would send on a closed one
_LAST_STEP_SECONDS = 5
logger = logging.getLogger(__name__)


def serve(model_id: str, options: LoadOptions, settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises what loading raised."""
    service = Service(settings)
    server, listener, url = _listen(service)
    models: list[Model] = []
    failures: list[Exception] = []

    def load() -> None:
        try:
            models.append(_load(model_id, options, settings))
            service.open(models[0])
            logger.info("Ready at %s", url)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    # uvicorn raises the signal again once it has drained, which by default would end the process as a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    signal.signal(signal.SIGINT, server.handle_exit)
    logger.info("Listening on %s; /health says 503 until the model is ready", url)
    loader = threading.Thread(target=load, name="optimum-tpu loader", daemon=True)
    loader.start()
    server.run([listener])
    if failures:
        raise failures[0]
    if loader.is_alive() or not _comes_to_rest(models[0].engine):
        logging.shutdown()
        os._exit(0)  # a download, a compilation or a stalled step cannot be interrupted, and Python would wait for it


@contextmanager
def in_background(service: Service) -> Iterator[str]:
    """Serves from a thread of this process, and yields the URL."""
    server, listener, url = _listen(service)
    thread = threading.Thread(target=server.run, args=([listener],), name="optimum-tpu server", daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


def _load(model_id: str, options: LoadOptions, settings: Settings) -> Model:
    repository = Repository(model_id, options)
    tokenizer = Tokenizer.load(repository, options)
    loaded = load_pretrained(repository, options)
    limits = loaded.engine.limits
    sizes = limits.max_total_tokens, limits.max_batch_size, limits.cache_tokens
    logger.info("Loaded %s on %s: sequences of %d tokens, %d at once, a cache of %d", model_id, loaded, *sizes)
    if not settings.skip_warmup:
        loaded.engine.warm_up()
    model = Model(model_id, loaded, tokenizer, settings, _commit(repository))
    gc.collect()
    gc.freeze()  # or every full collection walks the frameworks' million objects, and all streams pause for it
    return model


def _commit(repository: Repository) -> str | None:
    """Returns the model's commit. A folder has one too if it lies in the Hub's cache."""
    if not repository.is_local:
        return repository.commit
    match = re.search(r"/snapshots/([0-9a-f]{40})/", f"{repository.folder}/")
    return match[1] if match else None


def _comes_to_rest(engine: Engine) -> bool:
    closer = threading.Thread(target=engine.close, daemon=True)
    closer.start()
    closer.join(_LAST_STEP_SECONDS)
    return not closer.is_alive()


def _listen(service: Service) -> tuple[uvicorn.Server, socket.socket, str]:
    settings = service.settings
    host, is_v6 = settings.hostname, ":" in settings.hostname
    try:
        family = socket.AF_INET6 if is_v6 else socket.AF_INET
        listener = socket.create_server((host, settings.port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, OverflowError, ValueError) as error:
        raise InvalidInputError(f"cannot listen on {host}:{settings.port} ({error}): see --hostname, --port") from None
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it tokens are delayed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        access_log=False,  # a URL can hold a key
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.graceful_termination_timeout,
    )
    return uvicorn.Server(config), listener, f"http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}"
