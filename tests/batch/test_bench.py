"""The batch workloads run and report. What they measure is not asserted."""

import pytest

from optimum_tpu.options import LoadOptions
from optimum_tpu.tools.bench import batch

pytestmark = pytest.mark.long


def test_throughput_is_reported_beside_the_engines(loads, chat_checkpoint):
    free, constrained = batch.measure(str(chat_checkpoint), LoadOptions(), batch.DataSet(4, 2, 2, 2), rounds=1)
    assert free.unit == "tokens/s" and free.value > 0 and free.peers["engine"] > 0
    assert constrained.value > 0 and constrained.peers["engine"] == free.peers["engine"]
