"""Rounding at load costs a real model little."""

import pytest

from tests.loading.perplexity import measure
from tests.models import REAL_MODELS

pytestmark = [pytest.mark.long, pytest.mark.optimized]
BOUNDS = {  # on the perplexity's rise, and on the divergence
    "int8": (0.02, 0.01),
    "fp8": (0.05, 0.03),
    "int4": (0.5, 0.4),
}


def test_each_value_of_quantize_stays_within_its_bounds(runtime):
    for (quantize, (rise, divergence)), quality in zip(
        BOUNDS.items(), measure(REAL_MODELS[0], BOUNDS, runtime=runtime)
    ):
        assert quality.rise < rise, quantize
        assert divergence / 4 < quality.divergence < divergence, quantize  # far below it, less was rounded than asked
