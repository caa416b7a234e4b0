"""What the documentation links to, names and quotes is there."""

import argparse
import ast
import re
import shlex
from dataclasses import fields
from functools import cache

import pytest
import transformers
import yaml

from optimum_tpu.api import auto
from optimum_tpu.cli import COMMANDS, build_parser
from optimum_tpu.loading.memory import _DEFAULTS
from optimum_tpu.options import LoadOptions
from tests.docs.pages import MANUAL, MANUAL_PAGES, PAGES, README, ROOT, Page, spans

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
PARSERS = next(x for x in build_parser()._actions if isinstance(x, argparse._SubParsersAction)).choices
FLAGS = {
    flag: x for parser in (*PARSERS.values(), build_parser()) for x in parser._actions for flag in x.option_strings
}
CODE = ("optimum_tpu", "tests", "examples", "scripts", "text-generation-inference")
NOT_CODE = {ROOT / "tests/docs", ROOT / "tests/released"}  # they hold names whether or not the code has them
# The flags and names of other programs, which the code has no reason to mention.
FOREIGN = {
    "tutorials/create-a-tpu-vm": "--provisioning-model --instance-termination-action --spot --data-disk",
    "howto/gke-and-vertex": "--container-env-vars",
    "howto/evaluation": "--apply_chat_template OPENAI_API_KEY num_concurrent",
    "howto/migrate-from-0-2": "DistributedModel FusedLogitsWarper TokenSelector JETSTREAM_PT_DISABLE fsdp_v2 "
    "modeling_llama modeling_gemma modeling_mistral",
}


def unknown(page, names):
    return set(names) - set(FOREIGN.get(str(page), "").split())


def command_lines(page):
    return [line for block in page.blocks("bash") for line in block.replace("\\\n", " ").splitlines()]


@cache
def words_of_the_code():
    files = [path for folder in CODE for path in (ROOT / folder).rglob("*") if path.is_file()]
    files = [path for path in files if path.suffix not in (".pyc", ".md") and NOT_CODE.isdisjoint(path.parents)]
    return set(re.findall(r"\w+", " ".join(path.read_text(errors="replace") for path in files)))


def test_the_table_of_contents_and_the_readme_list_every_page():
    contents = yaml.safe_load((MANUAL / "_toctree.yml").read_text())
    assert sorted(x["local"] for part in contents for x in part["sections"]) == sorted(map(str, MANUAL_PAGES))
    assert {str(page) for page in MANUAL_PAGES if str(page.path.relative_to(ROOT)) not in README.links} == {"index"}


@each_page
def test_links_lead_somewhere(page):
    for link in page.links:
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            suffix = ".mdx" if page in MANUAL_PAGES and not name.endswith(".png") else ""  # doc-builder links to pages
            target = page.path.parent / (name + suffix) if name else page.path
            assert target.exists(), link
            assert not anchor or anchor in Page(target).anchors, link


@each_page
def test_paths_exist(page):
    folders = {*CODE, *(path.name for path in (ROOT / "optimum_tpu").iterdir() if path.is_dir())}
    paths = re.findall(rf"(?<![\w/.:$~-])(?:{'|'.join(folders)})/[\w/-]*(?:\.\w+)?", page.text)
    assert not [path for path in paths if not (ROOT / path).exists() and not (ROOT / "optimum_tpu" / path).exists()]


@each_page
def test_make_targets_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = [line.split()[1] for line in (*command_lines(page), *page.spans) if line.startswith("make ")]
    assert set(named) <= set(targets)


@each_page
def test_commands_parse(page):
    for line in command_lines(page):
        if match := re.search(r"(?<![\w-])optimum-tpu ((?:{})\b[^|&>;'#]*)".format("|".join(COMMANDS)), line):
            command = re.sub(r"\$\{?\w+\}?", "0", match[1])
            build_parser().parse_args(shlex.split(command + '"' * (command.count('"') % 2)))


@each_page
def test_flags_exist(page):
    others = " ".join(line for line in command_lines(page) if not line.startswith("optimum-tpu"))
    named = unknown(page, re.findall(r"(?<![\w-])--\w[\w-]*(?![\w…-])", " ".join(page.spans)))
    assert not {flag for flag in named if flag not in FLAGS and flag not in others}


@each_page
def test_names_exist(page):
    names = unknown(page, (x for x in page.spans if re.fullmatch(r"\w+", x) and re.search(r"_|[a-z][A-Z]", x)))
    variables = {flag[2:].replace("-", "_").upper() for flag in FLAGS}
    if str(page) not in ("reference/generate-arguments", "reference/architectures"):  # which have tests of their own
        missing = names - words_of_the_code() - variables - set(dir(transformers))
        assert not missing


@pytest.mark.parametrize("name", ["howto/troubleshooting", "concepts/capture"])
def test_quoted_messages_are_in_the_source(name):
    nodes = (node for path in (ROOT / "optimum_tpu").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r'^\| "([^"]+)" \|', Page.named(name).text, re.MULTILINE)
    assert quoted and not [message for message in quoted if message not in strings]


def test_every_command_and_flag_is_documented():
    assert set(COMMANDS) <= Page.named("reference/command-line").anchors
    documented = set(re.findall(r"--[\w-]+", " ".join(page.text for page in MANUAL_PAGES)))
    shown = [flag for flag, action in FLAGS.items() if flag.startswith("--") and action.help != argparse.SUPPRESS]
    assert not [flag for flag in shown if flag not in documented]


def test_every_load_keyword_is_documented():
    page = Page.named("reference/python-api")
    assert page.listed("Load options") == {option.name for option in fields(LoadOptions)}
    assert set(spans(page.section("Keywords without effect"))) == {x for x in auto._IGNORED_KEYWORDS if x[0] != "_"}
    assert set(spans(page.section("Refused keywords"))) >= set(auto._REFUSED_KEYWORDS)


@pytest.mark.parametrize("name", ["min_step_tokens", "max_step_tokens", "max_batch_size", "page_size"])
def test_the_table_of_defaults_is_the_engines(name):
    row = " | ".join(str(getattr(_DEFAULTS[platform], name)) for platform in ("tpu", "gpu", "cpu"))
    assert f"| {row} |" in Page.named("concepts/shapes-and-cache").section("Buckets")
