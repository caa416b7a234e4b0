"""Pickled messages between two processes of one server, over a pair of sockets that no other process has."""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")
_LENGTH_BYTES = 8


class Channel(Generic[Sent, Received]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._outbox: list[Sent] = []

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel[Sent, Received]":
        return cls(*await asyncio.open_connection(sock=connection))

    def send(self, message: Sent) -> None:
        """Queues a message, and never waits. All that is sent in one turn of the event loop takes one write."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def messages(self) -> AsyncIterator[Received]:
        """Yields what the other process sends, until it ends."""
        with suppress(EOFError, ConnectionError):
            while True:
                length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                for message in pickle.loads(await self._reader.readexactly(length)):
                    yield message

    def close(self) -> None:
        self._writer.close()

    def _flush(self) -> None:
        messages = self._outbox
        self._outbox = []
        if not self._writer.is_closing():
            content = pickle.dumps(messages)
            self._writer.write(len(content).to_bytes(_LENGTH_BYTES) + content)
