"""Checks that all simulators of a herd are the same build, as far as can be told."""

from __future__ import annotations

from collections.abc import Mapping

from mlagents_envs.base_env import BehaviorSpec

from simherd.diagnosis.evidence import KnownFailure
from simherd.specs import action_difference, observation_difference

_SAME_BUILD = "Use one and the same build for all workers, and do not rebuild it during a run."
_MOST_BEHAVIORS = 1000


class Agreement:
    """Records the versions and behaviors seen so far, and refuses a simulator that differs."""

    def __init__(self) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._identities: dict[int, Mapping[str, str]] = {}

    @property
    def identity(self) -> Mapping[str, str]:
        return next(iter(self._identities.values()), {})

    def check_identity(self, worker_id: int, identity: Mapping[str, str]) -> None:
        for other_id, other in self._identities.items():
            if other_id != worker_id and other != identity:
                raise KnownFailure(
                    "api-version",
                    f"The workers disagree: worker {worker_id} has {_listed(identity)}, but "
                    f"worker {other_id} has {_listed(other)}.",
                    _SAME_BUILD,
                )
        self._identities[worker_id] = identity

    def check_specs(self, specs: Mapping[str, BehaviorSpec]) -> None:
        if len(self.specs.keys() | specs.keys()) > _MOST_BEHAVIORS:
            raise KnownFailure(
                "bad-behavior",
                f"The simulators have shown more than {_MOST_BEHAVIORS} behaviors and teams.",
                "Do not make up a Behavior Name or a Team Id for each agent or episode.",
            )
        for name, spec in specs.items():
            known = self.specs.setdefault(name, spec)
            for code, difference in (
                ("obs-size", observation_difference(known, spec)),
                ("bad-behavior", action_difference(known, spec)),
            ):
                if difference:
                    raise KnownFailure(
                        code,
                        f"Behavior {name} has changed since it was first seen: {difference}.",
                        _SAME_BUILD,
                    )


def _listed(identity: Mapping[str, str]) -> str:
    return " and ".join(f"{name} {value}" for name, value in identity.items())
