"""Puts a job together: the inputs, the model, and the output that it resumes."""

import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

from optimum_tpu.batch.fields import UnusedFields
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outputs.opening import default_format, make_format, open_output
from optimum_tpu.batch.outputs.output import Result
from optimum_tpu.batch.readers.inputs import Input, read_ahead, shard_positions, total_rows, wanted_records
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.runner import Runner
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.loading.load import is_follower, load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.model import TextModel, load_text_model

# A job that version 1 began goes on as it began, or only the rest of its rows would get these.
_IGNORED_BY_VERSION_1 = frozenset({"system", "json_schema", "parallel_tool_calls"})


class Job:
    """Runs the rows that an output still lacks. Making one checks and opens the output, and loads no weights."""

    def __init__(
        self,
        model_id: str,
        options: LoadOptions,
        inputs: Sequence[Input],
        settings: Settings,
        output: str | os.PathLike,
    ) -> None:
        if is_follower(options):  # the output is the first host's alone
            load_pretrained(model_id, options)  # does not return
        check_job_schema(settings)
        self._options = options
        self._inputs = inputs
        self._location = Location.of(output)
        settings = replace(settings, output_format=settings.output_format or default_format(self._location))
        self._repository = Repository(model_id, options)  # it keeps to one commit, so the manifest names what runs
        manifest = Manifest.of(self._repository, options, inputs, settings)
        self.format = make_format(settings, inputs, model_id)
        self._output = open_output(self._location, manifest, self.format, inputs, settings)
        is_version_1 = self._output.version == 1
        self._settings = replace(settings, ignored_fields=_IGNORED_BY_VERSION_1) if is_version_1 else settings
        self.total = None if total_rows(inputs) is None else len(shard_positions(inputs, settings.shard))
        self.summary = self._output.progress.summary
        self._earlier = deepcopy(self.summary)
        self._seconds = 0.0
        self._missing = wanted_records(inputs, self._settings, self._output.progress.has)
        self._unused = unused_fields(inputs, self._settings)

    @property
    def finished(self) -> bool:
        """Whether the output had every row when the job was made."""
        return not self._first_missing

    @cached_property
    def _first_missing(self) -> list[tuple[int, Record]]:
        return list(islice(self._missing, 1))

    def load_model(self) -> TextModel:
        return load_text_model(self._repository, self._options, self._settings.is_chat, self._settings.chat_template)

    def run(self, model: TextModel) -> Generator[Result, None, None]:
        """Runs the rows that the output lacks, and yields each result once the output has taken it."""
        started = time.monotonic()
        missing: Iterator[tuple[int, Record]] = chain(self._first_missing, read_ahead(self._missing, self._inputs))
        with closing(Runner(model, self._settings, self._unused).run(missing)) as outcomes:
            for outcome in outcomes:
                result = self.format.result(outcome)
                self._output.append(result)
                self._seconds = time.monotonic() - started
                yield result

    def report(self) -> str:
        """Returns the summary of a job that has been closed."""
        return self.summary.report(self._location.name, self._earlier, self._seconds, self._settings.work)

    def close(self) -> None:
        self._output.close()


def check_job_schema(settings: Settings) -> None:
    """Refuses the job's schema once and before the model loads, and not for each row."""
    if (schema := settings.reply.schema) is not None:
        from optimum_tpu.text.grammar import check_schema  # plain generation runs without llguidance

        check_schema(schema)


def unused_fields(inputs: Sequence[Input], settings: Settings) -> UnusedFields:
    """Warns of the inputs' columns that the job does not use. The result warns of any more that the rows bring."""
    unused = UnusedFields(settings.fields)
    unused.note(dict.fromkeys(name for input in inputs for name in input.columns))
    return unused
