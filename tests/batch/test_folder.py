"""An output of parts: what readers find in it, and that it holds each row once whatever its workers do."""

import datetime
import decimal
import errno
import json
import random
import uuid
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet
import pytest

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.outputs import folder
from optimum_tpu.batch.outputs.lines import JsonLines
from optimum_tpu.batch.outputs.output import OutputError
from optimum_tpu.batch.outputs.parquet import Parquet
from optimum_tpu.batch.readers.objects import InputObject
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location

ROWS = 24
MANIFEST = Manifest({"name": "model", "fingerprint": "0"}, [{"name": "in.txt", "rows": ROWS}], {})
FORMATS = {"parquet": Parquet([], Fields()), "jsonl": JsonLines(Fields())}
JOB = "--input in.parquet --output out.parquet --max-new-tokens 3"


@pytest.fixture(autouse=True)
def part_for_each_row(monkeypatch):
    monkeypatch.setattr(folder, "_FIRST_PART_SECONDS", 0)


def save(columns, name="in.parquet"):
    pyarrow.parquet.write_table(pa.table(columns), name)


def table():
    return pyarrow.parquet.read_table("out.parquet").sort_by("row")


def contents():
    return {path.name: path.read_bytes() for path in Path("out.parquet").iterdir()}


def test_pandas_pyarrow_and_datasets_open_one_table_with_the_results_of_json_lines(command, results, tmp_path):
    save({"prompt": ["a", None, "c", "d"], "n": [1, 1, 2, 1], "logprobs": [0, 0, 0, 2]})
    assert command(JOB)[0] == command(f"{JOB} --retry-errors")[0] == 3  # which leaves a part with no rows
    command(f"{JOB} --output out.jsonl")
    lines = results(Path("out.jsonl"))
    written = table().to_pylist()
    assert [x["text"] for x in written[2]["choices"]] == [x["text"] for x in lines[2].pop("choices")]
    assert [{name: row[name] for name in line} for row, line in zip(written, lines, strict=True)] == lines

    texts = [line.get("text") for line in lines]
    frame = pandas.read_parquet("out.parquet").sort_values("row")
    assert [None if pandas.isna(text) else text for text in frame["text"]] == texts
    loaded = datasets.Dataset.from_parquet("out.parquet/*.parquet", cache_dir=str(tmp_path / "cache"))
    assert list(loaded.sort("row")["text"]) == texts


def test_ids_and_kept_columns_keep_their_types_and_values(command):
    columns = {
        "Key": pa.array([2**64 - 1, None], pa.uint64()),
        "zip": ["007", ""],
        "text": ["clashes", None],
        "price": pa.array([decimal.Decimal("1.10"), None], pa.decimal128(5, 2)),
        "seen": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Paris")),
        "day": [datetime.date(2020, 2, 29), None],
        "tags": [["a", None], []],
        "meta": [{"x": 0.5}, None],
        "hash": [b"\xff\0", None],
        "uuid": pa.array([uuid.UUID(int=7).bytes, None], pa.uuid()),
        "weight": pa.array([float("inf"), 0.1], pa.float32()),
    }
    save(columns | {"prompt": ["a", "b"]})
    kept = list(columns)[1:]
    assert command(f"{JOB} --id-column key --keep", *kept)[0] == 0
    copied = table().select(["id", *(name.replace("text", "input_text") for name in kept)])
    assert copied.rename_columns(list(columns)) == pyarrow.parquet.read_table("in.parquet", columns=list(columns))

    assert command(f"{JOB} --output out.jsonl --id-column key --keep", *kept)[0] == 0
    first, second = sorted(map(json.loads, Path("out.jsonl").read_text().splitlines()), key=lambda x: x["row"])
    assert (first["id"], second["id"], first["zip"], first["price"]) == (2**64 - 1, None, "007", "1.10")
    assert (first["day"], first["hash"], first["weight"]) == ("2020-02-29", "/wA=", None)


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("in.csv", "id,prompt\n007,a\n1e3,b\n", ["007", "1e3"]),
        ("in.jsonl", '{"id": 7, "prompt": "a"}\n{"prompt": "b"}', [7, None]),
        ("in.jsonl", '{"id": 7, "prompt": "a"}\n{"id": "007", "prompt": "b"}', ["7", "007"]),
        ("in.jsonl", f'{{"id": {2**64}, "prompt": "a"}}\n{{"id": 1, "prompt": "b"}}', [str(2**64), "1"]),
        ("in.jsonl", f'{{"id": {2**60 + 1}, "prompt": "a"}}\n{{"id": 0.5, "prompt": "b"}}', [str(2**60 + 1), "0.5"]),
        ("in.txt", "a\nb\n", [0, 1]),
    ],
    ids=range(6),
)
def test_the_ids_of_a_text_file_get_a_type_that_holds_them_all(command, name, content, ids):
    Path(name).write_text(content)
    assert command(JOB.replace("in.parquet", name))[0] == 0 and table()["id"].to_pylist() == ids


