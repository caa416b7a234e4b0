"""The one list of load options, shared by Python, the command line and the server."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from optimum_tpu.errors import InvalidInputError, UnsupportedError

Rounding = Literal["int8", "fp8", "int4"]
# The values of `quantize` that round weights at load. `eetq` is text-generation-inference's name for int8.
_ROUNDINGS: dict[str, Rounding] = {"int8": "int8", "fp8": "fp8", "int4": "int4", "eetq": "int8"}
# Its values that only say what the checkpoint is, which is checked at load.
CHECKPOINT_METHODS = ("awq", "gptq", "compressed-tensors", "marlin")
# Its values that mean nothing here, and what to do instead.
_REFUSED_METHODS = {
    "bitsandbytes": "int8 also rounds any checkpoint to 8 bits",
    "bitsandbytes-nf4": "int4 also rounds any checkpoint to 4 bits",
    "bitsandbytes-fp4": "int4 also rounds any checkpoint to 4 bits",
    "exl2": "load a GPTQ or AWQ checkpoint of the model, or the original one with int4",
}
HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "local_files_only", "token")
RUNTIMES = ("jax", "torch_xla")
_DEFAULT_DRAFTS = 4  # for a draft model, where `speculate` is not given
BASE_ADAPTER = "__base__"  # peft's name for no adapter


class AdapterSource(NamedTuple):
    name: str
    model_id: str
    revision: str | None = None

    @classmethod
    def of(cls, name: str, location: str) -> "AdapterSource":
        """Returns the adapter at `location`: a folder, or a Hub id that may end in `@revision`."""
        if not (isinstance(name, str) and name and name != BASE_ADAPTER and location):
            raise InvalidInputError(f"an adapter needs a name other than {BASE_ADAPTER}, and a Hub id or a folder")
        if os.path.isdir(location):
            return cls(name, location)
        model_id, _, revision = location.partition("@")
        return cls(name, model_id, revision or None)


def _name_and_location(entry: str) -> tuple[str, str]:
    """Splits an entry of `--lora-adapters`. An id alone is its own name, without any `@revision`."""
    name, is_named, location = entry.partition("=")
    if is_named:
        return name.strip(), location.strip()
    return entry.partition("@")[0], entry


def _option(help: str, kind: type = str, *, flag: str | None = None, choices: tuple[str, ...] | None = None) -> Any:
    """Returns the field of an option that has a flag. `flag` is text-generation-inference's name, where it differs."""
    metadata = {"help": help, "kind": kind, "flag": flag, "choices": choices}
    return field(default=False if kind is bool else None, metadata=metadata)


def flag_of(option: Field) -> str:
    """Returns the command-line flag of a field of `LoadOptions`."""
    return "--" + (option.metadata["flag"] or option.name.replace("_", "-"))


def supported_quantize(value: str) -> str:
    """Returns a value of `quantize` as it is, unless it is one of text-generation-inference's that cannot run here."""
    if isinstance(value, str) and value in _REFUSED_METHODS:
        raise UnsupportedError(f"quantize (--quantize, QUANTIZE) cannot be {value} here: {_REFUSED_METHODS[value]}")
    return value


def flag_words(flag: str, value: object) -> list[str]:
    """Returns the command-line arguments that give a flag this value."""
    if value is True:
        return [flag]
    if str(value).startswith("-"):  # on its own, it would be read as another flag
        return [f"{flag}={value}"]
    return [flag, str(value)]


