"""Greedy search and sampling on the engine, seen from outside as transformers' loop."""

from collections import deque
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from optimum_tpu.api import processors
from optimum_tpu.api.ngrams import NoRepeatedNGrams
from optimum_tpu.api.prompts import Prompts
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request, Update
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.engine.waiting import next_item

_CRITERIA_OF_THE_ENGINE = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
_PROCESSORS_THAT_READ_IDS = (hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor)


@dataclass(frozen=True)
class Generation:
    """One call of `generate()`, in the engine's terms."""

    ids: Tensor  # [batch, length], with which the result starts
    prompts: Prompts
    requests: list[Request]  # one for each row
    max_new_tokens: int
    eos_token_ids: set[int]
    pad_token_id: int | None  # fills rows that have ended. Without it they go on until all have, as in transformers
    host_criteria: Any  # the stopping criteria that the engine does not know

    def speculating(self, speculation: Speculation) -> "Generation":
        return replace(self, requests=[replace(request, speculation=speculation) for request in self.requests])


def prepare(
    ids: Tensor, prompts: Prompts, logits_processor: Any, stopping_criteria: Any, config: Any, vocab_size: int
) -> Generation | None:
    """Returns the call as requests, or None if it needs transformers' loop.

    `ids` `[batch, length]` are those that the result starts with. A prompt of embeddings may have none.
    """
    mask = prompts.mask
    if prompts.embeddings:
        if any(isinstance(processor, _PROCESSORS_THAT_READ_IDS) for processor in logits_processor):
            return None
        mask = torch.ones_like(ids, dtype=torch.bool)
    eos_token_ids = set()
    for criterion in stopping_criteria:
        if type(criterion) is hf.EosTokenCriteria:
            eos_token_ids.update(criterion.eos_token_id.flatten().tolist())
    settings = processors.translate(logits_processor, bool(config.do_sample), eos_token_ids, mask, vocab_size)
    if settings is None:
        return None

    max_new_tokens = max(1, stopping_criteria.max_length - ids.shape[1])
    ngram_size = settings.no_repeat_ngram_size
    requests = [
        prompts.request(
            row,
            max_new_tokens=max_new_tokens,
            sampling=replace(settings.sampling, choice=row),
            eos_token_ids=eos_token_ids,
            min_new_tokens=settings.min_new_tokens,
            constraint=NoRepeatedNGrams(ngram_size, padded_prompt.tolist(), vocab_size) if ngram_size else None,
        )
        for row, padded_prompt in enumerate(ids.numpy())
    ]
    pads_ended_rows = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    host_criteria = [criterion for criterion in stopping_criteria if type(criterion) not in _CRITERIA_OF_THE_ENGINE]
    return Generation(
        ids=ids,
        prompts=prompts,
        requests=requests,
        max_new_tokens=max_new_tokens,
        eos_token_ids=eos_token_ids,
        pad_token_id=int(config._pad_token_tensor) if pads_ended_rows else None,
        host_criteria=hf.StoppingCriteriaList(host_criteria),
    )


class _TokenQueues:
    """Carries each row's tokens from the engine's thread to the caller's."""

    def __init__(self, rows: int) -> None:
        self._tokens = [deque[int]() for _ in range(rows)]
        self._wake_ups: SimpleQueue[Update] = SimpleQueue()

    def put(self, update: Update) -> None:
        self._tokens[update.index].extend(update.tokens)
        self._wake_ups.put(update)

    def take(self, row: int) -> int:
        """Waits for the row's next token. Raises the error of any request that has failed meanwhile."""
        tokens = self._tokens[row]
        while not tokens:
            if error := next_item(self._wake_ups).error:
                raise error
        return tokens.popleft()


def run(engine: Engine, generation: Generation, streamer: Any) -> Tensor:
    """Returns the prompts followed by their new tokens, as `[batch, length]`."""
    if generation.host_criteria or streamer is not None:
        return _run_by_column(engine, generation, streamer)
    replies = engine.complete(generation.requests)
    new_tokens = np.full((len(replies), max(map(len, replies))), generation.pad_token_id or 0)
    for row, reply in zip(new_tokens, replies):
        row[: len(reply)] = reply
    prompts = generation.ids.numpy()
    return torch.from_numpy(np.concatenate([prompts, new_tokens], axis=1, dtype=prompts.dtype))


def _run_by_column(engine: Engine, generation: Generation, streamer: Any) -> Tensor:
    """Lets the engine run ahead, while the streamer and the host's criteria see one column at a time."""
    rows, length = generation.ids.shape
    pad_token_id = generation.pad_token_id
    criteria = generation.host_criteria
    sequences = torch.nn.functional.pad(generation.ids, (0, generation.max_new_tokens))
    columns = sequences.numpy().T  # the same memory, which NumPy writes faster
    queues = _TokenQueues(rows)
    ended_rows: set[int] = set()

    handles = engine.submit(generation.requests, queues.put)
    try:
        while len(ended_rows) < rows and length < len(columns):
            padded_rows = ended_rows if pad_token_id is not None else set()
            column = [pad_token_id if row in padded_rows else queues.take(row) for row in range(rows)]
            columns[length] = column
            length += 1
            ended_rows.update(row for row, token in enumerate(column) if token in generation.eos_token_ids)
            if streamer is not None:
                streamer.put(sequences[:, length - 1].clone())
            if criteria:
                is_done = criteria(sequences[:, :length], None)
                ended_rows.update(is_done.nonzero()[:, 0].tolist())
                if pad_token_id is not None:
                    engine.cancel(handles[row] for row in ended_rows)
    finally:
        engine.cancel(handles)
    if streamer is not None:
        streamer.end()
    return sequences[:, :length].contiguous()
