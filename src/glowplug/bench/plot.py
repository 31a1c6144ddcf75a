"""A PNG of a run: a panel for each layer, with our time beside each peer's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glowplug._util.text import printable
from glowplug.bench.results import Report, Result
from glowplug.bench.timing import Timing

_COLUMNS = 4
MAX_PANELS = 120
_OURS = "Glowplug"


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ValueError("a plot needs matplotlib, which the extra `plot` installs") from error


def save_plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str], list[Result]] = {}
    for result in report.results:
        if result.timing:
            panels.setdefault((result.measure, result.layer), []).append(result)
    shown = list(panels.items())[:MAX_PANELS]
    columns = min(_COLUMNS, len(shown)) or 1
    rows = -(-len(shown) // columns) or 1
    names = dict.fromkeys([_OURS, *(name for r in report.results for name in r.peers)])
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    with rc_context({"text.parse_math": False, "font.size": 8}):
        figure = Figure(figsize=(max(4.4 * columns, 6), 3.2 * rows + 0.4), layout="constrained")
        machine = (report.device or {}).get("name") or f"No GPU: host time on {report.host['cpu']}"
        figure.suptitle(printable(machine) + " (lower is better)")
        for index, ((measure, layer), results) in enumerate(shown):
            axes = figure.add_subplot(rows, columns, index + 1)
            axes.set_title(printable(f"{measure}: {layer}"))
            (_lines if measure == "device" else _bars)(axes, results, colors)
            labels = [result.size for result in results]
            axes.set_xticks(range(len(results)), labels, rotation=35 * (len(labels) > 4))
            axes.legend(frameon=False)
        figure.savefig(path, format="png", dpi=100)


def _series(results: Sequence[Result]) -> dict[str, list[tuple[int, Timing]]]:
    series: dict[str, list[tuple[int, Timing]]] = {}
    for place, result in enumerate(results):
        for name, timing in {_OURS: result.timing, **result.peers}.items():
            if isinstance(timing, Timing):
                series.setdefault(name, []).append((place, timing))
    return series


def _lines(axes: Any, results: Sequence[Result], colors: dict[str, str]) -> None:
    for name, points in _series(results).items():
        places = [place for place, _ in points]
        axes.plot(places, [t.time_us for _, t in points], ".-", color=colors[name], label=name)
        low, high = zip(*((t.low_us, t.high_us) for _, t in points), strict=True)
        axes.fill_between(places, low, high, color=colors[name], alpha=0.2, linewidth=0)
    floors = [r.timing.time_us * r.facts["share"] for r in results if r.timing]
    axes.plot(floors, "--", color="gray", label="the card's limit")
    axes.set(yscale="log", ylabel="µs")
    # The default labels of a log axis are math text.
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def _bars(axes: Any, results: Sequence[Result], colors: dict[str, str]) -> None:
    unit, scale = ("s", 1e-6) if results[0].measure == "warmup" else ("µs", 1)
    series = _series(results)
    width = 0.8 / len(series)
    for index, (name, points) in enumerate(series.items()):
        places = [place + (index + 0.5) * width - 0.4 for place, _ in points]
        heights = [timing.time_us * scale for _, timing in points]
        axes.bar_label(axes.bar(places, heights, width, color=colors[name], label=name), fmt="%.1f")
    axes.set(ylabel=unit)
    axes.margins(y=0.3)
