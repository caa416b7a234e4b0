"""Runs requests on a model's engine."""

import torch

from optimum_tpu.engine.request import MAX_TOP_LOGPROBS, Request
from tests.models import prompts


def engine_of(model):
    return model._loaded.engine


def updates_of(model, requests):
    updates = [[] for _ in requests]
    for update in engine_of(model).stream(requests):
        updates[update.index].append(update)
    return updates


def tokens_of(model, requests):
    return engine_of(model).complete(requests)


def scored_tokens_of(model, requests):
    """Returns each request's tokens with their logprobs."""
    return [
        [token for update in updates for token in update.scored_tokens()] for updates in updates_of(model, requests)
    ]


def solo_tokens(model, requests):
    return [tokens_of(model, [request])[0] for request in requests]


def decode_error(model, module, lengths=(3, 9, 21), steps=8):
    """The largest error in the likeliest tokens' logprobs, relative to the reference's logits, as the engine decodes.

    The forward pass cannot show this: each of its calls is a new request, which goes on from the prefix cache.
    """
    rows = prompts(*lengths, seed=1)
    replies = scored_tokens_of(model, [Request(row, steps, logprobs=MAX_TOP_LOGPROBS) for row in rows])
    errors = []
    for row, reply in zip(rows, replies):
        logits = module(torch.tensor([row + [token.id for token in reply]]), use_cache=False).logits[0]
        expected = logits[len(row) - 1 : -1].log_softmax(1)
        ids, ours = torch.tensor([[(token.id, token.logprob), *token.top] for token in reply]).unbind(2)
        errors.append((ours - expected.gather(1, ids.long())).abs().max() / logits.abs().max())
        errors.append((ours[:, 0] - expected.amax(1)).abs().max() / logits.abs().max())  # the best token was drawn
    return float(torch.stack(errors).max())