@pytest.mark.parametrize("id", ["007", 1.5, True, 2**70])
def test_an_id_that_its_column_cannot_hold_is_an_error_and_is_never_changed(id):
    format = Parquet([InputObject(list, 0, {"id": pa.int64()})], Fields())
    result = format.result(Outcome(3, "in.jsonl, line 4", id, {}))
    assert "id" not in result and f"line 4: the output's `id` holds int64, not {id!r}:" in result["error"]


def test_a_column_that_cannot_be_copied_is_refused_before_any_row_runs(command, loads):
    save({"prompt": ["a"], "nested": pa.StructArray.from_arrays([pa.array([bytes(16)], pa.uuid())], ["uuid"])})
    assert "`nested` is of struct" in command(f"{JOB} --keep nested")[1] and not loads


def test_scores_are_columns_too(command):
    save({"prompt": ["some text"]})
    assert command("--input in.parquet --output out.parquet --score")[0] == 0
    assert table()["scored_tokens"].to_pylist() == [8] and "text" not in table().column_names


@pytest.mark.parametrize("damage", [lambda x: x[:-20], lambda x: b"", lambda x: x.decode("latin-1").encode("utf-16")])
def test_a_damaged_part_is_named_and_nothing_is_rewritten(command, damage):
    save({"prompt": [None, "b", "c"]})
    command(JOB)
    part = Path("out.parquet/part-000-000002.parquet")
    part.write_bytes(damage(part.read_bytes()))
    before = contents()
    status, printed = command(f"{JOB} --retry-errors")
    assert status == 1 and str(part) in printed and contents() == before
    part.unlink()
    assert command(JOB)[0] == 3 and table()["row"].to_pylist() == [0, 1, 2]


def test_what_another_job_or_program_wrote_is_left_alone(command):
    save({"prompt": ["a"]})
    command(JOB)
    before = contents()
    assert "another setting (`seed`" in command(f"{JOB} --seed 1")[1]
    assert "another output format" not in command(JOB)[1] and contents() == before
    Path("out.parquet/.job").unlink()
    assert "no .job to resume from" in command(JOB)[1]
    source = Path("in.parquet").read_bytes()
    assert "is a file" in command(f"{JOB} --output in.parquet")[1] and Path("in.parquet").read_bytes() == source


