"""The device's sampler keeps the tokens that transformers keeps, and draws them as often."""

from collections import Counter
from functools import partial
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers as hf

from optimum_tpu.engine.limits import MAX_REPEATS
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.executor import sampling as filters
from optimum_tpu.executor.drawing import HISTORY_ENTRIES
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.runtimes import open_runtime
from tests.engine.running import scored_tokens_of, solo_tokens, tokens_of
from tests.models import VOCABULARY, assert_drawn_from, padded, prompts, reference
from tests.runtimes.running import computed

(PROMPT,) = prompts(6)


@pytest.fixture(scope="module", params=[1, 4], ids=["whole", "sharded"])
def sampler(request, model, accelerate, llama):
    return model if request.param == 1 else accelerate(llama, tensor_parallel=request.param)


class Only:
    def __init__(self, tokens):
        allowed = np.isin(np.arange(-(-VOCABULARY // 32) * 32), tokens)
        self.words, self.advanced = np.packbits(allowed, bitorder="little").view(np.int32), []

    def allowed(self):
        return self.words

    def advance(self, token):
        self.advanced.append(token)


def test_flat_logits_give_uniform_draws_that_differ_by_step_request_and_choice(accelerate):
    module = reference("llama", max_position_embeddings=512)
    module.lm_head.weight.zero_()
    unseeded = [Sampling(temperature=1.0) for _ in range(2)]
    choices = [Sampling(temperature=1.0, seed=0, choice=choice) for choice in range(4)]
    model = accelerate(module)
    rows = tokens_of(model, [Request([5], 500, sampling) for sampling in choices])
    assert_drawn_from([token for row in rows for token in row], torch.full([VOCABULARY], 1 / VOCABULARY))
    rows += tokens_of(model, [Request([5], 500, sampling) for sampling in unseeded])
    for i, row in enumerate(rows):
        assert all(np.equal(row, other).mean() < 0.05 for other in [*rows[:i], np.roll(row, 1)])


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_draws_the_same_alone_among_other_traffic_and_on_any_number_of_devices(model, sampler, seed):
    request = Request(PROMPT, 12, Sampling(temperature=1.0, top_p=0.95, seed=seed))
    others = [
        Request(x, 9, Sampling(temperature=2.0, top_k=3, presence_penalty=1.0)) for x in prompts(2, 13, 4, seed=1)
    ]
    assert tokens_of(sampler, [*others[:2], request, others[2]])[2] == tokens_of(model, [request])[0]


def test_extreme_settings_share_a_batch(sampler):
    settings = [{}, {"temperature": 1e-8}, *({"temperature": 1.0, "top_k": k} for k in (0, 10**6, 10**400))]
    requests = [Request(PROMPT, 10, Sampling(seed=1, **x)) for x in settings]
    greedy, cold, warm, wide, widest = together = tokens_of(sampler, requests)
    assert greedy == cold != warm == wide == widest
    assert together == solo_tokens(sampler, requests)


@pytest.mark.parametrize(
    ("setting", "warper"), [({"top_k": 4}, hf.TopKLogitsWarper(4)), ({"top_p": 0.2}, hf.TopPLogitsWarper(0.2))]
)
@pytest.mark.parametrize("masking", ["minimum length", "constraint"])
def test_a_masked_token_leaves_the_set_that_transformers_keeps(sampler, llama, setting, warper, masking):
    scores = llama(torch.tensor([PROMPT])).logits[:, -1]
    best = int(scores.argmax())
    scores[0, best] = -torch.inf
    if masking == "constraint":
        mask = {"constraint": Only([token for token in range(VOCABULARY) if token != best])}
    else:
        mask = {"eos_token_ids": {best}, "min_new_tokens": 1}
    requests = [Request(PROMPT, 1, Sampling(temperature=1.0, seed=i, **setting), **mask) for i in range(200)]
    assert_drawn_from([row[0] for row in tokens_of(sampler, requests)], warper(None, scores)[0].softmax(0))


@pytest.mark.parametrize("bits", [1, 2])
@pytest.mark.parametrize(
    ("name", "warper"),
    [("top_k", hf.TopKLogitsWarper), ("top_p", hf.TopPLogitsWarper), ("typical", hf.TypicalLogitsWarper)],
)
def test_a_search_of_either_width_keeps_exactly_the_tokens_that_transformers_keeps(runtime, name, warper, bits):
    random = np.random.default_rng(0)
    scores = random.normal(size=(64, 2048)) * np.geomspace(0.05, 10, 64)[:, None]  # from nearly flat to steep
    scores[random.random(scores.shape) < 0.1] = -np.inf
    scores = (scores - scores.max(1, keepdims=True)).astype(np.float32)
    limits = random.integers(1, 1500, (64, 1)) if name == "top_k" else random.uniform(0.01, 0.99, (64, 1))
    arguments = [scores, limits.astype(np.float32), *[np.zeros((64, 1), np.float32)] * (name == "top_p")]
    blanks = [b.placeholder("", x.shape, torch.float32) for x in arguments]
    graph = trace(partial(getattr(filters, name), bits=bits), blanks)
    (kept,) = computed(open_runtime(runtime, 1), graph, *arguments)
    for row, limit, ours in zip(torch.tensor(scores).double(), limits, kept):
        assert np.array_equal(ours, warper(limit.item())(None, row[None])[0])


@pytest.mark.parametrize("levels", [None, 3, 1000], ids=["distinct", "nearly all tie", "some tie"])
def test_the_shortlist_keeps_what_the_two_searches_keep(runtime, levels):
    random = np.random.default_rng(0)
    scores = random.normal(size=(64, 128 * 80))
    if levels:
        scores = (scores * levels / 8).round() * 8 / levels
    scores *= np.geomspace(0.05, 10, 64)[:, None]
    scores[random.random(scores.shape) < np.linspace(0, 0.999, 64)[:, None]] = -np.inf
    scores -= scores.max(1, keepdims=True)
    k = np.arange(64)[::-1, None] + (np.arange(64) % 2 == 0)[:, None]  # from 64 down to 0
    p = np.where((k == 0) | (k % 5 == 0), 1, random.uniform(0, 1, (64, 1)))
    arguments = [x.astype(np.float32) for x in (scores, k, p, random.choice([0, 0.1], (64, 1)))]

    def both(scores, k, p, min_p):
        searched = filters.top_p(filters.top_k(scores, k, bits=1), p, min_p, bits=1)
        return filters.shortlist(scores, k, p, min_p), searched

    graph = trace(both, [b.placeholder("", x.shape, torch.float32) for x in arguments])
    assert np.array_equal(*computed(open_runtime(runtime, 1), graph, *arguments))


def test_a_seed_draws_the_same_whichever_sampler_its_neighbours_call_for(sampler):
    filters = [{}, {"min_p": 0.2}, {"top_k": 9}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.7}, {"top_k": 65}]
    requests = [Request(PROMPT, 12, Sampling(temperature=1.5, seed=3, **x)) for x in filters]
    alone = solo_tokens(sampler, requests)
    for first, second in combinations(range(len(requests)), 2):
        assert tokens_of(sampler, [requests[first], requests[second]]) == [alone[first], alone[second]]


@pytest.mark.parametrize("least", [1, 4, MAX_REPEATS + 1, MAX_REPEATS + 4])
def test_eos_is_allowed_from_the_very_step_at_which_the_reply_is_long_enough(sampler, least):
    eager = Sampling(logit_bias={7: 100.0})
    (tokens,) = tokens_of(sampler, [Request(PROMPT, 20, eager, eos_token_ids={7}, min_new_tokens=least)])
    assert tokens.index(7) == least == len(tokens) - 1


def test_a_constraint_sees_every_token_and_spares_its_neighbours(sampler):
    constraint, free = Only([9, 40, 200]), Request(PROMPT, 6)
    held, other = tokens_of(sampler, [Request(PROMPT, 6, constraint=constraint), free])
    assert set(held) <= {9, 40, 200} and constraint.advanced == held[:-1]
    assert [other] == tokens_of(sampler, [free])


def test_penalties_and_bias_follow_openais_formula_and_logprobs_stay_the_models_own(sampler, llama, rounding):
    sampling = Sampling(frequency_penalty=0.7, presence_penalty=-1.5, logit_bias={17: 2.5, 150: 2.0})
    (scored,), tokens = scored_tokens_of(sampler, [Request(PROMPT, 16, sampling, logprobs=2)]), []
    for drawn in scored:
        logits = llama(torch.tensor([PROMPT + tokens])).logits[0, -1]
        scores = logits.clone()
        for token, change in [*sampling.logit_bias.items(), *((x, 1.5 - 0.7 * n) for x, n in Counter(tokens).items())]:
            scores[token] += change
        tokens.append(int(scores.argmax()))
        assert drawn.id == tokens[-1]
        assert drawn.logprob == pytest.approx(float(logits.log_softmax(0)[tokens[-1]]), abs=10 * rounding)
        assert [token for token, _ in drawn.top] == logits.topk(2).indices.tolist()
    assert max(Counter(tokens).values()) > 1


def test_a_history_of_several_uploads_penalises_all_its_tokens_and_none_of_its_last_owner(accelerate):
    module = reference("llama", layers=1, vocab_size=2000, max_position_embeddings=2048)
    model = accelerate(module, tensor_parallel=2, max_step_tokens=512, max_batch_size=1)
    biased = Request([5], 2, Sampling(logit_bias={7: 100.0}))
    for seed in range(2):
        prompt = np.random.default_rng(seed).permutation(2000)[: 2 * HISTORY_ENTRIES + 9].tolist()
        expected = module.generate(**padded([prompt]), max_new_tokens=12, repetition_penalty=0.2, eos_token_id=None)
        _, tokens = solo_tokens(model, [biased, Request(prompt, 12, Sampling(repetition_penalty=0.2))])
        assert prompt + tokens == expected[0].tolist()
        (tokens,) = tokens_of(model, [Request(prompt, 100, Sampling(1.0, repetition_penalty=1e-6, seed=seed))])
        assert set(tokens) <= set(prompt)


def test_a_padding_id_is_never_drawn(sampler):
    (tokens,) = tokens_of(sampler, [Request([5], 250, Sampling(temperature=1e6, seed=0))])
    assert max(tokens) < VOCABULARY < len(set(tokens)) * 2


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"top_k": 1.5},
        {"top_p": float("nan")},
        {"repetition_penalty": 0},
        {"logit_bias": {1: -(10**400)}},
        {"logit_bias": {1.5: 1.0}},
    ],
)
def test_a_bad_setting_is_refused_by_name(bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        Sampling(**bad)
