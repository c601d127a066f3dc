"""Requests to all workers at once, and the wait for their replies."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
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
        self._on_loss = on_loss
        self._turns: list[Event | None] = list(firsts)
        self._unsent: dict[int, tuple[bytes, Phase, str]] = {}
        self._awaited: set[int] = set()

    def begin(self) -> None:
        """Forgets requests whose wait was interrupted, as by Ctrl-C in a notebook."""
        self._unsent.clear()
        self._awaited.clear()

    def send(self, worker_id: int, request: bytes, phase: Phase, doing: str = "") -> None:
        """A worker that is still starting gets it when it is ready."""
        turn, self._turns[worker_id] = self._turns[worker_id], None
        if turn is None:
            self._unsent[worker_id] = (request, phase, doing)
        else:
            self._awaited.add(worker_id)
            self._herd.request(turn, request, phase, doing)

    def replies(self) -> dict[int, list[Any]]:
        """By worker. One that failed instead is missing."""
        replies = {}
        while self._awaited or self._unsent:
            for event in self._herd.poll():
                worker_id = event.worker_id
                if event.reply is None:
                    self._note_exit(event)
                    continue
                self._turns[worker_id] = event
                if worker_id in self._awaited:
                    self._awaited.remove(worker_id)
                    replies[worker_id] = pickle.loads(event.reply)
                elif worker_id in self._unsent:
                    self.send(worker_id, *self._unsent.pop(worker_id))
        return replies

    def _note_exit(self, event: Event) -> None:
        cause = self._supervision.absorb_exit(event)
        if event.env_index is None:
            self._turns[event.worker_id] = None
            self._awaited.discard(event.worker_id)
            self._unsent.pop(event.worker_id, None)
        self._on_loss(event.worker_id, event.env_index, cause)
