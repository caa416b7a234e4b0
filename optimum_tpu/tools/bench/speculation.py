"""What speculation gains and costs: with drafts whose chance is set, and with a checkpoint's own on real text."""

import random
import time
from collections import abc
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.text.chat.conversation import Conversation
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.subject import Subject

_DRAFTS = 4
_REPEATS = 3
_FORCED = 7  # the token of which a reply to set drafts consists
_CODE = """\
def read_totals(path):
    totals = {}
    with open(path) as file:
        for line in file:
            name, amount = line.strip().split(",")
            totals[name] = totals.get(name, 0) + float(amount)
    return totals


def print_totals(totals):
    width = max(len(name) for name in totals)
    for name, amount in sorted(totals.items()):
        print(name.ljust(width), round(amount, 2))
    print("sum".ljust(width), round(sum(totals.values()), 2))
"""
_PROMPTS = {
    "editing code": f"Rename `amount` to `price` in this code. Reply with the whole code.\n\n```python\n{_CODE}```",
    "writing prose": "Explain to a child why the sky is blue, and why sunsets are red.",
}
_REPLY = GenerationParameters(max_new_tokens=160, use_checkpoint_defaults=False)


@dataclass(eq=False)
class _SetDrafts:
    """A drafter that takes no time. Each of its drafts is the forced token with a set chance."""

    chance: float
    rng: random.Random = field(default_factory=partial(random.Random, 0))

    def can_draft(self, sequence: Sequence) -> bool:
        return True

    def seconds(self, sequences: abc.Collection[Sequence], depth: int) -> float:
        return 0.0

    def propose(self, counts: abc.Mapping[Sequence, int]) -> list[list[int]]:
        weights = (self.chance, 1 - self.chance)
        return [self.rng.choices((_FORCED, _FORCED + 1), weights, k=count) for count in counts.values()]


@dataclass(frozen=True)
class _Run:
    tokens: int
    drafted: int
    accepted: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def with_set_drafts(subject: Subject) -> Iterator[Result]:
    """Random weights accept nothing by themselves. So a bias forces the reply, and the drafts are made to match it."""
    with closing(subject.load(speculate=_DRAFTS, draft_model=None)) as loaded:
        on_cpu = loaded.runtime.platform == "cpu"
        if not on_cpu:
            loaded.warm_up()
        rng = random.Random(0)

        def compared(sequences: int, context: int, new_tokens: int, chance: float) -> tuple[_Run, _Run]:
            prompts = [rng.choices(range(loaded.limits.vocab_size), k=context + 1) for _ in range(sequences)]
            requests = [Request(prompt, new_tokens, Sampling(logit_bias={_FORCED: 1e4})) for prompt in prompts]
            return _with_and_without(loaded.engine, requests, Speculation(_SetDrafts(chance), _DRAFTS))

        one = partial(compared, 1, 128, 64 if on_cpu else 256)
        ours, plain = one(1.0)
        step_seconds = ours.seconds / (ours.tokens - ours.accepted)
        yield Result(f"a step with {_DRAFTS} drafts", 1e3 * step_seconds, "ms", {"plain": 1e3 / plain.rate})
        for chance in (0.7, 0.0):
            yield _result(f"one sequence, drafts right with a chance of {chance}", *one(chance))
        sequences, context = (16, 256) if on_cpu else (64, 1024)
        for chance in (0.7, 0.0):
            runs = compared(sequences, context, 32 if on_cpu else 128, chance)
            yield _result(f"{sequences} sequences, drafts right with a chance of {chance}", *runs)


def on_real_text(subject: Subject) -> Iterator[Result]:
    """Measures greedy replies with the drafts that the options ask for, which by default are looked up."""
    if subject.is_shape:
        raise UnsupportedError("the workload `drafts` needs a model that can chat: use --model-id")
    loaded = subject.load(speculate=subject.options.max_drafts or _DRAFTS)
    with TextModel(loaded, subject.tokenizer()) as model:
        speculation = model.engine.speculation
        assert speculation
        for name, prompt in _PROMPTS.items():
            request = model.request(Conversation.from_user(prompt), _REPLY)
            yield _result(name, *_with_and_without(model.engine, [request], speculation))


def _with_and_without(engine: Engine, requests: list[Request], speculation: Speculation) -> tuple[_Run, _Run]:
    """Returns the best run of each. The first round compiles, and leaves the prompts in the prefix cache."""
    engine.speculation = None
    speculating = [replace(request, speculation=speculation) for request in requests]
    _, *rounds = [(_run(engine, speculating), _run(engine, requests)) for _ in range(1 + _REPEATS)]
    ours, plain = (max(runs, key=lambda run: run.rate) for runs in zip(*rounds))
    return ours, plain


def _run(engine: Engine, requests: list[Request]) -> _Run:
    before = engine.stats()
    started = time.perf_counter()
    tokens = sum(map(len, engine.complete(requests)))
    seconds = time.perf_counter() - started
    after = engine.stats()
    drafted = after.drafted_tokens - before.drafted_tokens
    return _Run(tokens, drafted, after.accepted_tokens - before.accepted_tokens, seconds)


def _result(name: str, ours: _Run, plain: _Run) -> Result:
    details = {
        "share of drafts accepted": ours.accepted / max(1, ours.drafted),
        "share of tokens from drafts": ours.accepted / ours.tokens,
    }
    return Result(name, ours.rate, "tokens/s", {"plain": plain.rate}, details=details)
