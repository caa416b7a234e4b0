"""Puts a job together: the inputs, the model, and the output that it resumes."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from optimum_tpu.api.auto import split_options
from optimum_tpu.api.model import Model
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.output import Output
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.runner import Result, Runner
from optimum_tpu.batch.settings import Settings
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.load import Loaded, is_follower, load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.tokenizer import Tokenizer

File = str | os.PathLike


class Job:
    """Files in, a file out. Making one checks and locks the output, and loads no weights."""

    def __init__(
        self, model_id: str, options: LoadOptions, inputs: Sequence[Input], settings: Settings, output: File
    ) -> None:
        if is_follower(options):  # the output is the first host's alone
            load_pretrained(model_id, options)  # does not return
        self._inputs, self._settings = inputs, settings
        self.repository = Repository(model_id, options)  # to be opened, so that the manifest names what runs
        manifest = Manifest.of(self.repository, options, inputs, settings)
        self.output = Output(Path(output), manifest, [input.path for input in inputs])
        self.total = len(range(settings.shard[0], manifest.rows, settings.shard[1]))

    @property
    def finished(self) -> bool:
        return self.output.rows >= self.total

    def run(self, loaded: Loaded, tokenizer: Tokenizer) -> Generator[Result, None, None]:
        """Yields each result once it is in the output."""
        rows = _numbered(_records(self._inputs, self._settings), self._settings)
        left = ((position, record) for position, record in rows if not self.output.done[position])
        with closing(Runner(loaded, tokenizer, self._settings).run(left)) as results:
            for result in results:
                self.output.append(result)
                yield result

    def close(self) -> None:
        self.output.close()


def run_batch(
    model: File | Model,
    inputs: File | Sequence[File] | Iterable[Mapping[str, Any]],
    output: File | None = None,
    *,
    tokenizer: Any = None,
    **keywords: Any,
) -> Generator[Result, None, None]:
    """Does what `optimum-tpu batch` does, and yields each row's result as it finishes. Nothing runs until it is read.

    Args:
        model: A Hub id or a folder. Or a model that is already loaded, with its `tokenizer`.
        inputs: A file, a list of files, or any iterable of rows as dictionaries, which is read on another thread.
        output: A JSON Lines file to write and to resume. Rows that it already has are not yielded again.
        keywords: The command's flags, with `shard` as `(I, N)`, any parameter that a row may have, and load options.
    """
    options, rest = split_options(keywords)
    settings = Settings.of(**rest)
    if isinstance(model, Model) and (given := [x.name for x in fields(options) if x.name in keywords]):
        raise InvalidInputError(f"`{given[0]}` is a load option, and this model is already loaded")
    if not isinstance(model, File if tokenizer is None else Model):
        raise InvalidInputError("`model` must be a Hub id or a folder, or a model of optimum_tpu with its `tokenizer`")
    files = _scan(inputs, settings)
    if output is None:
        records = _records(files, settings) if files else _given(inputs)
        with opened(model, options, settings, tokenizer) as (loaded, tokenizer):
            yield from Runner(loaded, tokenizer, settings).run(_numbered(records, settings))
        return
    if isinstance(model, Model) or not files:
        raise InvalidInputError("`output` needs a model id and input files, to tell whether it may be resumed")
    with closing(Job(os.fspath(model), options, files, settings, output)) as job:
        if not job.finished:
            with opened(job.repository, options, settings) as (loaded, tokenizer):
                yield from job.run(loaded, tokenizer)


@contextmanager
def opened(
    model: File | Repository | Model, options: LoadOptions, settings: Settings, tokenizer: Any = None
) -> Iterator[tuple[Loaded, Tokenizer]]:
    """A model that is loaded here is closed here."""
    if isinstance(model, str | os.PathLike):
        model = Repository(os.fspath(model), options)
    tokenizer = Tokenizer(tokenizer) if isinstance(model, Model) else Tokenizer.load(model, options)
    if settings.chat:  # one error now, and not one for each row
        tokenizer.render_chat([{"role": "user", "content": ""}])
    if isinstance(model, Model):
        yield replace(model._loaded, generation_config=model.generation_config), tokenizer
        return
    loaded = load_pretrained(model, options)
    with closing(loaded.engine):
        yield loaded, tokenizer


def _scan(inputs: Any, settings: Settings) -> list[Input]:
    """None at all if the inputs are rows."""
    names = [inputs] if isinstance(inputs, File) else inputs
    if not (isinstance(names, list | tuple) and all(isinstance(name, File) for name in names)):
        return []
    if missing := [os.fspath(name) for name in names if not os.path.exists(name)]:
        raise InvalidInputError(f"there is no file {missing[0]!r:.200}; a prompt is given as {{'prompt': text}}")
    return [Input.scan(name, settings) for name in names]


def _given(rows: Any) -> Iterator[Record]:
    """A string is refused: a generator of file names must not be taken for prompts."""
    for position, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InvalidInputError(f"`inputs` must be a list of files, or yield dictionaries, not {row!r:.80}")
        yield Record(f"row {position}", row)


def _records(inputs: Sequence[Input], settings: Settings) -> Iterator[Record]:
    return chain.from_iterable(input.records(settings) for input in inputs)


def _numbered(records: Iterable[Record], settings: Settings) -> Iterator[tuple[int, Record]]:
    return ((position, record) for position, record in enumerate(records) if settings.owns(position))
