"""One host's process: `worker.py script`, or `worker.py` and the arguments of `optimum-tpu`."""

import json
import os
import sys
from functools import partial

import pytest
import torch
from jax._src.lib import _jax

from optimum_tpu import AutoModelForCausalLM
from optimum_tpu.cli import main
from optimum_tpu.runtimes.jax.runtime import JaxRuntime
from tests.models import padded, prompts, small_config

# Gloo would otherwise listen on whatever the machine's name resolves to.
_jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")

if sys.argv[1] != "script":
    sys.exit(main())

host = int(os.environ.get("OPTIMUM_TPU_HOST", 0))
torch.manual_seed(host)  # the first host's must count
JaxRuntime.free_bytes = lambda _: 2**20 if host or "OPTIMUM_TPU_HOST" not in os.environ else 2**30  # and the least
config, limits = small_config("llama", initializer_range=0.2), {"max_step_tokens": 8, "max_batch_size": 4}
model = AutoModelForCausalLM.from_config(config, **limits)
inputs = padded(prompts(3, 11)) | {"max_new_tokens": 6, "eos_token_id": None}
greedy = model.generate(**inputs, do_sample=False)
torch.manual_seed(7)
sampled = model.generate(**inputs, do_sample=True, top_k=20, repetition_penalty=1.3)
model.close()
if "OPTIMUM_TPU_HOST" in os.environ:
    with pytest.raises(NotImplementedError, match="loads one model"):
        AutoModelForCausalLM.from_config(config, **limits)
print("tokens:", json.dumps([greedy.tolist(), sampled.tolist(), model._loaded.engine.limits.cache_tokens]))
