"""Whether a model fits a TPU slice, from its config alone, by loading's own arithmetic. libtpu adds its word."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

from optimum_tpu.checkpoint.files import locate
from optimum_tpu.checkpoint.weights import dequantizer
from optimum_tpu.errors import CheckpointError, DeviceError, InvalidInputError, UnsupportedError
from optimum_tpu.loading import load
from optimum_tpu.loading.blueprint import Blueprint, choose_context, choose_dtype, stated_dtype
from optimum_tpu.loading.memory import gibibytes
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.jax.absent import AbsentSlice
from optimum_tpu.slices import GENERATIONS, Slice


@dataclass(frozen=True)
class Plan:
    """Its fields are the keys of `plan --json`. Those with a default are filled in if the model fits."""

    tpu: str
    accelerator_type: str
    chips: int
    fits: bool
    problem: str | None
    download_bytes: int
    download_is_estimate: bool
    attention: list[str]
    memory_bytes_per_chip: int
    weight_bytes_per_chip: int
    workspace_bytes_per_chip: int  # set aside for temporaries, the sampler and compiled code
    cache_bytes_per_chip: int = 0
    cache_tokens: int = 0
    cache_sequences: int = 0  # of `max_total_tokens` each
    max_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_step_tokens: int | None = None
    ceiling_tokens_per_second: float | None = None  # for one sequence, were reading the weights the only cost
    compiled: bool = False  # whether the TPU's compiler has seen the largest step
    temporary_bytes_per_chip: int | None = None  # of that step, if the compiler took it


@dataclass(frozen=True)
class Choice:
    tpu: Slice
    options: LoadOptions


class Planner:
    def __init__(self, model_id: str, options: LoadOptions) -> None:
        if options.runtime == "torch_xla":
            raise UnsupportedError("only the JAX runtime plans for an absent TPU: leave `runtime` out")
        self._repository, adapter = load.find_base(model_id, options)
        self._config = load.read_config(self._repository)
        dequantizer(self._config)  # refuses what loading would refuse
        dtype = choose_dtype(self._config, options, "tpu")
        self._module, _ = load.checkpoint_skeleton(self._repository, adapter, self._config, dtype)
        self._context = choose_context(self._module, options)
        self._blueprints: dict[Choice, Blueprint] = {}
        self._download_bytes = self._listed_bytes()

    def estimate(self, choice: Choice) -> Plan:
        """By arithmetic alone."""
        blueprint, generation = self._blueprint(choice), choice.tpu.generation
        memory, parts, per_chip = blueprint.memory, blueprint.parts, _devices_per_chip(blueprint, choice)
        plan = Plan(
            tpu=str(choice.tpu),
            accelerator_type=choice.tpu.accelerator_type,
            chips=-(-blueprint.runtime.devices // generation.devices_per_chip),
            fits=True,
            problem=None,
            download_bytes=self._download_bytes or self._estimated_bytes(),
            download_is_estimate=not self._download_bytes,
            attention=blueprint.attention_paths,
            memory_bytes_per_chip=memory.free * per_chip,
            weight_bytes_per_chip=memory.weights * per_chip,
            workspace_bytes_per_chip=memory.workspace * per_chip,
        )
        try:
            limits = blueprint.limits
        except DeviceError:
            if memory.cache_tokens:
                return replace(plan, fits=False, problem=f"there is room to cache only {memory.cache_tokens} tokens")
            lack = (memory.weights + memory.workspace - memory.free) * per_chip
            return replace(plan, fits=False, problem=f"each chip is {gibibytes(lack)} short, before any cache")
        bytes_per_second = generation.gigabytes_per_second * 1e9 / generation.devices_per_chip
        return replace(
            plan,
            cache_bytes_per_chip=limits.cache_tokens * memory.per_token * per_chip,
            cache_tokens=limits.cache_tokens,
            cache_sequences=limits.pages // limits.pages_per_sequence,
            max_total_tokens=limits.max_total_tokens,
            max_batch_size=limits.max_batch_size,
            max_step_tokens=limits.max_step_tokens,
            ceiling_tokens_per_second=bytes_per_second / parts.step_bytes(1),
        )

    def compile(self, choice: Choice) -> Plan:
        """The estimate, and if that fits, the compiler's word on the largest step with its weights and cache."""
        plan, blueprint = self.estimate(choice), self._blueprint(choice)
        if not plan.fits:
            return plan
        assert isinstance(blueprint.runtime, AbsentSlice)
        plan = replace(plan, compiled=True)
        try:
            size = blueprint.runtime.temporary_bytes(blueprint.stages.layers(blueprint.limits.token_buckets[-1]).graph)
        except DeviceError as error:
            return replace(plan, fits=False, problem=str(error))
        size *= _devices_per_chip(blueprint, choice)
        plan = replace(plan, temporary_bytes_per_chip=size)
        if size + plan.weight_bytes_per_chip + plan.cache_bytes_per_chip > plan.memory_bytes_per_chip:
            return replace(plan, fits=False, problem=f"the largest step needs {gibibytes(size)} for temporaries")
        return plan

    def alternatives(self, choice: Choice) -> list[Choice]:
        """What fits by arithmetic: another option on this slice, and the smallest slice with these options."""
        options = choice.options
        changes = (
            replace(options, quantize="int8"),
            replace(options, max_total_tokens=None, cache_tokens=None, max_batch_size=None, max_step_tokens=None),
        )
        nearby = (Choice(choice.tpu, changed) for changed in changes if changed != options)
        return [*filter(self._fits, nearby), *filter(None, [next(filter(self._fits, self._larger(choice)), None)])]

    def _larger(self, choice: Choice) -> Iterator[Choice]:
        """This generation's slices come first. One whose memory is less than the weights is not worth sharding for."""
        blueprint, options = self._blueprint(choice), replace(choice.options, tensor_parallel=None)
        least = blueprint.parts.parameter_count * (1 if options.quantize else 2)
        slices = (Slice(generation, chips) for generation in GENERATIONS for chips in generation.topologies)
        for tpu in sorted(slices, key=lambda tpu: (tpu.generation != choice.tpu.generation, tpu.chips)):
            smaller = tpu.generation == choice.tpu.generation and tpu.devices <= blueprint.runtime.devices
            if not smaller and tpu.devices * tpu.generation.usable_gib * 2**30 > least:
                yield Choice(tpu, options)

    def _fits(self, choice: Choice) -> bool:
        with suppress(InvalidInputError, UnsupportedError):
            return self.estimate(choice).fits
        return False

    def _blueprint(self, choice: Choice) -> Blueprint:
        if choice not in self._blueprints:
            runtime = AbsentSlice(choice.tpu, choice.options.tensor_parallel)
            self._blueprints[choice] = Blueprint.of(self._module, runtime, choice.options, self._context)
        return self._blueprints[choice]

    def _listed_bytes(self) -> int | None:
        """None unless every weight file is there to be measured."""
        try:
            found = locate(self._repository)
            with ThreadPoolExecutor(8) as pool:
                sizes = list(pool.map(self._repository.size, [found] if isinstance(found, str) else {*found.values()}))
        except CheckpointError:
            return None
        return sum(filter(None, sizes)) if all(sizes) else None

    def _estimated_bytes(self) -> int:
        return stated_dtype(self._config).itemsize * self._module.num_parameters()


def _devices_per_chip(blueprint: Blueprint, choice: Choice) -> int:
    return min(blueprint.runtime.devices, choice.tpu.generation.devices_per_chip)
