"""The benchmark reports what it is asked for, and refuses to time a wrong result. No figure is asserted."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from optimum_tpu import DeviceError
from optimum_tpu.api.model import Model
from optimum_tpu.cli import main
from optimum_tpu.engine.limits import Pace
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.tools.bench import host, long, suite
from optimum_tpu.tools.bench.ceilings import Ceilings
from optimum_tpu.tools.bench.checkpoints import write_checkpoint
from optimum_tpu.tools.bench.clients import Load
from optimum_tpu.tools.bench.device import Rates, check_parity
from optimum_tpu.tools.bench.engine import EngineWorkloads
from optimum_tpu.tools.bench.peer import Peer
from optimum_tpu.tools.bench.request_sets import RequestSet
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.shapes import SHAPES, shape_config
from optimum_tpu.tools.bench.subject import Subject
from optimum_tpu.tools.bench.workloads import WORKLOADS
from tests.configs import small_config
from tests.models import reference

pytestmark = pytest.mark.optimized


@pytest.mark.long
def test_results_come_with_their_peers_and_ceilings_as_json_and_a_plot(chat_checkpoint, tmp_path):
    arguments = ["--model-id", str(chat_checkpoint), "--num-shard", "1", "--output", str(tmp_path)]
    assert main(["bench", "--workloads", "one", "prefill", "int8", "--profile", *arguments]) == 0
    bandwidth, rate, one, prefill, int8 = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert (bandwidth["unit"], rate["unit"]) == ("GB/s", "GFLOP/s")
    assert len(one["peers"]) == 2 and one["ceiling"] < int8["ceiling"] and prefill["ceiling"]
    assert all("idle" in result["details"] for result in (one, prefill, int8))
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_workloads_of_long_contexts_compare_each_cache_with_the_one_that_it_replaces(monkeypatch, tmp_path):
    monkeypatch.setattr(long, "long_context", lambda platform: 128)
    monkeypatch.setattr(Rates, "measure", lambda *_: Rates(1, 1))
    small = small_config("deepseek_v2", layers=1, max_position_embeddings=512).to_dict()
    monkeypatch.setitem(SHAPES, "small", small)
    arguments = ["--shape", "small", "--num-shard", "1", "--max-batch-prefill-tokens", "32", "--output", str(tmp_path)]
    assert main(["bench", "--workloads", "long", "capacity", "cache8", "latent", *arguments]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())["results"][2:]
    peers = [[], [], ["with every page kept"], *[["unrounded"]] * 2, *[["expanded"]] * 2]
    assert [list(result["peers"]) for result in results] == peers
    assert results[2]["details"] == {"preemptions": 0}


@pytest.mark.long
def test_adapters_and_an_update_come_with_their_peers(monkeypatch, tmp_path):
    monkeypatch.setattr(EngineWorkloads, "decode_size", (2, 16))
    monkeypatch.setattr(Rates, "measure", lambda *_: Rates(1, 1))
    monkeypatch.setitem(SHAPES, "small", small_config("llama", layers=1).to_dict())
    arguments = ["--shape", "small", "--num-shard", "1", "--max-batch-prefill-tokens", "2", "--output", str(tmp_path)]
    assert main(["bench", "--workloads", "adapters", "update", *arguments]) == 0
    results = json.loads((tmp_path / "bench.json").read_text())["results"][2:]
    assert [list(result["peers"]) for result in results] == [[], ["no adapters"], ["plain copy"]]


@pytest.mark.long
def test_speculation_comes_with_the_plain_rate_and_its_acceptance(chat_checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(Pace, "seconds", lambda *_: 1.0)
    arguments = ["--model-id", str(chat_checkpoint), "--num-shard", "1", "--output", str(tmp_path)]
    assert main(["bench", "--workloads", "speculation", "drafts", *arguments]) == 0
    step, *rates = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [list(result["peers"]) for result in (step, *rates)] == [["plain"]] * 7
    assert [result["details"]["share of drafts accepted"] > 0 for result in rates[:4]] == [True, False] * 2


@pytest.mark.long
def test_the_check_at_load_is_not_timed_where_there_is_none(chat_checkpoint, capsys):
    assert main(["bench", "--workloads", "kernel-check", "--model-id", str(chat_checkpoint), "--num-shard", "1"])
    assert "needs a tuned kernel" in capsys.readouterr().err


@pytest.fixture
def without_measuring(monkeypatch):
    """Replaces each function that measures with one that gives a result under that function's name."""
    giving_one = ["startup.kernel_check", "training.update", "long.capacity"]
    giving_one += [f"engine.EngineWorkloads.{name}" for name in ("throughput", "decode_after")]
    giving_lists = ["long.compare_caches", "formats.compare", "training.adapters"]
    giving_lists += ["speculation.with_set_drafts", "speculation.on_real_text"]
    giving_lists += [f"engine.EngineWorkloads.{name}" for name in ("decode", "prefill", "prefix", "turn", "scaling")]
    modules = ("startup", "serving", "guards", "stock_xla", "loading", "host", "batch", "batch_memory")
    giving_lists += [f"{name}.measure" for name in modules]
    for name in giving_one + giving_lists:
        result = Result(name, 1.0, "s")
        given = result if name in giving_one else [result]
        mock.patch(f"optimum_tpu.tools.bench.{name}", autospec=True, return_value=given).start()
    monkeypatch.setattr(Rates, "measure", lambda *_: Rates(1, 1))
    monkeypatch.setattr(suite, "check_parity", lambda runtime: None)
    monkeypatch.setattr(EngineWorkloads, "__init__", lambda *_: None)
    monkeypatch.setattr(Subject, "load", mock.Mock())
    yield
    mock.patch.stopall()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_workload_that_can_be_named_is_run(without_measuring, runtime, workload):
    subject = Subject("llama-tiny", LoadOptions(runtime=runtime))
    results = suite.run(subject, [workload], Peer([], seconds=1), profile=False)
    assert {result.name for result in results} - {"copy bandwidth", "matrix rate"}


