"""The batch workloads run and report. What they measure is not asserted."""

import pytest

from optimum_tpu.options import LoadOptions
from optimum_tpu.tools.bench import batch

pytestmark = pytest.mark.long


def test_throughput_is_reported_beside_the_engines(loads, chat_checkpoint):
    (result,) = batch.throughput(str(chat_checkpoint), LoadOptions(), rows=4, new_tokens=2, rounds=1)
    assert result.unit == "tokens/s" and result.value > 0 and result.peers["engine"] > 0
