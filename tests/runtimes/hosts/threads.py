"""Hosts that are threads of one process, connected over loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from optimum_tpu.runtimes import hosts as module
from optimum_tpu.runtimes.hosts import Hosts, Rank


@contextmanager
def three_hosts(monkeypatch, on_exit=lambda: None):
    """`on_exit` is called where a host would have ended its process."""
    monkeypatch.setattr(module, "_exit_soon", on_exit)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = {index: (socket.create_connection(listener.getsockname()), listener.accept()[0]) for index in (1, 2)}
    hosts = [Hosts(Rank("127.0.0.1:1", 3, 0), {index: pair[1] for index, pair in ends.items()})]
    hosts += [Hosts(Rank("127.0.0.1:1", 3, index), {0: pair[0]}) for index, pair in ends.items()]
    try:
        yield hosts
    finally:
        for host in hosts:  # which leaves no thread that could end this process later
            host.fail("the test is over")


def on_each(function, *arguments):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(function, *arguments))
