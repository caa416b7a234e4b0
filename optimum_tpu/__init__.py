"""Run Hugging Face causal language models on TPUs: import from here in place of `transformers`."""

from importlib.util import find_spec as _find_spec
from typing import Any

__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    """Resolves names on first use, so that importing the package loads no framework and opens no device."""
    # `from optimum_tpu import submodule` asks here first, and imports the submodule only after an AttributeError.
    if name.startswith("_") or _find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optimum_tpu.api.names import resolve

    return resolve(name)
