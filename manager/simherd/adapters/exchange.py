"""Requests to all workers at once, and the wait for their replies."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simherd.adapters.supervision import Supervision
from simherd.cause import Cause, Phase
from simherd.herd.events import Event


class Exchange:
    def __init__(
        self,
        supervision: Supervision,
        firsts: Sequence[Event],
        on_loss: Callable[[int, int | None, Cause], None],
    ) -> None:
        """`on_loss` hears of a worker's failure, or with an index, of one environment's."""
        self._supervision = supervision
        self._herd = supervision.herd
        # Weak, so that the workers of a dropped adapter end at once, not at some collection.
        self._on_loss = weakref.WeakMethod(on_loss)
        self._turns: list[Event | None] = list(firsts)
        self._sent: dict[int, Event] = {}
        self._unsent: dict[int, bytes] = {}
        self._label: tuple[Phase, str] = ("step", "")

    def send(self, requests: Mapping[int, bytes], phase: Phase, doing: str = "") -> None:
        """A worker that is still starting, or busy, gets its request when it is ready.

        Earlier requests whose wait was interrupted, as by Ctrl-C in a notebook, are forgotten.
        """
        self._sent, self._unsent, self._label = {}, {}, (phase, doing)
        ready = []
        for worker_id, request in requests.items():
            # An interrupted wait may have taken a reply without noting the turn.
            turn = self._turns[worker_id] or self._herd.open_turn(worker_id)
            self._turns[worker_id] = None
            if turn is None:
                self._unsent[worker_id] = request
            else:
                self._sent[worker_id] = turn
                ready.append((turn, request))
        self._herd.request(ready, phase, doing)

    def replies(self) -> dict[int, list[Any]]:
        """By worker. One that failed instead is missing."""
        replies: dict[int, Any] = self._herd.early_replies(self._sent.values())
        for worker_id in replies:
            self._turns[worker_id] = self._sent.pop(worker_id)
        while self._sent or self._unsent or self._herd.has_events:
            for event in self._herd.poll():
                worker_id = event.worker_id
                if event.reply is None:
                    self._note_exit(event)
                elif worker_id in self._unsent:
                    self._sent[worker_id] = event
                    self._herd.request([(event, self._unsent.pop(worker_id))], *self._label)
                else:
                    self._turns[worker_id] = event
                    if self._sent.pop(worker_id, None):
                        replies[worker_id] = event.reply
        return {worker_id: pickle.loads(reply) for worker_id, reply in replies.items()}

    def _note_exit(self, event: Event) -> None:
        cause = self._supervision.absorb_exit(event)
        if event.env_index is None:
            self._turns[event.worker_id] = None
            self._sent.pop(event.worker_id, None)
            self._unsent.pop(event.worker_id, None)
        if on_loss := self._on_loss():
            on_loss(event.worker_id, event.env_index, cause)
