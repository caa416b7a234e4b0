"""With speculation, real models give the tokens and logprobs that they give without."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers as hf

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.engine.limits import Pace
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.engine.speculation import planning
from optimum_tpu.engine.speculation.draft_model import DraftModel
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.engine.speculation.lookup import Lookup
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading import load
from optimum_tpu.text.grammar import GrammarCompiler
from optimum_tpu.text.tokenizer import Tokenizer
from tests.engine.running import engine_of, scored_tokens_of, tokens_of
from tests.engine.toy import Oracle
from tests.models import SMALL_LIMITS, VOCABULARY, byte_tokenizer, padded, prompts, reference, save_chat_checkpoint

NO_DRAFTS = Speculation(Lookup(), 0)
SAMPLINGS = [
    {},
    {"repetition_penalty": 0.7},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9},
    {"temperature": 1.0, "frequency_penalty": 0.4, "presence_penalty": -0.6},
    {"temperature": 1.0, "typical_p": 0.5, "repetition_penalty": 1.3},
]


@pytest.fixture(scope="module", autouse=True)
def drafts_cost_nothing():
    """A small model's step is too short to be worth any wait."""
    with (
        mock.patch.multiple(planning, _TURNAROUND_SECONDS=0, _TURNAROUND_SECONDS_PER_SEQUENCE=0),
        mock.patch.object(Pace, "seconds", return_value=0.004),
        mock.patch.object(DraftModel, "seconds", return_value=1e-6),
    ):
        yield


@pytest.fixture(scope="module")
def speculating(accelerate, llama):
    return accelerate(llama, speculate=7)


@pytest.fixture(scope="module")
def assistant(accelerate):
    """It has the first layer of `llama`, and so agrees with it now and then."""
    return accelerate(shortened(reference("llama")))


def shortened(module):
    module.model.layers = module.model.layers[:1]
    module.config.num_hidden_layers = 1
    return module


def random_request(rng, **others):
    """Biases keep the text to a few tokens, so that it repeats itself and meets its EOS."""
    common = rng.sample(range(3, VOCABULARY), 4)
    sampling = Sampling(**rng.choice(SAMPLINGS), logit_bias=dict.fromkeys(common, 6.0), seed=rng.randrange(99))
    prompt = rng.choices(common, k=rng.randint(1, 12))
    ending = {"eos_token_ids": common[: rng.randint(0, 1)], "min_new_tokens": rng.randint(0, 20)}
    return Request(prompt, rng.randint(2, 40), sampling, logprobs=rng.choice([None, 0, 2]), **ending | others)


def oracle(requests, replies, rng):
    """Drafts the plain replies, with one token in five wrong."""
    known = {id(request.prompt): [token.id for token in reply] for request, reply in zip(requests, replies)}

    def follow(sequence, count):
        return known[id(sequence.request.prompt)][len(sequence.tokens) - len(sequence.request.prompt) :][:count]

    return Oracle(follow, lambda _: rng.random() < 0.2)


def assert_same_replies(model, requests, drafter=None):
    """Returns how many drafts were accepted and rejected."""

    def replies(speculation):
        own = [replace(x, speculation=speculation, constraint=x.constraint and x.constraint.copy()) for x in requests]
        return scored_tokens_of(model, own)

    expected = replies(NO_DRAFTS)
    before = engine_of(model).stats()
    ours = replies(Speculation(drafter or oracle(requests, expected, random.Random(requests[0].sampling.seed)), 7))
    after = engine_of(model).stats()
    assert [[token.id for token in reply] for reply in ours] == [[token.id for token in reply] for reply in expected]
    assert logprobs_of(ours) == pytest.approx(logprobs_of(expected), abs=1e-4)
    assert after.used_pages == 0
    accepted = after.accepted_tokens - before.accepted_tokens
    return accepted, after.drafted_tokens - before.drafted_tokens - accepted


def logprobs_of(replies):
    return [x for reply in replies for token in reply for x in (token.logprob, *(value for _, value in token.top))]


def assert_drafts_change_nothing(model, batches, drafter=None, **others):
    rng = random.Random(1)
    batches = ([random_request(rng, **others) for _ in range(rng.choice([1, 1, 2, 3, 6]))] for _ in range(batches))
    accepted, rejected = map(sum, zip(*(assert_same_replies(model, batch, drafter) for batch in batches)))
    assert accepted > 10 and rejected > 10


