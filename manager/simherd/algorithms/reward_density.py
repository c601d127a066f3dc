"""`sparse_lambd`: tells whether a scene's rewards are rare."""

from __future__ import annotations

import numpy as np

from simherd.specs import Array

_MOST_SPARSE_SHARE = 0.3
_STEPS_REMEMBERED = 2048


class RewardDensity:
    """Knows whether the latest rewards were sparse: most steps pay nothing, or cost the same."""

    def __init__(self) -> None:
        self._latest: Array = np.zeros(0, np.float32)

    def note(self, rewards: Array) -> None:
        self._latest = np.concatenate([self._latest, rewards])[-_STEPS_REMEMBERED:]

    @property
    def is_sparse(self) -> bool:
        if not len(self._latest):
            return False
        usual = np.median(self._latest)
        return bool(usual <= 0 and np.mean(~np.isclose(self._latest, usual)) < _MOST_SPARSE_SHARE)
