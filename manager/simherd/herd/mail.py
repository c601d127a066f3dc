"""Carries side-channel messages between the caller's channels and the workers."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from simherd.errors import UsageError
from simherd.herd.source import Mailbox

Letter: TypeAlias = tuple[int, bytes]
"""A channel's UUID as an integer, and one message."""

_log = logging.getLogger(__name__)


class PostOffice:
    def __init__(self, channels_by_worker: Mapping[int, Sequence[Mailbox]]) -> None:
        self._channels = {worker: _by_id(own) for worker, own in channels_by_worker.items()}
        self._readers: dict[int, tuple[Mailbox, list[int]]] = {}
        for worker_id, channels in self._channels.items():
            for channel in channels.values():
                self._readers.setdefault(id(channel), (channel, []))[1].append(worker_id)
        self._unsent: dict[int, list[tuple[Letter, bool]]] = {id_: [] for id_ in self._channels}
        self._state: dict[int, dict[Hashable, Letter]] = {id_: {} for id_ in self._channels}
        self._arrived: deque[tuple[int, Letter]] = deque()
        self._unknown: set[int] = set()

    def outgoing(self, worker_id: int, replay: bool = False) -> list[Letter]:
        """What goes with this worker's next reply. `replay` adds the state for a new simulator."""
        for channel in self._channels[worker_id].values():
            if channel.message_queue:
                self._collect(channel)
        unsent = self._unsent[worker_id]
        if not unsent and not replay:
            return []
        self._unsent[worker_id] = []
        letters = [letter for letter, is_state in unsent if not (replay and is_state)]
        return [*self._state[worker_id].values(), *letters] if replay else letters

    def stop_serving(self, worker_id: int) -> None:
        for channel in self._channels[worker_id].values():
            self._readers[id(channel)][1].remove(worker_id)
        self._unsent[worker_id].clear()

    def accept(self, worker_id: int, letters: Iterable[Letter]) -> None:
        self._arrived.extend((worker_id, letter) for letter in letters)

    def deliver(self) -> None:
        """Apart from `accept`, so that a user's handler cannot raise in the middle of a read."""
        while self._arrived:
            worker_id, (channel_id, payload) = self._arrived.popleft()
            if (channel := self._channels[worker_id].get(channel_id)) is not None:
                channel._deliver(payload)
            elif channel_id not in self._unknown:
                self._unknown.add(channel_id)
                _log.warning(
                    "The simulator sends on side channel %s, which has no counterpart in Python; "
                    "its messages are dropped.",
                    uuid.UUID(int=channel_id),
                )

    def _collect(self, channel: Mailbox) -> None:
        payloads, channel.message_queue = channel.message_queue, []
        for payload in payloads:
            letter, key = (channel.channel_id.int, payload), channel.replay_key(payload)
            for worker_id in self._readers[id(channel)][1]:
                self._unsent[worker_id].append((letter, key is not None))
                if key is not None:
                    self._state[worker_id][letter[0], key] = letter


def _by_id(channels: Sequence[Mailbox]) -> dict[int, Mailbox]:
    by_id: dict[int, Mailbox] = {}
    for channel in channels:
        if not hasattr(channel, "_deliver") or not isinstance(channel.channel_id, uuid.UUID):
            raise UsageError(
                f"{channel!r} is not a side channel. Derive it from "
                "simherd.side_channels.SideChannel, and give that a uuid.UUID."
            )
        if by_id.setdefault(channel.channel_id.int, channel) is not channel:
            raise UsageError(f"Two side channels have the id {channel.channel_id}; keep one.")
    return by_id
