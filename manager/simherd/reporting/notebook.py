"""A run in a notebook: its progress while it trains, and its curves afterwards."""

from __future__ import annotations

import contextlib
import html
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from simherd.diagnosis.logs import printable
from simherd.reporting.progress import NOT_CONNECTED, STEPPING, BehaviorProgress, Progress

_PERIOD_S = 1.0


class NotebookView:
    """Keeps one output of the running cell up to date with a run's progress."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._output = display(_bundle(["Starting the simulators."]), raw=True, display_id=True)
        self._due = 0.0
        self._progress: Callable[[], Progress] | None = None
        self._first_seen: dict[str, tuple[float, int]] = {}

    def offer(self, progress: Callable[[], Progress]) -> None:
        self._progress = progress
        if time.monotonic() >= self._due:
            self.draw()

    def draw(self, has_ended: bool = False) -> None:
        self._due = time.monotonic() + _PERIOD_S
        if not self._progress:
            return
        progress = self._progress()
        lines = [self._figures(behavior) for behavior in progress.behaviors]
        lines += [f"Lesson of {name}: {lesson}" for name, lesson in progress.lessons.items()]
        if not has_ended:
            lines += _simulator_lines(progress)
        if progress.latest_failure:
            lines.append(f"Latest failure: {progress.latest_failure}")
        if progress.findings:
            lines.append(f"Findings: {', '.join(progress.findings)}")
        shares = {
            row: min(1.0, each.step / max(each.max_steps, 1))
            for row, each in enumerate(progress.behaviors)
        }
        self._output.update(_bundle(lines, shares), raw=True)

    def _figures(self, behavior: BehaviorProgress) -> str:
        now = time.monotonic()
        since, first_step = self._first_seen.setdefault(behavior.name, (now, behavior.step))
        parts = [f"step {behavior.step:,} of {behavior.max_steps:,}"]
        if behavior.step > first_step:
            parts.append(f"{(behavior.step - first_step) / (now - since):,.0f} steps/s")
        parts.append(
            "no episode yet" if behavior.reward is None else f"reward {behavior.reward:.3f}"
        )
        if behavior.elo is not None:
            parts.append(f"ELO {behavior.elo:.0f}")
        return f"{behavior.name}: {', '.join(parts)}"


def _simulator_lines(progress: Progress) -> Iterator[str]:
    workers = progress.workers
    stepping = sum(worker.state == STEPPING for worker in workers)
    yield f"{stepping} of {len(workers)} simulators are stepping."
    if len(workers) == 1 and workers[0].state == NOT_CONNECTED and workers[0].port:
        yield f"Waiting on port {workers[0].port}. If you train in the Editor, press Play."


def _bundle(lines: list[str], shares: Mapping[int, float] | None = None) -> dict[str, str]:
    bars = {
        row: f'<progress value="{share:.3f}"></progress> ' for row, share in (shares or {}).items()
    }
    rows = [f"<div>{bars.get(row, '')}{_text(line)}</div>" for row, line in enumerate(lines)]
    return {"text/html": "".join(rows), "text/plain": printable("\n".join(lines))}


def _text(value: str) -> str:
    return html.escape(printable(value))


@contextlib.contextmanager
def notebook_view() -> Iterator[NotebookView | None]:
    """Yields None outside Jupyter and its like."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    view = NotebookView() if hasattr(shell, "kernel") else None
    try:
        yield view
    finally:
        if view:
            view.draw(has_ended=True)


def curves_of(run: Path, lines: list[str]) -> str:
    """Returns HTML with these lines of text, and a chart for each behavior."""
    if not importlib.util.find_spec("matplotlib"):
        return _bundle([*lines, "To see the curves here: pip install matplotlib"])["text/html"]
    from simherd.reporting.charts import behavior_chart
    from simherd.reporting.history import read_history
    from simherd.reporting.seeds import group_by_settings

    history = read_history(run, run.name)
    if not history.curves:
        lines = [*lines, "There is no curve yet, as the run has not reached its summary_freq."]
    groups = group_by_settings([history], ())
    charts = [f"<h4>{_text(name)}</h4>{behavior_chart(name, groups)}" for name in history.curves]
    return "".join([_bundle(lines)["text/html"], *charts])
