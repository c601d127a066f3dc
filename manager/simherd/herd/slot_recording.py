"""Starts and ends the recordings of one worker id, and adds what they show to a failure's cause."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable

from simherd.cause import Cause
from simherd.diagnosis.commands import command_line
from simherd.herd.event_loop import EventLoop
from simherd.herd.source import LaunchSpec, Source
from simherd.recording.recorder import HerdRecordings, Recorder
from simherd.version import __version__


class SlotRecording:
    """Holds the `recorder` of a slot's present simulator. It is None while nothing is recorded."""

    def __init__(
        self,
        source: Source,
        shared: HerdRecordings | None,
        loop: EventLoop,
        notice: Callable[[int, str], None],
    ) -> None:
        self.recorder: Recorder | None = None
        self._source = source
        self._shared = shared
        self._loop = loop
        self._notice = notice
        self._needs_stored_code = False

    def begin(self, launch: LaunchSpec, threads: int, channels: list[int]) -> None:
        """`channels` has the ids of the side channels that the simulator's messages can reach."""
        self.discard()
        if not self._shared:
            return
        source = self._source._for_recording()
        self._needs_stored_code = bool(source.get("pickled")) and not source.get("env")
        self.recorder = Recorder(
            self._shared,
            worker_id=launch.worker_id,
            launch={
                "simherd": __version__,
                "worker_id": launch.worker_id,
                "seed": launch.seed,
                "timeout": float(launch.timeout),
                "start_timeout": float(launch.start_timeout),
                "images": launch.images,
                "threads": threads,
                "folder": self._shared.working_folder,
                "channels": [each.to_bytes(16) for each in channels],
                "source": source,
            },
            translator=self._source._new_translator(),
            writes_at_once=launch.plan.in_process,  # Its crash would be this process's.
            notice=self._notice,
            set_timer=functools.partial(self._loop.set_timer, self._flush),
        )

    def explain(self, cause: Cause, *, env_index: int | None, was_rejected: bool) -> Cause:
        """Keeps the recording of a failure that has a `step`, and says what was unusual.

        It `was_rejected` if the simulator did answer, and the trainer ended it for that answer.
        """
        recorder, shared, step = self.recorder, self._shared, cause.step
        if not (recorder and shared and step):
            return cause
        recent = recorder.recent_answers()
        cause = dataclasses.replace(
            cause,
            unusual=shared.usual.most_unusual(recent),
            in_common=shared.usual.in_common(cause.code, step, cause.lesson, recent),
        )
        end = {"cause": cause.to_dict(), "env_index": env_index, "was_rejected": was_rejected}
        path = recorder.keep(step, cause.code, end, goes_on=env_index is not None)
        if env_index is not None:
            recorder.note_env_exit(env_index)
        if path is None:
            return cause
        flags = ["--run-stored-code"] * self._needs_stored_code if recorder.is_whole else ["--show"]
        replay = command_line("simherd", "replay", os.fspath(path), *flags)
        return dataclasses.replace(cause, recording=os.fspath(path), replay=replay)

    def discard(self) -> None:
        if self.recorder:
            self.recorder.discard()
            self.recorder = None
            self._loop.clear_timer(self._flush)

    def _flush(self) -> None:
        if self.recorder:
            self.recorder.flush()
