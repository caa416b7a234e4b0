"""`optimum-tpu batch`: its output, its exit status, and what it refuses to resume."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.models import byte_tokenizer

JOB = "--input in.jsonl --output out.jsonl --max-new-tokens 6 --temperature 1"


@pytest.fixture(autouse=True)
def prompts(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": f"row {i}"}) + "\n" for i in range(9)))


def test_several_files_make_one_output_and_a_bad_row_shows_in_the_status(command, results):
    Path("more.csv").write_text("id,Prompt,max_tokens\n=1+1,a,2\nné,b,many\n", "utf-8")
    line = "--input in.jsonl more.csv --output new/out.jsonl --max-new-tokens 3"
    status, printed = command(line)
    written = results(Path("new/out.jsonl"))
    assert [result["id"] for result in written] == [*range(9), "=1+1", "né"] and written[9]["completion_tokens"] == 2
    assert written[10]["error"].startswith("more.csv, line 3: `max_tokens`") and written[10]["error"] in printed
    assert status == 3 and "11/11" in printed and "tokens/s" in printed and "1 failed" in printed
    assert command(line)[0] == 3 and results(Path("new/out.jsonl")) == written


@pytest.mark.long
def test_a_finished_job_loads_no_model(command, loads):
    assert command(JOB)[0] == 0
    before = Path("out.jsonl").read_bytes()
    assert command(JOB) == (0, "9 rows are in out.jsonl, 9 from an earlier run\n")
    assert len(loads) == 1 and Path("out.jsonl").read_bytes() == before


def test_shards_add_up_to_the_whole_and_each_finishes(command, results, loads):
    command(JOB)
    for i in (0, 1, 0, 1):
        assert command(f"{JOB} --shard {i}/2 --output {i}.jsonl")[0] == 0
        assert results(Path(f"{i}.jsonl")) == results(Path("out.jsonl"))[i::2]
    assert len(loads) == 3


def test_the_flags_reach_the_rows(command, results):
    Path("a.dat").write_bytes("Text\ncafé\n".encode("cp1252"))
    assert (
        command("--input a.dat --output out.jsonl --format csv --column text --encoding cp1252 --chat --score")[0] == 0
    )
    chat = byte_tokenizer().apply_chat_template([{"role": "user", "content": "café"}])["input_ids"]
    assert results(Path("out.jsonl"))[0]["scored_tokens"] == len(chat) - 1


def test_a_job_resumes_from_moved_files_with_other_limits(command, results, chat_checkpoint):
    command(JOB)
    whole = results(output := Path("out.jsonl"))
    output.write_bytes(output.read_bytes()[:400])
    shutil.copytree(chat_checkpoint, "copy")
    os.rename("in.jsonl", "moved.jsonl")
    assert command(JOB.replace("in.jsonl", "moved.jsonl") + " --model-id copy --max-batch-size 2")[0] == 0
    assert results(output) == whole


def test_another_job_is_refused_and_the_output_is_left_alone(command, chat_checkpoint, loads):
    command(JOB)
    (output := Path("out.jsonl")).write_bytes(output.read_bytes()[:-5])
    before = output.read_bytes(), Path("out.jsonl.job").read_bytes()
    weights = Path(shutil.copytree(chat_checkpoint, "tuned"), "model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    Path("edited.jsonl").write_text(Path("in.jsonl").read_text().replace("row 3", "row E"))
    for line, cause in {
        f"{JOB} --model-id tuned": "another model",
        JOB.replace("in.jsonl", "edited.jsonl"): "another input",
        f"{JOB} --input edited.jsonl": "other input files",
        f"{JOB} --temperature 0.5": "`temperature` was 1.0, and is now 0.5",
        f"{JOB} --stop x": "`stop` was unset",
        f"{JOB} --shard 0/2": "`shard`",
        f"{JOB} --quantize int8": "`quantize`",
    }.items():
        status, printed = command(line)
        assert status == 1 and cause in printed
    assert (output.read_bytes(), Path("out.jsonl.job").read_bytes()) == before and len(loads) == 1


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.job"])
def test_an_input_is_never_written(command, name, link):
    before = Path("in.jsonl").read_bytes()
    (link or os.rename)("in.jsonl", name)
    status, printed = command(f"--input {'in.jsonl' if link else name} --format json --output out.jsonl")
    assert status == 1 and "is one of the inputs" in printed and Path(name).read_bytes() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--input absent.jsonl --output out.jsonl", "cannot read absent.jsonl: No such file"),
        ("--input . --output out.jsonl", "is a folder"),
        ("--input in.jsonl --output .", "not a regular file"),
        ("--input in.jsonl --output in.jsonl/out.jsonl", "cannot write"),
        (f"{JOB} --top-p 7", "`top_p`"),
        (f"{JOB} --score", "no effect with `score`"),
    ],
)
def test_a_bad_command_is_refused_before_the_model_loads(command, loads, line, cause):
    status, printed = command(line)
    assert status == 1 and cause in printed and not loads and os.listdir() == ["in.jsonl"]


def test_chat_with_no_template_is_refused_once_and_blocks_no_later_job(command, chat_checkpoint, loads):
    Path(shutil.copytree(chat_checkpoint, "base"), "chat_template.jinja").unlink()
    status, printed = command(f"{JOB} --model-id base --chat")
    assert status == 1 and "no chat template" in printed and not loads
    assert command(JOB)[0] == 0


def test_a_full_disk_gives_a_clear_error_and_a_resumable_output(command, results):
    command(f"{JOB} --output whole.jsonl")
    output, write = Path("out.jsonl"), os.write

    def write_while_there_is_room(descriptor, data):
        if not (output.exists() and os.path.samestat(os.fstat(descriptor), output.stat())):
            return write(descriptor, data)
        if not (room := 300 - output.stat().st_size):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "write", write_while_there_is_room)
        status, printed = command(JOB)
    assert status == 1 and "No space left on device. Its 2 rows are kept" in printed and output.stat().st_size == 300
    assert command(JOB)[0] == 0 and results(output) == results(Path("whole.jsonl"))
