"""Joins the hosts of a slice through `jax.distributed`, and runs programs on the devices of them all."""

import atexit
import json
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

# What JAX detected about the slice, and its key-value store, have no public names.
from jax._src.distributed import global_state

from optimum_tpu.errors import DeviceError
from optimum_tpu.runtimes.hosts import Hosts, Rank
from optimum_tpu.runtimes.jax.runtime import JaxRuntime, mesh_of

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 30  # after which JAX ends every process, if a host has vanished without closing its connections
logger = logging.getLogger(__name__)


def initialize(rank: Rank | None) -> None:
    """Starts `jax.distributed`. With no rank, JAX asks the TPU VM's environment and metadata, even once it is open."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    settings: dict[str, Any] = {"initialization_timeout": JOIN_SECONDS, "heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    logger.info("Waiting up to %d s for the other hosts", JOIN_SECONDS)
    try:
        if rank:
            settings |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": rank.coordinator}
            jax.distributed.initialize(rank.coordinator, rank.count, rank.index, **settings)
        else:
            global_state.initialize(**settings)
    except (RuntimeError, ValueError, OSError) as error:
        raise DeviceError(f"the hosts cannot be joined ({error}): start the same command on each of them") from error


def connect() -> Hosts:
    """Connects the followers to the first host. They learn its port and their passwords from JAX's store."""
    rank = Rank(global_state.coordinator_address or "", global_state.num_processes, global_state.process_id)
    try:
        hosts = Hosts(rank, {0: _connect_to_leader(rank)} if rank.index else _accept_followers(rank))
    except (OSError, jax.errors.JaxRuntimeError) as error:
        raise DeviceError(
            f"host {rank.index} cannot connect to the others through {rank.first_host}: {error}"
        ) from error
    atexit.register(hosts.leave)  # before JAX's own handler, which waits for every host
    return hosts


def _accept_followers(rank: Rank) -> dict[int, socket.socket]:
    family, *_, address = socket.getaddrinfo(rank.first_host, 0, type=socket.SOCK_STREAM)[0]
    passwords = [secrets.token_hex() for _ in range(rank.count)]
    peers: dict[int, socket.socket] = {}
    with socket.create_server(address, family=family) as listener:
        listener.settimeout(JOIN_SECONDS)
        store: Any = global_state.client
        store.key_value_set(__name__, json.dumps([listener.getsockname()[1], passwords]))
        while len(peers) < rank.count - 1:
            peer, _ = listener.accept()
            peer.settimeout(HEARTBEAT_SECONDS)
            with suppress(OSError, ValueError):  # a stranger, whose connection is dropped
                password = peer.recv(len(passwords[0]), socket.MSG_WAITALL).decode()
                peers[passwords.index(password, 1)] = peer
    return peers


def _connect_to_leader(rank: Rank) -> socket.socket:
    store: Any = global_state.client
    port, passwords = json.loads(store.blocking_key_value_get(__name__, JOIN_SECONDS * 1000))
    peer = socket.create_connection((rank.first_host, port), JOIN_SECONDS)
    peer.sendall(passwords[rank.index].encode())
    return peer


class ClusterRuntime(JaxRuntime):
    """The JAX runtime on the devices of several hosts. A step that fails stops this host."""

    def __init__(self, devices: Sequence[Any], hosts: Hosts) -> None:
        super().__init__(mesh_of(devices))
        self._hosts = hosts

    def read(self, array: jax.Array) -> np.ndarray:
        try:
            return super().read(array)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise self._hosts.fail(f"a step failed ({error})") from error
