"""Which files an input's name stands for."""

from pathlib import Path

import pytest

from optimum_tpu.batch.readers.files import scan_files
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
        ("data/a[1].jsonl", DATA[:1]),
        ("data/_temporary", ["data/_temporary/d.jsonl"]),
    ],
)
def test_a_folder_or_a_pattern_gives_its_data_in_order(root, name, expected):
    assert found(root, name) == expected


def test_a_file_that_is_skipped_is_named(root, caplog):
    found(root, "data")
    assert "such as " + root + "data/README.md" in caplog.text


def test_the_output_is_never_among_the_inputs(root):
    for name in ("data/out.jsonl", "data/out.jsonl.job"):
        Location.of(root + name).create(b'{"row": 0}')
    assert found(root, "data", "data/out.jsonl") == DATA
    assert found(root, "data/**/*.jsonl*", "data/out.jsonl") == DATA


def test_a_folder_of_several_formats_needs_a_choice(root):
    Location.of(root + "data/notes.csv").create(b"prompt\na\n")
    with pytest.raises(InvalidInputError, match="holds csv and json: choose with --format"):
        found(root, "data")
    assert found(root, "data", format="json") == DATA


def test_an_empty_file_among_others_is_no_fault(root):
    Location.of(root + "data/a.jsonl").create(b"")
    assert found(root, "data") == ["data/a.jsonl", *DATA]


def test_links_are_followed_as_in_the_hubs_cache(tmp_path):
    (tmp_path / "blob").write_text('{"prompt": "a"}')
    Path(tmp_path, "data").mkdir()
    Path(tmp_path, "data/a.jsonl").symlink_to("../blob")
    assert found(f"{tmp_path}/", "data") == ["data/a.jsonl"]
