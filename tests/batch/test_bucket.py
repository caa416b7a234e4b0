"""Jobs from a bucket to a bucket, on an object store that fails and on machines that vanish."""

import gzip
import io
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata

import fsspec
import jsonschema
import pyarrow
import pyarrow.parquet
import pytest

from optimum_tpu.batch import run_batch
from optimum_tpu.batch.outputs import folder
from optimum_tpu.batch.readers import sources
from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.readers.inputs import wanted_records
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from tests.batch.bucket import running_store

SCHEMA = {
    "type": "object",
    "properties": {"label": {"enum": ["good", "bad"]}, "stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["label", "stars"],
    "additionalProperties": False,
}
LABELLING = ["--template", "Rate {review}", "--system", "Be fair.", "--json-schema", json.dumps(SCHEMA)]
LABELLING += ["--id-column", "key", "--keep", "review", "--temperature", "1"]
# The command, with parts so short that a small job has many.
HASTY = (
    "import runpy; from optimum_tpu.batch.outputs import folder; "
    "folder._FIRST_PART_SECONDS = folder._LONGEST_PART_SECONDS = 0.2; "
    "runpy.run_module('optimum_tpu', run_name='__main__')"
)


@pytest.fixture(scope="module")
def any_store():
    with running_store() as store:
        yield store


@pytest.fixture
def store(any_store):
    any_store.reset()
    return any_store


@pytest.fixture
def bucket(store):
    return store.new_bucket()


@pytest.fixture
def part_for_each_row(monkeypatch):
    monkeypatch.setattr(folder, "_FIRST_PART_SECONDS", 0)


def s3():
    return fsspec.filesystem("s3", use_listings_cache=False)


def upload(url, rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    s3().pipe_file(url, file.getvalue())
    return len(file.getvalue())


def upload_reviews(bucket, count):
    """Returns the flags of a job over two files."""
    rows = [{"key": f"{i:05}", "review": f"review {i}"} for i in range(count)]
    upload(f"{bucket}/in/a.parquet", rows[: count // 3], row_group_size=16)
    upload(f"{bucket}/in/b.parquet", rows[count // 3 :], row_group_size=16)
    return ["--input", f"{bucket}/in", "--output", f"{bucket}/labels", *LABELLING]


def parts(bucket):
    return s3().glob(f"{bucket}/labels/part-*")


def labels(bucket):
    return pyarrow.parquet.read_table(f"{bucket.removeprefix('s3://')}/labels", filesystem=s3()).sort_by("row")


def check_labels(bucket, count):
    table = labels(bucket)
    assert table["id"].to_pylist() == [f"{i:05}" for i in range(count)] and table["error"].null_count == count
    assert table["review"].to_pylist() == [f"review {i}" for i in range(count)]
    for text in table["text"].to_pylist():
        jsonschema.validate(json.loads(text), SCHEMA)


def start(arguments, machine, program=("-c", HASTY)):
    """Starts the command with a new folder for all that it keeps on a disk."""
    machine.mkdir()
    places = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME", "OPTIMUM_TPU_CACHE"), str(machine))
    command = [sys.executable, *program, "batch", *arguments]
    return subprocess.Popen(command, cwd=machine, env=os.environ | places)


@pytest.mark.long
def test_a_job_ends_with_each_row_once_though_its_machines_vanish(bucket, small_flags, command, tmp_path):
    count = 400
    job = upload_reviews(bucket, count)
    rng = random.Random(0)
    for _ in range(3):
        goal = len(parts(bucket)) + 2
        with start([*small_flags, *job], tmp_path / "machine") as process:
            try:
                while len(parts(bucket)) < goal and process.poll() is None:
                    time.sleep(0.05)
                time.sleep(rng.uniform(0, 0.2))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL and 0 < len(labels(bucket)) < count
        shutil.rmtree(tmp_path / "machine")
    assert command("", *job)[0] == 0
    check_labels(bucket, count)


@pytest.mark.long
def test_a_job_that_is_given_notice_stores_the_rows_that_are_done(bucket, small_flags, tmp_path):
    first_part_only = HASTY.replace("folder._LONGEST_PART_SECONDS = 0.2", "0; folder.min = lambda *_: 1e9")
    with start([*small_flags, *upload_reviews(bucket, 2000)], tmp_path / "machine", ("-c", first_part_only)) as process:
        try:
            while not parts(bucket) and process.poll() is None:
                time.sleep(0.05)
            time.sleep(3)
            process.terminate()
            process.wait(60)
        finally:
            process.kill()
    assert process.returncode == 130 and len(parts(bucket)) == 2


@pytest.mark.long
def test_a_job_outlasts_a_moments_failure_and_a_lost_reply(store, bucket, command, part_for_each_row):
    job = upload_reviews(bucket, 6)
    requests = itertools.count()
    store.refuses = lambda request: next(requests) in (3, 30)
    replies = itertools.count()
    store.loses_reply = lambda request: request.method == "PUT" and "part-" in request.path and next(replies) == 2
    assert command("", *job)[0] == 0 and next(requests) > 30 and next(replies) == 7
    store.reset()
    check_labels(bucket, 6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("refused", "message"),
    [("part-000-000003", "cannot write {}/labels"), ("b.parquet", "cannot read {}/in/b.parquet")],
)
def test_a_longer_failure_stops_the_job_clearly_and_it_resumes(
    store, bucket, command, part_for_each_row, loads, refused, message
):
    job = upload_reviews(bucket, 9)
    store.refuses = lambda request: bool(loads) and refused in request.path
    status, printed = command("", *job)
    assert status == 1 and f"error: {message.format(bucket)}" in printed
    store.reset()
    assert command("", *job)[0] == 0
    check_labels(bucket, 9)


def test_of_two_workers_on_one_output_one_is_refused(bucket, loads, chat_checkpoint, monkeypatch):
    upload(f"{bucket}/in.parquet", [{"prompt": f"row {i}"} for i in range(12)])
    first, second = (run_batch(chat_checkpoint, f"{bucket}/in.parquet", f"{bucket}/labels", max_tokens=2) for _ in "ab")
    monkeypatch.setattr(folder, "_FIRST_PART_SECONDS", 1e9)
    next(first)
    monkeypatch.setattr(folder, "_FIRST_PART_SECONDS", 0)
    next(second)
    with pytest.raises(OSError, match="another job is writing"):
        list(first)
    list(second)
    assert labels(bucket)["row"].to_pylist() == list(range(12))


def test_a_store_that_would_overwrite_a_part_is_refused_before_the_model_loads(store, bucket, command, loads):
    job = upload_reviews(bucket, 3)
    store.ignores_conditions = True
    status, printed = command("", *job)
    assert status == 1 and "cannot refuse to overwrite" in printed and not loads


def test_a_bucket_that_is_not_there_is_named_before_the_model_loads(bucket, command, loads):
    job = upload_reviews(bucket, 3)
    status, printed = command("", *job, "--output", "s3://absent/labels")
    assert status == 1 and "cannot write s3://absent/labels: No such file or bucket" in printed and not loads
    assert os.listdir() == []


def test_shards_fill_one_table_with_what_one_worker_would_write(bucket, command):
    job = upload_reviews(bucket, 11)
    command("", *job)
    whole = labels(bucket)
    s3().rm(f"{bucket}/labels", recursive=True)
    assert [command(f"--shard {index}/3", *job)[0] for index in (2, 0, 1, 0)] == [0] * 4
    assert labels(bucket) == whole
    assert "`shards` was 3, and is now 2" in command("--shard 0/2", *job)[1]


def test_a_shard_fetches_only_its_own_row_groups_and_columns(store, bucket):
    rng = random.Random(0)
    rows = [{"prompt": rng.randbytes(1000).hex(), "picture": rng.randbytes(2000)} for _ in range(2000)]
    size = upload(f"{bucket}/in.parquet", rows, row_group_size=100, write_statistics=False)
    settings = Settings.of(shard=(1, 4))
    inputs = scan_files([f"{bucket}/in.parquet"], settings)
    assert store.bytes_sent(".parquet") < size / 30
    records = list(wanted_records(inputs, settings, is_done=lambda position: position >= 900))
    assert [(x, record.value) for x, record in records] == [(i, {"prompt": rows[i]["prompt"]}) for i in range(500, 900)]
    assert store.bytes_sent(".parquet") < size * (1 / 2 * 4 / 20 + 2 / 30)


def test_remote_text_is_read_as_the_job_goes_and_resumes(store, bucket, command, loads):
    rng = random.Random(0)
    for name in "abc":
        lines = (json.dumps({"id": f"{name}{i}", "prompt": "a", "x": rng.randbytes(200).hex()}) for i in range(4000))
        s3().pipe_file(f"{bucket}/in/{name}.jsonl.gz", gzip.compress("\n".join(lines).encode(), 1))
    scan_files([f"{bucket}/in/*.gz"], Settings())
    assert store.bytes_sent(".gz") < s3().du(f"{bucket}/in") / 4

    job = f"--input {bucket}/in/*.gz --output {bucket}/out.jsonl --max-new-tokens 1 --shard 1/3000"
    assert command(job)[0] == command(job)[0] == 0 and len(loads) == 1
    lines = b"".join(s3().cat(f"{bucket}/out.jsonl/part-*.jsonl").values()).splitlines()
    assert sorted((x["row"], x["id"]) for x in map(json.loads, lines)) == [
        (1, "a1"),
        (3001, "a3001"),
        (6001, "b2001"),
        (9001, "c1001"),
    ]


def test_an_object_that_is_replaced_gives_no_row_and_blocks_the_resume(bucket, command, monkeypatch):
    monkeypatch.setattr(sources, "_REMOTE_BLOCK_BYTES", 1000)
    url = f"{bucket}/in.txt"
    s3().pipe_file(url, b"old\n" * 10_000)
    job = f"--input {url} --output {bucket}/labels --max-new-tokens 1 --shard 0/5000"
    assert command(job)[0] == 0
    records = wanted_records(scan_files([url], Settings()), Settings())
    next(records)
    s3().pipe_file(url, b"new\n" * 10_000)
    with pytest.raises(InvalidInputError, match="changed while the job ran"):
        for _, record in records:
            assert record.value == "old"
    assert "another input" in command(job)[1]


@pytest.mark.parametrize(("url", "driver"), [("gs://bucket/a", "gcsfs"), ("s3://bucket/a", "s3fs")])
@pytest.mark.parametrize("installed", [None, "0.4.2"])
def test_a_driver_that_is_missing_or_too_old_gives_its_install_line(monkeypatch, url, driver, installed):
    def version(name):
        if installed is None:
            raise metadata.PackageNotFoundError(name)
        return installed

    requirement = next(x for x in metadata.requires("optimum-tpu") if x.startswith(driver)).partition(";")[0]
    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(InvalidInputError, match=f"pip install '{requirement}'"):
        scan_files([url], Settings())
