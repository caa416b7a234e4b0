"""Every example and every Python block runs. All but three get a small checkpoint and small limits."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest
import torch

from optimum_tpu.cli.arguments import DEFAULT_MODEL
from optimum_tpu.loading import load as loading
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import load_text_model
from tests.docs.pages import MANUAL_PAGES, README, ROOT, Page
from tests.models import SMALL_LIMITS, prompts, reference

pytestmark = pytest.mark.long
DEFAULT_URL = "http://127.0.0.1:3000"
BATCH_JOBS = Page.named("howto/batch-jobs")
TRAINING = ROOT / "examples/policy_gradient.py"
# What each script prints, whatever the model says.
OUTPUTS = {
    "batch_job.py": r"(?m)^glaciers: ",
    "json_output.py": r"(product=.* sentiment='(positive|negative)'\n){2}",
    "scoring.py": r"( +\d+\.\d  .+\n){3}",
    "streaming_chat.py": r"(?s)blue\?\n.+\n> And why are sunsets red\?\n.+\n",
    "swap_import.py": r"(?s)The capital of France is.+\nTo bake bread, you first.+\n",
}


@pytest.fixture(scope="module")
def url(chat_checkpoint):
    options = LoadOptions(**SMALL_LIMITS)
    with in_background(Settings(port=0), load_text_model(str(chat_checkpoint), options), "small") as url:
        yield url


@pytest.fixture
def run(chat_checkpoint, request, monkeypatch, tmp_path):
    """Runs blocks of code in one namespace, in an empty folder."""
    check = LoadOptions.__post_init__

    def shrink(options):
        for name, value in SMALL_LIMITS.items():
            object.__setattr__(options, name, getattr(options, name) or value)
        check(options)

    monkeypatch.setattr(LoadOptions, "__post_init__", shrink)
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.chdir(tmp_path)

    def run(blocks, **given):
        for code in blocks:
            if DEFAULT_URL in code:
                code = code.replace(DEFAULT_URL, request.getfixturevalue("url"))
            exec(code.replace(DEFAULT_MODEL, str(chat_checkpoint)), given)

    return run


@pytest.mark.optimized
def test_the_swap_in_the_readme_runs_as_it_is(capsys, monkeypatch):
    """On one device, which is what a CPU is outside the tests."""
    monkeypatch.setattr(loading, "open_runtime", lambda name, _: open_runtime(name, 1))
    exec("\n".join(README.blocks("python")), {})
    assert "The capital of France is Paris" in capsys.readouterr().out


@pytest.mark.optimized
def test_the_how_to_labels_a_data_set_with_a_real_model(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "open_runtime", lambda name, _: open_runtime(name, 1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    make_input, *the_rest = BATCH_JOBS.blocks("python")
    exec(make_input, names := {})
    subprocess.run(["bash", "-ec", BATCH_JOBS.blocks("bash")[0]], check=True)
    exec("\n".join(the_rest), names)
    assert list(names["labelled"]["review_id"]) == ["007", "008", "009"]
    assert list(names["labelled"]["sentiment"]) == ["positive", "negative", "positive"]
    assert [bool(result["text"]) for result in names["results"]] == [True] * 3


@pytest.mark.parametrize(
    "page", [page for page in MANUAL_PAGES if page.blocks("python") and page != BATCH_JOBS], ids=str
)
def test_the_blocks_of_a_page_run_in_order(page, run):
    blocks = page.blocks("python")
    ids = torch.tensor(prompts(4))
    given = {
        "howto/migrate-from-0-2": {"input_ids": ids},
        "howto/torch-xla": {"module": reference("llama"), "inputs": {"input_ids": ids}},
    }
    # torch_xla needs another environment, so its page runs on JAX, without the lines that set it up.
    blocks = [re.sub(r'(?m)^(import torch_xla|xr\.).*|, runtime="torch_xla"', "", code) for code in blocks]
    run(blocks, **given.get(str(page), {}))


@pytest.mark.optimized
def test_a_real_model_is_trained_on_what_the_engine_samples_and_scores(capsys, monkeypatch):
    monkeypatch.setattr(loading, "open_runtime", lambda name, _: open_runtime(name, 1))
    exec(TRAINING.read_text(), {})
    steps = re.findall(r"differ by (\S+), then move by (\S+)", capsys.readouterr().out)
    assert len(steps) == 3 and all(float(difference) < 1e-3 < 0.1 < float(moved) for difference, moved in steps)


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py") if path != TRAINING))
def test_a_script_runs(name, run, capsys):
    run([(ROOT / "examples" / name).read_text()])
    assert re.search(OUTPUTS[name], capsys.readouterr().out)


def test_the_notebook_runs_after_its_install_cell(run, capsys):
    cells = json.loads((ROOT / "examples/quickstart.ipynb").read_text())["cells"]
    install, *blocks = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert "%pip install" in install
    run(blocks)
    assert capsys.readouterr().out.count("Once upon a time") == 2
