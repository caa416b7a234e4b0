"""From a checkpoint, a config or a module to a running engine. Python, the commands and the server all start here."""

import copy
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig
from transformers.dynamic_module_utils import get_cached_module_file

from optimum_tpu.checkpoint.cache_scales import CacheScales
from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.hub import ADAPTER_CONFIG, CONFIG, Repository
from optimum_tpu.checkpoint.lora.adapter import Adapter
from optimum_tpu.checkpoint.lora.merging import Merge, with_vocabulary_of
from optimum_tpu.checkpoint.lora.wrapped import unwrapped
from optimum_tpu.checkpoint.quantized.methods import check_method, scheme_of
from optimum_tpu.checkpoint.quantized.prediction import predict_stored
from optimum_tpu.checkpoint.quantized.settings import quantization_settings, with_own_file
from optimum_tpu.checkpoint.weights import Weights, tie_missing_head, tied_names, untie
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.speculation.draft_model import DraftModel
from optimum_tpu.engine.speculation.drafter import Speculation
from optimum_tpu.engine.speculation.lookup import Lookup
from optimum_tpu.errors import CheckpointError, InvalidInputError, UnsupportedError
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.executor.following import LeadingPrograms, follow
from optimum_tpu.executor.programs import Programs
from optimum_tpu.graph.capture import skeleton
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.tensors import dtype_name
from optimum_tpu.loading import agreement
from optimum_tpu.loading.blueprint import Blueprint, choose_context, choose_dtype, stated_dtype
from optimum_tpu.loading.drafting import check_vocabularies, options_of_draft
from optimum_tpu.loading.embedding_table import read_embedding
from optimum_tpu.loading.placement import RandomMatrices, Read, place_weights
from optimum_tpu.loading.updates import Updater
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_hosts, open_runtime
from optimum_tpu.runtimes.protocol import Runtime

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    """A model on its devices."""

    engine: Engine
    blueprint: Blueprint
    config: Any
    generation_config: GenerationConfig
    dtype: torch.dtype
    draft: "Loaded | None" = None  # the model that drafts for it
    commit: str | None = None  # of the config and the weights, if they came from the Hub
    source: Repository | None = None  # the checkpoint or the adapter that was asked for

    @property
    def limits(self) -> Limits:
        return self.engine.limits

    @property
    def runtime(self) -> Runtime:
        return self.blueprint.runtime

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """What the check at load found for each tuned kernel."""
        return self.blueprint.verdicts

    @property
    def parameter_count(self) -> int:
        return self.blueprint.parts.parameter_count

    @property
    def weight_bytes(self) -> int:
        """The size of the weights on all devices together."""
        return self.blueprint.parts.weight_bytes * self.runtime.devices

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(self.engine.adapter_slots)

    @cached_property
    def updater(self) -> Updater:
        return Updater(self.blueprint, self.engine, self._programs)

    def input_embedding(self) -> torch.nn.Embedding:
        return read_embedding(self.blueprint.forms.module, self.engine, self._programs)

    @property
    def _programs(self) -> Programs:
        assert isinstance(self.engine.executor, DeviceExecutor)
        return self.engine.executor.programs

    def warm_up(self) -> None:
        if self.draft:
            self.draft.warm_up()
        self.engine.warm_up()

    def close(self) -> None:
        self.engine.close()
        if self.draft:
            self.draft.close()

    def __str__(self) -> str:
        products = self.blueprint.parts.layers.find(Op.QUANTIZED_LINEAR)
        formats = " and ".join(sorted({str(node.settings.format) for node in products})) or dtype_name(self.dtype)
        return f"{self.runtime.devices} × {self.runtime.device_kind} ({self.runtime.name}, {formats})"


def find_base(model_id: str | Repository, options: LoadOptions) -> tuple[Repository, Adapter | None]:
    """Finds where the config and the weights are: in `model_id`, or in the base model that its adapter names."""
    repository = Repository.of(model_id, options)
    if repository.adapter_settings is None:
        return repository, None
    adapter = Adapter.saved_in(repository)
    if not adapter.settings.get("base_model_name_or_path"):
        raise CheckpointError(f"{ADAPTER_CONFIG} of {repository.model_id} has no base_model_name_or_path")
    return repository.base, adapter


def read_config(repository: Repository, **overrides: Any) -> Any:
    repository.find(CONFIG)  # transformers would not say why a download failed
    with explained(repository.model_id, "config"):
        config, unused = AutoConfig.from_pretrained(
            repository.model_id,
            trust_remote_code=repository.options.trust_remote_code,
            return_unused_kwargs=True,
            **repository.hub_keywords,
            **overrides,
        )
    if unknown := [name for name in overrides if name in unused]:
        raise InvalidInputError(f"`{unknown[0]}` is neither a load option nor a setting of {type(config).__name__}")
    return config


def with_quantization(config: Any, repository: Repository, options: LoadOptions) -> Any:
    """Returns a config that says how the checkpoint is quantized. Raises unless that can be read as `options` ask."""
    config = with_own_file(config, repository)
    scheme_of(config)
    check_method(config, options.quantize)
    return config


def expanded_names(module: Any, options: LoadOptions, merge: Merge | None = None) -> Collection[str]:
    """Returns the weights that are to be held plain, however the checkpoint has them."""
    if options.dequantize or quantization_settings(module.config).get("dequantize"):
        return module.state_dict().keys()
    return merge.changed_names if merge else ()


