"""What the release offered is still there, and its seeds give the same text. `record.py` made the records."""

import json
import shutil

import pytest

from optimum_tpu.cli import main
from tests.released import calls, surface
from tests.released.serving import CHECKPOINT, HERE, serving

SURFACE = json.loads((HERE / "surface.json").read_text())
REPLIES = json.loads((HERE / "replies.json").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory, runtime):
    with serving(tmp_path_factory.mktemp("released"), runtime) as server:
        yield server


@pytest.fixture(scope="module")
def model_and_tokenizer(runtime):
    model, tokenizer = calls.load(runtime)
    yield model, tokenizer
    model.close()


def lost(part, facts):
    """Returns the facts of the release that no longer hold."""
    return [fact for fact in SURFACE[part] if fact not in facts]


def test_python_names_keep_their_arguments_and_defaults(model_and_tokenizer):
    model, _ = model_and_tokenizer
    assert lost("python", surface.python_names(model)) == []


def test_commands_keep_their_flags_choices_and_defaults():
    assert lost("flags", surface.flags()) == []


def test_a_jobs_output_keeps_its_fields(model_and_tokenizer):
    assert lost("batch", surface.batch_fields(*model_and_tokenizer)) == []


def test_a_plan_keeps_its_keys(runtime):
    if runtime != "jax":
        pytest.skip("only the JAX runtime plans")
    assert lost("plan", surface.plan_keys()) == []


def test_seeded_generate_is_unchanged(model_and_tokenizer):
    assert {name: calls.generate(*model_and_tokenizer, name) for name in calls.GENERATE} == REPLIES["generate"]


def test_a_job_without_a_seed_is_unchanged(model_and_tokenizer):
    assert calls.run_rows(*model_and_tokenizer) == REPLIES["batch"]


def test_a_job_that_the_release_began_resumes_with_the_same_draws(tmp_path, runtime):
    job = shutil.copytree(HERE / "job", tmp_path / "job")
    output = job / "begun.jsonl"
    begun = output.read_text()
    whole = calls.read_output(job / "whole.jsonl")
    assert 0 < len(begun.splitlines()) < len(whole)

    files = ["--model-id", str(CHECKPOINT), "--input", str(job / "rows.jsonl"), "--output", str(output)]
    settings = "--seed 7 --temperature 0.9 --max-new-tokens 16 --dtype float32 --max-total-tokens 512"
    sizes = f"--runtime {runtime} --num-shard 1 --max-batch-size 4 --max-batch-prefill-tokens 8"
    assert main(["batch", *files, *settings.split(), *sizes.split()]) == 0

    assert output.read_text().startswith(begun)
    resumed = calls.read_output(output)
    assert len(resumed) == len(whole)
    assert [{field: ours[field] for field in theirs} for ours, theirs in zip(resumed, whole)] == whole


def test_the_server_still_reads_its_variables(server):
    assert lost("variables", server.variables_looked_for()) == []


def test_routes_keep_the_fields_of_their_bodies(server):
    assert lost("routes", surface.routes(server)) == []


def test_replies_keep_their_statuses_headers_and_fields(server):
    assert lost("replies", surface.replies(server)) == []


def test_metrics_keep_their_names_types_and_labels(server):
    assert lost("metrics", surface.metrics(server)) == []


def test_the_servers_seeded_replies_are_unchanged(server):
    assert {name: calls.post(server, name) for name in calls.SEEDED_REQUESTS} == REPLIES["server"]
