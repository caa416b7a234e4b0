"""Say whether a model fits a TPU slice, before you rent it or download the weights."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from optimum_tpu.cli.arguments import add_load_arguments, load_options
from optimum_tpu.options import LoadOptions, flag_words

if TYPE_CHECKING:
    from optimum_tpu.tools.plan import Plan

_BAR_WIDTH = 48
_NO_COMPILER = ' The TPU\'s compiler comes with `pip install "jax[tpu]"`, on x86-64 Linux.'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tpu", required=True, metavar="SLICE", help="such as v4-8, v5e-8, v5p-8, v6e-4, tpu7x-8 or ct6e-standard-4t")
    add("--skip-compile", action="store_true", help="answer by arithmetic alone, without the compiler's check")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.runtimes.jax.absent import has_compiler
    from optimum_tpu.slices import Slice
    from optimum_tpu.tools.plan import Choice, Planner

    tpu, options = Slice.named(args.tpu), load_options(args)
    planner, choice = Planner(args.model_id, options), Choice(tpu, options)
    plan = planner.estimate(choice)
    if plan.fits and has_compiler() and not args.skip_compile:
        print(f"It fits by arithmetic. Compiling the largest step for {tpu}, which can take minutes.", file=sys.stderr)
        plan = planner.compile(choice)
    command = _command("serve", args.model_id, options) if plan.fits else None
    alternatives = [
        {
            "tpu": str(other.tpu),
            "quantize": other.options.quantize,
            "max_total_tokens": planner.estimate(other).max_total_tokens,
            "command": _command("plan", args.model_id, other.options, "--tpu", str(other.tpu)),
        }
        for other in ([] if plan.fits else planner.alternatives(choice))
    ]
    if args.json:
        print(json.dumps(asdict(plan) | {"command": command, "alternatives": alternatives}, indent=2))
    else:
        verdict = f"fits {plan.tpu}" if plan.fits else f"does not fit {plan.tpu}: {plan.problem}"
        print(f"{args.model_id} {verdict}\n")
        print("\n".join(f"  {name:<18}{value}" for name, value in _rows(plan)))
        if not plan.compiled:
            print(f"\nThis is arithmetic alone: nothing was compiled.{'' if has_compiler() else _NO_COMPILER}")
        print(f"\nServe it with:\n  {command}" if plan.fits else _advice(alternatives))
    return 0 if plan.fits else 1


def _command(name: str, model_id: str, options: LoadOptions, *more: str) -> str:
    return shlex.join(["optimum-tpu", name, *flag_words("--model-id", model_id), *more, *options.flags])


def _advice(alternatives: list[dict]) -> str:
    lines = (
        f"  {x['tpu']}{' in int8' * bool(x['quantize'])}, with sequences of {x['max_total_tokens']:,} tokens:\n"
        f"    {x['command']}"
        for x in alternatives
    )
    return "\nThese fit by arithmetic:\n" + "\n".join(lines) if alternatives else "\nNo slice fits it."


def _rows(plan: "Plan") -> list[tuple[str, str]]:
    from optimum_tpu.loading.memory import gibibytes

    workspace = gibibytes(plan.workspace_bytes_per_chip) + " set aside"
    if plan.temporary_bytes_per_chip is not None:
        workspace += f"; a step of {plan.max_step_tokens:,} tokens takes {gibibytes(plan.temporary_bytes_per_chip)}"
    estimated = " (estimated from the config)" * plan.download_is_estimate
    rows = [
        ("Slice", f"{plan.accelerator_type}, {plan.chips} × {gibibytes(plan.memory_bytes_per_chip)}"),
        ("Download", f"{plan.download_bytes / 1e9:,.2f} GB{estimated}"),
        ("Each chip", _bar(plan)),
        ("  # weights", gibibytes(plan.weight_bytes_per_chip)),
        ("  + temporaries", workspace),
        ("  = cache", gibibytes(plan.cache_bytes_per_chip)),
        ("Attention", ", ".join(plan.attention)),
    ]
    if plan.fits:
        rows += [
            ("Cache holds", f"{plan.cache_tokens:,} tokens: {plan.cache_sequences:,} × {plan.max_total_tokens:,}"),
            ("Batch", f"up to {plan.max_batch_size} sequences"),
            ("Ceiling", f"{plan.ceiling_tokens_per_second:,.0f} tokens/s for one sequence (bandwidth; not measured)"),
        ]
    return rows


def _bar(plan: "Plan") -> str:
    """What does not fit lies past the closing bracket."""
    sizes = {"#": plan.weight_bytes_per_chip, "+": plan.workspace_bytes_per_chip, "=": plan.cache_bytes_per_chip}
    bar, used = "", 0
    for mark, size in sizes.items():
        used += size
        bar = bar.ljust(round(_BAR_WIDTH * used / plan.memory_bytes_per_chip), mark)
    inside, beyond = bar[:_BAR_WIDTH].ljust(_BAR_WIDTH, "."), bar[_BAR_WIDTH : _BAR_WIDTH + 12]
    return f"[{inside}]{beyond} {used / plan.memory_bytes_per_chip:.0%}"
