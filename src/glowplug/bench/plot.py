"""A PNG of a run: a panel for each layer, with our time beside each peer's."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from glowplug._util.integers import ceil_div
from glowplug._util.text import printable
from glowplug.bench.results import Report, Result
from glowplug.tuning.timing import US_PER_SECOND, Timing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS = 120
_MAX_COLUMNS = 4
_OURS = "Glowplug"
# In inches.
_PANEL_WIDTH = 4.4
_PANEL_HEIGHT = 3.2
_TITLE_HEIGHT = 0.4
_MIN_WIDTH = 6
# More labels than this on an axis are slanted, so that they do not overlap.
_MAX_LEVEL_LABELS = 4
_SLANT_DEGREES = 35
# The bars of one size together take this share of the distance to the next size.
_BAR_GROUP_WIDTH = 0.8

# One library's timings in a panel, by the position of their size on the x axis.
_Series = dict[int, Timing]


def require_matplotlib() -> None:
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ValueError("a plot needs matplotlib, which the extra `plot` installs") from error


def save_plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = _panels(report)[:MAX_PANELS]
    columns = max(1, min(len(panels), _MAX_COLUMNS))
    rows = max(1, ceil_div(len(panels), columns))
    width = max(_PANEL_WIDTH * columns, _MIN_WIDTH)
    height = _PANEL_HEIGHT * rows + _TITLE_HEIGHT
    colors = _colors(report)
    # Names come from users' files, so a dollar sign must not start a formula.
    with rc_context({"text.parse_math": False, "font.size": 8}):
        figure = Figure(figsize=(width, height), layout="constrained")
        figure.suptitle(_title(report))
        for number, results in enumerate(panels, start=1):
            _draw_panel(figure.add_subplot(rows, columns, number), results, colors)
        figure.savefig(path, format="png", dpi=100)


def _panels(report: Report) -> list[list[Result]]:
    """Group the results that have a time by what was measured, and on which layer."""
    panels: dict[tuple[str, str], list[Result]] = {}
    for result in report.results:
        if result.timing is not None:
            panels.setdefault((result.measure, result.layer), []).append(result)
    return list(panels.values())


def _colors(report: Report) -> dict[str, str]:
    """Give each library one of matplotlib's default colours, the same in every panel."""
    colors = {_OURS: "C0"}
    for result in report.results:
        for name in result.peers:
            colors.setdefault(name, f"C{len(colors)}")
    return colors


def _title(report: Report) -> str:
    if report.device is None:
        machine = f"No GPU: host time on {report.host['cpu']}"
    else:
        machine = report.device["name"]
    return printable(f"{machine} (lower is better)")


def _draw_panel(axes: "Axes", results: Sequence[Result], colors: dict[str, str]) -> None:
    first = results[0]
    axes.set_title(printable(f"{first.measure}: {first.layer}"))
    if first.measure == "device":
        _draw_lines(axes, results, colors)
    else:
        _draw_bars(axes, results, colors)
    labels = [result.size for result in results]
    rotation = _SLANT_DEGREES if len(labels) > _MAX_LEVEL_LABELS else 0
    axes.set_xticks(range(len(labels)), labels, rotation=rotation)
    axes.legend(frameon=False)


def _series_by_library(results: Sequence[Result]) -> dict[str, _Series]:
    series: dict[str, _Series] = {}
    for position, result in enumerate(results):
        for name, timing in {_OURS: result.timing, **result.peers}.items():
            if isinstance(timing, Timing):
                series.setdefault(name, {})[position] = timing
    return series


def _draw_lines(axes: "Axes", results: Sequence[Result], colors: dict[str, str]) -> None:
    """Draw each median in a band of its spread, above the least time that the card allows."""
    for name, series in _series_by_library(results).items():
        positions = list(series)
        medians = [timing.time_us for timing in series.values()]
        lows = [timing.low_us for timing in series.values()]
        highs = [timing.high_us for timing in series.values()]
        axes.plot(positions, medians, ".-", color=colors[name], label=name)
        axes.fill_between(positions, lows, highs, color=colors[name], alpha=0.2, linewidth=0)
    limits_us = [each.timing.time_us * each.facts["share"] for each in results if each.timing]
    axes.plot(limits_us, "--", color="gray", label="the card's limit")
    axes.set(yscale="log", ylabel="µs")
    # The default labels of a log axis are formulas, which are turned off.
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def _draw_bars(axes: "Axes", results: Sequence[Result], colors: dict[str, str]) -> None:
    unit, us_per_unit = ("s", US_PER_SECOND) if results[0].measure == "warmup" else ("µs", 1)
    series_by_library = _series_by_library(results)
    bar_width = _BAR_GROUP_WIDTH / len(series_by_library)
    for index, (name, series) in enumerate(series_by_library.items()):
        # From the middle of the group to the middle of this library's bar.
        offset = (index + 0.5) * bar_width - _BAR_GROUP_WIDTH / 2
        centres = [position + offset for position in series]
        heights = [timing.time_us / us_per_unit for timing in series.values()]
        bars = axes.bar(centres, heights, bar_width, color=colors[name], label=name)
        axes.bar_label(bars, fmt="%.1f")
    axes.set(ylabel=unit)
    # Leave room for the legend.
    axes.margins(y=0.3)
