"""The report's charts, as SVG."""

from __future__ import annotations

import io
import itertools
import math
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from simherd.diagnosis.logs import printable
from simherd.reporting.history import RunHistory, SummaryPoint
from simherd.reporting.seeds import SeedGroup
from simherd.reporting.stats import ELO, GROUP_REWARD, REWARD, SPEED, TRAINERS_OWN
from simherd.specs import Array

# Names stay text: no outlines, and no formula between dollar signs.
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_TITLES = {REWARD: "Mean reward", GROUP_REWARD: "Mean group reward", ELO: "ELO"}
_SPEED = "Agent steps/s"
_BESIDE: Any = "outside right upper"
_MARKERS = "Xv^sDP*o"
_SMALL_COLUMNS, _TITLE_COLUMNS = 3, 46
_MOST_MARKS = 500
_MOST_CODES = 100
"""More than simherd has. A damaged log may have any number."""
_COLORS = [f"C{index}" for index in range(10) if index != 3]  # Red is for failures.
_FAILURE: Any = {"color": "#c62828", "markeredgecolor": "white", "markersize": 9, "zorder": 3}


def behavior_chart(behavior: str, groups: Sequence[SeedGroup]) -> str:
    """Reward and speed over the steps, with every failure where it struck."""
    runs = [run for group in groups for run in group.runs]
    tags = {tag for run in runs for point in run.curves.get(behavior, ()) for tag in point.values}
    panels = [tag for tag in _TITLES if tag in tags] + [_SPEED]
    counts = Counter(failure.cause.code for run in runs for failure in run.failures)
    codes = sorted(code for code, _ in counts.most_common(_MOST_CODES))
    markers = dict(zip(codes, itertools.cycle(_MARKERS)))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 0.6 + 2.1 * len(panels)), layout="constrained")
        lines: dict[str, Artist] = {}
        marks: dict[str, Artist] = {}
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for panel, axes in zip(panels, column, strict=True):
            axes.set_ylabel(_TITLES.get(panel, panel))
            axes.grid(alpha=0.25)
            for group, color in zip(groups, itertools.cycle(_COLORS)):
                drawn = [(run, _curve(run.curves.get(behavior, []), panel)) for run in group.runs]
                drawn = [(run, curve) for run, curve in drawn if np.isfinite(curve[:, 1]).any()]
                if drawn:
                    mean = _draw_band(axes, [curve for _, curve in drawn], color)
                    dots = "." if panel != _SPEED and len(mean) < 40 else ""
                    (lines[group.name],) = axes.plot(*mean.T, color=color, marker=dots)
                for run, curve in drawn:
                    steps = _failure_steps(run, run.curves[behavior], markers)
                    marks |= _mark_failures(axes, curve, steps, markers)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set_xlabel("Agent steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        # A label that starts with an underscore would be left out of the legend.
        labels = [f" {printable(name)}" for name in (*lines, *marks)]
        figure.legend([*lines.values(), *marks.values()], labels, loc=_BESIDE)
        return _svg(figure)


def other_tags(behavior: str, runs: Sequence[RunHistory]) -> list[str]:
    """What was logged beyond the curves of `behavior_chart`. The game's own stats come first."""
    tags = {tag for run in runs for point in run.curves.get(behavior, ()) for tag in point.values}
    return sorted(tags - {*_TITLES, SPEED}, key=lambda tag: (tag.startswith(TRAINERS_OWN), tag))


def small_charts(behavior: str, groups: Sequence[SeedGroup], tags: Sequence[str]) -> str:
    """One for each tag, in the colors of `behavior_chart`."""
    rows = math.ceil(len(tags) / _SMALL_COLUMNS)
    with matplotlib.rc_context(_STYLE | {"font.size": 7}):
        # A constrained layout would take seconds with this many charts.
        figure = Figure((9, 1.7 * rows))
        margins = {"left": 0.06, "right": 0.98, "bottom": 0.15 / rows, "top": 1 - 0.2 / rows}
        figure.subplots_adjust(wspace=0.28, hspace=0.6, **margins)
        for place, tag in enumerate(tags, 1):
            axes = figure.add_subplot(rows, _SMALL_COLUMNS, place)
            axes.set_title("\n".join(textwrap.wrap(printable(tag), _TITLE_COLUMNS)[:2]), y=1)
            axes.grid(alpha=0.25)
            axes.locator_params(nbins=4)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for group, color in zip(groups, itertools.cycle(_COLORS)):
                curves = [_values(run.curves.get(behavior, []), tag) for run in group.runs]
                if curves := [curve for curve in curves if len(curve)]:
                    mean = _draw_band(axes, curves, color)
                    axes.plot(*mean.T, color=color, linewidth=1, marker="." * (len(mean) < 10))
        return _svg(figure)


def _draw_band(axes: Axes, curves: Sequence[Array], color: str) -> Array:
    """Shades from the lowest curve to the highest, and returns the mean of the curves."""
    if len(curves) == 1:
        return curves[0]
    known = [curve[np.isfinite(curve[:, 1])] for curve in curves]
    steps = np.unique(np.concatenate([curve[:, 0] for curve in known]))
    values = np.array(
        [np.interp(steps, c[:, 0], c[:, 1], left=np.nan, right=np.nan) for c in known]
    )
    lowest, highest = np.nanmin(values, 0), np.nanmax(values, 0)
    axes.fill_between(steps, lowest, highest, color=color, alpha=0.2, linewidth=0)
    return np.stack([steps, np.nanmean(values, 0)], 1)


def _curve(points: Sequence[SummaryPoint], panel: str) -> Array:
    return _speeds(points) if panel == _SPEED else _values(points, panel)


def _values(points: Sequence[SummaryPoint], tag: str) -> Array:
    pairs = [(point.step, point.values[tag]) for point in points if tag in point.values]
    return np.array(pairs, float).reshape(-1, 2)


def _speeds(points: Sequence[SummaryPoint]) -> Array:
    """Level from one summary to the next, with a gap where the run was resumed."""
    pairs = [
        (step, end.steps_per_s)
        for start, end in itertools.pairwise(points)
        for step in (start.step, end.step)
    ]
    return np.array(pairs, float).reshape(-1, 2)


def _failure_steps(
    run: RunHistory, points: Sequence[SummaryPoint], codes: Container[str]
) -> dict[str, Array]:
    """By code. A failure has only a time, so its step is estimated from the summaries around it."""
    times, steps = np.array([(point.time, point.step) for point in points], float).T
    by_code = defaultdict(list)
    for failure in run.failures:
        if failure.cause.code in codes:
            by_code[failure.cause.code].append(failure.time)
    return {code: _thinned(np.interp(own, times, steps)) for code, own in by_code.items()}


def _thinned(steps: Array) -> Array:
    """Without the marks that would lie on top of another."""
    width = np.ptp(steps) / _MOST_MARKS or 1.0
    return steps[np.unique(steps // width, return_index=True)[1]]


def _mark_failures(
    axes: Axes, curve: Array, steps: Mapping[str, Array], markers: Mapping[str, str]
) -> dict[str, Artist]:
    known = curve[np.isfinite(curve[:, 1])]
    return {
        code: axes.plot(own, np.interp(own, *known.T), markers[code], **_FAILURE)[0]
        for code, own in steps.items()
    }


def time_chart(runs: Sequence[RunHistory]) -> str:
    activities = list(dict.fromkeys(activity for run in runs for activity in run.seconds))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, max(1.5, 0.8 + 0.4 * len(runs))), layout="constrained")
        axes, done = figure.subplots(), np.zeros(len(runs))
        colors = matplotlib.colormaps["Set2"]
        for index, activity in enumerate(activities):
            seconds = np.array([run.seconds.get(activity, 0) for run in runs])
            axes.barh(
                range(len(runs)),
                seconds,
                left=done,
                label=printable(activity),
                color=colors(index % 8),
            )
            done += seconds
        axes.set_yticks(range(len(runs)), [printable(run.name) for run in runs])
        axes.invert_yaxis()
        axes.set_xlabel("Seconds")
        figure.legend(loc=_BESIDE)
        return _svg(figure)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]
