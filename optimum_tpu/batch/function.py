"""`run_batch`: a job as a Python iterator."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

from optimum_tpu.api.auto import split_options
from optimum_tpu.api.model import Model
from optimum_tpu.batch.job import Job, check_job_schema, unused_fields
from optimum_tpu.batch.outputs.opening import make_format
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.readers.inputs import Input, read_ahead, wanted_records
from optimum_tpu.batch.readers.listing import NoSuchInput
from optimum_tpu.batch.readers.objects import InputObject
from optimum_tpu.batch.runner import Runner
from optimum_tpu.batch.settings import JobAdapters, Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.chat.prompt import check_can_chat
from optimum_tpu.text.model import TextModel, load_text_model
from optimum_tpu.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
File = str | os.PathLike


def run_batch(
    model: File | Model,
    inputs: File | Sequence[File] | Iterable[Mapping[str, Any]] | Any,
    output: File | None = None,
    *,
    tokenizer: Any = None,
    **keywords: Any,
) -> Generator[Result, None, None]:
    """Does what `optimum-tpu batch` does, and yields each row's result as it finishes. Nothing runs until it is read.

    Args:
        model: A Hub id or a folder. Or a model that is already loaded, with its `tokenizer`.
        inputs: A file, folder, pattern or URL, or a list of them. Or a `datasets.Dataset`, a DataFrame or an Arrow
            table. Or any iterable of rows as dictionaries, which is read on another thread.
        output: A path or URL to write and to resume. Rows that it already has are not yielded again.
        keywords: The command's flags, with `shard` as `(I, N)` and texts in place of files, any option that a row
            may have, and load options.
    """
    options, job_keywords = split_options(keywords)
    _check_model(model, tokenizer, keywords)
    settings = Settings.of(_adapters_of(model, options), **job_keywords)
    sources = _scan(inputs, settings, output)
    if output is not None:
        has_iterator = any(isinstance(source, InputObject) and source.rows is None for source in sources)
        if isinstance(model, Model) or has_iterator:
            raise InvalidInputError(
                "`output` needs a model id, and files or a table, to tell whether it may be resumed"
            )
        yield from _run_job(Job(os.fspath(model), options, sources, settings, output))
        return

    if settings.retry_errors or settings.output_format == "parquet":
        name = "retry_errors" if settings.retry_errors else "output_format"
        raise InvalidInputError(f"`{name}` needs an `output`")
    check_job_schema(settings)
    if isinstance(model, Model):  # the caller's, so it stays open
        yield from _run_rows(_text_model_of(model, tokenizer, settings), model.config.name_or_path, sources, settings)
    else:
        with load_text_model(os.fspath(model), options, settings.is_chat, settings.chat_template) as text_model:
            yield from _run_rows(text_model, os.fspath(model), sources, settings)


def _run_job(job: Job) -> Generator[Result, None, None]:
    with closing(job):
        if not job.finished:
            with job.load_model() as model:
                yield from job.run(model)
    logger.info(job.report())


def _run_rows(
    model: TextModel, name: str, inputs: Sequence[Input], settings: Settings
) -> Generator[Result, None, None]:
    format = make_format(settings, inputs, name)
    records = read_ahead(wanted_records(inputs, settings), inputs)
    with closing(Runner(model, settings, unused_fields(inputs, settings)).run(records)) as outcomes:
        yield from map(format.result, outcomes)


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


def _adapters_of(model: File | Model, options: LoadOptions) -> JobAdapters | None:
    if isinstance(model, Model):
        return JobAdapters(model.config.name_or_path, model._default_adapter) if model._loaded.adapter_names else None
    return JobAdapters(os.fspath(model)) if options.adapter_sources else None


def _text_model_of(model: Model, tokenizer: Any, settings: Settings) -> TextModel:
    """Returns the text model of a loaded one, whose generation config the caller may have changed."""
    loaded = replace(model._loaded, generation_config=model.generation_config)
    text_model = TextModel(loaded, Tokenizer(tokenizer))
    if settings.is_chat:  # one error now, and not one for each row
        check_can_chat(text_model.tokenizer)
    return text_model


def _scan(inputs: Any, settings: Settings, output: File | None) -> Sequence[Input]:
    """Returns the files that `inputs` names, or the rows that it holds."""
    names = [inputs] if isinstance(inputs, File) else inputs
    are_names = isinstance(names, list | tuple) and names and all(isinstance(name, File) for name in names)
    if not are_names:
        return [InputObject.of(inputs, settings.fields)]
    try:
        return scan_files(names, settings, output)
    except NoSuchInput as error:
        raise InvalidInputError(
            f"there is no file {error.name!r:.200}; a prompt is given as {{'prompt': text}}"
        ) from None
