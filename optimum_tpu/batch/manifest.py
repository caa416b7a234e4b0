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
from optimum_tpu.checkpoint.hub import Repository, explained
from optimum_tpu.errors import CheckpointError, InvalidInputError
from optimum_tpu.loading.load import find_base
from optimum_tpu.options import LoadOptions

# The first covers this file, its fingerprints and the numbering of rows; the second the output's lines.
_VERSIONS = {"version": 1, "output_version": 1}
# Other load options only change the speed, so a job may resume on other devices or with a smaller batch.
_DECISIVE_OPTIONS = ("subfolder", "dtype", "quantize", "max_total_tokens")
_MODEL_FILES = (
    "config.json generation_config.json adapter_config.json *.safetensors pytorch_model*.bin adapter_model.bin "
    "tokenizer.* tokenizer_config.json special_tokens_map.json added_tokens.json vocab.* merges.txt chat_template.*"
).split()
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


@dataclass(frozen=True)
class Manifest:
    """Names are kept for messages and never compared: on a new machine, the files may lie elsewhere."""

    model: dict[str, Any]
    inputs: list[dict[str, Any]]
    settings: dict[str, Any]

    @classmethod
    def of(
        cls, model_id: str | Repository, options: LoadOptions, inputs: Sequence[Input], settings: Settings
    ) -> "Manifest":
        repository = Repository.of(model_id, options)
        base, adapter = find_base(repository, options)
        marks = [_fingerprint(repository, lora.CONFIG)] if adapter else []
        model = {"name": repository.model_id, "fingerprint": "+".join([*marks, _fingerprint(base, "config.json")])}
        files = [{"name": str(x.path), "format": x.format, "rows": x.rows, "sha256": x.sha256} for x in inputs]
        chosen = {name: value for name in _DECISIVE_OPTIONS if (value := getattr(options, name)) not in (None, "auto")}
        return cls(model, files, json.loads(json.dumps(settings.chosen() | chosen)))

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            stored = json.loads(path.read_bytes())
            newer = [f"{name} {stored[name]}" for name, known in _VERSIONS.items() if stored.get(name, 0) > known]
            if not newer:
                model = {name: stored["model"][name] for name in ("name", "fingerprint")}
                return cls(model, [{"name": file["name"], **file} for file in stored["inputs"]], {**stored["settings"]})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidInputError(f"{path} is damaged ({error!r}): restore it, or choose another output") from None
        raise InvalidInputError(f"{path} has {newer[0]}, from a newer release: upgrade optimum-tpu to resume the job")

    def write(self, path: Path) -> None:
        """It is only trusted once the output has a row, by when it is whole and on the disk."""
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            print(json.dumps(_VERSIONS | asdict(self), indent=2, ensure_ascii=False), file=file, flush=True)
            os.fsync(file.fileno())

    @property
    def rows(self) -> int:
        return sum(file["rows"] for file in self.inputs)

    def difference(self, earlier: "Manifest") -> str | None:
        if self.model["fingerprint"] != earlier.model["fingerprint"]:
            return "another model ({name} at {fingerprint})".format(**earlier.model)
        if len(self.inputs) != len(earlier.inputs):
            return f"other input files ({', '.join(file['name'] for file in earlier.inputs)})"
        for name in sorted(self.settings.keys() | earlier.settings.keys()):
            then, now = (json.dumps(x.settings[name]) if name in x.settings else "unset" for x in (earlier, self))
            if self.settings.get(name) != earlier.settings.get(name):
                return f"another setting (`{name}` was {then}, and is now {now})"
        for new, old in zip(self.inputs, earlier.inputs):
            if new | {"name": old["name"]} != old:
                return f"another input ({new['name']} differs from what {old['name']} held then)"
        return None


def _fingerprint(repository: Repository, config: str) -> str:
    """The commit of a model on the Hub. For a folder, a digest of its files."""
    if (path := repository.find(config)) is None:
        raise CheckpointError(f"cannot find the {config} of {repository.model_id}: check the name and the connection")
    if repository.commit:
        return repository.commit
    digest = hashlib.sha256()
    with explained(repository.model_id, "files"):
        for file in sorted({file for pattern in _MODEL_FILES for file in path.parent.glob(pattern) if file.is_file()}):
            size = file.stat().st_size
            digest.update(b"%s %d\n" % (os.fsencode(file.name), size))
            with file.open("rb") as content:
                # A large file is sampled: to read all the weights twice would double the time to start.
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    content.seek(start)
                    digest.update(content.read(_SAMPLE_BYTES))
    return digest.hexdigest()
