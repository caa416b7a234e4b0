"""What the engine's programs for a TPU must be like, whether they are `Lowered` by JAX or `Compiled` by libtpu."""

from optimum_tpu.executor.drawing import SAMPLERS
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.ops import Op
from optimum_tpu.loading.blueprint import Blueprint, choose_context, choose_dtype
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.jax.absent import AbsentSlice
from optimum_tpu.slices import Slice

BUCKETS = (16, 32, 64, 128, 256, 512, 1024, 2048)


def blueprint_for(config, tpu, stored=None, **options):
    options = LoadOptions(**options)
    module = skeleton.from_config(config, choose_dtype(config, options, "tpu"))
    runtime = AbsentSlice(Slice.named(tpu), options.tensor_parallel)
    return Blueprint.of(module, runtime, options, choose_context(module, options), stored=stored)


def _step(step, layers_with_a_kernel):
    launches = 2 if step.size > 256 else 1  # a large step's decodes and prompts take different blocks
    assert step.attention_kernels() == layers_with_a_kernel * launches, "the kernel in every layer"
    assert step.updates_caches_in_place(), "the cache donated"


def dense_step(step, layers):
    """Attention and the feed-forward block each end in one sum between the devices, and so does the embedding."""
    assert step.blueprint.limits.token_buckets == BUCKETS
    _step(step, layers)
    planned = {"all-reduce": 2 * layers + 1} if step.blueprint.runtime.devices > 1 else {}
    assert step.collectives() == planned, "the planned collectives"


def attention_layers(blueprint):
    return [node.settings for node in blueprint.parts.layers.find(Op.MIX) if isinstance(node.settings, Attention)]


def family_step(step):
    """For a small step, in which each layer has one launch of either kernel."""
    _step(step, len(attention_layers(step.blueprint)))


def sampler(program, blueprint):
    """Greedy decoding gathers no logits, and sampling needs few collectives. `program` is one of the two classes."""
    rows = blueprint.limits.row_buckets[1]
    head = program(blueprint, "head", rows)
    assert head.collectives().total() == 1 and head.largest_collective() < blueprint.stages.width
    for name in SAMPLERS:
        assert program(blueprint, name, rows).collectives().total() <= 2
