"""Run the rows of a data set through a model, into JSON Lines or Parquet. The same command resumes a job."""

import argparse
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from optimum_tpu.cli.arguments import add_load_arguments, add_reply_arguments, add_template_argument, load_options

if TYPE_CHECKING:
    from optimum_tpu.batch.summary import Entry

BAD_ROWS = 3  # the exit status of a job that is complete, so that a script can tell it from one to run again
_ERRORS_SHOWN = 20
_SETTINGS = (
    "column id_column keep format encoding output_format chat chat_template score shard "
    "embed prompt_name dimensions truncate "
    "retry_errors stop max_new_tokens temperature top_k top_p seed"
).split()
_TEXTS = ("template", "system", "json_schema")  # settings whose flag takes a text or the name of a file
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_REFRESH_SECONDS = 30  # a log should not fill up with bars


def _shard(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)/(\d+)", text):
        index, count = map(int, match.groups())
        if index < count:
            return index, count
    raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data", "A path may be a URL, as of gs://, s3:// or hf://datasets/.").add_argument
    add("--input", required=True, nargs="+", action="extend", metavar="PATH", help="files, folders or patterns")
    add("--output", required=True, metavar="PATH", help="gets a result for each row")
    add("--format", help="json, csv, unquoted-tsv, parquet or text (default: from the file's name)")
    add("--output-format", metavar="FORMAT", help="jsonl, parquet or openai (default: from the output's name)")
    add("--encoding", help="of files with no byte-order mark (default: utf-8)")
    add("--id-column", metavar="NAME", help="the field that becomes the result's id (default: id)")
    add("--keep", nargs="+", action="extend", metavar="NAME", help="fields to copy to the output")
    add("--shard", type=_shard, metavar="I/N", help="run the Ith of N shares of the rows; I counts from 0")
    add("--retry-errors", action="store_true", help="run the output's failed rows again")

    add = parser.add_argument_group("prompts", "In place of a TEXT, the name of a file may be given.").add_argument
    add("--column", metavar="NAME", help="the field that holds the prompt (default: prompt or messages)")
    add("--template", metavar="TEXT", help="the prompt, with a row's fields as {name}")
    add("--system", metavar="TEXT", help="the system prompt; it implies --chat")
    add("--json-schema", metavar="TEXT", help="a JSON schema that each answer must fit")
    add("--chat", action="store_true", help="put each prompt in the chat template, as a user's message")
    add("--score", action="store_true", help="give log-likelihood and perplexity in place of generated text")
    add("--stop", action="append", metavar="STRING", help="end a row's text before this; may be repeated")

    add = parser.add_argument_group("embeddings", "The checkpoint's sentence-transformers files say how.").add_argument
    add("--embed", action="store_true", help="give each text's embedding in place of generated text")
    add("--prompt-name", metavar="NAME", help="one of the checkpoint's prompts, such as query")
    add("--dimensions", type=int, metavar="N", help="keep the first N of an embedding")
    add("--truncate", action="store_true", help="drop the end of a text that is too long, which is otherwise an error")
    add_reply_arguments(parser)
    add_load_arguments(parser)
    add_template_argument(parser)


def run(args: argparse.Namespace) -> int:
    from optimum_tpu.batch.readers.files import scan_files
    from optimum_tpu.batch.readers.flags import text_or_file
    from optimum_tpu.batch.settings import JobAdapters, Settings

    options = load_options(args)
    texts = {name: text_or_file(value) for name in _TEXTS if (value := getattr(args, name)) is not None}
    adapters = JobAdapters(args.model_id) if options.adapter_sources else None
    values = {name: getattr(args, name) for name in _SETTINGS}
    settings = Settings.of(adapters, **texts, **values)
    inputs = scan_files(args.input, settings, args.output)
    # Only now, so that a bad file is refused at once.
    from optimum_tpu.batch.job import Job
    from optimum_tpu.cli.replies import closing_model

    with ExitStack() as last_of_all, closing(Job(args.model_id, options, inputs, settings, args.output)) as job:
        if not job.finished:
            model = job.load_model()
            last_of_all.enter_context(closing_model(model))  # by then the output is stored
            with _termination_as_interrupt(), closing(job.run(model)) as results:
                entries = filter(None, map(job.format.entry, results))
                _show_progress(entries, earlier_rows=job.summary.rows, total=job.total)
    print(job.report(), file=sys.stderr)
    return BAD_ROWS if job.summary.failures else 0


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C. A spot machine's notice is time enough to store the rows that are done."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_progress(entries: Iterable["Entry"], earlier_rows: int, total: int | None) -> None:
    """Reads the entries to their end, under a progress bar, and prints the first errors."""
    from tqdm import tqdm

    interval = _TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_REFRESH_SECONDS
    started = time.monotonic()
    tokens = 0
    errors = 0
    with tqdm(total=total, initial=earlier_rows, unit="row", mininterval=interval, miniters=1, smoothing=0) as bar:
        for entry in entries:
            if entry.error is not None:
                errors += 1
                if errors <= _ERRORS_SHOWN:
                    bar.write(entry.error, file=sys.stderr)
            tokens += entry.new_tokens or entry.prompt_tokens  # an embedding has only the latter
            rate = tokens / (time.monotonic() - started)
            bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
            bar.update()
