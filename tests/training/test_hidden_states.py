"""Hidden states and given embeddings equal transformers'."""

import numpy as np
import pytest
import torch

from optimum_tpu.engine.hidden import HiddenStates
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from tests.architectures.families import needs_indexer_seam
from tests.models import padded, prompts, reference

ROWS = prompts(3, 21, 9)
GREEDY = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


def embedded(module, rows=ROWS):
    """Embeddings that are no token's."""
    batch = padded(rows)
    embeddings = module.get_input_embeddings()(batch.pop("input_ids"))
    return batch | {"inputs_embeds": embeddings + embeddings.roll(1, -1)}


def assert_equal_forward_passes(model, module):
    for batch in (padded(ROWS, side="right"), embedded(module)):
        ours = model(**batch, output_hidden_states=True)
        for row, is_real in enumerate(batch["attention_mask"].bool()):
            alone = {name: x[row, is_real][None] for name, x in batch.items()}
            theirs = module(**alone, output_hidden_states=True)
            assert_close(ours.logits[row, is_real], theirs.logits[0])
            assert_close([x[row, is_real] for x in ours.hidden_states], [x[0] for x in theirs.hidden_states])
            assert not any(x[row, ~is_real].any() for x in ours.hidden_states)


@pytest.mark.parametrize("devices", [1, 4], ids=["on_1_device", "on_4_devices"])
def test_the_forward_pass(model, accelerate, llama, devices):
    model = model if devices == 1 else accelerate(llama, tensor_parallel=devices)
    model(**padded(ROWS))  # the prefix cache has no hidden states
    assert_equal_forward_passes(model, llama)


@pytest.mark.long
@pytest.mark.parametrize(
    "model_type", ["gpt2", "gemma3_text", "falcon_h1", pytest.param("qwen4_text", marks=needs_indexer_seam), "zamba2"]
)
def test_other_kinds_of_model(accelerate, model_type):
    """With learned positions, scaled embeddings, recurrent layers, several streams, and layers that share weights."""
    module = reference(model_type)
    assert_equal_forward_passes(accelerate(module, tensor_parallel=2, max_step_tokens=2), module)


@pytest.mark.parametrize("inputs", ["ids", "embeddings"])
def test_generation_gives_the_states_of_every_step(model, llama, inputs):
    batch = padded(ROWS[1:2]) if inputs == "ids" else embedded(llama, ROWS[1:2])
    arguments = {**batch, **GREEDY, "output_hidden_states": True, "return_dict_in_generate": True}
    ours, theirs = model.generate(**arguments), llama.generate(**arguments)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.hidden_states, theirs.hidden_states)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"input_ids": padded(ROWS)["input_ids"]},
        {"num_beams": 2},
        {"repetition_penalty": 3.0},
        {"min_new_tokens": 3},
    ],
    ids=lambda x: str(list(x)),
)
def test_generation_from_embeddings(model, llama, arguments):
    arguments = embedded(llama) | GREEDY | arguments
    if "min_new_tokens" in arguments:
        arguments["eos_token_id"] = int(llama.generate(**embedded(llama), **GREEDY)[0, 1])
    assert torch.equal(model.generate(**arguments), llama.generate(**arguments))


def test_the_prefix_cache_tells_embeddings_apart(model, llama):
    embeddings = embedded(llama, prompts(40))["inputs_embeds"]
    hits = model._loaded.engine.stats().prefix_hit_tokens
    for given in (embeddings, embeddings.flip(1), embeddings):
        assert_close(model(inputs_embeds=given, logits_to_keep=1).logits, llama(inputs_embeds=given).logits[:, -1:])
    assert model._loaded.engine.stats().prefix_hit_tokens - hits == 32
    zeros = torch.zeros(1, 40, dtype=torch.long)  # the ids that stand in for embeddings
    assert_close(model(zeros, logits_to_keep=1).logits, llama(zeros).logits[:, -1:])


def test_a_hand_written_loop_mixes_ids_and_embeddings(model, llama):
    steps = [
        {"input_ids": torch.tensor([ROWS[2]])},
        {"inputs_embeds": torch.randn(1, 2, 64)},
        {"input_ids": torch.tensor([[5]])},
    ]
    ours = theirs = None
    for step in steps:
        ours = model(**step, past_key_values=ours and ours.past_key_values, output_hidden_states=True)
        theirs = llama(**step, past_key_values=theirs and theirs.past_key_values, output_hidden_states=True)
        assert_close((ours.logits, ours.hidden_states), (theirs.logits, theirs.hidden_states))


@pytest.mark.long
def test_every_kind_of_request_shares_a_step_and_survives_preemption(accelerate, llama):
    model = accelerate(llama, cache_tokens=48, max_total_tokens=48)
    rows = prompts(15, 14, 30, 13, 12)
    given = {position: np.full(64, position / 9, np.float32) for position in (2, 11)}
    wanted = [None, HiddenStates(range(14), True), HiddenStates(range(4, 29), pooling="weighted_mean"), None]
    requests = [Request(row, 12, hidden_states=x) for row, x in zip(rows, wanted)]
    requests.append(Request(rows[4], 12, embeddings=given, hidden_states=HiddenStates(range(12), pooling="max")))

    def results(requests):
        found = [([], []) for _ in requests]
        for update in model._loaded.engine.stream(requests):
            found[update.index][0].extend(update.tokens)
            found[update.index][1].extend([] if update.hidden_states is None else [update.hidden_states])
        return found

    together = results(requests)
    assert model._loaded.engine.stats().preemptions
    assert [len(states) for _, states in together] == [0, 1, 1, 0, 1]
    assert_close(together, [results([request])[0] for request in requests])


@pytest.mark.parametrize(("model_type", "options"), [("gemma3_text", {"tensor_parallel": 4}), ("llama", {})])
def test_the_input_embedding_is_the_one_on_the_devices(accelerate, model_type, options):
    model = accelerate(reference(model_type, layers=1), **options)
    module = reference(model_type, layers=1, seed=1)
    model.update_weights(module)
    ours, theirs = model.get_input_embeddings(), module.get_input_embeddings()
    assert torch.equal(ours.weight, theirs.weight)
    assert torch.equal(ours(torch.tensor(ROWS[0])), theirs(torch.tensor(ROWS[0])))


def test_layers_of_different_widths(accelerate):
    module = reference("opt", layers=1, word_embed_proj_dim=32)
    ids = torch.tensor(ROWS[:1])
    ours, theirs = (model(ids, output_hidden_states=True).hidden_states for model in (accelerate(module), module))
    assert [x.shape[-1] for x in ours] == [64, 32]
    assert_close(ours, theirs)


def test_bad_embeddings_are_refused(model):
    with pytest.raises(InvalidInputError, match="must be 64 wide"):
        model(inputs_embeds=torch.zeros(1, 3, 63))
    with pytest.raises(InvalidInputError, match="float tensor"):
        model(inputs_embeds=torch.zeros(3, 64))
    with pytest.raises(InvalidInputError, match="not both"):
        model(torch.tensor([[1]]), inputs_embeds=torch.zeros(1, 1, 64))


@pytest.mark.long
def test_a_model_whose_layers_read_the_ids_refuses_embeddings_and_goes_on(accelerate):
    module = reference("gemma4_text")
    model = accelerate(module)
    with pytest.raises(UnsupportedError, match="cannot run with `inputs_embeds`"):
        model(inputs_embeds=torch.zeros(1, 3, 64))
    ids = torch.tensor(ROWS[:1])
    assert_close(
        model(ids, output_hidden_states=True).hidden_states, module(ids, output_hidden_states=True).hidden_states
    )
