"""A process that speaks HTTP, tokenizes and writes text. It opens no device, and ends with the engine's process."""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator

from transformers.utils import HF_MODULES_CACHE

from optimum_tpu.server import logs
from optimum_tpu.server.listening import http_server, tune_interpreter
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings
from optimum_tpu.server.split.channel import Channel
from optimum_tpu.server.split.messages import Announce, MetricsText, News, Open, Opened, ToEngine, ToFrontEnd
from optimum_tpu.server.split.places import SharedPlaces
from optimum_tpu.server.split.remote_engine_client import RemoteEngineClient

logger = logging.getLogger(__name__)


def main(connection: int, listener: int, places: int) -> int:
    """Serves on these file descriptors, and returns the exit status."""
    sys.path.append(HF_MODULES_CACHE)  # where a tokenizer's own code lies, if the engine's process has trusted it
    return asyncio.run(_run(socket.socket(fileno=connection), socket.socket(fileno=listener), SharedPlaces(places)))


async def _run(connection: socket.socket, listener: socket.socket, places: SharedPlaces) -> int:
    channel = await Channel[ToEngine, ToFrontEnd].over(connection)
    messages = channel.messages()
    settings = await anext(messages, None)
    if not isinstance(settings, Settings):
        return 1
    logs.configure(settings.log_level, settings.json_output)
    engine_client = RemoteEngineClient(channel)
    service = Service(settings, engine_client, places)
    server = http_server(service)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again once it has drained

    async def follow_the_engine() -> None:
        try:
            await _take_messages(messages, channel, engine_client, service)
            logger.error("The engine's process has ended, so the server stops")
        except Exception:
            logger.exception("A front end failed")
        engine_client.note_engine_exit()
        server.should_exit = True

    following = asyncio.create_task(follow_the_engine())
    await server.serve([listener])
    following.cancel()
    return int(engine_client.engine_has_exited)


async def _take_messages(
    messages: AsyncIterator[ToFrontEnd], channel: Channel, engine_client: RemoteEngineClient, service: Service
) -> None:
    async for message in messages:
        match message:
            case News():
                engine_client.take_news(message)
            case MetricsText():
                engine_client.take_metrics(message)
            case Announce(pickled_info):
                model = await asyncio.to_thread(_prepare, pickled_info, service.settings)
            case Open():
                service.open(model)
                channel.send(Opened())


def _prepare(pickled_info: bytes, settings: Settings) -> ServedModel:
    model = ServedModel(pickle.loads(pickled_info), settings)
    tune_interpreter()
    return model
