"""A toy device for the real scheduler, packing and step loop. Its next token hashes what each table's layers see.

Where the limits ask for it, the device also keeps each sequence's tokens in a slot, and demands that both agree.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import MAX_REPEATS, Limits, Pace
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.executor.advancing import advance_stage
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.packing import packed_size, repeated, unpack
from optimum_tpu.graph import build as b
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import closed
from optimum_tpu.graph.retention import AllTokens, Table

VOCABULARY, EOS = 7, 6
PACES = {1: Pace(weights=1), 3: Pace(weights=0.004), MAX_REPEATS: Pace()}  # by the repeats that they allow
PLAIN = (Table(AllTokens()),)


def toy_limits(length, step_tokens, page_size, *pool_pages, **others):
    return Limits(VOCABULARY, length, 4, step_tokens, page_size, pool_pages, **others)


def toy_engine(limits):
    return Engine(DeviceExecutor(ToyPrograms(limits)))


def next_token(tokens, tables=PLAIN):
    return token_after([tokens[table.retention.first_kept(len(tokens) - 1) :] for table in tables])


def token_after(views):
    return hash(tuple(int(token) for view in views for token in view)) % VOCABULARY


def solo(request, tables=PLAIN):
    new = []
    while len(new) < request.max_new_tokens and not set(new) & set(request.eos_token_ids):
        new.append(next_token([*request.prompt, *new], tables))
    return new


class Oracle:
    """A drafter that knows what follows a text, and gives a wrong token wherever `is_wrong(position)`."""

    def __init__(self, follow, is_wrong):
        self.follow, self.is_wrong = follow, is_wrong

    def can_draft(self, sequence):
        return True

    def seconds(self, sequences, depth):
        return 0

    def propose(self, counts):
        for sequence, count in counts.items():
            drafts = enumerate(self.follow(sequence, count), len(sequence.tokens))
            yield [token ^ 1 if self.is_wrong(position) else token for position, token in drafts]


def toy_speculation(is_wrong, tables=PLAIN, max_drafts=3):
    return Speculation(Oracle(lambda x, count: solo(Request(x.tokens, count), tables), is_wrong), max_drafts)


@cache
def graph_of_repeats(limits, bucket):
    packed = b.placeholder("batch", (packed_size(limits, bucket),), torch.int32)
    return closed(repeated(*unpack(packed, limits, bucket), limits))


@cache
def stage_that_advances(limits, bucket):
    return advance_stage(limits, bucket, b.placeholder("tokens", (limits.rows_for_drafts(bucket),), torch.int32))


class ToyPrograms:
    compilations = 0

    def __init__(self, limits):
        self.limits = limits
        self.arrays = {"drawn": np.zeros((MAX_REPEATS, limits.row_buckets[-1]), int)}
        self.stages = SimpleNamespace(limits=limits, width=32, has_pages=True)
        self.runtime = SimpleNamespace(read=np.asarray, start_read=id)
        self.compile = self.drop_state = self.close = lambda *_: None
        # An entry is a token, its position and its table, so that no other entry passes for it.
        self.pools = [np.full((pages, limits.page_size, 3), np.nan) for pages in limits.pool_pages]
        self.slots = [None] * limits.state_slots + [[]]

    def layers(self, tokens, batches):
        step = batches[0]
        real = range(step.starts[-1])
        ids = [self.arrays["tokens"][tokens.pending_rows[i]] if tokens.is_pending[i] else tokens.ids[i] for i in real]
        self.hidden = list(zip(*(self.attend(table, ids, batch) for table, batch in enumerate(batches))))
        if self.limits.state_slots:
            self.recur(ids, step)

    def attend(self, table, ids, step):
        """Writes the step's tokens into one table's pages, and returns the tokens that each of them sees."""
        retention, pool = self.limits.tables[table]
        cache = self.pools[pool]
        for token, page, position in zip(ids, step.pages, step.positions):
            if page < len(cache):
                cache[page, position % self.limits.page_size] = token, position, table
        views = []
        for owner, position in zip(step.owners[: len(ids)], step.positions):
            first = retention.first_kept(position)
            seen = cache[step.table[owner]].reshape(-1, 3)[first : position + 1]
            assert seen[:, 1:].tolist() == [[place, table] for place in range(first, position + 1)]
            views.append(seen[:, 0])
        return views

    def recur(self, ids, step):
        count = step.count[0]
        assert all(slot >= len(self.slots) for slot in step.write_slots[count:])
        for i in range(count):  # one after another, as a kernel may that writes in place
            if step.pages[step.starts[i]] == self.limits.pages:  # it sits this repeat out
                assert step.write_slots[i] >= len(self.slots)
                continue
            assert step.write_slots[i] < self.limits.state_slots
            assert step.write_slots[i] not in np.delete(step.read_slots[:count], i)
            state = self.slots[step.read_slots[i]] + ids[step.starts[i] : step.starts[i + 1]]
            assert len(state) == step.lengths[i]
            assert all(state[-len(view) :] == view.tolist() for view in self.hidden[step.starts[i + 1] - 1])
            self.slots[step.write_slots[i]] = state

    def run(self, name, size=0, **uploads):
        arrays = self.arrays
        arrays |= uploads
        if name == "layers":
            if not uploads and not arrays.pop("has advanced", False):
                (batch,) = graph_of_repeats(self.limits, size).run(evaluate, [torch.from_numpy(arrays["batch"])])
                arrays["batch"] = batch.numpy()
            self.layers(*unpack(arrays["batch"], self.limits, size))
        elif name == "advance":
            stage = stage_that_advances(self.limits, size)
            inputs = [torch.tensor(arrays[x.name], dtype=torch.int32) for x in stage.graph.inputs]
            arrays |= {name: x.numpy() for name, x in zip(stage.writes, stage.graph.run(evaluate, inputs))}
            arrays["has advanced"] = True
        elif name == "copy_page":
            source, target = arrays["pages"]
            self.pools[size][target] = self.pools[size][source]
        elif name == "head":
            arrays["tokens"] = np.array([token_after(self.hidden[place]) for place in arrays["places"]])
            arrays["drawn"] = np.vstack([arrays["drawn"][1:], np.resize(arrays["tokens"], len(arrays["drawn"][0]))])
        elif name == "gather":
            arrays["gathered"] = arrays["tokens"][:, None]
