"""The file that goes with an output and says which job wrote it, so that only the same job can add to it."""

import codecs
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from optimum_tpu.batch.readers.inputs import Input, is_cut_in_stretches
from optimum_tpu.batch.settings import Settings
from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.hub import ADAPTER_CONFIG, CONFIG, Repository
from optimum_tpu.checkpoint.sentence_files import read_recipe
from optimum_tpu.errors import CheckpointError, InvalidInputError
from optimum_tpu.loading.adapters import repository_of
from optimum_tpu.loading.description import find_base
from optimum_tpu.options import LoadOptions

_VERSION = 2  # of this file, its fingerprints, the numbering of rows and the names of parts
_OUTPUT_VERSIONS = {"jsonl": 2, "parquet": 1, "openai": 1}
_LIMITS = ("max_new_tokens", "max_total_tokens")  # a row that failed for one of these would only fail again
_MAX_SHOWN_CHARACTERS = 200
# Other load options only change the speed, so a job may resume on other devices or with a smaller batch.
_DECISIVE_OPTIONS = ("subfolder", "dtype", "quantize", "cache_dtype", "max_total_tokens")
_MODEL_FILES = (
    "config.json generation_config.json adapter_config.json *.safetensors pytorch_model*.bin adapter_model.bin "
    "tokenizer.* tokenizer_config.json special_tokens_map.json added_tokens.json vocab.* merges.txt chat_template.*"
).split()
# Older quantizers keep their settings in these. They have a digest of their own, which earlier manifests lack.
_QUANTIZER_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_BEFORE_QUANTIZER_DIGEST = "/"
# A large file is sampled: to read all the weights twice would double the time to start.
_SAMPLES = 256
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class Manifest:
    """What decides a job's results. Names are never compared: on a new machine, the files may lie elsewhere."""

    model: dict[str, Any]
    inputs: list[dict[str, Any]]
    settings: dict[str, Any]
    output_format: str = "jsonl"
    version: int = _VERSION

    @classmethod
    def of(
        cls, model_id: str | Repository, options: LoadOptions, inputs: Sequence[Input], settings: Settings
    ) -> "Manifest":
        repository = Repository.of(model_id, options)
        model = {"name": repository.model_id, "fingerprint": _model_fingerprint(repository, options)}
        files = [input.description() for input in inputs]
        given = settings.given() | _decisive_options(options)
        if sources := options.adapter_sources:
            given["lora_adapters"] = {x.name: _fingerprint(repository_of(x, options), ADAPTER_CONFIG) for x in sources}
        if settings.embed:
            given["embedding_recipe"] = asdict(read_recipe(repository))
        if "shard" in given and is_cut_in_stretches(inputs):
            given["shards_are_stretches"] = True
        as_stored = json.loads(json.dumps(given))  # with lists for tuples and text for keys, to compare with a file's
        return cls(model, files, as_stored, settings.output_format or "jsonl")

    @classmethod
    def parse(cls, content: bytes, name: str) -> "Manifest":
        """Returns a stored manifest, or refuses one that is damaged or from a newer release."""
        try:
            stored = json.loads(content)
            format = stored.get("output_format", "jsonl")
            known = {"version": _VERSION, "output_version": _OUTPUT_VERSIONS.get(format, 0)}
            newer = [f"{field} {stored[field]}" for field in known if stored.get(field, 0) > known[field]]
            if not newer:
                model = {"name": stored["model"]["name"], "fingerprint": stored["model"]["fingerprint"]}
                inputs = [{"name": file["name"], **file} for file in stored["inputs"]]
                return cls(model, inputs, {**stored["settings"]}, format, stored.get("version", 1))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidInputError(f"{name} is damaged ({error!r}): restore it, or choose another output") from None
        raise InvalidInputError(f"{name} has {newer[0]}, from a newer release: upgrade optimum-tpu to resume the job")

    def content(self) -> bytes:
        stored = {
            "version": self.version,
            "output_format": self.output_format,
            "output_version": _OUTPUT_VERSIONS[self.output_format],
            "model": self.model,
            "inputs": self.inputs,
            "settings": self.settings,
        }
        return json.dumps(stored, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    @property
    def rows(self) -> int | None:
        counts = [file["rows"] for file in self.inputs]
        return None if None in counts else sum(counts)

    def for_all_shards(self) -> "Manifest":
        """Returns the manifest that the job's shards have in common, which says only how many there are."""
        settings = dict(self.settings)
        if shard := settings.pop("shard", None):
            _, settings["shards"] = shard
        return replace(self, settings=settings)

    def difference(self, earlier: "Manifest", retry_errors: bool = False) -> str | None:
        """Returns what the earlier job was run with that this one is not, or None if they are the same job."""
        if self.output_format != earlier.output_format:
            return f"another output format ({earlier.output_format})"
        if not _is_same_model(self.model["fingerprint"], earlier.model["fingerprint"]):
            return f"another model ({earlier.model['name']} at {earlier.model['fingerprint']})"
        if len(self.inputs) != len(earlier.inputs):
            return f"other input files ({', '.join(file['name'] for file in earlier.inputs)})"
        if (setting := self._changed_setting(earlier, retry_errors)) is not None:
            change = f"`{setting}` was {earlier._shown(setting)}, and is now {self._shown(setting)}"
            hint = ", which only --retry-errors allows" if setting in _LIMITS else ""
            return f"another setting ({change}{hint})"
        for new, old in zip(self.inputs, earlier.inputs):
            if _without_name(new) != _without_name(old):
                return f"another input ({new['name']} differs from what {old['name']} held then)"
        return None

    def _changed_setting(self, earlier: "Manifest", retry_errors: bool) -> str | None:
        """Returns the name of the first setting that differs from the earlier job's, and may not."""
        names = self.settings.keys() | earlier.settings.keys()
        if retry_errors:
            names.difference_update(_LIMITS)
        if earlier.version == 1 and "encoding" not in earlier.settings and self._names_utf_16:
            names.remove("encoding")  # that release recognised more files as UTF-16 without being given the name
        changed = [name for name in names if self.settings.get(name) != earlier.settings.get(name)]
        return min(changed, default=None)

    @property
    def _names_utf_16(self) -> bool:
        return codecs.lookup(self.settings.get("encoding", "utf-8")).name.startswith("utf-16")

    def _shown(self, setting: str) -> str:
        return json.dumps(self.settings[setting])[:_MAX_SHOWN_CHARACTERS] if setting in self.settings else "unset"


def _is_same_model(fingerprint: str, stored: str) -> bool:
    """Whether a stored fingerprint is this one, with or without the digest of the quantizer's files."""
    without_quantizer, _, _ = fingerprint.partition(_BEFORE_QUANTIZER_DIGEST)
    return stored in (fingerprint, without_quantizer)


def _without_name(file: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in file.items() if key != "name"}


def _decisive_options(options: LoadOptions) -> dict[str, Any]:
    """Returns the load options that affect results, where they were given."""
    values = {name: getattr(options, name) for name in _DECISIVE_OPTIONS}
    values["quantize"] = options.rounding  # the same under each of its names
    return {name: value for name, value in values.items() if value not in (None, "auto")}


def _model_fingerprint(repository: Repository, options: LoadOptions) -> str:
    """Returns a checkpoint's fingerprint. An adapter's is joined to its base model's."""
    base, adapter = find_base(repository, options)
    if adapter:
        return f"{_fingerprint(repository, ADAPTER_CONFIG)}+{_fingerprint(base, CONFIG)}"
    return _fingerprint(base, CONFIG)


def _fingerprint(repository: Repository, config: str) -> str:
    """Returns the commit of a model on the Hub. For a folder, it is a digest of the files beside `config`."""
    config_path = repository.find(config)
    if config_path is None:
        raise CheckpointError(f"cannot find the {config} of {repository.model_id}: check the name and the connection")
    if repository.commit:
        return repository.commit
    with explained(repository.model_id, "files"):
        fingerprint = _digest(_files_in(config_path.parent, _MODEL_FILES))
        if config == CONFIG and (quantizer_files := _files_in(config_path.parent, _QUANTIZER_FILES)):
            fingerprint += _BEFORE_QUANTIZER_DIGEST + _digest(quantizer_files)
    return fingerprint


def _files_in(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(b"%s %d\n" % (os.fsencode(path.name), size))
        stride = max(_SAMPLE_BYTES, size // _SAMPLES)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
