"""Starts the front ends, serves their requests with the engine, and stops them all when one of them ends."""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import FrameType

from optimum_tpu.errors import DeviceError, UnsupportedError, first_line
from optimum_tpu.server.engine_client import LocalEngineClient
from optimum_tpu.server.listening import listen, url_of
from optimum_tpu.server.model import ModelInfo
from optimum_tpu.server.settings import Settings
from optimum_tpu.server.split import front_end
from optimum_tpu.server.split.channel import Channel
from optimum_tpu.server.split.handler import FrontEndHandler
from optimum_tpu.server.split.messages import HEARTBEAT_SECONDS, Announce, Open, ToEngine, ToFrontEnd
from optimum_tpu.server.split.places import SharedPlaces
from optimum_tpu.text.grammar import Grammar, GrammarCompiler, GrammarDefinition
from optimum_tpu.text.model import TextModel

logger = logging.getLogger(__name__)
# A front end imports what this process does, and a terminal's Ctrl-C must not interrupt that with a traceback.
_FRONT_END = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[4:]
from {front_end.__name__} import main
sys.exit(main(*map(int, sys.argv[1:4])))
"""


@dataclass(frozen=True)
class _FrontEnd:
    process: subprocess.Popen
    connection: socket.socket
    opened: threading.Event = field(default_factory=threading.Event)  # or it has ended

    @classmethod
    def start(cls, listener: socket.socket, places: SharedPlaces) -> "_FrontEnd":
        ours, theirs = socket.socketpair()
        with theirs, listener:
            descriptors = (theirs.fileno(), listener.fileno(), places.descriptor)
            command = [sys.executable, "-c", _FRONT_END, *map(str, descriptors), *sys.path]
            return cls(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors), ours)


class SplitServer:
    def __init__(self, settings: Settings) -> None:
        listeners = listen(settings, settings.http_processes)
        self.url = url_of(listeners[0], settings)
        self._settings = settings
        self._engine_client = LocalEngineClient()
        self._grammars: GrammarCompiler | None = None
        self._announcement: Future[Announce] = Future()
        self._opening: Future[Open] = Future()
        self._is_stopping = False
        self._has_failed = False
        places = SharedPlaces.create(settings.max_concurrent_requests)
        self._front_ends = [_FrontEnd.start(listener, places) for listener in listeners]
        os.close(places.descriptor)

    def run(self) -> int:
        asyncio.run(self._run())
        return int(self._has_failed)

    def announce(self, info: ModelInfo) -> None:
        try:
            pickled = pickle.dumps(info)
        except Exception as error:  # a tokenizer with code of its own can hold anything
            raise UnsupportedError(
                f"the tokenizer cannot be copied to another process ({first_line(error)}): use --http-processes 0"
            ) from error
        self._announcement.set_result(Announce(pickled))

    def open(self, model: TextModel) -> None:
        self._grammars = model.grammars
        self._engine_client.open(model.engine)
        self._opening.set_result(Open())
        for front in self._front_ends:
            front.opened.wait()
        if self._has_failed:
            raise DeviceError("a process of the server ended before it was ready: its log is above")

    def stop(self, cause: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        """Has the front ends drain. A second Ctrl-C does not wait for that."""
        is_impatient = self._is_stopping and cause == signal.SIGINT
        self._is_stopping = True
        for front in self._front_ends:
            front.process.send_signal(signal.SIGKILL if is_impatient else signal.SIGTERM)

    async def _run(self) -> None:
        await asyncio.gather(*map(self._attend, self._front_ends))

    async def _attend(self, front: _FrontEnd) -> None:
        """Serves a front end for as long as it lives."""
        channel = await Channel[ToFrontEnd, ToEngine].over(front.connection)
        channel.send(self._settings)
        handler = FrontEndHandler(channel, self._engine_client, self._compile_grammar)
        informing = asyncio.create_task(self._keep_informed(handler))
        await handler.run(front.opened)
        informing.cancel()
        status = await asyncio.to_thread(front.process.wait)
        if not self._is_stopping:
            if status:
                self._has_failed = True
                logger.error("Front end %d ended with status %d, so the server stops", front.process.pid, status)
            self.stop()
        front.opened.set()

    async def _keep_informed(self, handler: FrontEndHandler) -> None:
        for message in (self._announcement, self._opening):
            content = await asyncio.shield(asyncio.wrap_future(message))
            handler.send_news()  # so that the wait is not taken for a stall
            handler.channel.send(content)
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._engine_client.probe()
            handler.send_news()

    def _compile_grammar(self, definition: GrammarDefinition) -> Grammar:
        assert self._grammars
        return self._grammars.compile(definition)
