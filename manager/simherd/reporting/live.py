"""The live view: a few lines under the log on a terminal, redrawn about once a second."""

from __future__ import annotations

import contextlib
import math
import textwrap
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from simherd.diagnosis.logs import printable
from simherd.reporting.console import printing_through
from simherd.reporting.progress import STEPPING, BehaviorProgress, Progress, WorkerProgress

_SHORTEST_PERIOD_S = 1.0
_MOST_SHARE_OF_TIME = 0.01
_RATE_SPAN_S = 30.0
_MOST_WORKER_LINES, _MOST_BEHAVIORS = 4, 8
_TREND_POINTS = 12
_GAP = 2
_BAR_NEEDS_COLUMNS, _TREND_NEEDS_COLUMNS = 70, 100


class LiveView:
    """Draws a run's progress under the log, in at most 1% of the run's time."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._due = 0.0
        self._widest = 0
        self._counts: defaultdict[Hashable, deque[tuple[float, int]]] = defaultdict(deque)
        self._rewards: defaultdict[str, list[float]] = defaultdict(list)

    def offer(self, progress: Callable[[], Progress]) -> None:
        if (now := time.monotonic()) >= self._due:
            # Laid out once, as every log line draws it again.
            laid_out = Segments(self._live.console.render(self.render(progress(), now)))
            with contextlib.suppress(OSError):  # The terminal is gone, and the run will save.
                self._live.update(laid_out, refresh=True)
            self._due = now + max(
                _SHORTEST_PERIOD_S, (time.monotonic() - now) / _MOST_SHARE_OF_TIME
            )

    def render(self, progress: Progress, now: float) -> RenderableType:
        table = self._table(progress, now)
        lines = []
        if (hidden := len(progress.behaviors) - _MOST_BEHAVIORS) > 0:
            lines.append(self.line(f"and {hidden} more behaviors", "dim"))
        if progress.lessons:
            lessons = ", ".join(f"{name}: {lesson}" for name, lesson in progress.lessons.items())
            lines.append(self.line(f"Lessons  {lessons}"))
        lines += self._worker_lines(progress.workers, now)
        if progress.latest_failure:
            room = max(2 * self._live.console.width - 20, 20)  # The log has the rest.
            failure = textwrap.shorten(progress.latest_failure, room, placeholder=" ...")
            lines.append(self.line(f"Latest failure  {failure}", "yellow"))
        if progress.findings:
            lines.append(self.line(f"Findings  {', '.join(progress.findings)}", "yellow"))
        return Group(Text(), table, *lines)

    def _table(self, progress: Progress, now: float) -> Table:
        """Reward goes under speed where both do not fit: a number that is cut off would lie."""
        behaviors, limit = progress.behaviors[:_MOST_BEHAVIORS], progress.seconds_left
        width, table = self._live.console.width, Table.grid(padding=(0, _GAP))
        names = [self.line(behavior.name, "bold") for behavior in behaviors]
        for name in names:
            name.truncate(width // 4, overflow="crop")
        texts = [
            (self._speed(behavior, now, limit), self._reward(behavior)) for behavior in behaviors
        ]
        bar_width = width // 7 if width >= _BAR_NEEDS_COLUMNS else 0
        before = max((name.cell_len for name in names), default=0), bar_width, len("100%")
        # Never shrinks, so that the view does not jump between one line and two.
        self._widest = max([self._widest, *(len(a) + _GAP + len(b) for a, b in texts)])
        fits = sum(size + _GAP for size in before if size) + self._widest <= width
        for behavior, name, both in zip(behaviors, names, texts, strict=True):
            share = min(1.0, behavior.step / behavior.max_steps) if behavior.max_steps else 0.0
            bar = [ProgressBar(1, share, width=bar_width)] if bar_width else []
            figures = Text((" " * _GAP if fits else "\n").join(both), overflow="fold")
            table.add_row(name, *bar, Text(f"{share:4.0%}" * bool(behavior.max_steps)), figures)
        for column in table.columns[:-1]:
            column.no_wrap = True
        return table

    def _speed(self, behavior: BehaviorProgress, now: float, limit_s: float) -> str:
        rate = self._rate(behavior.name, behavior.step, now)
        if not behavior.is_training:
            return f"not training, at step {behavior.step:,}"
        steps = behavior.max_steps - behavior.step
        left = f"  {_duration(min(steps / rate, limit_s))} left" if rate else ""
        return f"{rate:,.0f} steps/s{left}"

    def _reward(self, behavior: BehaviorProgress) -> str:
        elo = "" if behavior.elo is None else f"  ELO {behavior.elo:.0f}"
        if behavior.reward is None:
            return f"no episode yet{elo}"
        return f"reward {behavior.reward:.3f} {self._trend(behavior.name, behavior.reward)}{elo}"

    def _trend(self, name: str, reward: float) -> str:
        """A sparkline of the whole run so far, or where there is no room, its direction."""
        history, console = self._rewards[name], self._live.console
        history.append(reward)
        if len(history) > 1000:
            del history[::2]
        points = history[:: -math.ceil(len(history) / _TREND_POINTS)][::-1]
        low, span = min(points), max(points) - min(points)
        if console.options.ascii_only or console.width < _TREND_NEEDS_COLUMNS:
            change = reward - points[-min(3, len(points))]
            return "level" if abs(change) <= 0.05 * span else "rising" if change > 0 else "falling"
        return "".join("▁▂▃▄▅▆▇█"[round(7 * (each - low) / (span or 1))] for each in points)

    def _worker_lines(self, workers: list[WorkerProgress], now: float) -> list[Text]:
        """With many, only those that stand out get a line of their own."""
        rates = {w.worker_id: self._rate(w.worker_id, w.agent_steps, now) for w in workers}
        rates |= {worker.worker_id: 0.0 for worker in workers if worker.state != STEPPING}
        lines = []
        if len(workers) > _MOST_WORKER_LINES:
            states = Counter(worker.state for worker in workers)
            lines.append(
                self.line(
                    f"{len(workers)} workers  {', '.join(f'{n} {s}' for s, n in states.items())}  "
                    f"{min(rates.values()):,.0f} to {max(rates.values()):,.0f} steps/s each  "
                    f"{_restarts(sum(worker.restarts for worker in workers))}",
                    "dim",
                )
            )
            odd = [worker for worker in workers if worker.state != STEPPING or worker.restarts]
            workers = sorted(odd, key=lambda w: (w.state == STEPPING, -w.restarts))
        for worker in workers[: _MOST_WORKER_LINES - len(lines)]:
            speed = f"{rates[worker.worker_id]:,.0f} steps/s"
            if worker.restart_in is not None:
                speed = f"in {math.ceil(worker.restart_in)} s (--restarts-rate-limit-n)"
            text = (
                f"Worker {worker.worker_id}  {worker.state}  {speed}  {_restarts(worker.restarts)}"
            )
            lines.append(self.line(text, "dim" if worker.state == STEPPING else "yellow"))
        return lines

    def _rate(self, key: Hashable, count: int, now: float) -> float:
        seen = self._counts[key]
        seen.append((now, count))
        while len(seen) > 2 and now - seen[1][0] > _RATE_SPAN_S:
            seen.popleft()
        return (count - seen[0][1]) / (now - seen[0][0]) if now > seen[0][0] else 0.0

    def line(self, text: str, style: str = "") -> Text:
        """Names come from the simulator, and must stay text."""
        encoding = self._live.console.encoding
        plain = printable(text).replace("\n", " ").encode(encoding, "replace").decode(encoding)
        return Text(plain, style, overflow="fold")


@contextlib.contextmanager
def live_view(takes_warnings: bool) -> Iterator[LiveView | None]:
    """Yields a view, or None on a terminal that cannot redraw.

    With `takes_warnings`, for when stderr is the same terminal, warnings are printed through it.
    """
    console = Console(highlight=False, markup=False, emoji=False)
    if console.is_dumb_terminal:
        yield None
        return
    live = Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    live.start()
    console.show_cursor()  # A trainer that is killed could not bring it back.
    try:
        with printing_through(lambda line: console.out(line, end=""), takes_warnings):
            yield LiveView(live)
    finally:
        with contextlib.suppress(OSError):
            live.stop()


def _restarts(count: int) -> str:
    return f"{count} restart{'' if count == 1 else 's'}" if count else ""


def _duration(seconds: float) -> str:
    if seconds < 3600:
        return f"{seconds // 60:.0f}:{seconds % 60 // 1:02.0f}"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:,.0f} days"
