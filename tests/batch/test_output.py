"""The stored formats: an output and its manifest."""

import gzip
import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from optimum_tpu.batch.fields import Fields
from optimum_tpu.batch.job import Job
from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.outputs.file import OutputFile
from optimum_tpu.batch.outputs.lines import JsonLines
from optimum_tpu.batch.outputs.output import OutputError
from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.options import LoadOptions

MANIFEST = Manifest({"name": "model", "fingerprint": "0"}, [{"name": "in.txt", "rows": 30}], {})
TEXT = 'né 世界 "\\\r\n\0\x85\u2028\ud83d'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def opened(path, retry_errors=False):
    return closing(OutputFile(path, MANIFEST, JsonLines(Fields()), [], retry_errors))


def fill(path, rows=range(30), retry_errors=False):
    with opened(path, retry_errors) as output:
        for row in rows:
            if not output.progress.has(row):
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


CONVERSIONS = {
    **{x: lambda text, x=x: text.encode(x) for x in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be")},
    "cp1252": lambda text: text.encode("cp1252", "replace"),
    "UTF-16 appended": lambda text: text.encode() + text.encode("utf-16-le"),
    "carriage returns": lambda text: text.replace("\n", "\r").encode(),
    "one line": lambda text: text.replace("\n", " ").encode(),
    "an array": lambda text: f"[{','.join(text.splitlines())}]".encode(),
    "columns, as pandas writes them": lambda text: b'{"row":{"0":0,"1":1}}',
    "gzip": lambda text: gzip.compress(text.encode(), mtime=0),
    "a note at the end": lambda text: text.encode() + b"checked",
}


@pytest.mark.parametrize("retry_errors", [False, True])
@pytest.mark.parametrize("conversion", CONVERSIONS)
def test_an_output_that_was_converted_is_refused_and_left_as_it_is(path, conversion, retry_errors):
    with opened(path) as output:
        output.append({"row": 9, "error": "bad"})
    fill(path, range(3))
    path.write_bytes(content := CONVERSIONS[conversion](path.read_text("utf-8")))
    with pytest.raises(InvalidInputError, match="is not a result"):
        fill(path, retry_errors=retry_errors)
    assert path.read_bytes() == content


@pytest.mark.parametrize("save", [lambda x: b"\xef\xbb\xbf" + x, lambda x: x.replace(b"\n", b"\r\n"), bytes.rstrip])
def test_an_output_that_an_editor_saved_loses_nothing(path, save):
    fill(path, range(3))
    path.write_bytes(content := save(path.read_bytes()))
    fill(path)
    assert path.read_bytes().startswith(content)
    assert [json.loads(line)["row"] for line in path.read_bytes().splitlines()] == list(range(30))


def test_zeros_from_a_power_cut_cost_only_the_lines_that_they_hit(path):
    fill(path)
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:3], lines[3][:5], bytes(512), lines[4][5:], *lines[5:]]))
    fill(path, [])
    assert path.read_bytes() == b"".join(lines[:3] + lines[5:])


def test_failed_rows_are_dropped_through_a_link_and_under_the_lock(path, tmp_path, results):
    path.symlink_to(target := tmp_path / "target")
    with opened(path) as output:
        output.append({"row": 0, "error": "bad"})
        output.append({"row": 1, "text": TEXT})
    target.chmod(0o640)
    fill(path, [], retry_errors=True)  # as when the model fails to load
    assert len(results(target)) == 2
    with opened(path, retry_errors=True) as output:
        output.append({"row": 0, "text": TEXT})
        with pytest.raises(OutputError, match="another job is writing"):
            fill(path)
    assert (
        results(target) == [{"row": row, "text": TEXT} for row in range(2)]
        and path.is_symlink()
        and target.stat().st_mode & 0o777 == 0o640
    )


def test_a_file_that_no_job_wrote_is_kept(path):
    path.write_text("notes")
    with pytest.raises(InvalidInputError, match="to resume from"):
        fill(path)
    assert path.read_text() == "notes"


def test_two_jobs_cannot_share_an_output(path):
    with opened(path), pytest.raises(OutputError, match="another job is writing"):
        fill(path)


def test_a_model_on_the_hub_is_known_by_its_commit(tmp_path):
    cached = tmp_path / "models--someone--model"
    for folder in ("refs", f"snapshots/{'a' * 40}/small"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("a" * 40)
    (cached / f"snapshots/{'a' * 40}/small/config.json").write_text("{}")
    options = LoadOptions(cache_dir=str(tmp_path), local_files_only=True, subfolder="small")
    assert Manifest.of("someone/model", options, [], Settings()).model["fingerprint"] == "a" * 40


@pytest.mark.parametrize("name", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"])
def test_a_quantizers_own_file_is_part_of_the_model(tmp_path, name):
    def manifest():
        return Manifest.of(str(tmp_path), LoadOptions(), [], Settings())

    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text('{"bits": 4}')
    stored = Manifest.parse(manifest().content(), "out.jsonl.job")
    assert manifest().difference(stored) is None
    (tmp_path / name).write_text('{"bits": 8}')
    assert "another model" in manifest().difference(stored)
    (tmp_path / name).unlink()
    assert "another model" in manifest().difference(stored)


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    """Opens a job that the first release left half done. Its files must never be written again."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "job"))
    settings = Settings.of(max_new_tokens=4, stop=["."], shard=(0, 2))
    options = LoadOptions(dtype="float32")
    return lambda: closing(Job("model", options, scan_files(["prompts.csv"], settings), settings, "out.jsonl"))


def test_version_1_resumes(version_1, batch_model, batch_tokenizer, results):
    from optimum_tpu.text.model import TextModel
    from optimum_tpu.text.tokenizer import Tokenizer

    with version_1() as job:
        assert (job.total, job.summary.rows, job.summary.failures) == (4, 2, 1)
        added = list(job.run(TextModel(batch_model._loaded, Tokenizer(batch_tokenizer))))
    assert sorted(result["id"] for result in added) == ["e", "g"]
    written = results(Path("out.jsonl"))
    assert [result["id"] for result in written] == ["a", "c", "e", "g"]
    assert {name: type(x) for name, x in written[0].items()} == {name: type(x) for name, x in added[0].items()}


def test_a_job_resumes_whose_fingerprint_left_out_the_quantizers_file(version_1):
    Path("model/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with version_1() as job:
        assert job.summary.rows == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3, "model": None}, "version 3.*upgrade"),
        ({"output_version": 3}, "upgrade"),
        ({"output_format": "avro"}, "upgrade"),
        ({"model": 1}, "damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(version_1, change, cause):
    manifest = Path("out.jsonl.job")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InvalidInputError, match=cause):
        version_1()
