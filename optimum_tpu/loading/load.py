"""From a checkpoint, a config or a module to a running engine. Python, the commands and the server all start here."""

import copy
import logging
import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from optimum_tpu.checkpoint.cache_scales import CacheScales
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.checkpoint.lora.wrapped import unwrapped
from optimum_tpu.checkpoint.quantized.methods import check_method
from optimum_tpu.checkpoint.quantized.prediction import predict_stored
from optimum_tpu.checkpoint.ties import tie_missing_head, tied_names, untie
from optimum_tpu.checkpoint.weights import Weights
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.speculation.draft_model import DraftModel
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.engine.speculation.lookup import Lookup
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.following import LeadingPrograms, follow
from optimum_tpu.executor.programs import Programs
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.loading import agreement
from optimum_tpu.loading.blueprint import Blueprint, choose_context, choose_dtype, stated_dtype
from optimum_tpu.loading.description import (
    Skeletons,
    expanded_names,
    find_base,
    read_config,
    read_generation_config,
    with_quantization,
)
from optimum_tpu.loading.drafting import check_vocabularies, options_of_draft
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.loading.placement import RandomMatrices, Read, place_weights
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_hosts, open_runtime
from optimum_tpu.runtimes.protocol import Runtime

logger = logging.getLogger(__name__)


def load_pretrained(model_id: str | Repository, options: LoadOptions, config: Any = None, **overrides: Any) -> Loaded:
    """Loads a checkpoint. `overrides` replace settings of its config."""
    source = Repository.of(model_id, options)
    repository, adapter = find_base(source, options)
    config = with_quantization(config or read_config(repository, **overrides), repository, options)
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(config, options, runtime.platform)
    skeletons = Skeletons.of(repository, adapter, config, dtype)
    draft = _load_draft(options, repository, config)
    expanded = expanded_names(skeletons.running, options, skeletons.merge)
    predicted = predict_stored(skeletons.running, stated_dtype(config), expanded)
    blueprint = _blueprint(skeletons.running, runtime, options, stored=predicted)
    blueprint.limits  # noqa: B018 - refuses a model that does not fit, before the download
    generation = read_generation_config(repository, config)

    blueprint, weights = _open_weights(TensorFiles(repository), skeletons, config, blueprint, expanded)
    repository.save_ref()
    source.save_ref()
    read = partial(skeletons.merge.read, weights.read) if skeletons.merge else weights.read
    loaded = _start(blueprint, skeletons.config, generation, dtype, read, draft)
    return replace(loaded, commit=repository.commit, source=source)


