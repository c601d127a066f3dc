"""Checks a newly built algorithm, which may be a user's, before the trainer relies on it."""

from __future__ import annotations

from numbers import Real

from simherd.algorithms.base import Algorithm
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.plugin_checks import CALL_SUPER, check_saved_state, describe, plugin_failure
from simherd.rollouts.replay import ReplayBuffer


def check_built(algorithm: Algorithm, name: str) -> None:
    """Raises if a newly built algorithm lacks what the trainer is going to use."""
    plugin = f"algorithm {name}"
    if not hasattr(algorithm, "large_values"):
        raise plugin_failure(plugin, "does not build its base class", CALL_SUPER)
    optimizers = (algorithm.optimizer, *algorithm.optimizers.values())
    if not all(isinstance(each, FlatAdam) for each in optimizers):
        raise plugin_failure(
            plugin,
            "replaces or adds to simherd's optimizers",
            "Leave self.optimizer and self.optimizers as they are. Keep an optimizer of your own "
            "under another name.",
        )
    if algorithm.saves_replay and not isinstance(algorithm.replay, ReplayBuffer):
        raise plugin_failure(
            plugin, "sets saves_replay, but has no replay", "Keep a ReplayBuffer as self.replay."
        )
    for key in ("steps_until_update", "steps_between_updates"):
        if not isinstance(steps := getattr(algorithm, key), Real):
            raise plugin_failure(
                plugin,
                f"has {describe(steps)} as its {key}",
                "Make it a @property that returns a number of steps.",
            )
    check_saved_state(algorithm.networks, plugin)
