"""What the Hub's answers become, against a small stand-in for it on loopback."""

import json
import shutil
import threading
import time
from collections import Counter
from contextlib import closing
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import transformers

from optimum_tpu import AutoModelForCausalLM, CheckpointError, pipeline
from optimum_tpu.batch import run_batch
from optimum_tpu.cli import main
from optimum_tpu.options import LoadOptions
from optimum_tpu.server import launch
from optimum_tpu.text.tokenizer_files import load_tokenizer
from tests.checkpoint.fake_hub import FakeHub, Handler
from tests.loading.test_load import assert_equals_transformers, edit_config
from tests.models import CHAT_TEMPLATE, SMALL_LIMITS, byte_tokenizer, reference

EOS = [2, 7]  # the generation config alone has both
TEMPLATES = {"default": CHAT_TEMPLATE, "tool_use": "tools"}
CACHERS = ["optimum_tpu", "transformers", "snapshot_download", "snapshot_download with no saved listing"]


def save_model(folder, seed=0):
    tokenizer = byte_tokenizer(TEMPLATES)
    tokenizer.save_pretrained(folder)
    module = reference("llama", seed, layers=1, vocab_size=len(tokenizer))
    module.generation_config.eos_token_id = EOS
    module.save_pretrained(folder, max_shard_size="100KB")
    (folder / "consolidated.safetensors").write_text("the same weights again")
    return folder


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as `test/model`. Retries do not wait."""
    no_waiting = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", no_waiting)
    monkeypatch.setattr("optimum_tpu.checkpoint.failures.time", no_waiting)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = FakeHub()
        server.hub.publish("test/model", folder)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        usual_address = constants.ENDPOINT
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # Clients keep the address, so it is overridden on their class. One that is made here may outlive the test.
        endpoint = property(lambda _: address, lambda client, _: vars(client).update(endpoint=usual_address))
        monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, raising=False)
        yield server.hub
        server.shutdown()


@pytest.fixture
def load(runtime):
    def load(model_id="test/model", **options):
        return AutoModelForCausalLM.from_pretrained(model_id, runtime=runtime, **SMALL_LIMITS, **options)

    return load


@pytest.fixture
def pipe(runtime):
    return lambda model_id="test/model", **options: pipeline(model=model_id, runtime=runtime, **SMALL_LIMITS, **options)


@pytest.fixture
def cache(hub, pipe, tmp_path):
    """Fills the cache in one of the ways that users do."""

    def cache(cacher, model_id="test/model"):
        if cacher == "optimum_tpu":
            pipe(model_id)
        elif cacher == "transformers":
            transformers.AutoTokenizer.from_pretrained(model_id)
            transformers.AutoModelForCausalLM.from_pretrained(model_id)
            for mark in tmp_path.glob("cache/*/.no_exist/*/adapter_config.json"):
                mark.unlink()  # as if peft were not installed
        else:
            huggingface_hub.snapshot_download(model_id)
        if cacher.endswith("no saved listing"):
            for listings in tmp_path.glob("cache/*/trees"):
                shutil.rmtree(listings)
        hub.requests.clear()

    return cache


@pytest.fixture
def adapted(hub, folder, tmp_path):
    """Serves a LoRA adapter of `test/model` as `test/adapter`, and returns the two as one module."""
    settings = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "test/model"}))
    hub.publish("test/adapter", tmp_path / "adapter")
    return adapted


@pytest.fixture
def start(runtime, pipe, tmp_path, monkeypatch):
    """Starts a model through one of the entry points, and fails if that does not work."""
    options = LoadOptions(runtime=runtime, **SMALL_LIMITS)
    rows = tmp_path / "rows.txt"
    output = tmp_path / "out.jsonl"
    rows.write_text("Hello\n")
    monkeypatch.setattr("gc.freeze", lambda: None)

    def start(entry, model_id="test/model"):
        flags = ["--model-id", model_id, "--max-new-tokens", "1", *options.flags]
        if entry == "pipeline":
            assert pipe(model_id).tokenizer.chat_template == TEMPLATES
        elif entry == "serve":
            served, info = launch._load(model_id, options)
            with closing(served.engine):
                assert served.tokenizer.has_chat_template and served.eos_token_ids == set(EOS) and info.commit
        elif entry == "generate":
            assert main(["generate", *flags]) == 0
        elif entry == "batch":
            assert main(["batch", "--chat", "--input", str(rows), "--output", str(output), *flags]) == 0
        else:
            assert list(run_batch(model_id, rows, output, max_new_tokens=1, runtime=runtime, **SMALL_LIMITS))

    return start


def assert_is_whole(pipe, folder):
    assert pipe.tokenizer.chat_template == TEMPLATES and pipe.tokenizer.name_or_path == "test/model"
    assert pipe.model.generation_config.eos_token_id == EOS
    assert_equals_transformers(pipe.model, folder)


def move_main_after_the_first_request(hub, folder):
    """Returns the commit that `main` had."""

    def intercept(request):
        asked = [earlier for earlier in hub.requests if earlier.model_id == "test/model"]
        if len(asked) == 2 and request.model_id == "test/model":
            hub.publish("test/model", folder)

    hub.intercept = intercept
    return hub.branches["test/model"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("no-token", "set HF_TOKEN"), ("no-licence", "no access yet"), ("unknown", "neither a folder nor a model")],
)
def test_a_refusal_is_one_line_that_names_its_cause(hub, capsys, name, cause):
    assert main(["generate", "--model-id", f"test/{name}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and f"test/{name}" in line


def test_only_what_the_index_lists_is_downloaded_and_then_works_offline(hub, runtime):
    AutoModelForCausalLM.from_pretrained("test/model", runtime=runtime, **SMALL_LIMITS)
    weights = sorted(name for name in hub.downloads if name.endswith("safetensors"))
    assert len(weights) > 1 and all(name.startswith("model-0") for name in weights)
    hub.requests.clear()
    AutoModelForCausalLM.from_pretrained("test/model", local_files_only=True, runtime=runtime, **SMALL_LIMITS)
    assert not hub.requests


def test_a_checkpoint_larger_than_the_disk_is_refused_before_the_download(hub, runtime, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(CheckpointError, match=r"needs .* GB of disk, .* GB free: point HF_HOME"):
        AutoModelForCausalLM.from_pretrained("test/model", runtime=runtime, **SMALL_LIMITS)
    assert not any(name.endswith("safetensors") for name in hub.downloads)


@pytest.mark.parametrize("cacher", CACHERS)
def test_a_cached_model_starts_without_the_hub_and_without_retries(hub, cache, pipe, folder, cacher, monkeypatch):
    cache(cacher)
    for status in (429, 503, "drop"):
        hub.fail(status)
        assert_is_whole(pipe(), folder)
    assert len(hub.requests) == 3
    assert_is_whole(pipe(local_files_only=True), folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_is_whole(pipe(), folder)
    assert len(hub.requests) == 3


@pytest.mark.parametrize("cacher", CACHERS)
def test_a_cached_model_that_has_no_optional_files_starts_without_the_hub(hub, cache, pipe, folder, cacher):
    (folder / "generation_config.json").unlink()
    (folder / "chat_template.jinja").unlink()
    shutil.rmtree(folder / "additional_chat_templates")
    hub.publish("test/model", folder)
    cache(cacher)
    hub.fail(503)
    for options in ({}, {"local_files_only": True}):
        assert pipe(**options).tokenizer.chat_template is None


def test_a_mirror_s_plain_404_is_an_absence_and_its_downloads_start_without_it(hub, adapted, pipe, folder):
    hub.is_mirror = True
    with pytest.raises(CheckpointError, match="check the name"):
        pipe("test/unknown")
    for _ in ("from the mirror", "from the cache"):
        assert_is_whole(pipe(), folder)
        assert_equals_transformers(pipe("test/adapter").model, None, adapted)
        hub.fail(503)


def test_a_cached_model_costs_one_request_while_the_hub_is_up(hub, cache, pipe):
    cache("optimum_tpu")
    pipe()
    assert len(hub.requests) == 1


@pytest.mark.parametrize("entry", ["pipeline", "serve", "generate", "batch"])
@pytest.mark.parametrize(("model_id", "status"), [("test/model", 429), ("test/adapter", 503)])
def test_every_entry_point_starts_from_the_cache(hub, adapted, cache, start, entry, model_id, status):
    cache("optimum_tpu", model_id)
    hub.fail(status)
    start(entry, model_id)


@pytest.mark.parametrize("cacher", ["optimum_tpu", *CACHERS[2:]])
def test_a_cached_adapter_is_merged_without_the_hub(hub, adapted, cache, pipe, cacher):
    cache(cacher)
    cache(cacher, "test/adapter")
    hub.fail(503)
    assert_equals_transformers(pipe("test/adapter").model, None, adapted)


def test_a_commit_and_a_subfolder_start_from_the_cache(hub, pipe, folder, tmp_path):
    shutil.rmtree(folder / "additional_chat_templates")
    shutil.copytree(folder, tmp_path / "nested/small")
    options = {"revision": hub.publish("test/nested", tmp_path / "nested"), "subfolder": "small"}
    pipe("test/nested", **options)
    hub.fail(503)
    assert pipe("test/nested", **options).tokenizer.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("status", [429, 503])
def test_a_first_download_retries_every_request(hub, pipe, folder, status):
    hub.intercept = lambda request: status if hub.requests.count(request) <= 2 else None
    assert_is_whole(pipe(), folder)


@pytest.mark.parametrize("status", [429, 503])
def test_retries_end_in_an_error_with_the_status(hub, load, status):
    hub.fail(status)
    with pytest.raises(CheckpointError, match=f"test/model: the Hub answered {status}"):
        load()
    assert 1 < len(hub.requests) < 10


@pytest.mark.parametrize("entry", ["pipeline", "serve", "generate", "batch", "run_batch"])
@pytest.mark.parametrize("model_id", ["test/model", "test/adapter"])
def test_every_file_comes_from_one_commit_though_the_branch_moves(hub, adapted, start, folder, entry, model_id):
    commit = move_main_after_the_first_request(hub, folder)
    start(entry, model_id)
    first, *later = [request.revision for request in hub.requests if request.model_id == "test/model"]
    assert hub.branches["test/model"] != commit
    assert first == "main" and set(later) == {commit}


def test_a_pipeline_takes_the_tokenizer_from_the_commit_of_a_loaded_model(hub, load, folder):
    model = load()
    (folder / "chat_template.jinja").write_text("newer")
    hub.publish("test/model", folder)
    assert pipeline(model=model).tokenizer.chat_template == TEMPLATES


def test_remote_code_comes_from_the_same_commit_and_from_the_cache(hub, load, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "import transformers\n"
        "from .names import KIND\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = KIND\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    (folder / "names.py").write_text("KIND = 'pinned'")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_config(folder, model_type="pinned", auto_map=auto_map)
    hub.publish("test/model", folder)
    (folder / "own.py").write_text("raise RuntimeError('from another commit')")
    commit = move_main_after_the_first_request(hub, folder)
    load(trust_remote_code=True)
    assert {request.revision for request in hub.requests[1:]} == {commit}
    hub.fail(503)
    load(trust_remote_code=True)


def test_main_means_the_last_commit_that_was_downloaded_whole(hub, cache, pipe, folder, tmp_path):
    cache("optimum_tpu")
    newer = save_model(tmp_path / "newer", seed=1)
    hub.publish("test/model", newer)
    hub.fail(503, min(newer.glob("model-0*")).name)
    with pytest.raises(CheckpointError, match="503"):
        pipe()
    hub.fail(503)
    assert_is_whole(pipe(), folder)

    hub.fail(None)
    assert_is_whole(pipe(), newer)
    hub.fail(503)
    assert_is_whole(pipe(), newer)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("test/model", local_files_only=True)
    assert_equals_transformers(pipe(local_files_only=True).model, None, theirs)


def test_an_unknown_revision_is_named(hub, load):
    with pytest.raises(CheckpointError, match="no such revision"):
        load(revision="other")
    with pytest.raises(CheckpointError, match=r"not in the cache \(revision other\)"):
        load(revision="other", local_files_only=True)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("generation_config.json", None),
        ("generation_config.json", "GET"),
        ("adapter_config.json", None),
        ("model.safetensors", None),
        ("model.safetensors.index.json", None),
        ("tokenizer_config.json", None),
        ("tokenizer.json", None),
        ("special_tokens_map.json", None),
        ("added_tokens.json", None),
        ("chat_template.jinja", None),
        ("additional_chat_templates/tool_use.jinja", None),
        ("api", None),
    ],
)
def test_a_file_that_fails_is_not_taken_for_absent_then_or_later(hub, pipe, folder, name, method):
    hub.fail(503, name, method)
    with pytest.raises(CheckpointError, match=f"{name.replace('api', 'list of files')} of test/model: .* answered 503"):
        pipe()
    assert max(Counter(hub.requests).values()) < 20
    with pytest.raises(CheckpointError, match="not in the cache"):
        pipe(local_files_only=True)
    hub.fail(503)
    with pytest.raises(CheckpointError, match="503"):
        pipe()
    hub.fail(None)
    assert_is_whole(pipe(), folder)


@pytest.mark.parametrize("cacher", ["optimum_tpu", "transformers"])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_a_cache_that_lacks_an_optional_file_does_not_start_without_it(hub, cache, pipe, tmp_path, cacher, name):
    cache(cacher)
    next(tmp_path.glob(f"cache/*/snapshots/*/{name}")).unlink()
    hub.fail(503)
    with pytest.raises(CheckpointError, match="503"):
        pipe()
    with pytest.raises(CheckpointError, match=f"{name} of test/model is not in the cache"):
        pipe(local_files_only=True)


def test_an_adapter_s_tokenizer_that_fails_is_not_replaced_by_its_base_s(hub, adapted, cache, load, tmp_path):
    byte_tokenizer("the adapter's").save_pretrained(tmp_path / "adapter")
    hub.publish("test/adapter", tmp_path / "adapter")
    cache("optimum_tpu")
    load("test/adapter")
    hub.fail(503)
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json of test/adapter: .* 503"):
        load_tokenizer("test/adapter", LoadOptions())


@pytest.mark.parametrize("listing_status", [None, 404])
def test_a_tokenizer_may_have_only_a_vocabulary(hub, tmp_path, listing_status):
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    hub.publish("test/tokenizer", folder)
    hub.fail(listing_status, "api")
    assert load_tokenizer("test/tokenizer", LoadOptions()).encode("aba") == [2, 0]
    hub.fail(503)
    assert load_tokenizer("test/tokenizer", LoadOptions()).encode("aba") == [2, 0]