def _read_generation_config(repository: Repository, config: Any) -> GenerationConfig:
    with explained(repository.model_id, "generation config"):
        settings = repository.json("generation_config.json")
        return GenerationConfig.from_dict(settings) if settings else GenerationConfig.from_model_config(config)


def _with_pinned_code(repository: Repository, config: Any) -> Any:
    """Returns a config that finds its model's own code in the commit's folder. By name it would get the latest."""
    reference = getattr(config, "auto_map", {}).get("AutoModelForCausalLM")
    if not reference or not repository.options.trust_remote_code or repository.is_local:
        return config
    if "--" in reference or config.name_or_path != repository.model_id:  # the code is in another repository
        return config
    keywords = {name: value for name, value in repository.hub_keywords.items() if name != "subfolder"}
    get_cached_module_file(repository.model_id, f"{reference.partition('.')[0]}.py", **keywords)
    config = copy.deepcopy(config)
    config.name_or_path = str(repository.folder)
    return config


@dataclass(frozen=True)
class Skeletons:
    """A checkpoint's module as its files have it, and as it runs. The two differ if an adapter is merged."""

    saved: Any
    running: Any
    config: Any  # of the one that runs
    merge: Merge | None

    @classmethod
    def of(cls, repository: Repository, adapter: Adapter | None, config: Any, dtype: torch.dtype) -> "Skeletons":
        def build(config: Any) -> Any:
            with explained(repository.model_id, "architecture"):
                config = _with_pinned_code(repository, config)
                return skeleton.from_config(config, dtype, repository.options.trust_remote_code)

        saved = build(config)
        if adapter is None:
            return cls(saved, saved, config, None)
        config = with_vocabulary_of(adapter, saved, config)
        running = build(config)
        return cls(saved, running, config, Merge(adapter, running))


def load_pretrained(model_id: str | Repository, options: LoadOptions, config: Any = None, **overrides: Any) -> Loaded:
    """Loads a checkpoint. `overrides` replace settings of its config."""
    source = Repository.of(model_id, options)
    repository, adapter = find_base(source, options)
    config = with_quantization(config or read_config(repository, **overrides), repository, options)
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(config, options, runtime.platform)
    skeletons = Skeletons.of(repository, adapter, config, dtype)
    module = skeletons.running
    draft = _load_draft(options, repository, config)
    expanded = expanded_names(module, options, skeletons.merge)
    predicted = predict_stored(module, stated_dtype(config), expanded)
    blueprint = _blueprint(module, runtime, options, stored=predicted)
    blueprint.limits  # noqa: B018 - refuses a model that does not fit, before the download
    generation = _read_generation_config(repository, config)

    files = TensorFiles(repository)
    needed = blueprint.parts.tensors.keys()
    is_headless = tie_missing_head([skeletons.saved, module], files)
    tied = tied_names(skeletons.saved)
    weights = Weights(skeletons.saved, files, needed, tied, expanded)
    if untied := _names_to_untie(weights):
        for name in untied:
            untie(module, name)
        weights = Weights(skeletons.saved, files, {*needed, *untied}, tied, expanded)
    scales = CacheScales.find(config, files, weights) if options.cache_dtype else None
    is_as_predicted = all(weights.stored.get(name) == predicted.get(name) for name in needed)
    is_changed = bool(untied or scales or is_headless) or not is_as_predicted  # by what only the files could tell
    if hosts := open_hosts(options.runtime):
        agreement.agree_on_findings((untied, scales is not None, weights.stored), is_changed, hosts)
    if is_changed:
        scales_of = scales.of_layer if scales else None
        blueprint = Blueprint.of(
            module, runtime, options, blueprint.context, cache_scales=scales_of, stored=weights.stored
        )
        blueprint = _agreed(replace(blueprint, has_head=not is_headless))
    repository.save_ref()
    source.save_ref()
    read = partial(skeletons.merge.read, weights.read) if skeletons.merge else weights.read
    loaded = _start(blueprint, skeletons.config, generation, dtype, read, draft)
    return replace(loaded, commit=repository.commit, source=source)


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


def _names_to_untie(weights: Weights) -> list[str]:
    """Returns the tensors that the config ties to others but the files hold apart, and warns of each."""
    wrongly_tied = weights.wrongly_tied()
    for name, other in wrongly_tied.items():
        logger.warning(
            f"The config ties {name} to {other}, but the checkpoint holds different values for them, so both are "
            "loaded. Set tie_word_embeddings=False to silence this."
        )
    return list(wrongly_tied)


def is_follower(options: LoadOptions) -> bool:
    """Waits for all hosts, and tells whether this is not the first. Ports and files are the first host's to claim."""
    hosts = open_hosts(options.runtime)
    return hosts is not None and not hosts.leads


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


def _reader(module: Any) -> Read:
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    return lambda name, part: tensors[name].detach().cpu()


def _blueprint(module: Any, runtime: Runtime, options: LoadOptions, **keywords: Any) -> Blueprint:
    return _agreed(Blueprint.of(module, runtime, options, choose_context(module, options), **keywords))


def _agreed(blueprint: Blueprint) -> Blueprint:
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
        read = blueprint.adapters.beside(read)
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
