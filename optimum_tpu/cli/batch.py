"""Run the prompts of large files into a JSON Lines file. The same command resumes an interrupted job."""

import argparse
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from optimum_tpu.cli.arguments import add_load_arguments, add_reply_arguments, load_options

BAD_ROWS = 3  # the exit status of a job that is complete, so that a script can tell it from one to run again
_ERRORS_SHOWN = 20
_SETTINGS = "column format encoding chat score shard stop max_new_tokens temperature top_k top_p seed".split()


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/4")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", required=True, nargs="+", action="extend", metavar="FILE", help="JSON, Parquet, CSV, TSV or text")
    add("--output", required=True, metavar="FILE", help="gets a JSON line for each row")
    add("--column", metavar="NAME", help="the field that holds the prompt (default: prompt or messages)")
    add("--format", help="json, csv, unquoted-tsv, parquet or text (default: from the file's name)")
    add("--encoding", help="of files with no byte-order mark (default: utf-8)")
    add("--chat", action="store_true", help="put each prompt in the chat template, as a user's message")
    add("--score", action="store_true", help="give log-likelihood and perplexity in place of generated text")
    add("--shard", type=_shard, metavar="I/N", help="run every Nth row, from row I on; I counts from 0")
    add("--stop", action="append", metavar="TEXT", help="end a row's text before this; may be repeated")
    add_reply_arguments(parser)
    add_load_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.batch.readers.inputs import Input
    from optimum_tpu.batch.settings import Settings

    options, settings = load_options(args), Settings.of(**{name: getattr(args, name) for name in _SETTINGS})
    inputs = [Input.scan(name, settings) for name in args.input]
    from optimum_tpu.batch.job import Job, opened  # only now, so that a bad file is refused at once

    with closing(Job(args.model_id, options, inputs, settings, args.output)) as job:
        earlier = job.output.rows
        if not job.finished:
            with opened(job.repository, options, settings) as model, closing(job.run(*model)) as results:
                _follow(results, earlier, job.total)
    output = job.output
    summary = f"{output.rows} rows are in {output.path}" + (f", {earlier} from an earlier run" if earlier else "")
    print(summary + (f"; {output.failures} failed and have an `error`" if output.failures else ""), file=sys.stderr)
    return BAD_ROWS if output.failures else 0


def _follow(results: Iterable[Mapping[str, Any]], done: int, total: int) -> None:
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30  # a log should not fill up with bars
    tokens, shown, started = 0, 0, time.monotonic()
    with tqdm(total=total, initial=done, unit="row", mininterval=interval, miniters=1, smoothing=0) as bar:
        for result in results:
            if "error" in result and (shown := shown + 1) <= _ERRORS_SHOWN:
                bar.write(result["error"], file=sys.stderr)
            tokens += result.get("completion_tokens") or result.get("scored_tokens", 0)
            bar.set_postfix_str(f"{tokens / (time.monotonic() - started):.0f} tokens/s", refresh=False)
            bar.update()
