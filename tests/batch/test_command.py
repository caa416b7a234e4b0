"""`optimum-tpu batch`: its output, its exit status, and what it refuses to resume."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from optimum_tpu.batch.outputs.file import OutputFile
from optimum_tpu.batch.readers import sources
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
    status, printed = command(JOB)
    assert status == 0 and printed.startswith("9 rows are in out.jsonl, 9 from an earlier run: 9 done, 0 failed")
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
        ("--input *.csv --output out.jsonl", "no file matches"),
        ("--input /dev/null --output out.jsonl", "is a pipe or a device"),
        ("--input nowhere://in.jsonl --output out.jsonl", "Protocol not known"),
        ("--input in.jsonl --output nowhere://bucket/out.jsonl", "Protocol not known"),
        (f"{JOB} --template {{review}}", "there is no `review` for the template"),
        (f"{JOB} --system rules.txt", "cannot read rules.txt"),
        (f"{JOB} --system prompts/rules", "cannot read prompts/rules"),
        (f"{JOB} --output out.jsonl.gz", "would not be compressed"),
        (f"{JOB} --id-column key", "there is no `key` for --id-column"),
        (f"{JOB} --keep prompt stars", "there is no `stars` for --keep"),
        (f'{JOB} --json-schema {{"type":"strng"}}', "the schema cannot be enforced"),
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


def test_texts_come_from_flags_or_from_files_as_editors_save_them(command, results):
    schema = '{"enum": ["é"]}'
    command(JOB, "--template", "Né\n{prompt}", "--system", "Be brief.", "--json-schema", schema)
    Path("template.txt").write_bytes("Né\r\n{prompt}\r\n".encode("utf-16"))
    Path("rules").write_text("Be brief.\n")
    Path("schema.json").write_text(schema, "utf-8-sig")
    status, printed = command(f"{JOB} --template template.txt --system rules --json-schema schema.json")
    assert status == 0 and "9 from an earlier run" in printed  # so the manifest found them equal
    assert {result["text"] for result in results(Path("out.jsonl"))} == {'"é"'}


def test_fields_that_are_not_used_are_named_once(command, caplog):
    Path("in.csv").write_text("prompt,temprature,stars,system\n" + "a,1,5,Be brief.\n" * 3)
    assert command("--input in.csv --output out.jsonl --max-new-tokens 1 --keep stars")[0] == 0
    assert caplog.text.count("not used: 'temprature'.") == caplog.text.count("`system` is not used") == 1


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "memory://{}/out.jsonl"])
def test_the_summary_counts_by_cause_and_failed_rows_run_again(command, tmp_path, output):
    rows = [
        {"prompt": "a" * 2000},
        {"prompt": "a" * 3000},
        {"prompt": "a", "top_k": "x"},
        {"prompt": "a", "top_k": "y"},
    ]
    rows += [{"prompt": "a", "json_schema": {"const": "a long answer"}}, {"prompt": "ab", "max_tokens": 1}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = f"--input in.jsonl --output {output.format(tmp_path.name)} --max-new-tokens 4"
    status, printed = command(job)
    assert status == 3 and "1 done, 5 failed, 2 cut by length" in printed and "3 in the prompts, 5 generated" in printed
    assert sorted(re.findall(r"(?m)^ +(\d+)  \S", printed)) == ["1", "2", "2"] and "This run: 6 rows" in printed

    assert "only --retry-errors allows" in command(f"{job} --max-new-tokens 40")[1]
    status, printed = command(f"{job} --max-new-tokens 40 --retry-errors")
    assert status == 3 and "1 from an earlier run: 2 done, 4 failed, 1 cut by length" in printed
    assert "6 from an earlier run: 2 done, 4 failed" in command(job)[1]
    assert not Path("memory:").exists()


def test_openais_lines_resume(command):
    lines = [{"custom_id": f"0{i}", "method": "POST", "body": {"prompt": "a", "top_p": i}} for i in range(3)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = f"{JOB} --output-format openai"
    command(job)
    (output := Path("out.jsonl")).write_bytes(output.read_bytes()[:-9])
    assert "2 from an earlier run: 2 done, 1 failed" in command(job)[1]
    written = {line["custom_id"]: line for line in map(json.loads, output.read_text().splitlines())}
    assert sorted(written) == ["00", "01", "02"] and "`top_p`" in written["02"]["error"]["message"]
    assert "another output format" in command(JOB)[1]


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_no_row_comes_from_an_input_that_was_rewritten_during_the_run(command, results, monkeypatch, name):
    def write(word):
        """Writes in place, with the same size, and sets the time back."""
        rows = [{"id": f"{word} {i:03}", "prompt": "a", "parameters": " " * 2000 + "{}"} for i in range(120)]
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name, row_group_size=10, compression="none")
        else:
            Path(name).write_text("\n".join(map(json.dumps, rows)))
        os.utime(name, ns=(0, 0))

    write("old")
    job = f"--input {name} --output out.jsonl --max-new-tokens 1"
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 1000)
    with pytest.MonkeyPatch.context() as patch:
        append = OutputFile.append
        patch.setattr(OutputFile, "append", lambda self, result: append(self, result) or result["row"] or write("new"))
        status, printed = command(job)
    assert status == 1 and "changed while the job ran" in printed and 0 < len(results(Path("out.jsonl"))) < 120
    write("old")
    assert command(job)[0] == 0
    assert [result["id"] for result in results(Path("out.jsonl"))] == [f"old {i:03}" for i in range(120)]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_job_that_version_1_began_goes_on_as_it_began(command, results, output):
    """It wrote JSON Lines under any name, and knew no `system` or `json_schema`."""
    rows = [{"prompt": "a", "system": "Be brief.", "json_schema": {"const": 1}}] * 2
    Path("plain.jsonl").write_text('{"prompt": "a"}\n' * 2)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(JOB.replace("in.jsonl", "plain.jsonl") + " --chat --output expected.jsonl")
    command(f"{JOB} --chat --output new.jsonl")
    manifest = json.loads(Path("new.jsonl.job").read_text()) | {"version": 1, "output_version": 1}
    del manifest["output_format"]
    Path(f"{output}.job").write_text(json.dumps(manifest))
    Path(output).write_text(Path("expected.jsonl").read_text().splitlines()[0] + "\n")

    assert command(f"{JOB} --chat --output {output}")[0] == 0
    assert results(Path(output)) == results(Path("expected.jsonl")) != results(Path("new.jsonl"))
    assert json.loads(Path(f"{output}.job").read_text()) == manifest


@pytest.mark.parametrize("version", [1, 2])
def test_only_a_job_that_version_1_began_may_name_utf_16_later(command, results, version):
    """It told this file's encoding by itself."""
    Path("in.txt").write_bytes("“a” is one\nb\n".encode("utf-16-le"))
    job = JOB.replace("in.jsonl", "in.txt") + " --encoding UTF-16LE --output out.jsonl"
    command(job)
    expected = results(Path("out.jsonl"))
    manifest = json.loads(Path("out.jsonl.job").read_text()) | {"version": version}
    del manifest["settings"]["encoding"]
    Path("out.jsonl.job").write_text(json.dumps(manifest))
    Path("out.jsonl").write_text(json.dumps(expected[0]) + "\n")

    command(job)
    assert results(Path("out.jsonl")) == (expected if version == 1 else expected[:1])
    assert len(expected) == 2
