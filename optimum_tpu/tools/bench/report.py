"""Results as lines, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from optimum_tpu.tools.bench.results import Result


def line(result: Result) -> str:
    parts = [f"{result.name}: {result.value:,.1f} {result.unit}"]
    if result.ceiling:
        parts.append(f"{result.value / result.ceiling:.0%} of the ceiling ({result.ceiling:,.0f})")
    parts += [f"{result.value / value:.2f} × {name} ({value:,.1f})" for name, value in result.peers.items()]
    details = ", ".join(f"{name} {value:.3g}" for name, value in result.details.items())
    return "; ".join(parts) + (f"\n    {details}" if details else "")


def write(folder: Path, setting: dict[str, Any], results: list[Result]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "bench.json").write_text(json.dumps({**setting, "results": list(map(asdict, results))}, indent=1) + "\n")
    plot(folder / "bench.png", f"{setting['model']} on {setting['device']}", results)


def plot(path: Path, title: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(
        figsize=(8, 0.6 + sum(0.5 + 0.25 * (1 + len(x.peers) + bool(x.ceiling)) for x in results)), layout="constrained"
    )
    figure.suptitle(title, parse_math=False)
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results):
        bars = {"optimum-tpu": result.value, **result.peers, **({"ceiling": result.ceiling} if result.ceiling else {})}
        drawn = axes.barh(list(bars), list(bars.values()), color=["#1a73e8"] + ["#b0b5bb"] * (len(bars) - 1))
        axes.bar_label(drawn, fmt="{:,.1f}", padding=3, fontsize=8)
        axes.set_title(f"{result.name} ({result.unit})", loc="left", fontsize=10)
        axes.set(xticks=[], frame_on=False, xlim=(0, max(bars.values()) * 1.12), ylim=(len(bars) - 0.5, -0.5))
        axes.tick_params(length=0, labelsize=8)
    figure.savefig(path, dpi=110)