@pytest.mark.parametrize("source", ["nearly right", "lookup", "a model"])
def test_drafts_change_no_token_and_no_logprob(speculating, assistant, source):
    drafters = {"nearly right": None, "lookup": Lookup(), "a model": DraftModel(engine_of(assistant))}
    programs = engine_of(speculating).executor.programs
    with mock.patch.object(programs, "run", wraps=programs.run) as run:
        assert_drafts_change_nothing(speculating, 25, drafters[source])
    has_repeated = any(call.args[0] == "advance" for call in run.call_args_list)
    assert has_repeated == (source != "a model")


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"tensor_parallel": 4}),
        ("llama", {"quantize": "int8"}),
        ("llama", {"cache_tokens": 64, "max_total_tokens": 64}),  # so that sequences are preempted
        ("gemma3_text", {}),
        ("qwen3_next", {}),
        ("mamba2", {}),
        ("deepseek_v3", {}),
    ],
    ids=str,
)
def test_nor_with_any_kind_of_state_or_weights(accelerate, model_type, options):
    assert_drafts_change_nothing(accelerate(reference(model_type), speculate=7, **options), 10)


@pytest.mark.long
def test_nor_with_an_adapter(accelerate, llama):
    import peft

    model = accelerate(llama, speculate=7, max_loras=1)
    model.load_adapter(peft.get_peft_model(reference("llama"), peft.LoraConfig(init_lora_weights=False)), "tuned")
    assert_drafts_change_nothing(model, 10, adapter="tuned")


@pytest.mark.parametrize("drafter", [None, Lookup()], ids=["nearly right", "lookup"])
def test_nor_under_a_grammar_whose_end_falls_among_the_drafts(speculating, drafter):
    grammar = GrammarCompiler(Tokenizer(byte_tokenizer()), VOCABULARY, {2}).for_text("(a[b-e]|[b-e]{2}f){4,9}")
    ending = {"eos_token_ids": {2}, "min_new_tokens": 0}
    assert_drafts_change_nothing(speculating, 20, drafter, constraint=grammar, **ending)


def test_a_draft_model_draws_with_the_same_noise(speculating, model):
    request = Request([5, 6], 40, Sampling(temperature=1.0, seed=3))
    accepted, rejected = assert_same_replies(speculating, [request], DraftModel(engine_of(model)))
    assert accepted > 20 and rejected == 0


def test_a_draft_model_that_fails_costs_only_its_drafts(speculating, accelerate, llama, caplog):
    (closed := accelerate(llama)).close()
    assert assert_same_replies(speculating, [Request([5, 6], 20)], DraftModel(engine_of(closed))) == (0, 0)
    assert caplog.text.count("The draft model failed") == 1


@pytest.mark.parametrize("do_sample", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("method", ["prompt_lookup_num_tokens", "assistant_model"])
def test_transformers_arguments_speculate_in_the_engine(model, speculating, assistant, method, do_sample, monkeypatch):
    if do_sample:
        model = speculating
        monkeypatch.setattr(engine_of(model), "speculation", None)

    def generate(**keywords):
        hf.set_seed(0)
        biases = [[[token], 8.0] for token in (5, 6, 7)]
        inputs = padded(prompts(3, 7))
        return model.generate(**inputs, max_new_tokens=40, sequence_bias=biases, do_sample=do_sample, **keywords)

    before = engine_of(model).stats().accepted_tokens
    assert torch.equal(generate(**{method: 3 if "lookup" in method else assistant}), generate())
    assert engine_of(model).stats().accepted_tokens > before


@pytest.mark.long
def test_a_model_loads_with_its_draft_model_and_closes_it(tmp_path, runtime, llama, model):
    llama.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, draft_model=tmp_path, runtime=runtime, **SMALL_LIMITS)
    requests = [Request([5, 6], 30)]
    assert tokens_of(loaded, requests) == tokens_of(model, requests)
    assert engine_of(loaded).stats().accepted_tokens > 15
    loaded.close()
    with pytest.raises(RuntimeError, match="closed"):
        loaded._loaded.draft.engine.complete(requests)


@pytest.mark.parametrize("difference", ["two tokens swapped", "another size and no tokenizer"])
def test_another_vocabulary_is_refused_before_any_weight_is_read(tmp_path, chat_checkpoint, monkeypatch, difference):
    if "swapped" in difference:
        file = save_chat_checkpoint(tmp_path) / "tokenizer.json"
        content = json.loads(file.read_text())
        vocabulary = content["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        file.write_text(json.dumps(content))
    else:
        reference("llama", vocab_size=100).save_pretrained(tmp_path)
    monkeypatch.delattr(load, TensorFiles.__name__)
    with pytest.raises(InvalidInputError, match="has another vocabulary"):
        AutoModelForCausalLM.from_pretrained(chat_checkpoint, draft_model=tmp_path)
