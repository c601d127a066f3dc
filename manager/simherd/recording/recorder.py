"""Records one simulator, from its launch until it ends.

It runs in the process that owns the herd, where it outlives the worker. Entries are written in
batches, since a system call for each would cost several percent of a fast simulator's step. The
file is not mapped into memory, because a full disk would then end the process with SIGBUS.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from mlagents_envs.base_env import BehaviorSpec

from simherd.guarded_read import MIB
from simherd.recording import folder
from simherd.recording.answers import (
    Answer,
    answer_of,
    answer_of_steps,
    digest_entry,
    digests_of_replies,
)
from simherd.recording.format import FIRST_LINE, LARGEST_FRAME, Entry, Kind, frame, plain_specs
from simherd.recording.unusual import RECENT_STEPS, UsualValues
from simherd.specs import Steps

_SHORTEST_FLUSH_S, _FLUSH_S_PER_WORKER, _LONGEST_FLUSH_S = 0.25, 0.125, 1.0
"""How long an entry may wait in memory. In a larger herd, each file is written less often."""
_LARGEST_WHOLE_ANSWER = 1024
"""In bytes. Up to this size, a digest would be hardly smaller, and takes far longer to make."""
_LATEST_STEPS, _LATEST_BYTES = 20, 4 * MIB
_MOST_PENDING_BYTES = MIB
_MOST_UNPACKED, _MOST_UNDIGESTED_BYTES = 48, MIB // 2
"""Replies are handled in batches, which is much faster. In larger ones, so many objects would
survive that Python's collector would keep going through all of the caller's."""
_DISK_CHECK_BYTES, _DISK_RESERVE = 2 * MIB, 512 * MIB
_FREELY_COPIED_BYTES, _TIME_FOR_COPIES = 8 * MIB, 0.05
_TIME_FOR_LATEST = 0.003
"""The share of the time that a whole herd may spend on rewriting its last steps."""
_DENSE_SAMPLES, _LONGEST_SAMPLE_GAP = 16, 127
_RESET, _ACT, _REQUEST, _STEP, _REPLY = map(
    int, (Kind.RESET, Kind.ACT, Kind.REQUEST, Kind.STEP, Kind.REPLY)
)


class RequestTranslator(Protocol):
    """Turns the opaque requests and replies of one worker into plain data."""

    specs: dict[str, BehaviorSpec]
    needs_replies_at_once: bool
    """Whether replies point into shared memory, which the next step overwrites."""

    def plain_request(self, request: bytes) -> Any: ...

    def plain_reply(self, reply: bytes) -> tuple[list[Any], int]:
        """Returns the results, and the size of their arrays."""


@dataclass
class HerdRecordings:
    """What the recorders of one herd share."""

    folder: Path
    limit: int
    """In bytes, for each simulator."""
    workers: int
    working_folder: str
    usual: UsualValues = field(default_factory=UsualValues)


class Recorder:
    """Keeps every command to one simulator, a digest of each answer, and the last steps in full.

    Whatever goes wrong with the disk stops the recording, and is told through `notice`.
    """

    def __init__(
        self,
        shared: HerdRecordings,
        *,
        worker_id: int,
        launch: Mapping[str, Any],
        translator: RequestTranslator | None,
        writes_at_once: bool,
        notice: Callable[[int, str], None],
        set_timer: Callable[[float], None],
    ) -> None:
        """`set_timer` must have `flush` called after some seconds, in case no entry follows."""
        self.is_whole = True
        """Whether the file still has everything since the launch."""
        self._shared = shared
        self._path = folder.new_recording_path(shared.folder, worker_id)
        self._worker_id = worker_id
        self._launch = launch
        self._translator = translator
        period = min(max(_SHORTEST_FLUSH_S, _FLUSH_S_PER_WORKER * shared.workers), _LONGEST_FLUSH_S)
        self._flush_s = 0.0 if writes_at_once else period
        self._notice = notice
        self._set_timer = set_timer
        self._specs: dict[str, BehaviorSpec] = {}
        self._steps = 0
        self._pending: list[Entry] = []
        self._frames: list[bytes] = []
        """Entries that are packed already. They come before the pending ones."""
        self.exchanged: list[bytes] = []
        """Replies and requests by turns, beginning with a reply unless `_is_request_next`."""
        self._is_request_next = False
        self._undigested: list[int] = []
        """The places of the large replies among the pending entries."""
        self._undigested_bytes = 0
        self._latest: deque[Entry] = deque(maxlen=2 * _LATEST_STEPS)
        self._latest_room = min(shared.limit // 8, LARGEST_FRAME // 4)
        """The largest answer that is kept in full. Twice that is set aside for the last steps."""
        self._samples: deque[Entry] = deque()
        self._next_sample = 1
        self._size = 0
        self._flush_due: float | None = None
        self._latest_due = self._copy_due = 0.0
        self._last_digest = -_LATEST_STEPS
        self._is_stopped = False

    def note_reset(self, side_messages: Sequence[tuple[int, bytes]]) -> None:
        self._note_command((_RESET, self._steps + 1, _plain_messages(side_messages)))

    def note_actions(
        self, header: Any, raw: Sequence[bytes], side_messages: Sequence[tuple[int, bytes]]
    ) -> None:
        messages = _plain_messages(side_messages) if side_messages else ()
        self._note_command((_ACT, self._steps + 1, messages, header, raw))
        if messages and sum(len(payload) for _, payload in messages) > _MOST_PENDING_BYTES:
            self.flush()

    def note_step(self, header: Any, raw: memoryview, steps: Steps) -> None:
        """`steps` is the same, decoded. Call it before anything changes the arrays."""
        self._steps = step = self._steps + 1
        new_specs, behaviors = header
        if new_specs:
            self._note_specs(new_specs, step)
        self._note_answer((_STEP, step, behaviors, raw.tobytes()), len(raw), steps)

    def catch_up(self, now: float) -> None:
        """Handles the `exchanged` bytes. Call it after each request, while the worker steps.

        Until the request after that, the worker leaves its last frames in shared memory alone.
        """
        exchanged, translator = self.exchanged, self._translator
        if len(exchanged) >= _MOST_UNPACKED:
            self._pack()
        elif (translator and translator.needs_replies_at_once) or (
            len(exchanged) > 1 and len(exchanged[-2]) > _LARGEST_WHOLE_ANSWER
        ):
            self._translate()
            is_full = self._undigested_bytes > _MOST_UNDIGESTED_BYTES
            if is_full or len(self._pending) >= _MOST_UNPACKED:
                self._pack()
        if self._flush_due is None or now >= self._flush_due:
            self._flush_if_due()

    def note_env_exit(self, index: int) -> None:
        self._translate()
        self._pending.append((Kind.ENV_EXITED, self._steps + 1, index))

    def flush(self) -> None:
        self._pack()
        frames, self._frames, self._flush_due = self._frames, [], None
        if not self._is_stopped:
            try:
                self._write(b"".join(frames))
            except OSError as error:
                self._stop(f"Cannot write to {self._path.parent}: {error.strerror}")

    def recent_answers(self) -> list[tuple[int, Answer]]:
        """The steps just before now, in full."""
        self._translate()
        answers = [entry for entry in self._latest if entry[0] in (_STEP, _REPLY)]
        return [(each[1], answer_of(each, self._specs)) for each in answers[-RECENT_STEPS:]]

    def keep(self, step: int, code: str, end: Mapping[str, Any], goes_on: bool) -> Path | None:
        """Saves the recording as that of a failure, and returns where. None if it has none.

        It `goes_on` if only one of several environments in the worker has failed.
        """
        self.flush()
        started = time.monotonic()
        is_too_often = goes_on and self._size > _FREELY_COPIED_BYTES and started < self._copy_due
        if self._is_stopped or not self._size or is_too_often:
            return None
        kept = folder.next_failure_path(self._path.parent, code)
        try:
            if goes_on:
                shutil.copyfile(self._path, kept)
            else:
                self._path.rename(kept)
            with kept.open("ab") as file:
                file.write(self._latest_frame() + frame([(Kind.END, step, end)]))
        except OSError as error:
            with contextlib.suppress(OSError):
                kept.unlink()
            self._stop(f"Cannot write to {self._path.parent}: {error.strerror}")
            return None
        self._copy_due = started + (time.monotonic() - started) / _TIME_FOR_COPIES
        folder.delete_older_failures(kept.parent, self._shared.limit)
        return kept

    def discard(self) -> None:
        """Ends the recording, and deletes what `keep` has not saved."""
        self._is_stopped = True
        if self._size:
            with contextlib.suppress(OSError):
                self._path.unlink(missing_ok=True)
                folder.latest_steps_path(self._path).unlink(missing_ok=True)
        self._size = 0

    def _note_command(self, entry: Entry) -> None:
        self._pending.append(entry)
        self._latest.append(entry)
        self._flush_if_due()

    def _flush_if_due(self) -> None:
        now = time.monotonic()
        if self._flush_due is None:
            self._flush_due = now + self._flush_s
            self._set_timer(self._flush_s)
        if now >= self._flush_due:
            self.flush()

    def _note_specs(self, specs: Mapping[str, BehaviorSpec], step: int) -> None:
        self._specs = self._specs | dict(specs)
        self._pending.append((Kind.SPECS, step, plain_specs(specs)))

    def _note_answer(self, entry: Entry, size: int, steps: Steps | None = None) -> None:
        step = entry[1]
        if size <= _LARGEST_WHOLE_ANSWER:
            self._pending.append(entry)
        else:
            if steps is None:
                self._undigested.append(len(self._pending))
                self._undigested_bytes += size
                self._pending.append(entry)
            elif self.is_whole and not self._is_stopped:
                self._pending.append(digest_entry(step, answer_of_steps(steps, self._specs)))
            self._last_digest = step
            if size > self._latest_room:
                return
            while len(self._latest) > 2 * max(1, _LATEST_BYTES // size) - 1:
                self._latest.popleft()
        self._latest.append(entry)
        if step >= self._next_sample:
            self._sample(entry, size)

    def _sample(self, entry: Entry, size: int) -> None:
        """A step counts as usual only once the simulator is safely past it."""
        step = entry[1]
        while self._samples and self._samples[0][1] <= step - RECENT_STEPS:
            decode = functools.partial(answer_of, self._samples.popleft(), self._specs)
            self._shared.usual.offer(decode, size)
        if size <= _LATEST_BYTES:
            self._samples.append(entry)
        self._next_sample = step + 1 + min(step // _DENSE_SAMPLES, _LONGEST_SAMPLE_GAP - 1)

    def _translate(self) -> None:
        translator, exchanged, self.exchanged = self._translator, self.exchanged, []
        if self._is_stopped or not translator:
            return
        try:
            for data in exchanged:
                if self._is_request_next:
                    entry = (_REQUEST, self._steps + 1, translator.plain_request(data))
                    self._pending.append(entry)
                    self._latest.append(entry)
                else:
                    self._steps += 1
                    results, size = translator.plain_reply(data)
                    if not self._specs:
                        self._note_specs(translator.specs, self._steps)
                    self._note_answer((_REPLY, self._steps, results), size)
                self._is_request_next = not self._is_request_next
        except Exception as error:  # The user's own classes are unpickled there.
            self._stop(f"Cannot record an environment's step: {type(error).__name__}: {error}")

    def _pack(self) -> None:
        self._translate()
        pending, places = self._pending, self._undigested
        self._pending, self._undigested, self._undigested_bytes = [], [], 0
        if pending and self.is_whole and not self._is_stopped:
            if places:
                digests = digests_of_replies([pending[place] for place in places], self._specs)
                for place, digest in zip(places, digests, strict=True):
                    pending[place] = digest
            self._frames.append(frame(pending))

    def _write(self, data: bytes) -> None:
        if data and self.is_whole:
            if not self._size:
                self._path.parent.mkdir(exist_ok=True)
                with contextlib.suppress(OSError):
                    folder.delete_older_unfinished(self._path.parent, self._worker_id)
                self._start_file([])
            if reason := self._lack_of_room(len(data)):
                self._drop_early_steps(reason)
            else:
                with self._path.open("r+b") as file:  # If it was deleted, it cannot be whole.
                    file.seek(self._size)
                    self._size += file.write(data)
        has_more = not self.is_whole or self._last_digest > self._steps - _LATEST_STEPS
        if has_more and (started := time.monotonic()) >= self._latest_due:
            # In place: replacing or truncating a file makes ext4 write it to the disk at once.
            path = folder.latest_steps_path(self._path)
            with path.open("r+b" if self._latest_due else "wb") as file:
                file.write(self._latest_frame())
            seconds = time.monotonic() - started
            self._latest_due = started + seconds * self._shared.workers / _TIME_FOR_LATEST

    def _start_file(self, entries: Sequence[Entry]) -> None:
        self._path.unlink(missing_ok=True)
        self._size, self._latest_due = len(FIRST_LINE), 0.0
        with self._path.open("xb") as file:
            file.write(FIRST_LINE)
            self._size += file.write(frame([(Kind.LAUNCH, 0, self._launch), *entries]))

    def _lack_of_room(self, size: int) -> str | None:
        limit, end = self._shared.limit, self._size + size
        if end > limit - 2 * self._latest_room or size > LARGEST_FRAME:
            return f"has reached its limit of {round(limit / MIB, 3):g} MiB (--record-limit)"
        is_due = end // _DISK_CHECK_BYTES > self._size // _DISK_CHECK_BYTES
        if is_due and shutil.disk_usage(self._path).free < _DISK_RESERVE:
            return f"must leave {_DISK_RESERVE // MIB} MiB of the disk for checkpoints"
        return None

    def _drop_early_steps(self, reason: str) -> None:
        self.is_whole = False
        self._start_file([(Kind.OVER_LIMIT, self._steps)])
        self._notice(
            logging.INFO,
            f"A simulator's recording {reason}. From now on only its last steps are kept, so a "
            "failure of it can be shown but not replayed.",
        )

    def _latest_frame(self) -> bytes:
        specs = (Kind.SPECS, 0, plain_specs(self._specs))
        entries, room = list(self._latest), 2 * self._latest_room
        while (
            len(data := frame([(Kind.LATEST, self._steps, [specs, *entries])])) > room and entries
        ):
            entries = entries[max(1, len(entries) // 2) :]
        return data

    def _stop(self, reason: str) -> None:
        self.discard()  # The room is better spent on a checkpoint.
        self._notice(
            logging.WARNING,
            f"{reason}. The run goes on, but a simulator that is not recorded cannot be replayed.",
        )


def _plain_messages(messages: Sequence[tuple[int, bytes]]) -> Sequence[tuple[bytes, bytes]]:
    return [(channel.to_bytes(16), bytes(payload)) for channel, payload in messages]
