"""All that a collector must know in order to act. Each piece crosses to each node once."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import ray
from torch import Tensor

from simherd.cluster.messages import News, Samplers, Seating, Weights
from simherd.settings.parameters import Sampler
from simherd.training.collector import Seat, SeatPlan

_NORMALIZER = "normalizer."


@dataclass
class _Piece:
    edition: int
    news: News

    @functools.cached_property
    def stored(self) -> ray.ObjectRef[News]:
        """Not before it is asked for. A signal that stops a run may have stopped Ray too, and a
        call to it would then end this process before it has saved."""
        return ray.put(self.news)


class Briefing:
    def __init__(self) -> None:
        self.edition = 0
        """Counts the news."""
        self._news: dict[Hashable, _Piece] = {}
        """The latest on each topic, oldest first."""
        self._versions: dict[Seat, int] = {}
        self._on_policy: set[Seat] = set()

    @property
    def learning_versions(self) -> dict[Seat, int]:
        """Of the seats whose rollouts go stale. Opponents, at version -1, are not learned from."""
        return {s: v for s, v in self._versions.items() if v >= 0 and s in self._on_policy}

    def since(self, edition: int) -> list[ray.ObjectRef[News]]:
        return [piece.stored for piece in self._news.values() if piece.edition > edition]

    def add_seat(self, seat: Seat, plan: SeatPlan) -> None:
        if plan.is_on_policy:
            self._on_policy.add(seat)
        # The learner's tensors are views of one vector, which each would take along whole.
        actor = copy.deepcopy(plan.actor).cpu()
        self._publish((seat, "plan"), Seating(seat, plan._replace(actor=actor)))

    def set_weights(self, seat: Seat, weights: Mapping[str, Tensor], version: int) -> None:
        """Within a version only the normalizer moves, but with every rollout."""
        is_new = version < 0 or version != self._versions.get(seat)
        self._versions[seat] = version
        changed = {
            name: values.cpu().numpy().copy()
            for name, values in weights.items()
            if is_new or name.startswith(_NORMALIZER)
        }
        if is_new:
            self._news.pop((seat, "normalizer"), None)
        if changed:
            topic = seat, "weights" if is_new else "normalizer"
            self._publish(topic, Weights(seat, version, changed))

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> None:
        self._publish("parameters", Samplers(dict(samplers)))

    def _publish(self, topic: Hashable, news: News) -> None:
        self.edition += 1
        self._news.pop(topic, None)
        self._news[topic] = _Piece(self.edition, news)
