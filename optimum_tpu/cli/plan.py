"""Say whether a model fits a TPU slice, before you rent it or download the weights."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from optimum_tpu.cli.arguments import add_load_arguments, load_options
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.options import LoadOptions, flag_words

if TYPE_CHECKING:
    from optimum_tpu.tools.plan import Choice, Plan, Planner

_BAR_WIDTH = 48
_BAR_OVERFLOW = 12  # the most characters that are drawn past its end
_NO_COMPILER = ' The TPU\'s compiler comes with `pip install "jax[tpu]"`, on x86-64 Linux.'


@dataclass(frozen=True)
class _Alternative:
    """What would fit instead. The fields are keys of `--json`."""

    tpu: str
    quantize: str | None
    cache_dtype: str | None
    max_total_tokens: int | None
    command: str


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

    tpu = Slice.named(args.tpu)
    options = load_options(args)
    if options.draft_model:
        raise UnsupportedError("`plan` does not count --draft-model-id: plan that model by itself, and add the two")
    choice = Choice(tpu, options)
    planner = Planner(args.model_id, options)
    plan = planner.estimate(choice)
    if plan.fits and has_compiler() and not args.skip_compile:
        print(f"It fits by arithmetic. Compiling the largest step for {tpu}, which can take minutes.", file=sys.stderr)
        plan = planner.compile(choice)
    command = _command("serve", args.model_id, options) if plan.fits else None
    alternatives = [] if plan.fits else _alternatives(args.model_id, planner, choice)

    if args.json:
        advice = {"command": command, "alternatives": [asdict(alternative) for alternative in alternatives]}
        print(json.dumps(asdict(plan) | advice, indent=2))
    else:
        _print_table(args.model_id, plan)
        if not plan.compiled:
            hint = "" if has_compiler() else _NO_COMPILER
            print(f"\nThis is arithmetic alone: nothing was compiled.{hint}")
        _print_advice(command, alternatives)
    return 0 if plan.fits else 1


def _command(name: str, model_id: str, options: LoadOptions, *more: str) -> str:
    """Returns a line that a shell can run."""
    return shlex.join(["optimum-tpu", name, *flag_words("--model-id", model_id), *more, *options.flags])


def _alternatives(model_id: str, planner: "Planner", choice: "Choice") -> list[_Alternative]:
    return [
        _Alternative(
            tpu=str(other.tpu),
            quantize=other.options.quantize,
            cache_dtype=other.options.cache_dtype,
            max_total_tokens=planner.estimate(other).max_total_tokens,
            command=_command("plan", model_id, other.options, "--tpu", str(other.tpu)),
        )
        for other in planner.alternatives(choice)
    ]


def _print_table(model_id: str, plan: "Plan") -> None:
    verdict = f"fits {plan.tpu}" if plan.fits else f"does not fit {plan.tpu}: {plan.problem}"
    print(f"{model_id} {verdict}\n")
    for label, value in _rows(plan):
        print(f"  {label:<18}{value}")


def _print_advice(serve_command: str | None, alternatives: list[_Alternative]) -> None:
    if serve_command:
        print(f"\nServe it with:\n  {serve_command}")
        return
    print("\nThese fit by arithmetic:" if alternatives else "\nNo slice fits it.")
    for alternative in alternatives:
        quantized = f" in {alternative.quantize}" if alternative.quantize else ""
        cache = "an 8-bit cache and " if alternative.cache_dtype else ""
        print(f"  {alternative.tpu}{quantized}, with {cache}sequences of {alternative.max_total_tokens:,} tokens:")
        print(f"    {alternative.command}")


def _rows(plan: "Plan") -> list[tuple[str, str]]:
    """Returns the label and the text of each row of the table."""
    from optimum_tpu.loading.memory import gibibytes

    workspace = gibibytes(plan.workspace_bytes_per_chip) + " set aside"
    if plan.temporary_bytes_per_chip is not None:
        workspace += f"; a step of {plan.max_step_tokens:,} tokens takes {gibibytes(plan.temporary_bytes_per_chip)}"
    estimated = " (estimated from the config)" if plan.download_is_estimate else ""
    rows = [
        ("Slice", f"{plan.accelerator_type}, {plan.chips} × {gibibytes(plan.memory_bytes_per_chip)}"),
        ("Download", f"{plan.download_bytes / 1e9:,.2f} GB{estimated}"),
        ("Each chip", _bar(plan)),
        ("  # weights", gibibytes(plan.weight_bytes_per_chip)),
        ("  + temporaries", workspace),
        ("  = cache", gibibytes(plan.cache_bytes_per_chip)),
        ("Attention", ", ".join(plan.attention) or "none"),
    ]
    if plan.state_slots:
        rows.append(
            ("Recurrent state", f"{plan.state_slots} slots, {gibibytes(plan.state_bytes_per_chip)} of the cache")
        )
    if plan.fits:
        rows += [
            ("Cache holds", _capacity(plan)),
            ("Batch", f"up to {plan.max_batch_size} sequences"),
            ("Ceiling", f"{plan.ceiling_tokens_per_second:,.0f} tokens/s for one sequence (bandwidth; not measured)"),
        ]
    return rows


def _capacity(plan: "Plan") -> str:
    longest = f"{plan.cache_sequences:,} × {plan.max_total_tokens:,}"
    if plan.cache_sequences * (plan.max_total_tokens or 0) > plan.cache_tokens:  # since windows free their pages
        return f"{longest} tokens, or {plan.cache_tokens:,} in short sequences"
    return f"{plan.cache_tokens:,} tokens: {longest}"


def _bar(plan: "Plan") -> str:
    """Draws the use of a chip's memory. What does not fit lies past the closing bracket."""
    sizes = {"#": plan.weight_bytes_per_chip, "+": plan.workspace_bytes_per_chip, "=": plan.cache_bytes_per_chip}
    bar = ""
    used = 0
    for mark, size in sizes.items():
        used += size
        bar = bar.ljust(round(_BAR_WIDTH * used / plan.memory_bytes_per_chip), mark)
    inside = bar[:_BAR_WIDTH].ljust(_BAR_WIDTH, ".")
    beyond = bar[_BAR_WIDTH : _BAR_WIDTH + _BAR_OVERFLOW]
    return f"[{inside}]{beyond} {used / plan.memory_bytes_per_chip:.0%}"
