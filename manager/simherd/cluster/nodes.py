"""Finds out which nodes Ray counts as alive."""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from simherd.cluster.ray_patches import node_records
from simherd.diagnosis.evidence import KnownFailure

_PERIOD_S = 0.5
_DIAL_S = 3.0
_HEAD_PATIENCE_S = 20.0
"""After 60 s without its head, Ray ends this process, so the run must have saved by then."""


class NodeWatch:
    """Keeps asking Ray's head for its nodes, on a thread, since that blocks if the head is gone."""

    def __init__(self) -> None:
        self.as_of = time.monotonic()
        self.lost: dict[str, str] = {}
        """Ray's reason for each lost node, by node id."""
        self.cpus: dict[str, float] = {}
        """Of each living node that has any, by node id."""
        self._addresses: dict[str, tuple[str, int]] = {}
        self._is_closed = threading.Event()
        self._unanswered_s = 0.0
        self._thread = threading.Thread(target=self._watch, name="simherd-nodes", daemon=True)
        self._thread.start()

    def require_head(self, waited_s: float) -> None:
        """Counts `waited_s` as time without an answer, and raises once that is too much."""
        self._unanswered_s += waited_s
        if self._unanswered_s > _HEAD_PATIENCE_S:
            raise KnownFailure(
                "ray-unreachable",
                f"The head of the Ray cluster has not answered for {_HEAD_PATIENCE_S:g} s.",
                "Check the head's machine and its network, and that `ray status` works there.",
            )

    def can_reach(self, node_id: str) -> bool:
        """Tries to connect to a node. Even one that is too busy to answer accepts a connection."""
        try:
            if address := self._addresses.get(node_id):
                socket.create_connection(address, _DIAL_S).close()
        except OSError:
            return False
        return True

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join(1.0)

    def _watch(self) -> None:
        while not self._is_closed.wait(_PERIOD_S):
            asked_at = time.monotonic()
            with contextlib.suppress(Exception):  # Any failure counts as no answer.
                nodes = node_records(_HEAD_PATIENCE_S)
                self.lost = {
                    id_: node.death_reason for id_, node in nodes.items() if not node.is_alive
                }
                self.cpus = {id_: n.cpus for id_, n in nodes.items() if n.is_alive and n.cpus}
                self._addresses = {id_: node.address for id_, node in nodes.items()}
                self.as_of, self._unanswered_s = asked_at, 0.0
