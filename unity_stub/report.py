"""What the stub saw, as JSON lines, for tests and benchmarks."""

import json
import os
import time
from pathlib import Path
from typing import Self

_PROGRESS_INTERVAL = 0.25


class Report:
    """Keeps the counts of the whole process, and writes events to `<pid>.jsonl` in a folder."""

    def __init__(self, folder: Path | None) -> None:
        self.exchanges = 0
        self.agent_steps = 0
        self.forbidden_actions = 0
        self.waited_s = 0.0
        self._progress_due = 0.0
        self._file = None
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / f"{os.getpid()}.jsonl").open("a", encoding="utf-8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            self._file.close()

    def write(self, event: str, **fields: object) -> None:
        """Append one event, stamped with the wall time."""
        if self._file is not None:
            self._file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")
            self._file.flush()

    def count_exchange(self, decisions: int) -> None:
        """Count a step message that is about to leave."""
        self.exchanges += 1
        self.agent_steps += decisions
        if self._file is not None and time.monotonic() >= self._progress_due:
            self.write_progress()

    def write_progress(self) -> None:
        self._progress_due = time.monotonic() + _PROGRESS_INTERVAL
        self.write(
            "progress",
            exchanges=self.exchanges,
            agent_steps=self.agent_steps,
            forbidden_actions=self.forbidden_actions,
            waited_s=self.waited_s,
        )

    def write_exit(self, *, code: int | None = None, signal: str | None = None) -> None:
        """The final counts, and how the process is about to end."""
        self.write_progress()
        self.write("exit", code=code, signal=signal)
