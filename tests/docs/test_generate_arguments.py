"""The reference lists every argument of `generate()`, and each takes the route that it says."""

import inspect
from unittest.mock import Mock

import pytest
import torch
import transformers

from optimum_tpu.api import forward
from tests.docs.pages import Page
from tests.models import prompts

PAGE = Page.named("reference/generate-arguments")
DEVICE, LOOP, IGNORED, REFUSED = map(
    PAGE.listed, ("On the device", "Through transformers' loop", "Accepted, with nothing to do", "Refused")
)
# Those that `tests/api/test_generate.py` does not compare with transformers. Each call's first keyword is its subject.
CALLS = [
    {"bos_token_id": 3},
    {"top_h": 0.5, "do_sample": True},
    {"eta_cutoff": 0.01, "do_sample": True},
    {"encoder_repetition_penalty": 2.0},
    {"encoder_no_repeat_ngram_size": 2},
    {"forced_bos_token_id": 3},
    {"renormalize_logits": True},
    {"remove_invalid_values": True},
    {"watermarking_config": transformers.WatermarkingConfig()},
    {"custom_generate": transformers.GenerationMixin._sample},
    {"cache_config": {"max_cache_len": 2}},
    {"prefill_chunk_size": 2},
    {"compile_config": transformers.CompileConfig()},
    {"disable_compile": True},
    {"decoder_start_token_id": 3},
    {"assistant_early_exit": 1},
    {"output_router_logits": True},
    {"token_type_ids": torch.ones(1, 5, dtype=torch.long)},
    {"penalty_alpha": 0.5, "top_k": 3},
    {"dola_layers": "high"},
    {"num_beam_groups": 2, "num_beams": 2, "diversity_penalty": 1.0},
    {"force_words_ids": [[4]], "num_beams": 2},
    {"low_memory": True, "num_beams": 2},
]


def test_every_argument_is_listed_once():
    names = {
        *inspect.signature(transformers.GenerationMixin.generate).parameters,
        *vars(transformers.GenerationConfig()),
    }
    listed = [*DEVICE, *LOOP, *IGNORED, *REFUSED]
    assert not {name for name in names if not name.startswith("_")} - {"self", "kwargs", *listed}
    assert len(listed) == len(set(listed))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: next(iter(call)))
def test_an_argument_takes_the_route_that_is_listed(model, llama, call, monkeypatch):
    def run(candidate):
        transformers.set_seed(0)
        return candidate.generate(torch.tensor(prompts(5)), max_new_tokens=3, **call)

    name = next(iter(call))
    if name in REFUSED:
        with pytest.raises((NotImplementedError, ValueError), match=r"not supported|trust_remote_code"):
            run(model)
        return
    monkeypatch.setattr(forward, "run", Mock(wraps=forward.run))
    assert torch.equal(run(model), run(llama))
    assert name in (LOOP if forward.run.called else DEVICE | IGNORED)
