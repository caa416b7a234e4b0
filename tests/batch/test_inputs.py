"""Files as people save them are read like clean ones, and a prompt's text is never altered."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_tpu.batch.readers import json_files
from optimum_tpu.batch.readers.files import scan_files
from optimum_tpu.batch.readers.inputs import wanted_records
from optimum_tpu.batch.rows import read_id, read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.chat.conversation import Conversation

PROMPTS = [" Grüße, 世界; hi ", 'say "no"\nthen stop', "007"]
CSV = 'id,prompt,temperature\n01," Grüße, 世界; hi ",0.5\n02,"say ""no""\nthen stop",\n03,007,1\n'
OBJECTS = [{"id": f"0{i}", "prompt": p, "temperature": t} for i, p, t in zip((1, 2, 3), PROMPTS, (0.5, None, 1))]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CLEAN = list(zip(("01", "02", "03"), PROMPTS, ({"temperature": 0.5}, {}, {"temperature": 1})))
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
texts = st.text(st.sampled_from(" \t\r\n\"',;|\\[]{}\0\x85\u2028é世😀a1"), min_size=1).filter(str.strip)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives (id, prompt, parameters) for each row of a file, or its error."""
    folder = tmp_path_factory.mktemp("inputs")

    def read(name, content, **keywords):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        chosen, rows = Settings.of(**keywords), []
        for position, record in wanted_records(scan_files([folder / name], chosen), chosen):
            try:
                row = read_row(record, chosen)
                id = read_id(record, chosen.fields)
                rows.append((position if id is None else id, row.prompt, row.parameters.given()))
            except InvalidInputError as error:
                rows.append(f"{record.place}: {error}".removeprefix(f"{folder}/"))
        return rows

    return read


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def resaved(**dialect):
    return table(csv.reader(io.StringIO(CSV)), **dialect)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


