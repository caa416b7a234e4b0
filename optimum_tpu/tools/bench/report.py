"""Results as lines, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from optimum_tpu.tools.bench.results import Result

_OUR_COLOUR = "#1a73e8"
_OTHERS_COLOUR = "#b0b5bb"
_WIDTH_INCHES = 8
_TITLE_INCHES = 0.6
_HEADING_INCHES = 0.5  # of each result
_BAR_INCHES = 0.25


def line(result: Result) -> str:
    """Returns a result as text, with its ratio to its ceiling and to each peer."""
    parts = [f"{result.name}: {result.value:,.1f} {result.unit}"]
    if result.ceiling:
        parts.append(f"{result.value / result.ceiling:.0%} of the ceiling ({result.ceiling:,.0f})")
    for name, value in result.peers.items():
        parts.append(f"{result.value / value:.2f} × {name} ({value:,.1f})")
    text = "; ".join(parts)
    if result.details:
        text += "\n    " + ", ".join(f"{name} {value:.3g}" for name, value in result.details.items())
    return text


def write(folder: Path, setup: dict[str, Any], results: list[Result]) -> None:
    """Writes `bench.json` and `bench.png`. `setup` says what was measured, and has its `model` and its `device`."""
    folder.mkdir(parents=True, exist_ok=True)
    document = {**setup, "results": [asdict(result) for result in results]}
    (folder / "bench.json").write_text(json.dumps(document, indent=1) + "\n")
    plot(folder / "bench.png", f"{setup['model']} on {setup['device']}", results)


def plot(path: Path, title: str, results: list[Result]) -> None:
    """Draws a group of bars for each result."""
    from matplotlib.figure import Figure  # every command imports this module, and few need to wait for that

    height = _TITLE_INCHES + sum(_HEADING_INCHES + _BAR_INCHES * len(_bars(result)) for result in results)
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results):
        bars = _bars(result)
        colours = [_OUR_COLOUR] + [_OTHERS_COLOUR] * (len(bars) - 1)
        drawn = axes.barh(list(bars), list(bars.values()), color=colours)
        axes.bar_label(drawn, fmt="{:,.1f}", padding=3, fontsize=8)
        axes.set_title(f"{result.name} ({result.unit})", loc="left", fontsize=10)
        axes.set_xlim(0, max(bars.values()) * 1.12)  # with room for the longest bar's label
        axes.set_ylim(len(bars) - 0.5, -0.5)  # the first bar on top
        axes.set(xticks=[], frame_on=False)
        axes.tick_params(length=0, labelsize=8)
    figure.savefig(path, dpi=110)


def _bars(result: Result) -> dict[str, float]:
    bars = {"optimum-tpu": result.value, **result.peers}
    if result.ceiling:
        bars["ceiling"] = result.ceiling
    return bars
