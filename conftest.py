"""Fixtures for every suite. `--runtime` and `--platform` choose what the same tests run on."""

import gc
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000  # at Python's 700, a twentieth of the time goes to searching for garbage


def pytest_addoption(parser):
    parser.addoption("--runtime", default="jax", choices=("jax", "torch_xla"))
    parser.addoption("--platform", default="cpu", choices=("cpu", "cuda", "tpu"))
    parser.addoption("--soak", type=int, default=2, help="seeds of tests/server/test_combinations.py")


def pytest_configure(config):
    """Runs before any framework is imported. Processes that tests start inherit all of it."""
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    os.environ["JAX_PLATFORMS"] = config.getoption("platform")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    os.environ.setdefault("OPTIMUM_TPU_CACHE", str(ROOT / ".test_cache"))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from optimum_tpu.runtimes.hardware import prepare_libtpu

    prepare_libtpu()


@pytest.fixture(scope="session")
def runtime(request):
    return request.config.getoption("runtime")


@pytest.fixture(scope="session")
def rounding(request):
    """How far float32 results may lie from the reference's. JAX allows `tanh` 1,365 ULP, or 1.6e-4, on v4 and v5e."""
    return 1e-3 if request.config.getoption("platform") == "tpu" else 1e-5


@pytest.fixture(scope="session")
def accelerate(runtime, need_devices):
    """Puts a reference model on the runtime under test: on one device and with few buckets, unless told otherwise."""
    from optimum_tpu import AutoModelForCausalLM
    from tests.models import SMALL_LIMITS

    def load(module, **options):
        need_devices(options.get("tensor_parallel", 1))
        return AutoModelForCausalLM.from_model(module, runtime=runtime, **SMALL_LIMITS | options)

    return load


@pytest.fixture(scope="session")
def need_devices(runtime):
    """Skips the test unless the runtime can open this many devices."""
    from optimum_tpu.runtimes import open_runtime

    def check(count):
        if count > open_runtime(runtime, None).devices:
            pytest.skip(f"needs {count} devices")

    return check


@pytest.fixture(scope="session")
def llama():
    """The reference: a small random Llama of transformers'."""
    from tests.models import reference

    return reference("llama")


@pytest.fixture(scope="session")
def model(accelerate, llama):
    return accelerate(llama)


@pytest.fixture(scope="session")
def chat_checkpoint(tmp_path_factory):
    """A folder with a small random Llama, a byte-level tokenizer and a chat template."""
    from tests.models import save_chat_checkpoint

    return save_chat_checkpoint(tmp_path_factory.mktemp("chat"))
