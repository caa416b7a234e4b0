"""Check the versions, the devices, the compile cache and the kernels."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runtime", choices=("jax", "torch_xla"), help="the XLA front end (default: jax)")


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.tools.doctor import diagnose

    failed = False
    for finding in diagnose(args.runtime):
        print(f"{finding.level:<9}{finding.topic:<10}{' '.join(finding.text.split())}", flush=True)
        failed |= finding.level == "error"
    return int(failed)