def test_a_ceiling_follows_the_slower_of_reading_and_multiplying(model, llama):
    blueprint = model._loaded.blueprint
    config = llama.config
    matrices = sum(x.numel() for x in llama.model.layers.parameters() if x.ndim == 2)
    a_key = 4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    multiplying = Ceilings(blueprint, Rates(1e30, 1))
    reading = Ceilings(blueprint, Rates(1, 1e30))
    requests = RequestSet((5, 3), (1, 4))  # the last tokens are drawn, but never run
    assert multiplying.generation(requests) == pytest.approx(5 / (2 * matrices * (5 + 6) + a_key * (15 + 21)))
    weights = blueprint.parts.step_bytes(1)
    per_token = blueprint.memory.per_token
    assert reading.generation(requests) == pytest.approx(5 / (4 * weights + per_token * (8 + 4 + 5 + 6)))
    assert reading.decode(3, 20) == pytest.approx(3 / (weights + 60 * per_token))


@pytest.mark.long
def test_a_hybrids_second_turn_resumes_from_a_snapshot_and_its_ceiling_counts_the_state(accelerate):
    model = accelerate(reference("lfm2", max_position_embeddings=1024), max_step_tokens=64)
    (result,) = EngineWorkloads(model._loaded, Rates(1, 1)).turn()
    assert result.value > 0 and list(result.peers) == ["cold"]
    assert model._loaded.engine.stats().prefix_hit_tokens >= 3 * 432
    blueprint = model._loaded.blueprint
    read = blueprint.parts.step_bytes(3) + 60 * blueprint.memory.per_token + 3 * 2 * blueprint.memory.per_slot
    assert blueprint.memory.per_slot and Ceilings(blueprint, Rates(1, 1e30)).decode(3, 20) == pytest.approx(3 / read)


def test_a_profile_shares_out_the_time_among_the_kernels_that_ran(model, runtime):
    if runtime != "jax":
        pytest.skip("JAX's profiler")
    from optimum_tpu.runtimes.jax.profile import profile

    shares = profile(lambda: model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=3), top=1000)
    assert {"idle", "while"} < set(shares) and min(shares.values()) >= 0
    assert sum(shares.values()) == pytest.approx(1)  # a loop's body is not counted again
    with pytest.raises(DeviceError, match="saw no kernel"):
        profile(lambda: None)


@pytest.mark.long
def test_a_peer_that_runs_out_of_time_is_given_as_a_bound(llama):
    workloads = {"one": RequestSet.uniform(2, prompt=3, output=5)}
    rates = Peer(["eager"], seconds=1e-9).measure(lambda _: llama, "cpu", torch.float32, workloads)
    labels = [f"transformers torch.{dtype}, at most" for dtype in ("float32", "bfloat16")]
    assert rates == {"one": dict.fromkeys(labels, 10 / 1e-9)}


@pytest.mark.long
def test_a_peer_runs_a_workloads_own_arguments(llama, monkeypatch):
    generate, calls = llama.generate, []
    monkeypatch.setattr(llama, "generate", lambda *ids, **given: calls.append(given) or generate(*ids, **given))
    beams = replace(RequestSet.uniform(1, prompt=3, output=2), arguments={"num_beams": 2})
    rates = Peer(["eager"], seconds=600).measure(lambda _: llama, "cpu", torch.float32, {"beams": beams})
    assert len(rates["beams"]) == 2 and calls[-1]["num_beams"] == 2


def test_a_made_up_checkpoint_loads_and_spells_each_word_of_a_load_as_one_token(tmp_path):
    write_checkpoint(shape_config("llama-tiny", vocab_size=20_000), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    (prompt,) = Load(requests=1, prompt_words=200).prompts()
    inputs = tokenizer(f" {prompt}", return_tensors="pt")
    assert len(tokenizer) == 20_000 and inputs.input_ids.shape == (1, 200)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(inputs.input_ids).logits.isfinite().all()


@pytest.mark.long
def test_the_hosts_work_is_measured_beside_its_usual_size():
    usual, *others = host.measure()
    assert usual.value > 0 and [result.peers for result in others] == [{"the usual": usual.value}] * 4


def test_nothing_is_timed_if_the_tokens_are_wrong(monkeypatch):
    monkeypatch.setattr(Model, "generate", lambda self, ids, **_: ids.repeat(1, 2)[:, :112])
    with pytest.raises(DeviceError, match="differ from transformers'"):
        check_parity(open_runtime(None, 1))
