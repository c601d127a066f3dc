"""A player process that a worker has launched, and the log that it writes."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterator
from pathlib import Path

from simherd.cause import Phase
from simherd.diagnosis.diagnose import LiveMarker, live_markers
from simherd.diagnosis.logs import LogFollower
from simherd.files import set_aside
from simherd.herd.child import Child
from simherd.herd.source import Launch
from simherd.herd.vitals import PROBE_S, ActivityProbe, MemoryWatch
from simherd.hosts.unity_sources import UnitySettings
from simherd.unity import players, preflight

_MEMORY_SAMPLE_S = 1.0
_TERMINATE_WAIT_S = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETXTBSY)


class Player:
    def __init__(self, launch: Launch, settings: UnitySettings, port: int) -> None:
        own_log = launch.log_dir / f"Player-{launch.worker_id}.log"
        output = launch.log_dir / f"Player-{launch.worker_id}-output.log"
        if own_log.exists():  # From before a resume. Unity would overwrite it.
            set_aside(own_log)
        log = players.users_log_file(settings.arguments) or own_log
        self.own_logs = (own_log, output)
        self._followers = [LogFollower(log), LogFollower(output)]
        self.healthy_offset = 0
        """How much of the log was written before the latest step."""
        self.log_grew_at = time.monotonic()

        executable = Path(settings.command[0])
        arguments = players.player_arguments(
            port, settings.no_graphics, own_log, settings.arguments
        )
        try:
            self.child = Child([*settings.command, *arguments], output)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            raise preflight.launch_failure(executable, error) from error
        self._memory = MemoryWatch(self.child.pid)
        self._sampled_at = 0.0
        self.facts = {"port": str(port), "data_folder": str(preflight.data_folder(executable))}
        if not players.has_flag(arguments, "-nographics"):
            self.facts["graphics"] = "on"

    @property
    def logs(self) -> list[Path]:
        """A user's own -logFile may still hold what an earlier player wrote."""
        return [follower.path for follower in self._followers if not follower.is_stale()]

    def note_step(self) -> None:
        self.healthy_offset = self._followers[0].offset

    def look(self, phase: Phase) -> Iterator[LiveMarker]:
        """What it has logged since the last look. Some failures never exit."""
        now = time.monotonic()
        if now - self._sampled_at > _MEMORY_SAMPLE_S:
            self._sampled_at = now
            self._memory.sample()
        for follower in self._followers:
            offset = follower.offset
            text = follower.read_new()
            if follower.offset != offset:
                self.log_grew_at = now
                yield from live_markers(text, phase, self.facts)

    def activity(self) -> str:
        probe = ActivityProbe(self.child.pid, with_children=True)
        self.child.wait(PROBE_S)
        return probe.verdict()

    def facts_at_exit(self) -> dict[str, str]:
        return self.facts | self._memory.facts()

    def stop(self, patience: float) -> None:
        """Waits for it to leave by itself, then asks, then kills."""
        if not self.child.wait(patience):
            self.child.terminate()
            self.child.wait(_TERMINATE_WAIT_S)
        self.child.close()
