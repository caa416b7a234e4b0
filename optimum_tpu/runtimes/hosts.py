"""The hosts of a slice: how they are told apart, and the connections between the first host and the others.

A message is a JSON object and the raw bytes of some arrays. Nothing that is received is unpickled.
"""

import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from optimum_tpu.errors import DeviceError, InvalidInputError

VARIABLES = ("OPTIMUM_TPU_COORDINATOR", "OPTIMUM_TPU_HOSTS", "OPTIMUM_TPU_HOST")
GRACE_SECONDS = 10  # for requests to be failed in order, once a host is lost
logger = logging.getLogger(__name__)


class Message(NamedTuple):
    content: Any  # of JSON's types
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Rank:
    """This process's place among the hosts."""

    coordinator: str  # the first host's address and port
    count: int
    index: int

    @classmethod
    def from_environment(cls) -> "Rank | None":
        values = [os.environ.get(name, "") for name in VARIABLES]
        if not any(values):
            return None
        coordinator, count, index = values
        host, _, port = coordinator.rpartition(":")
        if not (host and all(x.isdecimal() for x in (port, count, index)) and 0 < int(port) < 2**16):
            given = ", ".join(f"{name}={value!r}" for name, value in zip(VARIABLES, values))
            raise InvalidInputError(
                f"several hosts need the first one's HOST:PORT, their number, and this one's index, not {given}"
            )
        if int(index) >= int(count):
            raise InvalidInputError(f"{VARIABLES[2]} counts from 0, so it must be less than {count}, not {index}")
        return cls(coordinator, int(count), int(index))

    @property
    def first_host(self) -> str:
        return self.coordinator.rpartition(":")[0].strip("[]")


class Hosts:
    """This host's connections to its peers. Messages keep their order.

    The first host is connected to each follower, and a follower to the first alone.
    """

    def __init__(self, rank: Rank, peers: Mapping[int, socket.socket]) -> None:
        self.rank = rank
        self.leads = rank.index == 0
        self.has_model = False
        self._left = False
        self._sockets = list(peers.values())
        self._failure: DeviceError | None = None
        self._sending = threading.Lock()
        self._failing = threading.Lock()
        self._connections: list[Connection] = []
        self._inboxes: list[SimpleQueue[Message | BaseException]] = [SimpleQueue() for _ in peers]
        for (index, peer), inbox in zip(sorted(peers.items()), self._inboxes):
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(os.dup(peer.fileno()))
            self._connections.append(connection)
            arguments = (index, connection, inbox)
            threading.Thread(target=self._listen, args=arguments, name="optimum-tpu hosts", daemon=True).start()

    def send(self, content: Any, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """Sends a message to each peer."""
        arrays = arrays or {}
        shapes = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        header = json.dumps([content, shapes]).encode()
        self._send([header, *(array.tobytes() for array in arrays.values())])

    def receive(self) -> list[Message]:
        """Waits for the next message of each peer. On a follower it ends the program if the first host's has ended."""
        messages = []
        for inbox in self._inboxes:
            self.check()
            if isinstance(message := inbox.get(), BaseException):
                raise message
            messages.append(message)
        return messages

    def gather(self, value: Any) -> list[Any]:
        """Returns the values of all hosts, in their order. Every host must call it."""
        if not self.leads:
            self.send(value)
            (reply,) = self.receive()
            return reply.content
        values = [value, *(message.content for message in self.receive())]
        self.send(values)
        return values

    def check(self) -> None:
        if self._failure:
            raise DeviceError(*self._failure.args)

    def fail(self, cause: str) -> DeviceError:
        """Ends the process shortly: nothing can interrupt a device that waits for a lost host."""
        error = DeviceError(f"{cause}, so host {self.rank.index} stops: start the command again on every host")
        with self._failing:
            if self._failure:
                return error
            self._failure = error
            logger.error(error)
            for inbox in self._inboxes:
                inbox.put(error)
            for peer in self._sockets:
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
            _exit_soon()
        return error

    def leave(self) -> None:
        """Tells the peers at exit, with an empty message, that the process ends of its own accord."""
        if hasattr(sys, "last_value"):
            self.fail("the program raised an exception")
        self._left = True
        self._send([b""])

    def _send(self, parts: Sequence[bytes]) -> None:
        with self._sending:
            for connection in self._connections:
                with suppress(OSError):  # the thread that listens to this peer reports it
                    for part in parts:
                        connection.send_bytes(part)

    def _listen(self, index: int, connection: Connection, inbox: SimpleQueue) -> None:
        try:
            while header := connection.recv_bytes():
                content, shapes = json.loads(header)
                arrays = {
                    name: np.frombuffer(connection.recv_bytes(), dtype).reshape(shape)
                    for name, (dtype, shape) in shapes.items()
                }
                inbox.put(Message(content, arrays))
        except (EOFError, OSError, ValueError):
            self.fail(f"host {index} was lost")
        else:
            if self.leads and self.has_model and not self._left:
                self.fail(f"host {index} has stopped")
            inbox.put(DeviceError(f"host {index} has stopped: its log says why") if self.leads else SystemExit(0))


def _exit_soon() -> None:
    timer = threading.Timer(GRACE_SECONDS, os._exit, [1])
    timer.daemon = True
    with suppress(RuntimeError):  # Python 3.12 starts no thread at exit; JAX's heartbeat ends the process then
        timer.start()
