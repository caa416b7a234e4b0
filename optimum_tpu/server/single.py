"""The server in one process, for a machine with few cores: HTTP takes turns with the engine at the interpreter lock."""

import signal
import threading
from types import FrameType

from optimum_tpu.server.engine_client import LocalEngineClient
from optimum_tpu.server.listening import http_server, listen, url_of
from optimum_tpu.server.model import ModelInfo, ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import TextModel


class SingleServer:
    def __init__(self, settings: Settings) -> None:
        (self._listener,) = listen(settings)
        self.url = url_of(self._listener, settings)
        self._engine_client = LocalEngineClient()
        self._service = Service(settings, self._engine_client, threading.Semaphore(settings.max_concurrent_requests))
        self._http = http_server(self._service)

    def run(self) -> int:
        self._http.run([self._listener])
        return 0

    def announce(self, info: ModelInfo) -> None:
        self._model = ServedModel(info, self._service.settings)

    def open(self, model: TextModel) -> None:
        self._engine_client.open(model.engine)
        self._service.open(self._model)

    def stop(self, cause: int = signal.SIGTERM, frame: FrameType | None = None) -> None:
        self._http.handle_exit(cause, frame)
