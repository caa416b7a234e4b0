"""The feeder gathers rows to encode them together, but holds none back that the engine has room for."""

import time
from queue import SimpleQueue

import pytest

from optimum_tpu.batch import feeder
from optimum_tpu.batch.fields import UnusedFields
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer

PATIENCE = 20  # seconds


class Feed:
    """A feeder whose rows come when the test says so, and which notes how many it encodes at once."""

    def __init__(self, model):
        self.batch_size = model.limits.max_batch_size
        self.group_sizes = []
        encode_all = model.tokenizer.encode_all
        model.tokenizer.encode_all = lambda texts: self.group_sizes.append(len(texts)) or encode_all(texts)
        self._records = SimpleQueue()
        self._delivered = SimpleQueue()
        settings = Settings()
        self.feeder = feeder.Feeder(model, settings, UnusedFields(settings.fields), self._delivered.put)
        self.feeder.start(enumerate(iter(self._records.get, None)))

    def give_row(self):
        self._records.put(Record("a row", "a prompt"))

    def take_row(self):
        assert isinstance(self._delivered.get(timeout=PATIENCE), feeder.RowReady)

    def close(self):
        self._records.put(None)
        self.feeder.close()


@pytest.fixture
def feed(batch_model, batch_tokenizer, monkeypatch):
    monkeypatch.setattr(feeder, "_GATHERING_SECONDS", 10 * PATIENCE)
    feed = Feed(TextModel(batch_model._loaded, Tokenizer(batch_tokenizer)))
    yield feed
    feed.close()


def test_an_input_that_waits_for_each_result_is_not_kept_waiting(feed):
    for _ in range(2 * feed.batch_size):
        feed.give_row()
        feed.take_row()
        feed.feeder.make_room()


def test_rows_that_trickle_in_behind_a_full_batch_are_encoded_together(feed):
    for _ in range(feed.batch_size):
        feed.give_row()
        feed.take_row()
    for _ in range(feed.batch_size):
        feed.give_row()
        time.sleep(10 * feeder._PAUSE_SECONDS)
    feed.take_row()
    assert feed.group_sizes == [1] * feed.batch_size + [feed.batch_size]
