"""Runs the chunks that the scheduler chose: packs them into one flat batch, starts the stages, reads the results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Token
from optimum_tpu.engine.sequence import Chunk, Sequence
from optimum_tpu.executor.programs import Programs
from optimum_tpu.executor.sampler import Sampler
from optimum_tpu.executor.sampling import NO_TOKEN
from optimum_tpu.executor.stages import packed_size, unpack
from optimum_tpu.runtimes.protocol import Array

_LOGPROBS = ("logprobs", "top_ids", "top_logprobs")


@dataclass(frozen=True)
class Draw:
    """Tokens that are on the devices, a row for each of `sequences`."""

    sequences: list[Sequence]
    tokens: Array = None
    logprobs: list[Array] | None = None


def _bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def pack(chunks: list[Chunk], limits: Limits, size: int) -> np.ndarray:
    packed = np.zeros(packed_size(limits, size), np.int32)
    ids, batch = unpack(packed, limits, size)
    tokens: list[int] = []
    for row, chunk in zip(batch.table, chunks):
        sequence = chunk.sequence
        row[: len(sequence.pages)] = sequence.pages
        tokens += sequence.tokens[chunk.start : chunk.stop]
        if chunk.last and sequence.row is not None:
            tokens.append(~sequence.row)
    count, total = len(chunks), len(tokens)
    stops = np.array([chunk.stop for chunk in chunks])
    sizes = stops - [chunk.start for chunk in chunks]
    ends, owners = sizes.cumsum(), np.arange(count).repeat(sizes)
    positions = np.arange(total) + (stops - ends)[owners]
    ids[:total], batch.owners[:total], batch.positions[:total] = tokens, owners, positions
    batch.pages[:total], batch.pages[total:] = batch.table[owners, positions // limits.page_size], limits.pages
    batch.starts[1 : count + 1], batch.starts[count + 1 :] = ends, total
    batch.lengths[:count], batch.count[0], batch.decodes[0] = stops, count, (ends == np.arange(1, count + 1)).sum()
    return packed


def _with_ends(chunks: list[Chunk]) -> Iterator[tuple[Chunk, int]]:
    """Each chunk, and where it ends among the step's tokens."""
    end = 0
    for chunk in chunks:
        end += chunk.stop - chunk.start
        yield chunk, end


class DeviceExecutor:
    def __init__(self, programs: Programs) -> None:
        self.programs, self.limits = programs, programs.stages.limits
        self._sampler = Sampler(programs)
        self._has_state = False

    def forward(self, chunks: list[Chunk]) -> None:
        limits = self.limits
        size = _bucket(sum(chunk.stop - chunk.start for chunk in chunks), limits.token_buckets)
        if not self._has_state:
            # What a first request needs compiles side by side.
            keys = [("layers", size), ("head", _bucket(len(chunks), limits.row_buckets)), ("reset", 0)]
            if chunks[0].sequence.request.max_new_tokens > 1:
                keys.insert(1, ("layers", _bucket(len(chunks), limits.token_buckets)))
            self.programs.compile(keys)
            self.programs.run("reset")
            self._has_state = True
        self.programs.run("layers", size, batch=pack(chunks, limits, size))

    def score(self, chunks: list[Chunk]) -> None:
        """Gathers the logits or logprobs that callers want of their prompts, a bucket of rows at a time."""
        wanted = [
            (chunk.sequence, position, end - chunk.stop + position)
            for chunk, end in _with_ends(chunks)
            if (unscored := chunk.sequence.unscored) and not chunk.sequence.ended
            for position in range(max(chunk.start, unscored.start), min(chunk.stop, unscored.stop))
        ]
        most, arrays, read = self.limits.row_buckets[-1], self.programs.arrays, self.programs.runtime.read
        for first in range(0, len(wanted), most):
            group = wanted[first : first + most]
            rows = self._head([row for _, _, row in group])
            if any(sequence.request.logits for sequence, _, _ in group):
                self.programs.run("gather", rows)
                logits = read(arrays["gathered"])
            if any(sequence.request.prompt_logprobs for sequence, _, _ in group):
                tokens = np.zeros(most, np.int32)
                tokens[: len(group)] = [0 if x.request.logits else x.tokens[position + 1] for x, position, _ in group]
                self.programs.run("logprobs", rows, tokens=tokens)
                logprobs = [read(arrays[name]).tolist() for name in _LOGPROBS]
            for i, (sequence, _, _) in enumerate(group):
                sequence.unscored = sequence.unscored[1:]
                if sequence.request.logits:
                    sequence.logits.append(logits[i : i + 1])
                else:
                    sequence.scores.append(self._token(sequence, int(tokens[i]), i, logprobs))

    def sample(self, chunks: list[Chunk], masks: Mapping[Sequence, np.ndarray | None]) -> Draw:
        """Starts to choose the next token of each sequence whose chunk reached its end."""
        places = {
            chunk.sequence: end - 1
            for chunk, end in _with_ends(chunks)
            if chunk.last and chunk.sequence.request.max_new_tokens and not chunk.sequence.ended
        }
        if not (sequences := list(places)):
            return Draw([])
        rows = self._head(list(places.values()))
        self._sampler.draw(sequences, rows, masks)
        for row, sequence in enumerate(sequences):
            sequence.row = row
        arrays = self.programs.arrays
        self.programs.runtime.start_read(arrays["tokens"])
        if all(sequence.request.logprobs is None for sequence in sequences):
            return Draw(sequences, arrays["tokens"])
        self.programs.run("logprobs", rows)
        return Draw(sequences, arrays["tokens"], [arrays[name] for name in _LOGPROBS])

    def read(self, draw: Draw) -> list[tuple[Sequence, Token | None]]:
        """Waits for the tokens. None stands for a row from which none could be drawn."""
        if not draw.sequences:
            return []
        read = self.programs.runtime.read
        tokens, logprobs = read(draw.tokens).tolist(), [read(x).tolist() for x in draw.logprobs or ()]
        return [
            (sequence, None if token == NO_TOKEN else self._token(sequence, token, row, logprobs, generated=True))
            for row, (sequence, token) in enumerate(zip(draw.sequences, tokens))
        ]

    def reset(self) -> None:
        self._has_state = False
        self.programs.drop_state()

    def close(self) -> None:
        self.programs.close()

    def _head(self, places: list[int]) -> int:
        rows = _bucket(len(places), self.limits.row_buckets)
        self.programs.run("head", rows, rows=np.array(places + places[:1] * (rows - len(places)), np.int32))
        return rows

    def _token(self, sequence: Sequence, token: int, row: int, logprobs: list[list], generated: bool = False) -> Token:
        top = sequence.request.logprobs
        if top is None and generated:
            return Token(token)
        chosen, ids, values = (x[row] for x in logprobs)
        return Token(token, chosen, tuple(zip(ids, values))[: min(top or 0, self.limits.vocab_size)])
