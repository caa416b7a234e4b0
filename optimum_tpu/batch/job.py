"""Puts a job together: the inputs, the model, and the output that it resumes."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from optimum_tpu.api.auto import split_options
from optimum_tpu.api.model import Model
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.output import Output, Result
from optimum_tpu.batch.parameters import quoted
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.runner import Runner
from optimum_tpu.batch.settings import Settings
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.load import is_follower, load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.chat.prompt import check_can_chat
from optimum_tpu.text.model import TextModel, load_text_model
from optimum_tpu.text.tokenizer import Tokenizer

File = str | os.PathLike


class Job:
    """Files in, a file out. Making one checks and locks the output, and loads no weights."""

    def __init__(
        self, model_id: str, options: LoadOptions, inputs: Sequence[Input], settings: Settings, output: File
    ) -> None:
        if is_follower(options):  # the output is the first host's alone
            load_pretrained(model_id, options)  # does not return
        self._options = options
        self._inputs = inputs
        self._settings = settings
        self._repository = Repository(model_id, options)  # it keeps to one commit, so the manifest names what runs
        manifest = Manifest.of(self._repository, options, inputs, settings)
        self.output = Output(Path(output), manifest, [input.path for input in inputs])
        self.total = settings.owned_rows(manifest.rows)

    @property
    def finished(self) -> bool:
        return self.output.rows >= self.total

    def load_model(self) -> TextModel:
        return load_text_model(self._repository, self._options, self._settings.chat, self._settings.chat_template)

    def run(self, model: TextModel) -> Generator[Result, None, None]:
        """Runs the rows that the output lacks, and yields each result once it is in the output."""
        owned = _owned(_file_records(self._inputs, self._settings), self._settings)
        missing = ((position, record) for position, record in owned if not self.output.done[position])
        with closing(Runner(model, self._settings).run(missing)) as results:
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
        keywords: The command's flags, with `shard` as `(I, N)` and `chat_template` as text, any parameter that a row
            may have, and load options.
    """
    options, job_keywords = split_options(keywords)
    settings = Settings.of(**job_keywords)
    _check_model(model, tokenizer, keywords)
    files = _scan_files(inputs, settings)
    if output is not None:
        if isinstance(model, Model) or not files:
            raise InvalidInputError("`output` needs a model id and input files, to tell whether it may be resumed")
        with closing(Job(os.fspath(model), options, files, settings, output)) as job:
            if not job.finished:
                with job.load_model() as text_model:
                    yield from job.run(text_model)
        return

    records = _owned(_file_records(files, settings) if files else _python_records(inputs), settings)
    if isinstance(model, Model):  # the caller's, so it stays open
        yield from Runner(_text_model_of(model, tokenizer, settings), settings).run(records)
    else:
        with load_text_model(os.fspath(model), options, settings.chat, settings.chat_template) as text_model:
            yield from Runner(text_model, settings).run(records)


def _check_model(model: Any, tokenizer: Any, keywords: Mapping[str, Any]) -> None:
    """Refuses a model that does not go with the other arguments."""
    if isinstance(model, Model):
        for option in fields(LoadOptions):
            if option.name in keywords:
                raise InvalidInputError(f"`{option.name}` is a load option, and this model is already loaded")
        if keywords.get("chat_template") is not None:
            raise InvalidInputError("with a model that is already loaded, set `tokenizer.chat_template` instead")
    expected_type = File if tokenizer is None else Model
    if not isinstance(model, expected_type):
        raise InvalidInputError("`model` must be a Hub id or a folder, or a model of optimum_tpu with its `tokenizer`")


def _text_model_of(model: Model, tokenizer: Any, settings: Settings) -> TextModel:
    """Returns the text model of a loaded one, whose generation config the caller may have changed."""
    loaded = replace(model._loaded, generation_config=model.generation_config)
    text_model = TextModel(loaded, Tokenizer(tokenizer))
    if settings.chat:  # one error now, and not one for each row
        check_can_chat(text_model.tokenizer)
    return text_model


def _scan_files(inputs: Any, settings: Settings) -> list[Input]:
    """Returns the input files, checked and counted. There are none if `inputs` holds the rows themselves."""
    names = [inputs] if isinstance(inputs, File) else inputs
    if not (isinstance(names, list | tuple) and all(isinstance(name, File) for name in names)):
        return []
    for name in map(os.fspath, names):
        if not os.path.exists(name):
            raise InvalidInputError(f"there is no file {name!r:.200}; a prompt is given as {{'prompt': text}}")
    return [Input.scan(name, settings) for name in names]


def _python_records(rows: Any) -> Iterator[Record]:
    """Yields a record for each dictionary. A string is refused: it might be a file's name, and not a prompt."""
    for position, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InvalidInputError(f"`inputs` must be a list of files, or yield dictionaries, not {quoted(row)}")
        yield Record(f"row {position}", row)


def _file_records(inputs: Sequence[Input], settings: Settings) -> Iterator[Record]:
    return chain.from_iterable(input.records(settings) for input in inputs)


def _owned(records: Iterable[Record], settings: Settings) -> Iterator[tuple[int, Record]]:
    """Yields the records of the job's shard, each with its position among all."""
    return ((position, record) for position, record in enumerate(records) if settings.owns(position))