def test_a_mount_without_hard_links_holds_parts_too(command, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    save({"prompt": ["a", "b"]})
    assert command(JOB)[0] == 0 and table()["row"].to_pylist() == [0, 1] and len(contents()) == 3


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_there_once_however_workers_overlap_retry_and_die(tmp_path, seed):
    rng = random.Random(seed)
    location = Location.of(tmp_path / "out")
    format = rng.choice(list(FORMATS.values()))

    def worker(retry_errors, failure_rate):
        output = folder.OutputFolder(location, MANIFEST, format, Settings(retry_errors=retry_errors))
        yield
        for row in rng.sample(range(ROWS), ROWS):
            if not output.progress.has(row):
                output._part_seconds = rng.choice([0, 1e9])
                output.append({"row": row, **({"error": "bad"} if rng.random() < failure_rate else {"text": "a"})})
                yield
        output.close()

    workers = []
    for _ in range(80):
        if not workers or rng.random() < 0.15:
            workers.append(worker(rng.random() < 0.5, failure_rate=0.3))
        chosen = workers.pop(rng.randrange(len(workers)))
        with suppress(StopIteration, OutputError):
            next(chosen)
            if rng.random() > 0.05:
                workers.append(chosen)
    list(worker(retry_errors=True, failure_rate=0))

    entries = []
    for path in (tmp_path / "out").glob("part-*"):
        with path.open("rb") as file:
            entries += format.read_part(file)
    assert sorted((entry.position, entry.error) for entry in entries) == [(row, None) for row in range(ROWS)]


def test_a_worker_that_is_refused_has_taken_no_failed_row_from_the_other(tmp_path):
    location = Location.of(tmp_path / "out")
    first = folder.OutputFolder(location, MANIFEST, FORMATS["parquet"], Settings())
    first.append({"row": 0, "error": "bad"})
    second = folder.OutputFolder(location, MANIFEST, FORMATS["parquet"], Settings(retry_errors=True))
    first.append({"row": 1})
    with pytest.raises(OutputError, match="another job is writing"):
        second.append({"row": 0})
    assert pyarrow.parquet.read_table(tmp_path / "out")["row"].to_pylist() == [0, 1]


def test_a_worker_that_starts_while_another_removes_the_failed_rows_runs_them(tmp_path, monkeypatch):
    opened = partial(folder.OutputFolder, Location.of(tmp_path / "out"), MANIFEST, FORMATS["parquet"])
    opened(Settings()).append({"row": 0, "error": "bad"})
    retrying = opened(Settings(retry_errors=True))
    drop_errors = retrying._drop_errors

    def let_another_work(number):
        other = opened(Settings())
        drop_errors(number)
        for row in (0, 1):
            if not other.progress.has(row):
                other.append({"row": row})

    monkeypatch.setattr(retrying, "_drop_errors", let_another_work)
    with pytest.raises(OutputError, match="another job is writing"):
        retrying.append({"row": 0})
    assert pyarrow.parquet.read_table(tmp_path / "out")["row"].to_pylist() == [0, 1]


def test_shards_that_would_share_the_rows_out_differently_are_refused(command, tmp_path):
    save({"prompt": list("abcd")})
    Location.of(remote := f"memory://{tmp_path.name}/in.parquet").create(Path("in.parquet").read_bytes())
    assert command(f"{JOB} --shard 0/2")[0] == 0
    assert "`shards_are_stretches`" in command(f"{JOB.replace('in.parquet', remote)} --shard 1/2")[1]


def test_a_worker_that_starts_while_parts_appear_is_refused(tmp_path, monkeypatch):
    location = Location.of(tmp_path / "out")
    first = folder.OutputFolder(location, MANIFEST, FORMATS["jsonl"], Settings())
    first.append({"row": 0})
    format = JsonLines(Fields())
    monkeypatch.setattr(format, "read_part", lambda file: first.append({"row": 1}) or [])
    with closing(first), pytest.raises(OutputError, match="another job is writing"):
        folder.OutputFolder(location, MANIFEST, format, Settings())


def test_a_resumed_job_reads_each_part_once(tmp_path, monkeypatch):
    format = JsonLines(Fields())
    opened = partial(folder.OutputFolder, Location.of(tmp_path / "out"), MANIFEST, format, Settings())
    first = opened()
    for row in range(3):
        first.append({"row": row})
    reads = []
    read_part = format.read_part
    monkeypatch.setattr(format, "read_part", lambda file: reads.append(file.path) or read_part(file))
    assert opened().progress.summary.rows == 3
    assert len(reads) == len(set(reads)) == 3
