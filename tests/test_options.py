"""The values of `quantize` and `speculate`, which are ours and text-generation-inference's."""

import pytest

from optimum_tpu.batch.manifest import Manifest
from optimum_tpu.batch.settings import Settings
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.options import LoadOptions


@pytest.mark.parametrize(
    ("values", "rounding"),
    [
        (["int8", "eetq"], "int8"),
        (["fp8"], "fp8"),
        (["int4"], "int4"),
        ([None, "awq", "gptq", "compressed-tensors", "marlin"], None),
    ],
)
def test_values_that_mean_the_same_round_alike_and_resume_each_others_jobs(values, rounding, chat_checkpoint):
    def job(quantize):
        return Manifest.of(str(chat_checkpoint), LoadOptions(quantize=quantize), [], Settings())

    for value in values:
        assert LoadOptions(quantize=value).rounding == rounding
        assert job(value).difference(job(rounding)) is None
        assert (job(value).difference(job(None)) is None) == (rounding is None)


@pytest.mark.parametrize(
    ("value", "way"),
    [("bitsandbytes", "int8"), ("bitsandbytes-nf4", "int4"), ("bitsandbytes-fp4", "int4"), ("exl2", "GPTQ or AWQ")],
)
def test_tgis_other_values_name_the_way(value, way):
    with pytest.raises(UnsupportedError, match=f"{value} here: .*{way}"):
        LoadOptions(quantize=value)


@pytest.mark.parametrize("value", ["int3", "", True, 8, ["int8"]])
def test_any_other_value_is_answered_with_the_choices(value):
    with pytest.raises(InvalidInputError, match="one of int8, fp8, int4"):
        LoadOptions(quantize=value)


def test_a_draft_model_has_a_usual_number_of_drafts_and_0_is_tgis_word_for_none():
    settings = [{}, {"speculate": 0}, {"speculate": 2}, {"draft_model": "a"}, {"draft_model": "a", "speculate": 2}]
    assert [LoadOptions(**x).max_drafts for x in settings] == [0, 0, 2, 4, 2]


@pytest.mark.parametrize(
    "options", [{"speculate": -1}, {"speculate": True}, {"draft_model": object()}, {"draft_model": "a", "speculate": 0}]
)
def test_speculation_that_cannot_work_is_refused_by_name(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        LoadOptions(**options)
