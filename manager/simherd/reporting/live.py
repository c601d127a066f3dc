"""The live view: a few lines under the log on a terminal, redrawn about once a second."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from simherd.diagnosis.logs import printable
from simherd.reporting.console import printing_through
from simherd.reporting.progress import BehaviorProgress, Progress, WorkerProgress

_SHORTEST_PERIOD_S = 1.0
_MOST_SHARE_OF_TIME = 0.01
_RATE_SPAN_S = 30.0
_MOST_WORKER_LINES, _MOST_BEHAVIORS = 4, 8
_TREND_POINTS = 12
_BAR_NEEDS_COLUMNS, _TREND_NEEDS_COLUMNS = 70, 100


class LiveView:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._due = 0.0
        self._counts: defaultdict[Hashable, deque[tuple[float, int]]] = defaultdict(deque)
        self._rewards: defaultdict[str, list[float]] = defaultdict(list)

    def offer(self, progress: Callable[[], Progress]) -> None:
        if (now := time.monotonic()) >= self._due:
            with contextlib.suppress(OSError):  # The terminal is gone, and the run will save.
                self._live.update(self.render(progress(), now), refresh=True)
            self._due = now + max(
                _SHORTEST_PERIOD_S, (time.monotonic() - now) / _MOST_SHARE_OF_TIME
            )

    def render(self, progress: Progress, now: float) -> RenderableType:
        table = Table.grid(padding=(0, 2), expand=False)
        for behavior in progress.behaviors[:_MOST_BEHAVIORS]:
            table.add_row(*self._cells(behavior, now))
        lines = []
        if (hidden := len(progress.behaviors) - _MOST_BEHAVIORS) > 0:
            lines.append(self._line(f"and {hidden} more behaviors", "dim"))
        if progress.lessons:
            lessons = ", ".join(f"{name}: {lesson}" for name, lesson in progress.lessons.items())
            lines.append(self._line(f"Lessons  {lessons}"))
        lines += self._worker_lines(progress.workers, now)
        if progress.latest_failure:
            lines.append(self._line(f"Latest failure  {progress.latest_failure}", "yellow"))
        return Group(Text(), table, *lines)

    def _cells(self, behavior: BehaviorProgress, now: float) -> Iterator[RenderableType]:
        width, rate = self._live.console.width, self._rate(behavior.name, behavior.step, now)
        share = min(1.0, behavior.step / max(behavior.max_steps, 1))
        yield self._line(behavior.name, "bold")
        if width >= _BAR_NEEDS_COLUMNS:
            yield ProgressBar(1, share, width=width // 7)
        left = _duration((behavior.max_steps - behavior.step) / rate) + " left" if rate else ""
        speed = f"{rate:,.0f} steps/s  {left}" if behavior.is_training else "not training"
        yield self._line(f"{share:4.0%}")
        reward = "no episode yet"
        if behavior.reward is not None:
            reward = f"reward {behavior.reward:.3f} {self._trend(behavior.name, behavior.reward)}"
        reward += "" if behavior.elo is None else f"  ELO {behavior.elo:.0f}"
        if width >= _BAR_NEEDS_COLUMNS:
            yield from (self._line(speed), self._line(reward))
        else:
            yield Group(self._line(speed), self._line(reward))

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
        lines = []
        if len(workers) > _MOST_WORKER_LINES:
            states = Counter(worker.state for worker in workers)
            lines.append(
                self._line(
                    f"{len(workers)} workers  {', '.join(f'{n} {s}' for s, n in states.items())}  "
                    f"{min(rates.values()):,.0f} to {max(rates.values()):,.0f} steps/s each  "
                    f"{_restarts(sum(worker.restarts for worker in workers))}",
                    "dim",
                )
            )
            odd = [worker for worker in workers if worker.state != "stepping" or worker.restarts]
            workers = sorted(odd, key=lambda w: (w.state == "stepping", -w.restarts))
        for worker in workers[: _MOST_WORKER_LINES - len(lines)]:
            speed = f"{rates[worker.worker_id]:,.0f} steps/s"
            text = (
                f"Worker {worker.worker_id}  {worker.state}  {speed}  {_restarts(worker.restarts)}"
            )
            lines.append(self._line(text, "dim" if worker.state == "stepping" else "yellow"))
        return lines

    def _rate(self, key: Hashable, count: int, now: float) -> float:
        seen = self._counts[key]
        seen.append((now, count))
        while len(seen) > 2 and now - seen[1][0] > _RATE_SPAN_S:
            seen.popleft()
        return (count - seen[0][1]) / (now - seen[0][0]) if now > seen[0][0] else 0.0

    def _line(self, text: str, style: str = "") -> Text:
        """Names come from the simulator, and must stay text."""
        encoding = self._live.console.encoding
        plain = printable(text).replace("\n", " ").encode(encoding, "replace").decode(encoding)
        return Text(plain, style, no_wrap=True, overflow="crop")


@contextlib.contextmanager
def live_view(takes_warnings: bool) -> Iterator[LiveView | None]:
    """None on a terminal that cannot redraw. `takes_warnings` if stderr leads there too."""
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
