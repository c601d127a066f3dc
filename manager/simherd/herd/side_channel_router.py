"""Carries side-channel messages between the caller's channels and the workers."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Hashable, Mapping, Sequence

from simherd.defaults import STATS_CHANNEL_ID
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SideChannelError, UsageError
from simherd.herd.source import SideChannelLike, SideChannelMessage

_log = logging.getLogger("simherd.herd.mail")  # Logger names are public.
_MOST_UNKNOWN_NAMED = 20
_MOST_UNSENT_BYTES = 32 << 20
"""The limit for one worker. Unity takes no more than 4 MiB in a reply."""
_MESSAGE_OVERHEAD = 200
_STATS_CHANNEL = uuid.UUID(STATS_CHANNEL_ID).int


class _Outbox:
    """Queues the messages for one worker, which may have no simulator for a long time."""

    def __init__(self, worker_id: int) -> None:
        self.messages: deque[tuple[SideChannelMessage, bool]] = deque()
        """Each message has a flag for whether it is state, which a new simulator gets anyway."""
        self.has_lost_state = False
        self._worker_id = worker_id
        self._size = 0
        self._has_warned = False

    def add(self, message: SideChannelMessage, is_state: bool) -> None:
        self.messages.append((message, is_state))
        self._size += len(message[1]) + _MESSAGE_OVERHEAD
        while self._size > _MOST_UNSENT_BYTES and len(self.messages) > 1:
            (_, payload), was_state = self.messages.popleft()
            self._size -= len(payload) + _MESSAGE_OVERHEAD
            self.has_lost_state |= was_state
            if not (was_state or self._has_warned):
                self._has_warned = True
                _log.warning(
                    "Over %d MiB of side-channel messages wait for worker %d; the oldest are "
                    "dropped.",
                    _MOST_UNSENT_BYTES >> 20,
                    self._worker_id,
                )

    def clear(self) -> None:
        self.messages.clear()
        self._size, self.has_lost_state = 0, False


class SideChannelRouter:
    """Routes side-channel messages by worker and channel, and keeps the state to replay."""

    def __init__(self, channels_by_worker: Mapping[int, Sequence[SideChannelLike]]) -> None:
        self._channels = {worker: _by_id(own) for worker, own in channels_by_worker.items()}
        self._readers: dict[int, tuple[SideChannelLike, list[int]]] = {}
        for worker_id, channels in self._channels.items():
            for channel in channels.values():
                self._readers.setdefault(id(channel), (channel, []))[1].append(worker_id)
        self._unsent = {id_: _Outbox(id_) for id_ in self._channels}
        self._state: dict[int, dict[Hashable, SideChannelMessage]] = {
            id_: {} for id_ in self._channels
        }
        self._arrived: deque[tuple[int, SideChannelMessage]] = deque()
        self._unknown: set[int] = set()
        self._dormant: set[int] = set()
        self._has_sent = False
        self._opening: dict[int, list[SideChannelMessage]] = {id_: [] for id_ in self._channels}

    def outgoing(self, worker_id: int, replay: bool = False) -> list[SideChannelMessage]:
        """Returns the messages for this worker. `replay` adds the state for a new simulator."""
        for channel in self._channels[worker_id].values():
            if channel.message_queue:
                self._collect(channel)
        self._has_sent = True
        unsent = self._unsent[worker_id]
        if not unsent.messages and not replay:
            return []
        replay = replay or unsent.has_lost_state
        messages = [message for message, is_state in unsent.messages if not (replay and is_state)]
        unsent.clear()
        return [*self._state[worker_id].values(), *messages] if replay else messages

    def channel_ids(self, worker_id: int) -> list[int]:
        return list(self._channels[worker_id])

    def queue(self, worker_id: int, messages: Sequence[SideChannelMessage]) -> None:
        """Adds messages that belong to no channel here, such as those of a recording."""
        for message in messages:
            self._unsent[worker_id].add(message, is_state=False)

    def set_dormant(self, worker_id: int, is_dormant: bool) -> None:
        """On waking, a worker gets the state, and what was sent before any simulator started."""
        if is_dormant:
            self._dormant.add(worker_id)
            self._unsent[worker_id].clear()
            return
        self._dormant.discard(worker_id)
        self.queue(worker_id, self._opening[worker_id])

    def stop_serving(self, worker_id: int) -> None:
        for channel in self._channels[worker_id].values():
            self._readers[id(channel)][1].remove(worker_id)
        self._unsent[worker_id].clear()

    def accept(self, worker_id: int, messages: Sequence[SideChannelMessage]) -> None:
        """Queues messages from a worker. Raises a `KnownFailure` at the first damaged one."""
        channels = self._channels[worker_id]
        for message in messages:
            if (channel := channels.get(message[0])) is not None:
                try:
                    channel._refuse_damaged(message[1])
                except SideChannelError as error:
                    raise KnownFailure("bad-message", str(error)) from error
            self._arrived.append((worker_id, message))

    def deliver(self) -> None:
        """Hands the queued messages to their channels.

        This is separate from `accept`, so that a user's handler cannot raise in the middle of a
        read.
        """
        while self._arrived:
            worker_id, (channel_id, payload) = self._arrived.popleft()
            if (channel := self._channels[worker_id].get(channel_id)) is not None:
                channel._deliver(payload)
            elif channel_id not in self._unknown and len(self._unknown) < _MOST_UNKNOWN_NAMED:
                self._unknown.add(channel_id)
                if channel_id == _STATS_CHANNEL:
                    _log.warning(
                        "The game records stats, which are dropped. To read them, pass a "
                        "StatsSideChannel in side_channels."
                    )
                    continue
                _log.warning(
                    "The simulator sends on side channel %s, which has no counterpart in Python; "
                    "its messages are dropped.",
                    uuid.UUID(int=channel_id),
                )

    def _collect(self, channel: SideChannelLike) -> None:
        payloads, channel.message_queue = channel.message_queue, []
        for payload in payloads:
            message, key = (channel.channel_id.int, payload), channel.replay_key(payload)
            for worker_id in self._readers[id(channel)][1]:
                if worker_id not in self._dormant:
                    self._unsent[worker_id].add(message, is_state=key is not None)
                if key is not None:
                    self._state[worker_id][message[0], key] = message
                elif not self._has_sent:
                    self._opening[worker_id].append(message)


def _by_id(channels: Sequence[SideChannelLike]) -> dict[int, SideChannelLike]:
    by_id: dict[int, SideChannelLike] = {}
    for channel in channels:
        if not hasattr(channel, "_deliver") or not isinstance(channel.channel_id, uuid.UUID):
            raise UsageError(
                f"{channel!r} is not a side channel. Derive it from "
                "simherd.side_channels.SideChannel, and give that a uuid.UUID."
            )
        if by_id.setdefault(channel.channel_id.int, channel) is not channel:
            raise UsageError(f"Two side channels have the id {channel.channel_id}; keep one.")
    return by_id
