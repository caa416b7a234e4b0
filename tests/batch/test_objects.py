"""Data sets, DataFrames and Arrow tables give what their rows give as dictionaries."""

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from optimum_tpu.batch import run_batch
from optimum_tpu.errors import InvalidInputError

OWN_SCHEMAS = [
    {"type": "object", "properties": {x: {"enum": [x]}}, "required": [x], "additionalProperties": False} for x in "ab"
]
EMPTY = dict.fromkeys(["id", "prompt", "messages", "top_k", "json_schema", "picture"])
ROWS = [
    EMPTY | {"id": "007", "prompt": "a", "top_k": 3, "picture": b"\xff"},
    EMPTY | {"id": "008", "messages": [{"role": "user", "content": "hello"}]},
    EMPTY | {"id": "009", "prompt": "c", "json_schema": OWN_SCHEMAS[0]},
    EMPTY | {"id": "010", "prompt": "d", "json_schema": OWN_SCHEMAS[1]},
]
TABLES = {
    "arrow": pyarrow.Table.from_pylist,
    "pandas": pandas.DataFrame,
    "pandas from arrow": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
    "pandas with an index": lambda rows: pandas.DataFrame(rows).set_index("id"),
    "datasets": datasets.Dataset.from_list,
    "datasets, selected": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "datasets, as torch": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
}


@pytest.fixture
def run(batch_model, batch_tokenizer):
    def run(rows, **keywords):
        results = run_batch(batch_model, rows, tokenizer=batch_tokenizer, max_new_tokens=12, **keywords)
        return sorted(results, key=lambda result: result["row"])

    return run


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_results_of_its_rows(run, kind, caplog):
    results = run(TABLES[kind](ROWS))
    assert caplog.text.count("not used: 'picture'.") == 1
    assert results == run(ROWS) and [result["text"] for result in results[2:]] == ['{"a": "a"}', '{"b": "b"}']


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_resumes_an_output_unless_it_has_changed(loads, chat_checkpoint, tmp_path, kind):
    def job(rows):
        return run_batch(chat_checkpoint, TABLES[kind](rows), tmp_path / "out.parquet", max_new_tokens=12)

    first = job(ROWS)
    next(first)
    first.close()
    assert len(list(job(ROWS))) == 3
    assert sorted(pyarrow.parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist()) == [x["id"] for x in ROWS]
    with pytest.raises(InvalidInputError, match="another input"):
        list(job([ROWS[0] | {"prompt": "b"}, *ROWS[1:]]))


def test_a_data_sets_transform_is_applied(run):
    dataset = datasets.Dataset.from_dict({"text": ["a"]}).with_transform(lambda rows: {"prompt": rows["text"]})
    assert run(dataset) == run([{"prompt": "a"}])


def test_pandas_empty_cells_and_sparse_columns_are_read(run):
    frame = pandas.DataFrame([{"prompt": "a", "system": "Be brief."}, {"prompt": "b"}])
    expected = run(frame, chat=True)
    assert run(frame.to_dict("records"), chat=True) == expected and "error" not in expected[1]
    assert run(frame.assign(id=pandas.arrays.SparseArray([0, 1])), chat=True) == expected


def test_a_table_without_the_prompt_is_refused_once(run):
    with pytest.raises(InvalidInputError, match=r"the DataFrame: there is no `prompt` or `messages`.*'text'"):
        run(pandas.DataFrame({"text": ["a"]}))
