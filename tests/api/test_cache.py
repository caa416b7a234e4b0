"""The uses of a cache object that transformers' documentation shows give transformers' results."""

import copy

import pytest
import torch
import transformers as hf

from optimum_tpu import UnsupportedError
from tests.models import padded, prompts

EMPTY_CACHES = {
    "DynamicCache()": lambda config: hf.DynamicCache(),
    "DynamicCache(config)": lambda config: hf.DynamicCache(config=config),
    "StaticCache": lambda config: hf.StaticCache(config=config, max_cache_len=32),
}


def one_call(model, cache):
    return model.generate(**padded(prompts(4, 7)), past_key_values=cache, max_new_tokens=4), cache.get_seq_length()


def beams(model, cache):
    return (model.generate(**padded(prompts(4, 7)), past_key_values=cache, max_new_tokens=4, num_beams=2),)


def a_chat_of_two_turns(model, cache):
    first = model.generate(**padded(prompts(7)), past_key_values=cache, max_new_tokens=3)
    inputs = padded([[*first[0].tolist(), 50, 51]])
    return model.generate(**inputs, past_key_values=cache, max_new_tokens=3), cache.get_seq_length()


def a_loop_that_passes_the_same_object(model, cache):
    ids = torch.tensor(prompts(7))
    for _ in range(3):
        logits = model(ids, past_key_values=cache, use_cache=True).logits
        ids = logits[:, -1:].argmax(2)
    return logits, cache.get_seq_length()


def copies_of_a_prefilled_prompt(model, cache):
    (prompt,) = prompts(7)
    model(torch.tensor([prompt]), past_key_values=cache)
    return [
        model.generate(**padded([[*prompt, token]]), past_key_values=copy.deepcopy(cache), max_new_tokens=3)
        for token in (50, 51)
    ]


@pytest.mark.parametrize("kind", EMPTY_CACHES)
@pytest.mark.parametrize(
    "use", [one_call, beams, a_chat_of_two_turns, a_loop_that_passes_the_same_object, copies_of_a_prefilled_prompt]
)
def test_an_empty_cache_of_transformers_works(model, llama, use, kind):
    ours, theirs = (use(candidate, EMPTY_CACHES[kind](candidate.config)) for candidate in (model, llama))
    assert len(ours) == len(theirs)
    for our_value, their_value in zip(ours, theirs):
        torch.testing.assert_close(torch.as_tensor(our_value), torch.as_tensor(their_value))


def test_a_cache_that_was_reset_starts_again(model, llama):
    cache = hf.StaticCache(config=model.config, max_cache_len=32)
    model.generate(**padded(prompts(7)), past_key_values=cache, max_new_tokens=3)
    cache.reset()
    inputs = padded(prompts(5, 5, seed=1)) | {"max_new_tokens": 3}
    assert torch.equal(model.generate(**inputs, past_key_values=cache), llama.generate(**inputs))


@pytest.mark.parametrize("kind", EMPTY_CACHES)
def test_a_cache_that_another_model_filled_is_refused_and_left_as_it_was(model, llama, kind):
    cache = EMPTY_CACHES[kind](llama.config)
    ids = torch.tensor(prompts(7))
    llama(ids[:, :5], past_key_values=cache)
    with pytest.raises(UnsupportedError, match=f"{type(cache).__name__}.*empty"):
        model.generate(ids, past_key_values=cache, max_new_tokens=2)
    with pytest.raises(UnsupportedError, match=f"{type(cache).__name__}.*empty"):
        model(ids[:, 5:], past_key_values=cache)
    assert cache.get_seq_length() == 5


def test_a_cache_with_rules_of_its_own_is_refused(model):
    class ForgetfulCache(hf.DynamicCache):
        pass

    with pytest.raises(UnsupportedError, match="ForgetfulCache"):
        model.generate(**padded(prompts(7)), past_key_values=ForgetfulCache())
