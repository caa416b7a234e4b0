"""The stored formats: an output and its manifest."""

import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from optimum_tpu.batch.job import Job
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.output import Output, OutputError
from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions

MANIFEST = Manifest({"name": "model", "fingerprint": "0"}, [{"name": "in.txt", "rows": 30}], {})
TEXT = 'né 世界 "\\\r\n\0\x85\u2028\ud83d'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def fill(path, rows=range(30)):
    with closing(Output(path, MANIFEST, [])) as output:
        for row in rows:
            if not output.done[row]:
                output.append({"row": row, "text": TEXT})


def test_text_stays_text_and_on_its_line(path, results):
    fill(path, [0])
    assert results(path) == [{"row": 0, "text": TEXT}] and "né 世界" in path.read_text("utf-8")


@pytest.mark.parametrize("seed", range(10))
def test_each_row_is_there_once_wherever_the_writing_stopped(path, results, seed):
    rng = random.Random(seed)
    for _ in range(4):
        fill(path, rng.sample(range(30), rng.randint(1, 30)))
        content = path.read_bytes()
        cut = rng.randrange(len(content) + 1)
        path.write_bytes(content[:cut] + rng.choice([b"", bytes(9), bytes(9) + content[cut + 9 :]]))
    fill(path)
    assert results(path) == [{"row": row, "text": TEXT} for row in range(30)]


@pytest.mark.parametrize("line", ["a note", '{"row": 0}', '{"row": 30}', '{"row": -1}', "[]"])
def test_a_foreign_line_is_named_and_kept(path, line):
    fill(path, [0])
    path.write_bytes(content := path.read_bytes() + line.encode() + b"\n")
    with pytest.raises(InvalidInputError, match="line 2 is not a result"):
        fill(path)
    assert path.read_bytes() == content


def test_a_file_that_no_job_wrote_is_kept(path):
    path.write_text("notes")
    with pytest.raises(InvalidInputError, match="to resume from"):
        fill(path)
    assert path.read_text() == "notes"


def test_two_jobs_cannot_share_an_output(path):
    with closing(Output(path, MANIFEST, [])), pytest.raises(OutputError, match="another job is writing"):
        fill(path)


def test_a_model_on_the_hub_is_known_by_its_commit(tmp_path):
    cached = tmp_path / "models--someone--model"
    for folder in ("refs", f"snapshots/{'a' * 40}/small"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("a" * 40)
    (cached / f"snapshots/{'a' * 40}/small/config.json").write_text("{}")
    options = LoadOptions(cache_dir=str(tmp_path), local_files_only=True, subfolder="small")
    assert Manifest.of("someone/model", options, [], Settings()).model["fingerprint"] == "a" * 40


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    """Opens a job that the first release left half done. Its files must never be written again."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "job"))
    settings = Settings.of(max_new_tokens=4, stop=["."], shard=(0, 2))
    options = LoadOptions(dtype="float32")
    return lambda: closing(Job("model", options, [Input.scan("prompts.csv", settings)], settings, "out.jsonl"))


def test_version_1_resumes(version_1, batch_model, batch_tokenizer, results):
    from optimum_tpu.text.model import TextModel
    from optimum_tpu.text.tokenizer import Tokenizer

    with version_1() as job:
        assert (job.total, job.output.rows, job.output.failures) == (4, 2, 1)
        added = list(job.run(TextModel(batch_model._loaded, Tokenizer(batch_tokenizer))))
    assert sorted(result["id"] for result in added) == ["e", "g"]
    written = results(Path("out.jsonl"))
    assert [result["id"] for result in written] == ["a", "c", "e", "g"]
    assert {name: type(x) for name, x in written[0].items()} == {name: type(x) for name, x in added[0].items()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2, "model": None}, "version 2.*upgrade"),
        ({"output_version": 2}, "upgrade"),
        ({"model": 1}, "damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(version_1, change, cause):
    manifest = Path("out.jsonl.job")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InvalidInputError, match=cause):
        version_1()
