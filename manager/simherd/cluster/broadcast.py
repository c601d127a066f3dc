"""Sends policies, weights and environment parameters to the collectors, once to each node."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

import ray
import ray.cloudpickle
from torch import Tensor

from simherd.cluster.messages import BroadcastItem, NewParameters, NewPolicy, NewWeights
from simherd.settings.parameters import Sampler
from simherd.training.collector import PolicyId, PolicyPlan

_NORMALIZER = "normalizer."


@dataclass
class _Published:
    """An item of the broadcast, with the revision that added it."""

    revision: int
    item: BroadcastItem

    @functools.cached_property
    def stored(self) -> ray.ObjectRef[BroadcastItem]:
        """Puts the item into Ray's object store, but not before a collector needs it.

        A signal that stops a run may have stopped Ray too, and a call to it would then end this
        process before it has saved.
        """
        return ray.put(self.item)


class WeightBroadcast:
    """Keeps the latest policies, weights and parameters, for any collector that is behind.

    A restarted collector asks for all since revision 0, as a new one does.
    """

    def __init__(self) -> None:
        self.revision = 0
        """The number of items published so far."""
        self._latest: dict[Hashable, _Published] = {}
        """The latest item on each topic, oldest first."""
        self._versions: dict[PolicyId, int] = {}
        self._on_policy: set[PolicyId] = set()

    @property
    def learning_versions(self) -> dict[PolicyId, int]:
        """The versions of the policies whose rollouts go stale. Opponents have -1, and do not."""
        return {s: v for s, v in self._versions.items() if v >= 0 and s in self._on_policy}

    def since(self, revision: int) -> list[ray.ObjectRef[BroadcastItem]]:
        return [
            published.stored for published in self._latest.values() if published.revision > revision
        ]

    def add_policy(self, policy_id: PolicyId, plan: PolicyPlan) -> None:
        if plan.is_on_policy:
            self._on_policy.add(policy_id)
        # The algorithm's tensors are views of one vector, which each would take along whole.
        actor = copy.deepcopy(plan.actor).cpu()
        if actor.body.custom:
            _send_code_along(type(actor.body.custom.module))
        self._publish((policy_id, "plan"), NewPolicy(policy_id, plan._replace(actor=actor)))

    def set_weights(self, policy_id: PolicyId, weights: Mapping[str, Tensor], version: int) -> None:
        """Publishes new weights. Within one version, only the normalizer changes and is sent."""
        is_new = version < 0 or version != self._versions.get(policy_id)
        self._versions[policy_id] = version
        changed = {
            name: values.cpu().numpy().copy()
            for name, values in weights.items()
            if is_new or name.startswith(_NORMALIZER)
        }
        if is_new:
            self._latest.pop((policy_id, "normalizer"), None)
        if changed:
            topic = policy_id, "weights" if is_new else "normalizer"
            self._publish(topic, NewWeights(policy_id, version, changed))

    def set_parameters(self, samplers: Mapping[str, Sampler], lesson: str | None = None) -> None:
        self._publish("parameters", NewParameters(dict(samplers), lesson))

    def _publish(self, topic: Hashable, item: BroadcastItem) -> None:
        self.revision += 1
        self._latest.pop(topic, None)
        self._latest[topic] = _Published(self.revision, item)


def _send_code_along(encoder: type) -> None:
    """A node may lack the encoder's module, and those in the working folder that it uses."""
    for name, module in list(sys.modules.items()):
        top, file = (
            name.partition(".")[0],
            Path(getattr(module, "__dict__", {}).get("__file__") or "/"),
        )
        is_local = file == Path(f"{top}.py").absolute() or file.is_relative_to(Path(top).absolute())
        if (is_local or name == encoder.__module__) and file.suffix == ".py" and top != "simherd":
            ray.cloudpickle.register_pickle_by_value(module)
