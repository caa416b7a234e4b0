"""The cache of graphs and programs: what a second start skips, and what a bad cache costs."""

import errno
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
import torch
from jax._src import compilation_cache, compiler

from optimum_tpu import AutoModelForCausalLM, disk_cache
from optimum_tpu.executor import drawing
from optimum_tpu.loading import forms
from tests.models import SMALL_LIMITS, reference

PROMPT = torch.tensor([[5]])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    module = reference("llama", layers=1)
    folder = tmp_path_factory.mktemp("model")
    module.save_pretrained(folder)
    return folder, module.generate(PROMPT, max_new_tokens=3, do_sample=False)


@pytest.fixture
def start(checkpoint, tmp_path, monkeypatch, runtime):
    """Loads and generates with a cache in `tmp_path`, and returns the kinds of work that it took."""
    if runtime != "jax":
        pytest.skip("torch_xla keeps no programs for the CPU")
    work = set()

    def spy(owner, name, kind):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **keywords: work.add(kind) or real(*args, **keywords))

    def forget():
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()
        drawing._graph_of.cache_clear()

    def run(**overrides):
        forget()
        work.clear()
        model = AutoModelForCausalLM.from_pretrained(checkpoint[0], **SMALL_LIMITS | overrides)
        assert torch.equal(model.generate(PROMPT, max_new_tokens=3, do_sample=False), checkpoint[1]) or overrides
        return set(work)

    spy(forms, "capture", "capture")
    spy(drawing, "trace", "capture")
    spy(compiler, "backend_compile_and_load", "compile")
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path))
    yield run
    forget()


def cut_short(content):
    return content[: len(content) // 2]


def flip_a_bit(content):
    """Flips one bit. In a graph that renames a weight, and leaves valid JSON."""
    at = content.find(b"input_layernorm") if b"input_layernorm" in content else len(content) // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.long
@pytest.mark.parametrize("damage", [cut_short, flip_a_bit])
def test_a_second_start_does_no_work_and_damaged_entries_are_mended_once(start, tmp_path, caplog, damage):
    assert start() == {"capture", "compile"}
    assert start() == set()
    entries = list(tmp_path.glob("*/*"))
    for path in entries:
        path.write_bytes(damage(path.read_bytes()))
    assert start() == {"capture", "compile"}
    assert all(f"{path} is damaged" in caplog.text for path in entries)
    assert start() == set()
    assert start(rms_norm_eps=0.01) == {"capture", "compile"}  # the same shapes, and another program


def test_no_flipped_bit_goes_unseen(tmp_path):
    path = tmp_path / "entry"
    disk_cache.write(path, b'{"name": "layers.1"}\n')
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        path.write_bytes((int.from_bytes(whole) ^ (1 << bit)).to_bytes(len(whole)))
        assert disk_cache.read(path) is None


def test_a_read_only_cache_is_a_warning(start, tmp_path, monkeypatch, caplog):
    real = tempfile.mkdtemp

    def refuse(suffix=None, prefix=None, dir=None):  # permissions would not stop root
        if dir and Path(dir).is_relative_to(tmp_path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(suffix, prefix, dir)

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    assert start() == {"capture", "compile"} and not list(tmp_path.glob("*/*"))
    assert caplog.text.count("Read-only file system") == 2 and disk_cache.VARIABLE in caplog.text  # once a folder


def test_writers_that_fail_together_warn_once(tmp_path, monkeypatch):
    warnings = []

    def slow_warning(message):
        warnings.append(message)
        time.sleep(0.1)  # the others fail meanwhile

    monkeypatch.setattr(disk_cache.logger, "warning", slow_warning)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: disk_cache.write(tmp_path / "absent" / name, b""), "abcd"))
    assert len(warnings) == 1


def test_a_folder_that_cannot_be_made_is_a_warning(monkeypatch, caplog):
    monkeypatch.setenv(disk_cache.VARIABLE, f"{__file__}/folder")
    assert disk_cache.folder("graphs") is None and "Not a directory" in caplog.text


def test_a_reader_never_sees_part_of_an_entry(tmp_path):
    path = tmp_path / "entry"
    contents = [bytes([n]) * 2**20 for n in (1, 2)]
    disk_cache.write(path, contents[0])
    writers = [threading.Thread(target=lambda x=x: [disk_cache.write(path, x) for _ in range(50)]) for x in contents]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert disk_cache.read(path) in contents
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.long
def test_two_processes_fill_one_cache_and_a_third_adds_nothing(chat_checkpoint, tmp_path, runtime):
    flags = f"--runtime {runtime} --num-shard 1 --max-batch-prefill-tokens 2 --raw --prompt Hi --max-new-tokens 4"
    command = [sys.executable, "-m", "optimum_tpu", "generate", "--model-id", chat_checkpoint, *flags.split()]

    def run(count):
        options = {"env": os.environ | {disk_cache.VARIABLE: str(tmp_path)}, "text": True}
        processes = [subprocess.Popen(command, stdout=-1, stderr=-1, **options) for _ in range(count)]
        outputs = [process.communicate() for process in processes]
        assert all(x.returncode == 0 for x in processes) and not any("cache" in log for _, log in outputs), outputs
        return {text for text, _ in outputs}, {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}

    texts, entries = run(2)
    assert len(texts) == 1 and run(1) == (texts, entries)
    assert entries and all(map(disk_cache.read, entries))
