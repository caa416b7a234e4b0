"""The README's ways to install give a package that works outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.docs.pages import ROOT
from tests.server.harness import Client, Process

pytestmark = [pytest.mark.long, pytest.mark.optimized]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere. Building in the checkout would leave files there."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "optimum_tpu", folder / "optimum_tpu")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Copy the package"]):
        output(*git, *step)
    return folder


@pytest.fixture(params=["wheel", "git"])
def requirement(request, repository, tmp_path):
    if request.param == "git":
        return f"git+{repository.as_uri()}"
    output(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"optimum_tpu/py.typed", "optimum/tpu/__init__.py", "optimum/tpu/modeling.py"} <= set(archive.namelist())
    return wheel


def test_an_installed_copy_generates_and_serves(requirement, chat_checkpoint, runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "environment", symlinks=True)
    python, command = (tmp_path / "environment/bin" / name for name in ("python", "optimum-tpu"))
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    # This lends the dependencies. The .pth files among them, one of which leads to the checkout, are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    output(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement)
    assert packages in Path(output(python, "-c", "import optimum_tpu; print(optimum_tpu.__file__)")).parents

    prompt = ["--raw", "--prompt", "Hi", "--max-new-tokens", "4"]
    text = output(command, "generate", "--model-id", chat_checkpoint, "--num-shard", "1", *prompt).removesuffix("\n")
    monkeypatch.setattr(sys, "executable", str(python))
    with Process(tmp_path / "log", chat_checkpoint, runtime, "--skip-warmup", command=[command]) as server:
        reply = Client(server.url_after("Ready at")).generate("Hi", max_new_tokens=4)
    assert text and reply["generated_text"] == text
