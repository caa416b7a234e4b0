"""The file beside an output that says which job wrote it, so that only the same job can add to it."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from optimum_tpu.batch.readers.inputs import Input
from optimum_tpu.batch.settings import Settings
from optimum_tpu.checkpoint import lora
from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.hub import CONFIG, Repository
from optimum_tpu.errors import CheckpointError, InvalidInputError
from optimum_tpu.loading.load import find_base
from optimum_tpu.options import LoadOptions

# The first covers this file, its fingerprints and the numbering of rows; the second the output's lines.
_VERSIONS = {"version": 1, "output_version": 1}
# Other load options only change the speed, so a job may resume on other devices or with a smaller batch.
_DECISIVE_OPTIONS = ("subfolder", "dtype", "quantize", "cache_dtype", "max_total_tokens")
_MODEL_FILES = (
    "config.json generation_config.json adapter_config.json *.safetensors pytorch_model*.bin adapter_model.bin "
    "tokenizer.* tokenizer_config.json special_tokens_map.json added_tokens.json vocab.* merges.txt chat_template.*"
).split()
# A large file is sampled: to read all the weights twice would double the time to start.
_SAMPLES = 256
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class Manifest:
    """What decides a job's results. Names are never compared: on a new machine, the files may lie elsewhere."""

    model: dict[str, Any]
    inputs: list[dict[str, Any]]
    settings: dict[str, Any]

    @classmethod
    def of(
        cls, model_id: str | Repository, options: LoadOptions, inputs: Sequence[Input], settings: Settings
    ) -> "Manifest":
        repository = Repository.of(model_id, options)
        model = {"name": repository.model_id, "fingerprint": _model_fingerprint(repository, options)}
        files = [
            {"name": str(input.path), "format": input.format, "rows": input.rows, "sha256": input.sha256}
            for input in inputs
        ]
        given = settings.given() | _decisive_options(options)
        as_stored = json.loads(json.dumps(given))  # with lists for tuples and text for keys, to compare with a file's
        return cls(model, files, as_stored)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        """Returns a stored manifest, or refuses one that is damaged or from a newer release."""
        try:
            stored = json.loads(path.read_bytes())
            newer = [f"{name} {stored[name]}" for name, known in _VERSIONS.items() if stored.get(name, 0) > known]
            if not newer:
                return cls._from_stored(stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidInputError(f"{path} is damaged ({error!r}): restore it, or choose another output") from None
        raise InvalidInputError(f"{path} has {newer[0]}, from a newer release: upgrade optimum-tpu to resume the job")

    @classmethod
    def _from_stored(cls, stored: Any) -> "Manifest":
        """Returns the manifest in a file's JSON. Raises if that lacks anything that `difference` looks up."""
        model = {"name": stored["model"]["name"], "fingerprint": stored["model"]["fingerprint"]}
        inputs = [{"name": file["name"], **file} for file in stored["inputs"]]
        return cls(model, inputs, {**stored["settings"]})

    def write(self, path: Path) -> None:
        """Writes it through to the disk. It is only trusted once the output has a row, by when it is whole."""
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            print(json.dumps(_VERSIONS | asdict(self), indent=2, ensure_ascii=False), file=file, flush=True)
            os.fsync(file.fileno())

    @property
    def rows(self) -> int:
        return sum(file["rows"] for file in self.inputs)

    def difference(self, earlier: "Manifest") -> str | None:
        """Returns what the earlier job was run with that this one is not, or None if they are the same job."""
        if self.model["fingerprint"] != earlier.model["fingerprint"]:
            return f"another model ({earlier.model['name']} at {earlier.model['fingerprint']})"
        if len(self.inputs) != len(earlier.inputs):
            return f"other input files ({', '.join(file['name'] for file in earlier.inputs)})"
        for name in sorted(self.settings.keys() | earlier.settings.keys()):
            if self.settings.get(name) != earlier.settings.get(name):
                return f"another setting (`{name}` was {earlier._shown(name)}, and is now {self._shown(name)})"
        for new, old in zip(self.inputs, earlier.inputs):
            if _without_name(new) != _without_name(old):
                return f"another input ({new['name']} differs from what {old['name']} held then)"
        return None

    def _shown(self, setting: str) -> str:
        return json.dumps(self.settings[setting]) if setting in self.settings else "unset"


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
        return f"{_fingerprint(repository, lora.CONFIG)}+{_fingerprint(base, CONFIG)}"
    return _fingerprint(base, CONFIG)


def _fingerprint(repository: Repository, config: str) -> str:
    """Returns the commit of a model on the Hub. For a folder, it is a digest of the files beside `config`."""
    config_path = repository.find(config)
    if config_path is None:
        raise CheckpointError(f"cannot find the {config} of {repository.model_id}: check the name and the connection")
    if repository.commit:
        return repository.commit
    with explained(repository.model_id, "files"):
        return _folder_digest(config_path.parent)


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    paths = {path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()}
    for path in sorted(paths):
        size = path.stat().st_size
        digest.update(b"%s %d\n" % (os.fsencode(path.name), size))
        stride = max(_SAMPLE_BYTES, size // _SAMPLES)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
