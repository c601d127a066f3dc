"""Checks what a user's algorithm or reward signal holds and returns.

Left unchecked, such a mistake fails later inside simherd, where it looks like a bug of ours.
"""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from simherd.algorithms.fast.adam import FlatAdam
from simherd.diagnosis.evidence import KnownFailure
from simherd.rollouts.replay import ReplayBuffer

if TYPE_CHECKING:
    from simherd.algorithms.base import Algorithm

CALL_SUPER = "Begin its __init__ with super().__init__(...), and pass on the arguments."


def plugin_failure(plugin: str, what: str, fix: str) -> KnownFailure:
    """`plugin` is its kind and its name, such as `encoder my_nets:Encoder`."""
    return KnownFailure("plugin-error", f"Your {plugin} {what}.", fix)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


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


def check_saved_state(module: nn.Module, plugin: str) -> None:
    """Raises if a checkpoint with this module in it would be taken for a damaged one."""
    for key, values in module.state_dict().items():
        if not (isinstance(values, Tensor) and values.isfinite().all()):
            raise plugin_failure(
                plugin,
                f"saves {key}, which is no tensor of finite numbers",
                "Keep what must last in tensors, with register_buffer. Use a large number such as "
                "1e9 in place of infinity.",
            )


def checked_loss(returned: Any, plugin: str, method: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss and the statistics, if those are what the method has returned."""
    found = describe(returned)
    if isinstance(returned, tuple) and len(returned) == 2:
        loss, stats = returned
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            found = f"{describe(loss)} as the loss"
        elif not isinstance(stats, Mapping):
            found = f"{describe(stats)} as the statistics"
        elif not loss.requires_grad:
            found = "a loss that has no gradient"
        else:
            return loss, dict(stats)
    raise plugin_failure(
        plugin,
        f"returned {found} from `{method}`",
        "Return a pair: the loss, as a tensor of one number that is computed from the weights, "
        "and a dict of statistics by tag.",
    )
