"""Reads a recording, which may be damaged, unfinished, or from a stranger."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mlagents_envs.base_env import BehaviorSpec

from simherd import defaults
from simherd.agent_codec import read_actions
from simherd.guarded_read import MIB, UnreadableFile, reading
from simherd.recording.answers import Answer, answer_of
from simherd.recording.folder import latest_steps_path
from simherd.recording.format import (
    Entry,
    Kind,
    TornFrame,
    check_first_line,
    read_frames,
    specs_from,
)
from simherd.specs import Array

LARGEST_RECORDING = 2 * defaults.MOST_RECORDED_MIB * MIB
_COMMANDS = (Kind.RESET, Kind.ACT, Kind.REQUEST)
_ANSWERS = (Kind.STEP, Kind.REPLY, Kind.DIGEST)
_LATEST_ENTRIES = 40


class Command(NamedTuple):
    """What a simulator was sent. It is a reset if it has neither actions nor a request."""

    side_messages: list[tuple[int, bytes]]
    actions: dict[str, tuple[Array, Array]] | None = None
    """The continuous and the discrete rows of each behavior, for the step before."""
    request: Any = None


@dataclass
class Exchange:
    """One command and its answer. The last may have no answer, and the first shown no command."""

    step: int
    command: Command | None = None
    answer: Answer | None = None
    replaced_envs: list[int] = field(default_factory=list)

    @property
    def is_digest(self) -> bool:
        """Whether the answer has only one number for each agent and sensor."""
        return any(table.checksums for table in (self.answer or {}).values())


@dataclass
class Recording:
    """What a recording says of its launch and its end. `exchanges` reads the rest as needed."""

    path: Path
    launch: Mapping[str, Any]
    end: Mapping[str, Any] | None
    """None if the recording stops without a failure, as when its trainer was killed."""
    last_step: int
    is_whole: bool
    specs: dict[str, BehaviorSpec]
    latest: list[Exchange]

    def exchanges(self) -> Iterator[Exchange]:
        with reading(self.path, LARGEST_RECORDING):
            yield from _exchanges(_entries(self.path), self.specs)


def read_recording(path: Path) -> Recording:
    """Checks the whole file. Raises `FileNotFoundError` or `UnreadableFile`."""
    with reading(path, LARGEST_RECORDING):
        launch = end = in_full = None
        last_step, is_whole, specs = 0, True, dict[str, BehaviorSpec]()
        logged: deque[Entry] = deque(maxlen=_LATEST_ENTRIES)
        for entry in _entries(path):
            kind, last_step = entry[0], max(last_step, int(entry[1]))
            if kind in _COMMANDS or kind in _ANSWERS:
                logged.append(entry)
            elif kind == Kind.LAUNCH:
                launch = dict(entry[2])
            elif kind == Kind.SPECS:
                specs |= specs_from(entry[2])
            elif kind == Kind.LATEST:
                in_full = entry
            elif kind == Kind.OVER_LIMIT:
                is_whole = False
            elif kind == Kind.END:
                end = dict(entry[2])
        if launch is None or not last_step:
            raise UnreadableFile("it ends before its first step")
        latest = list(logged)
        in_full = in_full or _latest_beside(path)
        if in_full and (not is_whole or any(entry[0] == Kind.DIGEST for entry in logged)):
            (_, _, plain), *latest = in_full[2]
            specs |= specs_from(plain)
            last_step = max(last_step, int(in_full[1]))
        exchanges = list(_exchanges(iter(latest), specs))
        return Recording(path.absolute(), launch, end, last_step, is_whole, specs, exchanges)


def _entries(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file, contextlib.suppress(TornFrame):
        check_first_line(file)
        for entries in read_frames(file):
            yield from entries


def _latest_beside(path: Path) -> Entry | None:
    """It is rewritten in place, so a kill may have spoiled it, and old bytes may follow it."""
    beside = latest_steps_path(path)
    with (
        contextlib.suppress(FileNotFoundError, UnreadableFile),
        reading(beside, LARGEST_RECORDING) as file,
    ):
        return next(read_frames(file))[0]
    return None


def _exchanges(entries: Iterator[Entry], specs: dict[str, BehaviorSpec]) -> Iterator[Exchange]:
    current = None
    for entry in entries:
        kind, step = entry[0], int(entry[1])
        if not (kind in _COMMANDS or kind in _ANSWERS or kind == Kind.ENV_EXITED):
            continue
        if current and current.step != step:
            yield current
            current = None
        current = current or Exchange(step)
        if kind in _COMMANDS:
            current.command = _command(entry)
        elif kind in _ANSWERS:
            current.answer = answer_of(entry, specs)
        else:
            current.replaced_envs.append(int(entry[2]))
    if current:
        yield current


def _command(entry: Entry) -> Command:
    if entry[0] == Kind.REQUEST:
        return Command([], request=entry[2])
    messages = [(int.from_bytes(channel[:16]), b"" + payload) for channel, payload in entry[2]]
    if entry[0] == Kind.RESET:
        return Command(messages)
    return Command(messages, read_actions(entry[3], memoryview(b"".join(entry[4]))))
