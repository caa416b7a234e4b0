"""Measure speed, beside transformers and the device's ceilings."""

import argparse
import logging
import os
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from optimum_tpu.cli.arguments import add_load_arguments, load_options, positive
from optimum_tpu.tools.bench import report
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.shapes import SHAPES
from optimum_tpu.tools.bench.workloads import WORKLOADS

PEERS = ("eager", "compiled", "continuous")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["one", "many"], help="(default: one many)")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="transformers' modes (default: all)")
    add("--peer-seconds", type=positive, default=300, metavar="N", help="stop a slower run of theirs (default: 300)")
    add("--shape", choices=SHAPES, help="random weights at this model's size, in place of --model-id")
    add("--profile", action="store_true", help="add the shares of idle time and of the costliest kernels")
    add("--output", type=Path, metavar="FOLDER", help="write bench.json and bench.png there")
    add = parser.add_argument_group("a running server, in place of a model").add_argument
    add("--url", help="where it listens; its key is read from API_KEY")
    add("--protocol", choices=("openai", "tgi"), default="openai", help="(default: %(default)s)")
    add("--clients", type=positive, default=16, metavar="N", help="requests at once (default: %(default)s)")
    add("--requests", type=positive, default=64, metavar="N", help="requests in all (default: %(default)s)")
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("optimum_tpu.tools.bench").setLevel(logging.INFO)  # the peer runs first, and can take minutes
    subject = args.url or args.shape or args.model_id
    results = []
    for result in _measure_server(args) if args.url else _measure_model(args, subject):
        print(report.line(result), flush=True)
        results.append(result)
        if args.output:  # each time, so that an interrupted run keeps what it has measured
            report.write(args.output, _setup(args, subject), results)
    return 0


def _measure_server(args: argparse.Namespace) -> Iterable[Result]:
    from optimum_tpu.tools.bench import clients, http

    load = clients.Load(args.clients, args.requests)
    return http.load_server(args.url, args.protocol, load, os.environ.get("API_KEY", "").strip())


def _measure_model(args: argparse.Namespace, subject: str) -> Iterable[Result]:
    from optimum_tpu.tools.bench import suite
    from optimum_tpu.tools.bench.peer import Peer
    from optimum_tpu.tools.bench.subject import Subject

    peer = Peer(args.peers, args.peer_seconds)
    return suite.run(Subject(subject, load_options(args)), args.workloads, peer, args.profile)


def _setup(args: argparse.Namespace, subject: str) -> dict[str, object]:
    """Returns what the results were measured with."""
    from optimum_tpu.runtimes import open_runtime

    if args.url:
        device = "a server"
    else:
        runtime = open_runtime(args.runtime, args.tensor_parallel)
        device = f"{runtime.devices} × {runtime.device_kind}"
    return {
        "command": sys.argv[1:],
        "model": subject,
        "device": device,
        "versions": {name: version(name) for name in ("torch", "transformers", "jax")},
    }
