"""The class that users' own side channels derive from."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Hashable

from simherd.unity.side_channels.payloads import IncomingMessage, OutgoingMessage


class SideChannel(ABC):
    """Messages to and from the C# `SideChannel` with the same id. They travel with the steps."""

    def __init__(self, channel_id: uuid.UUID) -> None:
        self._channel_id = channel_id
        self.message_queue: list[bytes] = []

    @property
    def channel_id(self) -> uuid.UUID:
        return self._channel_id

    def queue_message_to_send(self, msg: OutgoingMessage) -> None:
        self.message_queue.append(bytes(msg.buffer))

    @abstractmethod
    def on_message_received(self, msg: IncomingMessage) -> None:
        """Called during `poll`, once for each message from Unity."""

    def replay_key(self, payload: bytes) -> Hashable | None:
        """Override this for messages that are state, not events.

        The latest message of each key is sent again to a restarted simulator. Messages whose key
        is None go once.
        """
        return None

    def _refuse_damaged(self, payload: bytes) -> None:  # noqa: B027 - a user's format is unknown.
        """Raises `SideChannelError` for a message that does not have this channel's format."""

    def _deliver(self, payload: bytes) -> None:
        self.on_message_received(IncomingMessage(payload))
