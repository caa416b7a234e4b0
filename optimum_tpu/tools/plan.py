"""Whether a model fits a TPU slice, from its config alone, by loading's own arithmetic. libtpu can check it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import prod

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.checkpoint.files import locate
from optimum_tpu.checkpoint.quantized.prediction import predict_stored
from optimum_tpu.errors import CheckpointError, DeviceError, InvalidInputError, UnsupportedError
from optimum_tpu.graph.formats import Format
from optimum_tpu.graph.passes.rounding import ROUNDINGS
from optimum_tpu.loading import description
from optimum_tpu.loading.blueprint import Blueprint, choose_context, choose_dtype, stated_dtype
from optimum_tpu.loading.memory import gibibytes, room_for_pages
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.jax.absent import AbsentSlice
from optimum_tpu.slices import GENERATIONS, Slice

_PARALLEL_REQUESTS = 8  # to the Hub, for the files' sizes


@dataclass(frozen=True)
class Plan:
    """How a model would use a slice.

    The fields are the keys of `plan --json`. Those with a default are filled in if the model fits.
    """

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
    cache_bytes_per_chip: int = 0  # the recurrent states included
    state_bytes_per_chip: int = 0
    state_slots: int = 0
    cache_tokens: int = 0  # or more, in sequences that are longer than a window
    cache_sequences: int = 0  # of `max_total_tokens` each
    max_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_step_tokens: int | None = None
    ceiling_tokens_per_second: float | None = None  # for one sequence, were reading the weights the only cost
    compiled: bool = False  # whether the TPU's compiler has seen the largest step
    temporary_bytes_per_chip: int | None = None  # of that step, if the compiler took it


@dataclass(frozen=True)
class Choice:
    """A slice, and the options to load the model with."""

    tpu: Slice
    options: LoadOptions


class Planner:
    """Makes plans for one model. It reads the config once, and no weights."""

    def __init__(self, model_id: str, options: LoadOptions) -> None:
        if options.runtime == "torch_xla":
            raise UnsupportedError("only the JAX runtime plans for an absent TPU: leave `runtime` out")
        self._repository, adapter = description.find_base(model_id, options)
        self._config = description.with_quantization(
            description.read_config(self._repository), self._repository, options
        )
        dtype = choose_dtype(self._config, options, "tpu")
        skeletons = description.Skeletons.of(self._repository, adapter, self._config, dtype)
        self._module = skeletons.running
        self._in_files = predict_stored(self._module, stated_dtype(self._config))  # the quantized weights
        expanded = description.expanded_names(self._module, options, skeletons.merge)
        self._stored = {name: stored for name, stored in self._in_files.items() if name not in expanded}
        self._contexts = {options.max_total_tokens: choose_context(self._module, options)}  # by the length asked for
        self._blueprints: dict[Choice, Blueprint] = {}
        self._download_bytes = self._listed_bytes()

    def estimate(self, choice: Choice) -> Plan:
        """Returns the plan that arithmetic alone gives."""
        blueprint = self._blueprint(choice)
        memory = blueprint.memory  # of one device
        generation = choice.tpu.generation
        devices_per_chip = _devices_used_per_chip(blueprint, choice)
        plan = Plan(
            tpu=str(choice.tpu),
            accelerator_type=choice.tpu.accelerator_type,
            chips=ceil_div(blueprint.runtime.devices, generation.devices_per_chip),
            fits=True,
            problem=None,
            download_bytes=self._download_bytes or self._estimated_bytes(),
            download_is_estimate=not self._download_bytes,
            attention=blueprint.attention_paths,
            memory_bytes_per_chip=memory.free * devices_per_chip,
            weight_bytes_per_chip=memory.weights * devices_per_chip,
            workspace_bytes_per_chip=memory.workspace * devices_per_chip,
        )
        try:
            limits = blueprint.limits
        except DeviceError:
            return replace(plan, fits=False, problem=_shortage(blueprint, choice))
        bytes_per_second = generation.gigabytes_per_second * 1e9 / generation.devices_per_chip
        return replace(
            plan,
            cache_bytes_per_chip=memory.allocated(limits) * devices_per_chip,
            state_bytes_per_chip=memory.cache_bytes(0, limits.state_slots) * devices_per_chip,
            state_slots=limits.state_slots,
            cache_tokens=limits.cache_tokens,
            cache_sequences=limits.sequences_held(limits.max_total_tokens),
            max_total_tokens=limits.max_total_tokens,
            max_batch_size=limits.max_batch_size,
            max_step_tokens=limits.max_step_tokens,
            ceiling_tokens_per_second=bytes_per_second / (blueprint.parts.step_bytes(1) + memory.state_traffic),
        )

    def compile(self, choice: Choice) -> Plan:
        """Returns the estimate. If that fits, the TPU's compiler checks the largest step, with weights and cache."""
        plan = self.estimate(choice)
        if not plan.fits:
            return plan
        blueprint = self._blueprint(choice)
        assert isinstance(blueprint.runtime, AbsentSlice)
        plan = replace(plan, compiled=True)
        try:
            size = blueprint.runtime.temporary_bytes(blueprint.stages.layers(blueprint.limits.token_buckets[-1]).graph)
        except DeviceError as error:
            return replace(plan, fits=False, problem=str(error))
        temporaries = size * _devices_used_per_chip(blueprint, choice)
        plan = replace(plan, temporary_bytes_per_chip=temporaries)
        if temporaries + plan.weight_bytes_per_chip + plan.cache_bytes_per_chip > plan.memory_bytes_per_chip:
            return replace(plan, fits=False, problem=f"the largest step needs {gibibytes(temporaries)} for temporaries")
        return plan

    def alternatives(self, choice: Choice) -> list[Choice]:
        """Returns what fits by arithmetic: other options on this slice, and the smallest slice with these options."""
        options = choice.options
        narrow_cache = replace(options, cache_dtype=options.cache_dtype or "fp8_e4m3fn")
        default_sizes = replace(
            options, max_total_tokens=None, cache_tokens=None, max_batch_size=None, max_step_tokens=None
        )
        fitting = []
        for quantize in ("int8", "int4"):  # the mildest that is enough
            rounded = Choice(choice.tpu, replace(options, quantize=quantize))
            if rounded != choice and self._fits(rounded):
                fitting.append(rounded)
                break
        for changed in (narrow_cache, default_sizes):
            if changed != options and self._fits(Choice(choice.tpu, changed)):
                fitting.append(Choice(choice.tpu, changed))
        for larger in self._larger_slices(choice):
            if self._fits(larger):
                fitting.append(larger)
                break
        return fitting

    def _larger_slices(self, choice: Choice) -> Iterator[Choice]:
        """Yields the slices to try in place of this one: its own generation's first, and the smallest first.

        One whose memory is less than the weights is not worth sharding for.
        """
        blueprint = self._blueprint(choice)
        options = replace(choice.options, tensor_parallel=None)
        own_generation = choice.tpu.generation
        formats = [stored.format for stored in self._stored.values()]
        if options.rounding:
            formats.append(ROUNDINGS[options.rounding])
        least_bits = min((format.element.bits for format in formats), default=16)
        least_bytes = blueprint.parts.parameter_count * least_bits // 8
        slices = [Slice(generation, chips) for generation in GENERATIONS for chips in generation.topologies]
        slices.sort(key=lambda tpu: (tpu.generation != own_generation, tpu.chips))
        for tpu in slices:
            is_no_larger = tpu.generation == own_generation and tpu.devices <= blueprint.runtime.devices
            if not is_no_larger and tpu.usable_bytes > least_bytes:
                yield Choice(tpu, options)

    def _fits(self, choice: Choice) -> bool:
        try:
            return self.estimate(choice).fits
        except (InvalidInputError, UnsupportedError):
            return False

    def _blueprint(self, choice: Choice) -> Blueprint:
        if choice not in self._blueprints:
            runtime = AbsentSlice(choice.tpu, choice.options.tensor_parallel)
            context = self._context(choice.options)
            self._blueprints[choice] = Blueprint.of(self._module, runtime, choice.options, context, stored=self._stored)
        return self._blueprints[choice]

    def _context(self, options: LoadOptions) -> int:
        """Chooses once for each length that is asked for, so that a warning is not repeated."""
        if options.max_total_tokens not in self._contexts:
            self._contexts[options.max_total_tokens] = choose_context(self._module, options)
        return self._contexts[options.max_total_tokens]

    def _listed_bytes(self) -> int | None:
        """Returns the size of the weight files, or None unless every one is there to be measured."""
        try:
            found = locate(self._repository)
            files = {found} if isinstance(found, str) else set(found.values())
            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                sizes = [size or 0 for size in pool.map(self._repository.size, files)]
        except CheckpointError:
            return None
        return sum(sizes) if all(sizes) else None

    def _estimated_bytes(self) -> int:
        total = 0
        for name, weight in self._module.named_parameters():
            if stored := self._in_files.get(name):
                total += _packed_bytes(stored.format, (weight.mT if stored.transposed else weight).shape)
            else:
                total += weight.numel() * stated_dtype(self._config).itemsize
        return total


def _shortage(blueprint: Blueprint, choice: Choice) -> str:
    """Says by how much a model does not fit: in tokens of the cache or, if there is room for none, in bytes."""
    memory = blueprint.memory
    spare = room_for_pages(memory, choice.options)
    if 0 < memory.per_token <= spare:
        tokens = spare // memory.per_token
        if not choice.options.cache_tokens:
            tokens = memory.paging.longest(tokens, blueprint.context)
        return f"there is room to cache only {tokens} tokens"
    missing = max(0, -spare) * _devices_used_per_chip(blueprint, choice)
    return f"each chip is {gibibytes(missing)} short, before any cache"


def _packed_bytes(format: Format, shape: tuple[int, ...]) -> int:
    values, *others = format.part_types(shape).values()
    return prod(values.shape) * format.element.bits // 8 + sum(prod(x.shape) * x.dtype.itemsize for x in others)


def _devices_used_per_chip(blueprint: Blueprint, choice: Choice) -> int:
    return min(blueprint.runtime.devices, choice.tpu.generation.devices_per_chip)
