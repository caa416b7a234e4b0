"""Finds and fetches a checkpoint's tokenizer files, and has transformers load them."""

from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from transformers import AutoTokenizer

from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.hub import CONFIG, Repository
from optimum_tpu.errors import CheckpointError
from optimum_tpu.loading.description import find_base, read_config
from optimum_tpu.options import LoadOptions

_SETTINGS = "tokenizer_config.json"
# transformers asks for each of these whatever the tokenizer, so its cache knows of them all.
_COMMON_FILES = (_SETTINGS, "tokenizer.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_VOCABULARIES = (
    "vocab.json vocab.txt merges.txt tokenizer.model spiece.model sentencepiece.bpe.model tekken.json emoji.json "
    "bpe.codes dict.txt *vocab*.json *.model *.model.v* *.spm *.tiktoken *.tokenizer tokenizer.*.json"
).split()


def load_tokenizer(model_id: str | Repository, options: LoadOptions) -> Any:
    """Returns transformers' tokenizer of a checkpoint. An adapter that has none uses its base model's."""
    repository = Repository.of(model_id, options)
    if repository.find(_SETTINGS) is None:
        repository, _ = find_base(repository, options)
    with explained(repository.model_id, "tokenizer"):
        _fetch_files(repository)
        keywords = {"trust_remote_code": options.trust_remote_code, **repository.hub_keywords}
        has_own_code = "auto_map" in (repository.json(_SETTINGS) or {})
        if repository.is_local or has_own_code:  # only that code knows which other files it needs
            return AutoTokenizer.from_pretrained(repository.model_id, **keywords)
        # Given a Hub id, transformers looks for templates and vocabularies in a list that it needs the Hub for.
        tokenizer = AutoTokenizer.from_pretrained(repository.folder, config=_model_config(repository), **keywords)
    tokenizer.name_or_path = repository.model_id
    return tokenizer


def _fetch_files(repository: Repository) -> None:
    """Downloads the tokenizer's files. transformers would take one that fails to download for an absent one."""
    if all(repository.is_settled(name) for name in _COMMON_FILES):
        return
    patterns = [_NAMED_TEMPLATES]
    if repository.is_online or not repository.on_disk("tokenizer.json"):
        patterns += _VOCABULARIES
    names = repository.names()
    if names is None:
        names = [pattern for pattern in patterns if "*" not in pattern and repository.is_online]
    wanted = [name for name in names if any(_matches(name, pattern) for pattern in patterns)]
    for name in (*wanted, *_COMMON_FILES):  # the common files come last, as the sign that all are there
        repository.find(name)


def _matches(name: str, pattern: str) -> bool:
    return PurePosixPath("/", name).match(f"/{pattern}")


def _model_config(repository: Repository) -> Any:
    """Returns the config under its Hub id, by which transformers corrects the class of some tokenizers."""
    if repository.is_online:
        repository.find(CONFIG)
    if repository.on_disk(CONFIG):
        with suppress(CheckpointError):  # a tokenizer does not need an architecture that transformers knows
            return read_config(repository)
    return None
