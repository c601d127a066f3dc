"""The report's charts, as SVG."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from simherd.diagnosis.logs import printable
from simherd.reporting.history import History
from simherd.reporting.stats import ELO, GROUP_REWARD, REWARD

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


def behavior_chart(behavior: str, runs: Sequence[History]) -> str:
    """Reward and speed over the steps, with every failure where it struck."""
    tags = {tag for run in runs for point in run.curves.get(behavior, ()) for tag in point.values}
    panels = [tag for tag in _TITLES if tag in tags] + [_SPEED]
    codes = sorted({failure.cause.code for run in runs for failure in run.failures})
    with matplotlib.rc_context(_STYLE):
        figure = Figure((9, 0.6 + 2.1 * len(panels)), layout="constrained")
        legend: dict[str, Artist] = {}
        for panel, (axes,) in zip(
            panels, figure.subplots(len(panels), sharex=True, squeeze=False), strict=True
        ):
            axes.set_ylabel(_TITLES.get(panel, panel))
            axes.grid(alpha=0.25)
            for index, run in enumerate(runs):
                if behavior in run.curves:
                    legend |= _draw(axes, panel, run, behavior, f"C{index % 10}", codes)
        axes.set_ylim(bottom=0)
        axes.set_xlabel("Agent steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(legend.values(), legend, loc=_BESIDE)
        return _svg(figure)


def _draw(
    axes: Axes, panel: str, run: History, behavior: str, color: str, codes: list[str]
) -> dict[str, Artist]:
    points = run.curves[behavior]
    pairs = [(p.step, p.steps_per_s if panel == _SPEED else p.values.get(panel)) for p in points]
    known = np.array([pair for pair in pairs if pair[1] is not None], float).reshape(-1, 2)
    if not len(known):
        return {}
    (line,) = axes.plot(*known.T, color=color, marker="." if len(known) < 40 else "")
    # A label that starts with an underscore would be left out of the legend.
    drawn = {f" {printable(run.name)}": line}
    times_by_code = defaultdict(list)
    for failure in run.failures:
        times_by_code[failure.cause.code].append(failure.time)
    for code, times in times_by_code.items():
        steps = np.interp(times, [p.time for p in points], [p.step for p in points])
        marker = _MARKERS[codes.index(code) % len(_MARKERS)]
        (drawn[f" {printable(code)}"],) = axes.plot(
            steps,
            np.interp(steps, *known.T),
            marker,
            color="#c62828",
            markeredgecolor="white",
            markersize=9,
        )
    return dict(drawn)


def time_chart(runs: Sequence[History]) -> str:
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
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
