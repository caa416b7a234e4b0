"""Which files an input's name stands for."""

from pathlib import Path

import pytest

from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.readers.inputs import wanted_records
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.storage import Location
from optimum_tpu.errors import InvalidInputError

FILES = ["data/b.jsonl", "data/a[1].jsonl", "data/year=2020/c.jsonl", "data/README.md"]
HIDDEN = ["data/_SUCCESS", "data/.b.jsonl.crc", "data/_temporary/d.jsonl", "data/._b.jsonl"]
DATA = ["data/a[1].jsonl", "data/b.jsonl", "data/year=2020/c.jsonl"]


@pytest.fixture(params=["relative", "absolute", "file", "memory"])
def root(request, tmp_path, monkeypatch):
    """Returns what comes before the names, in each way of spelling a place."""
    monkeypatch.chdir(tmp_path)
    roots = {
        "relative": "",
        "absolute": f"{tmp_path}/",
        "file": f"file://{tmp_path}/",
        "memory": f"memory:/{tmp_path}/",
    }
    for name in FILES + HIDDEN:
        Location.of(roots[request.param] + name).create(b'{"prompt": "a"}')
    return roots[request.param]


def found(root, name, output=None, **keywords):
    files = scan_files([root + name], Settings.of(**keywords), output and root + output)
    return [file.location.name.removeprefix(root) for file in files]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("data", DATA),
        ("data/", DATA),
        ("data/**/*.jsonl", DATA),
        ("d*/*.jsonl", DATA[:2]),
        ("data/[aby]*", DATA[:2]),
        ("data/_t*/*", ["data/_temporary/d.jsonl"]),
        ("data/a[1].jsonl", DATA[:1]),
        ("data/_temporary", ["data/_temporary/d.jsonl"]),
    ],
)
def test_a_folder_or_a_pattern_gives_its_data_in_order(root, name, expected):
    assert found(root, name) == expected


def test_a_file_that_is_skipped_is_named(root, caplog):
    Location.of(root + "data/_e.jsonl").create(b'"a"')
    assert found(root, "data") == DATA
    assert f"such as {root}data/README.md" in caplog.text and "data/_e.jsonl is skipped" in caplog.text


@pytest.mark.parametrize(
    ("name", "output"), [("data", "data/out.jsonl"), ("data/*.jsonl", "data/out.jsonl"), ("*/*", "out.parquet")]
)
def test_an_output_that_would_be_among_the_inputs_is_refused(root, name, output):
    with pytest.raises(InvalidInputError, match="would be among the inputs"):
        found(root, name, output)
    assert found(root, "data/*.jsonl", "data/out.parquet") == DATA[:2]


def test_a_folder_of_several_formats_needs_a_choice(root):
    Location.of(root + "data/notes.csv").create(b"prompt\na\n")
    with pytest.raises(InvalidInputError, match="holds csv and json: choose with --format"):
        found(root, "data")
    assert found(root, "data", format="json") == DATA


def test_an_empty_file_among_others_is_no_fault(root):
    Location.of(root + "data/a.jsonl").create(b"")
    assert found(root, "data") == ["data/a.jsonl", *DATA]
    for name, content in {"a.csv": b"", "b.csv": b"prompt\na", "c.csv": b"\n"}.items():
        Location.of(f"{root}tables/{name}").create(content)
    assert len(list(wanted_records(scan_files([root + "tables"], Settings()), Settings()))) == 1


@pytest.mark.parametrize("name", ["", Path("memory://bucket/out"), "simplecache::memory://bucket/out"])
def test_what_was_not_meant_as_a_path_is_not_taken_for_one(name):
    with pytest.raises(InvalidInputError, match=r"is empty|is no plain URL"):
        Location.of(name)


def test_links_are_followed_as_in_the_hubs_cache(tmp_path):
    (tmp_path / "blob").write_text('{"prompt": "a"}')
    Path(tmp_path, "data").mkdir()
    Path(tmp_path, "data/a.jsonl").symlink_to("../blob")
    assert found(f"{tmp_path}/", "data") == ["data/a.jsonl"]