@dataclass(frozen=True)
class LoadOptions:
    """Where a checkpoint is read from and how it is run. None asks for a default that suits the model and devices."""

    revision: str | None = _option("branch, tag or commit on the Hub")
    subfolder: str | None = _option("folder inside the repository that holds the checkpoint")
    cache_dir: str | None = _option("where downloads are kept")
    local_files_only: bool = _option("never contact the Hub", bool)
    trust_remote_code: bool = _option("run Python code that the checkpoint ships", bool)
    token: str | bool | None = field(default=None, repr=False)  # no flag: command lines are public, HF_TOKEN is not

    dtype: str | None = _option(
        "type of the weights and the cache (default: the checkpoint's; float32 on a CPU)",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantize: str | None = _option(
        "int8, fp8 or int4 rounds the weights at load; the other values are TGI's (a quantized checkpoint needs none)",
        choices=(*_ROUNDINGS, *CHECKPOINT_METHODS),
    )
    dequantize: bool = False  # expands a quantized checkpoint to `dtype`, as in transformers' `quantization_config`
    cache_dtype: str | None = _option(
        "store keys and values in 8 bits", flag="kv-cache-dtype", choices=("fp8_e4m3fn", "fp8_e5m2")
    )
    runtime: str | None = _option("the XLA front end (default: jax)", choices=RUNTIMES)
    tensor_parallel: int | None = _option("devices to shard over (default: all)", int, flag="num-shard")
    max_total_tokens: int | None = _option("longest sequence, prompt included (default: the model's, if it fits)", int)
    max_batch_size: int | None = _option("sequences in one step (default: from memory)", int)
    max_step_tokens: int | None = _option(
        "tokens in one step; longer prompts are run in chunks", int, flag="max-batch-prefill-tokens"
    )
    cache_tokens: int | None = _option(
        "size of the KV cache (default: from free memory)", int, flag="max-batch-total-tokens"
    )
    kernels: str | None = _option(
        "portable uses no tuned kernel (default: auto, those that pass their check)", choices=("auto", "portable")
    )
    lora_adapters: str | Mapping[str, str | os.PathLike] | None = _option(
        "LoRA adapters that requests may choose, as NAME=ID,NAME=ID; an ID alone is its own name"
    )
    speculate: int | None = _option("drafts that a step may verify for a sequence; replies stay the same", int)
    draft_model: str | None = _option(
        "a small model of the same vocabulary that makes the drafts (default: they are looked up in the text so far)",
        flag="draft-model-id",
    )
    max_loras: int | None = None  # room for adapters that are loaded later, which only Python can do
    max_lora_rank: int | None = None

    def __post_init__(self) -> None:
        if self.quantize:
            supported_quantize(self.quantize)
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None:
                continue
            choices = option.metadata.get("choices")
            if choices and value not in choices:
                raise InvalidInputError(f"{option.name} must be one of {', '.join(choices)}, not {value!r}")
            least = 0 if option.name == "speculate" else 1  # text-generation-inference takes 0 for none
            if option.type == int | None and (type(value) is not int or value < least):
                raise InvalidInputError(f"{option.name} must be a positive integer, not {value!r}")
        self._check_adapters()
        self._check_draft_model()

    def _check_draft_model(self) -> None:
        if not isinstance(self.draft_model, str | os.PathLike | None):
            raise InvalidInputError("draft_model must be a Hub id or a folder: give a loaded one as `assistant_model`")
        if self.draft_model and self.speculate == 0:
            raise InvalidInputError("draft_model (--draft-model-id) would never be used with speculate=0")

    def _check_adapters(self) -> None:
        names = [source.name for source in self.adapter_sources]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidInputError(f"lora_adapters (--lora-adapters) has two adapters named {twice[0]!r}")
        if self.max_loras and self.max_loras < len(names):
            raise InvalidInputError(f"max_loras is {self.max_loras}, but lora_adapters has {len(names)}")
        if self.max_lora_rank and not (names or self.max_loras):
            raise InvalidInputError("max_lora_rank needs max_loras or lora_adapters")

    @property
    def adapter_sources(self) -> list[AdapterSource]:
        """The adapters of `lora_adapters`, which may be text as text-generation-inference takes it."""
        given = self.lora_adapters or {}
        if isinstance(given, str):
            pairs = [_name_and_location(entry.strip()) for entry in given.split(",") if entry.strip()]
        elif isinstance(given, Mapping) and all(isinstance(x, str | os.PathLike) for x in given.values()):
            pairs = [(name, os.fspath(location)) for name, location in given.items()]
        else:
            raise InvalidInputError("lora_adapters must map names to Hub ids or folders")
        return [AdapterSource.of(name, location) for name, location in pairs]

    @property
    def max_drafts(self) -> int:
        return self.speculate or (_DEFAULT_DRAFTS if self.draft_model else 0)

    @property
    def rounding(self) -> Rounding | None:
        """What `quantize` asks the weights to be rounded to at load, if anything."""
        return _ROUNDINGS.get(self.quantize or "")

    @property
    def flags(self) -> list[str]:
        """The command-line arguments that give these options."""
        words = []
        for option in OPTIONS_WITH_FLAGS:
            if value := getattr(self, option.name):
                if isinstance(value, Mapping):
                    value = ",".join(f"{name}={os.fspath(location)}" for name, location in value.items())
                words += flag_words(flag_of(option), value)
        return words

    @property
    def hub(self) -> dict[str, Any]:
        """The keywords that transformers' `from_pretrained` functions take to find the same files."""
        return {name: getattr(self, name) for name in HUB_OPTIONS if getattr(self, name) is not None}


OPTIONS_WITH_FLAGS = tuple(option for option in fields(LoadOptions) if option.metadata)
