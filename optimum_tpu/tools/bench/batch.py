"""What a batch job costs the engine: a data set is labelled from Parquet to Parquet, and the same in process."""

import random
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from optimum_tpu.batch.job import Job
from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.settings import Settings
from optimum_tpu.options import LoadOptions
from optimum_tpu.text.chat.conversation import Conversation, Message
from optimum_tpu.text.model import TextModel, load_text_model
from optimum_tpu.tools.bench.results import Result

_WORDS = "the a of and to in is it on as at by we he be or".split()  # a token each, in real and in made-up vocabularies
_TEMPLATE = "Label this review: {review}"
_SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["positive", "negative"]}, "reason": {"type": "string"}},
    "required": ["label", "reason"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class DataSet:
    rows: int
    row_words: int
    system_words: int
    new_tokens: int


def data_set_for(platform: str) -> DataSet:
    return DataSet(96, 16, 32, 24) if platform == "cpu" else DataSet(8192, 200, 300, 32)


def measure(model_id: str, options: LoadOptions, data_set: DataSet, rounds: int = 2) -> list[Result]:
    """Measures a job, free and under a schema, beside the engine alone with free replies. The best round counts."""
    with tempfile.TemporaryDirectory() as scratch, load_text_model(model_id, options, chat=True) as model:
        model.loaded.warm_up()  # a job's first steps take whatever shape the rows read so far give them
        model.prepare()
        runs = _Runs(model, model_id, options, data_set, Path(scratch))
        rates = [(runs.engine(), runs.job(), runs.job(_SCHEMA)) for _ in range(rounds)]
    engine, job, job_under_schema = map(max, zip(*rates))
    name = f"batch job, {data_set.rows} rows of {data_set.row_words} + {data_set.new_tokens} tokens"
    return [
        Result(name, job, "tokens/s", peers={"engine": engine}),
        Result(f"{name}, under a schema", job_under_schema, "tokens/s", peers={"engine": engine}),
    ]


class _Runs:
    """The two ways to label a data set. Each returns its new tokens a second.

    Every run has new rows, so that the prefix cache holds only the system's message.
    """

    def __init__(self, model: TextModel, model_id: str, options: LoadOptions, data_set: DataSet, scratch: Path) -> None:
        self._model = model
        self._model_id = model_id
        self._options = options
        self._data_set = data_set
        self._scratch = scratch
        self._rng = random.Random(0)
        self._system = self._text(data_set.system_words)
        self._keywords = {"max_new_tokens": data_set.new_tokens, "temperature": 0, "repetition_penalty": 1}

    def engine(self) -> float:
        parameters = Settings.of(**self._keywords).parameters
        system = Message("system", self._system)
        chats = (Conversation([system, Message("user", _TEMPLATE.format(review=x))]) for x in self._reviews())
        requests = [self._model.request(chat, parameters) for chat in chats]
        started = time.perf_counter()
        tokens = sum(map(len, self._model.engine.complete(requests)))
        return tokens / (time.perf_counter() - started)

    def job(self, schema: dict[str, Any] | None = None) -> float:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        pyarrow.parquet.write_table(pyarrow.table({"review": self._reviews()}), folder / "in.parquet")
        settings = Settings.of(template=_TEMPLATE, system=self._system, json_schema=schema, **self._keywords)
        inputs = scan_files([folder / "in.parquet"], settings)
        with closing(Job(self._model_id, self._options, inputs, settings, folder / "out.parquet")) as job:
            started = time.perf_counter()
            tokens = sum(result["completion_tokens"] for result in job.run(self._model))
        return tokens / (time.perf_counter() - started)

    def _reviews(self) -> list[str]:
        return [self._text(self._data_set.row_words) for _ in range(self._data_set.rows)]

    def _text(self, words: int) -> str:
        return " ".join(self._rng.choices(_WORDS, k=words))
