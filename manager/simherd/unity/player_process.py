"""A player process that a worker has launched, and the log that it writes."""

from __future__ import annotations

import errno
import time
from collections.abc import Iterator
from pathlib import Path

from simherd.cause import Phase
from simherd.diagnosis.diagnose import LiveMarker, live_markers
from simherd.diagnosis.evidence import Evidence
from simherd.diagnosis.logs import TAIL_BYTES, LogFollower
from simherd.herd.child import ChildProcess
from simherd.herd.old_logs import archive_log
from simherd.herd.source import LaunchSpec
from simherd.herd.vitals import PROBE_S, ActivityProbe, MemoryWatch
from simherd.unity import build_files, players, ports, preflight
from simherd.unity.player_log import PlayerLogFollower
from simherd.unity.sources import UnitySettings

_MEMORY_SAMPLE_S = 1.0
_TERMINATE_WAIT_S = 1.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETXTBSY)


class PlayerProcess:
    """Launches a Unity player, follows its logs, and gathers evidence when it fails."""

    def __init__(self, launch: LaunchSpec, settings: UnitySettings, port: int) -> None:
        own_log = launch.log_dir / f"Player-{launch.worker_id}.log"
        output = launch.log_dir / f"Player-{launch.worker_id}-output.log"
        if own_log.exists():  # From before a resume. Unity would overwrite it.
            archive_log(own_log)
        users_log = players.users_log_file(settings.arguments)
        self.own_logs = (own_log, output)
        self.log = PlayerLogFollower(users_log or own_log, is_ours=users_log is None)
        self._output = LogFollower(output)
        self._followers = (self.log, self._output)
        self.log_grew_at = time.monotonic()
        self._steps = 0

        executable = Path(settings.command[0])
        arguments = players.player_arguments(
            port, settings.no_graphics, own_log, settings.arguments
        )
        try:
            self.child = ChildProcess([*settings.command, *arguments], output)
        except OSError as error:
            if error.errno in _SHORTAGES:
                raise
            raise preflight.launch_failure(executable, error) from error
        self._memory = MemoryWatch(self.child.pid)
        self._sampled_at = 0.0
        graphics = "no_graphics" if players.has_flag(arguments, "-nographics") else "graphics"
        self.facts = {
            "launched": "yes",
            graphics: "yes",
            "port": str(port),
            "data_folder": str(build_files.data_folder(executable)),
            **build_files.script_facts(executable),
        }
        if backend := build_files.scripting_backend(executable):
            self.facts[backend] = "yes"

    def note_connection(self) -> None:
        """Marks the logs so far as harmless, since the player has connected."""
        for follower in self._followers:
            follower.note_healthy()

    def note_step(self) -> None:
        """Marks the logs so far as harmless, since the player has made a step."""
        self._steps += 1
        self.log.note_healthy()
        self._output.healthy_offset = self.child.output_size

    def keep_log_small(self) -> str | None:
        """Returns a warning about a flood. Raises a `KnownFailure` if the player must end."""
        self.log.attach()
        return self.log.keep_small()

    def poll_logs(self, phase: Phase) -> Iterator[LiveMarker]:
        """Yields the known markers among the newly logged lines. Some failures never exit."""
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
        return probe.describe()

    def end(self, evidence: Evidence) -> None:
        """Kills what is left of it, and adds all that is known about it to `evidence`."""
        evidence.returncode = self.child.returncode  # Before the kill, which is not its own end.
        evidence.steps = self._steps
        evidence.facts |= self.facts | self._memory.facts()
        self.child.close()  # Only now is all of its output in a file.
        never_called = evidence.phase == "launch" and evidence.symptom in ("marker", "silence")
        if never_called and (problem := ports.localhost_problem()):
            evidence.facts["bad_localhost"] = problem
        self._output.attach()
        if self._output.healthy_offset > (size := self._output.size()):  # It was shortened since.
            self._output.healthy_offset = max(0, size - TAIL_BYTES)
        self._close_logs()
        # A user's own -logFile may still hold what an earlier player wrote.
        written = [follower for follower in self._followers if not follower.is_stale()]
        evidence.logs = [follower.path for follower in written]
        evidence.log_offsets = [follower.healthy_offset for follower in written]

    def stop(self, grace_s: float) -> None:
        """Gives the player `grace_s` seconds to exit, then terminates it, then kills it."""
        if not self.child.wait(grace_s):
            self.child.terminate()
            self.child.wait(_TERMINATE_WAIT_S)
        self.child.close()
        self._close_logs()

    def _close_logs(self) -> None:
        self.log.attach()
        self.log.close()
        self._output.close()
