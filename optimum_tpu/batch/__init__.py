"""Offline jobs over files. `run_batch` is the one public name."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optimum_tpu.batch.function import run_batch

__all__ = ["run_batch"]


def __getattr__(name: str) -> Any:
    """Imports the frameworks on first use, so that the command can refuse a bad file without waiting for them."""
    if name != "run_batch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optimum_tpu.batch.function import run_batch

    return run_batch
