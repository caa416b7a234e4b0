"""Runs requests on a model's engine."""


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
