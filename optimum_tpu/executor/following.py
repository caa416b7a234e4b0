"""Several hosts: the first runs the engine and announces each call to its programs, and the others repeat the call."""

import logging
import threading
from collections.abc import Iterable
from typing import NoReturn

import numpy as np

from optimum_tpu.executor.programs import Key, Programs
from optimum_tpu.executor.stages import Stages
from optimum_tpu.runtimes.hosts import Hosts
from optimum_tpu.runtimes.protocol import Array, Runtime

logger = logging.getLogger(__name__)


class LeadingPrograms(Programs):
    def __init__(self, runtime: Runtime, stages: Stages, weights: dict[str, Array], hosts: Hosts) -> None:
        super().__init__(runtime, stages, weights)
        self._hosts = hosts
        self._waiting = threading.Lock()

    def compile(self, keys: Iterable[Key]) -> None:
        """Compiles on every host. It waits for all, so that a slow compiler is not taken for a stalled step."""
        if missing := self._missing(keys):
            with self._waiting:
                self._hosts.send(["compile", missing])
                try:
                    super().compile(missing)
                finally:
                    self._hosts.receive()

    def run(self, name: str, size: int = 0, /, **uploads: np.ndarray) -> None:
        self._hosts.check()
        self.compile([(name, size)])
        self._hosts.send(["run", name, size], uploads)
        try:
            super().run(name, size, **uploads)
        except Exception as error:  # the followers have started a step that this host will never join
            raise self._hosts.fail(f"a step failed ({error})") from error

    def drop_state(self) -> None:
        self._hosts.send(["drop_state"])
        super().drop_state()

    def close(self) -> None:
        self._hosts.send(["close"])
        super().close()


def follow(programs: Programs, hosts: Hosts) -> NoReturn:
    """Repeats the first host's calls. Raises SystemExit(0) when its process ends, and DeviceError if a host is lost."""
    logger.info("Host %d of %d follows %s", hosts.rank.index, hosts.rank.count, hosts.rank.first_host)
    while True:
        ((call, uploads),) = hosts.receive()
        try:
            match call:
                case ["run", name, size]:
                    programs.run(name, size, **uploads)
                case ["compile", keys]:
                    programs.compile(map(tuple, keys))
                    hosts.send("compiled")
                case ["drop_state"]:
                    programs.drop_state()
                case ["close"]:
                    programs.close()
        except BaseException as error:
            raise hosts.fail(f"a step failed ({error!r})") from error
