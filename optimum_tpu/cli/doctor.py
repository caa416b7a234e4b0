"""Check the versions, the devices, the compile cache and the kernels."""

import argparse

from optimum_tpu.options import RUNTIMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", choices=RUNTIMES, help="the XLA front end (default: jax)")


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.tools.doctor import diagnose

    status = 0
    for finding in diagnose(args.runtime):
        one_line = " ".join(finding.text.split())
        print(f"{finding.level:<9}{finding.topic:<10}{one_line}", flush=True)
        if finding.level == "error":
            status = 1
    return status
