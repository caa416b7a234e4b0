"""Every causal-LM type runs correctly or is refused. None is wrong."""

import jax.numpy as jnp
import pytest
import transformers

from optimum_tpu.executor import stages
from optimum_tpu.kernels.recurrent.recurrence import RecurrenceMixer
from optimum_tpu.kernels.sparse.indexer import IndexerMixer
from tests.architectures import census
from tests.architectures.families import FAMILIES, HYBRIDS, SPARSE, needs_indexer_seam

pytestmark = pytest.mark.filterwarnings("ignore")
WELL_KNOWN = sorted({model_type for model_type, _ in (FAMILIES | HYBRIDS).values()})
WELL_KNOWN_SPARSE = [pytest.param(model_type, marks=needs_indexer_seam) for model_type, _ in SPARSE.values()]


@pytest.mark.long
@pytest.mark.parametrize("model_type", census.MODEL_TYPES)
def test_a_type_is_verified_or_refused_as_the_page_says(model_type):
    outcome = census.examine(model_type)
    census.keep(model_type, outcome)
    assert outcome.verdict != "wrong", outcome.note
    if f"transformers {transformers.__version__}." in census.PAGE.read_text():
        assert outcome.verdict == census.on_the_page()[model_type], outcome.note


def test_the_page_has_at_least_145_verified_types_and_the_well_known_ones():
    verified = {name for name, verdict in census.on_the_page().items() if verdict == "verified"}
    assert len(verified) >= 145 and verified >= set(WELL_KNOWN)
    assert list(census.on_the_page().values()).count("not constructible") <= 8


@pytest.mark.long
@pytest.mark.optimized
@pytest.mark.parametrize("model_type", WELL_KNOWN + WELL_KNOWN_SPARSE)
def test_a_well_known_type_is_verified_on_four_devices(model_type):
    outcome = census.examine(model_type, devices=4)
    assert outcome.verdict == "verified", outcome.note


@needs_indexer_seam
@pytest.mark.long
def test_qwen4_with_experts_is_verified_without_its_ngram_embeddings():
    outcome = census.examine("qwen4_moe_text", ple_layer_ids=[])
    assert outcome.verdict == "verified", outcome.note


@pytest.mark.long
def test_a_fault_in_the_repeats_of_a_decode_step_is_seen(monkeypatch):
    repeated = stages.repeated

    def from_the_same_place(tokens, batches, limits):
        return repeated(tokens._replace(last_positions=batches[0].positions), batches, limits)

    monkeypatch.setattr(stages, "repeated", from_the_same_place)
    outcome = census.examine("llama")
    assert outcome.verdict == "wrong" and outcome.note.endswith("in decode")


@pytest.mark.long
def test_a_recurrent_state_that_is_not_updated_in_its_own_slot_is_seen(monkeypatch):
    apply = RecurrenceMixer.apply

    def without_decodes_in_place(self, layer, inputs, state, batch):
        only_decodes = batch.decodes == batch.count
        is_lost = only_decodes & (batch.count > 1) & (batch.read_slots == batch.write_slots)
        batch = batch._replace(write_slots=jnp.where(is_lost, len(state[0]), batch.write_slots))
        return apply(self, layer, inputs, state, batch)

    monkeypatch.setattr(RecurrenceMixer, "apply", without_decodes_in_place)
    outcome = census.examine("qwen3_5_text")
    assert outcome.verdict == "wrong" and outcome.note.endswith("in decode")


@pytest.mark.long
@pytest.mark.parametrize("model_type", WELL_KNOWN_SPARSE)
def test_full_attention_in_place_of_sparse_is_seen(monkeypatch, model_type):
    def everything_so_far(self, layer, inputs, state, batch):
        places = jnp.arange(census.LIMITS["max_total_tokens"])
        return jnp.where(places <= batch.positions[:, None], places, -1), state

    monkeypatch.setattr(IndexerMixer, "apply", everything_so_far)
    assert census.examine(model_type).verdict == "wrong"