SAVED = {
    "clean.csv": CSV,
    "crlf.csv": resaved(lineterminator="\r\n"),
    "semicolons.csv": resaved(delimiter=";"),
    "decimal-comma.csv": resaved(delimiter=";").replace("0.5", "0,5"),
    "tabs.tsv": resaved(delimiter="\t"),
    "all-quoted.CSV": resaved(quoting=csv.QUOTE_ALL),
    "blank-lines.csv": "\n" + CSV.replace("\n02", "\n\n,,\n  \n02") + "\n\n",
    "title.csv": "Prompts, March\n,,\n" + CSV,
    "separator-line.csv": "sep=;\n" + resaved(delimiter=";"),
    "capitals.csv": CSV.replace("id,prompt,temperature", "ID,Prompt ,Temperature"),
    "spaced.csv": CSV.replace("id,prompt,", "id, prompt, ").replace('1,"', '1, "').replace(",007", ", 007"),
    "empty-column.csv": resaved(lineterminator=",\n"),
    "joined.csv": CSV.replace("\n03", "\n\ufeffid,prompt,temperature\n03"),
    "clean.jsonl": JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n").rstrip(),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "capitals.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "array.jsonl": json.dumps(OBJECTS),
    "indented-array.json": json.dumps(OBJECTS, indent=2),
    "indented-objects.json": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "clean.parquet": parquet(OBJECTS),
    "parquet-with-no-suffix": parquet(OBJECTS),
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "packed-with-no-suffix.jsonl": gzip.compress(JSONL.encode(), mtime=0),
    "joined.jsonl.gz": b"".join(gzip.compress(line.encode(), mtime=0) for line in JSONL.splitlines(keepends=True)),
    "packed.json.zst": pyarrow.compress(json.dumps(OBJECTS).encode(), "zstd", asbytes=True),
    "packed.csv.bz2": bz2.compress(CSV.encode("utf-16")),
    "packed.CSV.XZ": lzma.compress(CSV.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_read_like_a_clean_one(read, name):
    assert read(name, SAVED[name]) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_are_told_apart(read, encoding):
    for name in ("clean.csv", "clean.jsonl", "indented-array.json"):
        assert read(name, SAVED[name].encode(encoding)) == CLEAN
    assert read("a.txt", "é a\r\nb\r\n".encode(encoding)) == [(0, "é a", {}), (1, "b", {})]


def test_a_named_encoding_yields_only_to_a_byte_order_mark(read):
    assert read("a.txt", "café".encode("utf-8-sig"), encoding="cp1252") == [(0, "café", {})]
    assert read("a.txt", "一 a".encode("utf-16-le"), encoding="utf-16-le") == [(0, "一 a", {})]


def test_another_encoding_is_never_guessed(read):
    content = "prompt\ncafé\ntea\n".encode("cp1252")
    bad, good = read("a.csv", content)
    assert "a.csv, line 2: the byte 0xe9" in bad and "--encoding" in bad and good == (1, "tea", {})
    assert read("a.csv", content, encoding="cp1252")[0] == (0, "café", {})


def test_text_has_a_prompt_on_each_line_with_its_spaces(read):
    assert [row[1] for row in read("a.txt", '  a \r\n\n"b"\u2028c\rd')] == ["  a ", '"b"\u2028c', "d"]


def test_a_table_of_one_column_has_no_separator(read):
    assert [row[1] for row in read("a.csv", 'Prompt\nyes, no; maybe\n"a\nb"\n')] == ["yes, no; maybe", "a\nb"]


def test_a_field_may_be_longer_than_the_csv_module_allows(read):
    assert read("a.csv", f"id,prompt\na,{'x' * 200_000}\n") == [("a", "x" * 200_000, {})]


def test_lines_above_the_header_are_not_skipped_silently(read, caplog):
    read("noted.csv", SAVED["title.csv"])
    assert caplog.text.count("line 3 is the header") == 1


def test_an_unquoted_table_keeps_its_quotes(read):
    content = 'id\tprompt\na\t"Hi" she said\nb\t"Hi"\n'
    assert "--format unquoted-tsv" in read("a.tsv", content)[0]
    assert [row[1] for row in read("a.tsv", content, format="unquoted-tsv")] == ['"Hi" she said', '"Hi"']


@pytest.mark.parametrize("stop", ["[]", '["a", "b"]'])
def test_a_stop_string_that_looks_like_a_list_is_one_only_in_a_table(read, stop):
    row = {"prompt": "a", "stop": stop}
    openai_line = {"custom_id": 0, "body": row}
    for name, content in (("a.jsonl", row), ("a.json", [row]), ("openai.jsonl", openai_line)):
        assert read(name, json.dumps(content)) == [(0, "a", {"stop": (stop,)})]
    for name, content in (("a.csv", table([row, row.values()])), ("a.parquet", parquet([row]))):
        assert read(name, content) == [(0, "a", {"stop": tuple(json.loads(stop))})]


def test_parquet_holds_conversations_and_parameters(read):
    messages = [{"role": "user", "content": "hi", "name": None}]
    rows = [{"chat": messages, "parameters": {"top_k": 3, "seed": None}, "picture": b"\xff"}, {"chat": None}]
    good, bad = read("a.parquet", parquet(rows), column="Chat")
    assert good == (0, Conversation.from_user("hi"), {"top_k": 3})
    assert bad.startswith("a.parquet, row 2: there is no `Chat`")


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", '"a"\n\n{"prompt": \n"c"', "a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", '"a"\n' + "[" * 5000 + '\n"c"', "a.jsonl, line 2: this is not valid JSON"),
        ("a.json", '["a",\n\n 5, "c"]', "a.json, line 3 (item 2): a row must be an object"),
        (
            "a.csv",
            'x,prompt\n"1\n",a\n2,b, and more\n3,c',
            "a.csv, line 4: the header names 2 fields and this row has 3",
        ),
        ("a.csv", "prompt,x\na,1\nb\nc,3", "a.csv, line 3: the header names 2 fields and this row has 1"),
        ("a.csv", 'x,prompt\n1,a\n2,"b" more\n3,c', "a.csv, line 3: a field begins with a quote"),
    ],
    ids=range(6),
)
def test_a_bad_row_names_its_line_and_spares_the_others(read, name, content, error):
    first, bad, last = read(name, content)
    assert (first, last) == ((0, "a", {}), (2, "c", {})) and bad.startswith(error)


REFUSED = {
    "empty.jsonl": ("\n", "has no rows"),
    "header-only.csv": ("id,prompt\n", "has no rows"),
    "no-header.csv": ("id;question\n1;a\n", "'id', 'question'.*--column"),
    "no-prompt.jsonl": ('{"question": "a"}\n', "'question'.*--column"),
    "no-prompt.parquet": (parquet([{"question": "a"}]), "'question'.*--column"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns are named `prompt`"),
    "title-like-a-header.csv": ("Prompt\nid,prompt\n1,a\n", "line 1 and line 2 could each be the header"),
    "open-quote.csv": ('id,prompt\n1,"a\n2,b\n', "line 2: a quote opens here"),
    "cut-short.json": ('["a",\n"b"', "never closed"),
    "broken.json": ('["a",\n{"prompt":\n oops}]', "line 3: this is not valid JSON"),
    "two-arrays.json": ('["a"]\n["b"]', "line 2: more follows"),
    "table.txt": ("id\tprompt\n1\ta\n", "--format csv"),
    "lines.txt": ('{"prompt": "a"}\n', "--format json"),
    "unknown.dat": ("a\n", "pass --format"),
    "cut-short.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot read"),
    "cut-short.jsonl.zst": (pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)[:-12], "cannot read"),
    "packed.parquet.gz": (gzip.compress(parquet(OBJECTS)), "cannot read"),
    "unmarked-and-swapped.txt": ("一 and more\n".encode("utf-16-le"), "--encoding utf-16-le"),
    "damaged-page.parquet": (parquet([{"prompt": "a"}]).replace(b"PAR1\x15", b"PAR1\xff"), "cannot read"),
    "unmarked.txt": ("世界 and more\n".encode("utf-16-le"), "--encoding utf-16-le"),
    "cut-short.parquet": (parquet(OBJECTS)[:-9], "cannot read"),
    "cut-short.txt": ("abc".encode("utf-16")[:-1], "cannot decode"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_or_broken_file_is_refused_with_the_cause(read, name):
    content, cause = REFUSED[name]
    with pytest.raises(InvalidInputError, match=cause) as error:
        read(name, content)
    assert name in str(error.value)


def test_a_file_that_changes_under_the_job_stops_it(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\n")
    records = wanted_records(scan_files([path], Settings()), Settings())
    next(records)
    path.write_text("a\nb\nc\n")
    with pytest.raises(InvalidInputError, match="changed while the job ran"):
        list(records)


@seeded
@given(st.lists(texts, min_size=1), st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-16"]), st.booleans())
def test_any_text_survives_a_table(read, prompts, separator, encoding, alone):
    rows = [["prompt"], *([p] for p in prompts)] if alone else [["note", "prompt"], *([p, p] for p in prompts)]
    content = table(rows, delimiter=separator).encode(encoding)
    assert read("a.csv", content, encoding=encoding) == [(i, prompt, {}) for i, prompt in enumerate(prompts)]


@seeded
@given(st.lists(texts | st.floats(allow_nan=False) | st.dictionaries(texts, texts)), st.integers(1, 9), st.booleans())
def test_an_array_is_read_alike_wherever_its_chunks_end(values, chunk, indented):
    file = io.StringIO(json.dumps(values, indent=1 if indented else None, ensure_ascii=False), newline="")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", chunk)
        assert [record.value for record in json_files.read_json(file, "a")] == values


@seeded
@given(st.sampled_from(list(SAVED)), st.integers(0, 2000), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_file_gives_rows_or_a_clear_error(read, name, start, cut, junk):
    content = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    start %= len(content)
    try:
        assert read(name, content[:start] + junk + content[start + cut :])
    except InvalidInputError as error:
        assert name in str(error)
