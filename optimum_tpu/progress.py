"""Progress bars for what a caller waits for. They follow transformers' switch, and leave nothing behind."""

from collections.abc import Collection
from concurrent.futures import Future, wait
from typing import Any

from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

_TICK_SECONDS = 1.0


def progress_bar(description: str, total: int, **options: Any) -> tqdm:
    disable = None if is_progress_bar_enabled() else True  # None shows it only on a terminal or in a notebook
    return tqdm(desc=description, total=total, leave=False, disable=disable, **options)


def wait_with_progress(futures: Collection[Future], description: str) -> None:
    """Waits for all, and raises the first one's error. A wait of over a second shows a bar, whose clock keeps going."""
    _, pending = wait(futures, _TICK_SECONDS)
    if pending:
        with progress_bar(description, len(futures), bar_format="{l_bar}{bar}| {n}/{total} [{elapsed}]") as bar:
            while pending:
                bar.n = len(futures) - len(pending)
                bar.refresh()
                _, pending = wait(pending, _TICK_SECONDS)
    for future in futures:
        future.result()