def load_random(config: Any, options: LoadOptions, latents: bool = True) -> Loaded:
    """Loads random weights. They follow from PyTorch's random state, which on several hosts is the first one's.

    Those that the config says are quantized are drawn in their formats.
    """
    check_method(config, options.quantize)
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(config, options, runtime.platform)
    module = skeleton.from_config(config, dtype, options.trust_remote_code)
    stored = predict_stored(module, stated_dtype(config), expanded_names(module, options))
    draft = _load_draft(options, None, config)
    blueprint = _blueprint(module, runtime, options, latents=latents, stored=stored)
    seed = int(torch.randint(2**31, ()))
    if hosts := open_hosts(options.runtime):
        seed = hosts.gather(seed)[0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        skeleton.initialize_vectors(module)
    deviation = getattr(config.get_text_config(), "initializer_range", None) or 0.02
    random = RandomMatrices(deviation, seed, stored)
    return _start(blueprint, config, GenerationConfig.from_model_config(config), dtype, _reader(module), draft, random)


def load_module(source: Any, options: LoadOptions) -> Loaded:
    """Loads a copy of a transformers module, or of the one inside a PEFT model."""
    source = unwrapped(source)
    if not hasattr(source, "generation_config") or getattr(source, "is_quantized", False):
        raise UnsupportedError(f"{type(source).__name__} is not an unquantized causal language model of transformers")
    check_method(source.config, options.quantize)
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    config = copy.deepcopy(source.config)
    config.dtype = source.dtype
    dtype = choose_dtype(config, options, runtime.platform)
    draft = _load_draft(options, None, config)
    blueprint = _blueprint(skeleton.from_module(source, dtype), runtime, options, edited=True)
    loaded = _start(blueprint, config, source.generation_config, dtype, _reader(source), draft)
    if not config.name_or_path:
        return loaded
    revision = options.revision or getattr(config, "_commit_hash", None)
    return replace(loaded, source=Repository(config.name_or_path, replace(options, revision=revision)))


def is_follower(options: LoadOptions) -> bool:
    """Waits for all hosts, and tells whether this is not the first. Ports and files are the first host's to claim."""
    hosts = open_hosts(options.runtime)
    return hosts is not None and not hosts.leads


def _load_draft(options: LoadOptions, main: Repository | None, main_config: Any) -> Loaded | None:
    """Loads the draft model, if there is one. It comes first, since the main model's cache takes all that is left."""
    if not options.draft_model:
        return None
    if open_hosts(options.runtime):
        raise UnsupportedError("draft_model (--draft-model-id) does not run on several hosts: speculate alone does")
    source = Repository(os.fspath(options.draft_model), options_of_draft(options))
    check_vocabularies(source.base, read_config(source.base), main, main_config)
    draft = load_pretrained(source, source.options)
    draft.engine.complete([Request([0], 1)])  # which makes its cache, and refuses a checkpoint with no head
    return draft


def _open_weights(
    files: TensorFiles, skeletons: Skeletons, config: Any, blueprint: Blueprint, expanded: Collection[str]
) -> tuple[Blueprint, Weights]:
    """Downloads and checks the weights. Returns them with the blueprint, drawn up again if the files call for that.

    Only the files can tell whether the head is missing or untied, the cache's scales, and each weight's true format.
    """
    options = blueprint.options
    needed = blueprint.parts.tensors.keys()
    is_headless = tie_missing_head([skeletons.saved, skeletons.running], files)
    tied = tied_names(skeletons.saved)
    weights = Weights(skeletons.saved, files, needed, tied, expanded)
    if untied := _names_to_untie(weights):
        for name in untied:
            untie(skeletons.running, name)
        weights = Weights(skeletons.saved, files, {*needed, *untied}, tied, expanded)
    scales = CacheScales.find(config, files, weights) if options.cache_dtype else None

    predicted = blueprint.forms.stored
    is_as_predicted = all(weights.stored.get(name) == predicted.get(name) for name in needed)
    is_changed = bool(untied or scales or is_headless) or not is_as_predicted
    if hosts := open_hosts(options.runtime):
        agreement.agree_on_findings((untied, scales is not None, weights.stored), is_changed, hosts)
    if not is_changed:
        return blueprint, weights
    redrawn = Blueprint.of(
        skeletons.running,
        blueprint.runtime,
        options,
        blueprint.context,
        cache_scales=scales.of_layer if scales else None,
        stored=weights.stored,
    )
    return _agreed(replace(redrawn, has_head=not is_headless)), weights


def _names_to_untie(weights: Weights) -> list[str]:
    """Returns the tensors that the config ties to others but the files hold apart, and warns of each."""
    wrongly_tied = weights.wrongly_tied()
    for name, other in wrongly_tied.items():
        logger.warning(
            f"The config ties {name} to {other}, but the checkpoint holds different values for them, so both are "
            "loaded. Set tie_word_embeddings=False to silence this."
        )
    return list(wrongly_tied)


def _reader(module: Any) -> Read:
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return lambda name, part: tensors[name].detach().cpu()


def _blueprint(module: Any, runtime: Runtime, options: LoadOptions, **keywords: Any) -> Blueprint:
    return _agreed(Blueprint.of(module, runtime, options, choose_context(module, options), **keywords))


def _agreed(blueprint: Blueprint) -> Blueprint:
    """Returns the blueprint at the sizes that all hosts can hold."""
    hosts = open_hosts(blueprint.options.runtime)
    return agreement.agree_on_sizes(blueprint, hosts) if hosts else blueprint


def _start(
    blueprint: Blueprint,
    config: Any,
    generation: GenerationConfig,
    dtype: torch.dtype,
    read: Read,
    draft: Loaded | None = None,
    random: RandomMatrices | None = None,
) -> Loaded:
    """Places the weights and makes the engine. On a follower the program ends here, when the first host's does."""
    hosts = open_hosts(blueprint.options.runtime)
    blueprint = blueprint.with_checked_kernels(hosts)  # while the devices' memory is still free
    runtime = blueprint.runtime
    stages = blueprint.stages
    if hosts and not random:
        agreement.compare_weights(blueprint, read, hosts)
    if blueprint.adapters:
        read = blueprint.adapters.added_to(read)
    weights = place_weights(blueprint.parts.weights | stages.constants, runtime, read, random)
    programs = Programs(runtime, stages, weights)
    if hosts:
        hosts.gather("loaded")
        if not hosts.leads:
            del weights  # or closing the model would not free them
            follow(programs, hosts)
        programs = LeadingPrograms(runtime, stages, weights, hosts)
    engine = Engine(DeviceExecutor(programs))
    engine.adapter_slots = blueprint.adapters.slot_of if blueprint.adapters else {}
    if max_drafts := engine.limits.max_drafts:
        engine.speculation = Speculation(DraftModel(draft.engine) if draft else Lookup(), max_drafts)
    return Loaded(engine, blueprint, copy.deepcopy(config), copy.deepcopy(generation), dtype, draft)
