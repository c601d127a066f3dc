"""Checks what a user's algorithm or reward signal holds and returns.

Left unchecked, such a mistake fails later inside simherd, where it looks like a bug of ours.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from simherd.diagnosis.evidence import KnownFailure

CALL_SUPER = "Begin its __init__ with super().__init__(...), and pass on the arguments."


def plugin_failure(plugin: str, what: str, fix: str) -> KnownFailure:
    """`plugin` is its kind and its name, such as `encoder my_nets:Encoder`."""
    return KnownFailure("plugin-error", f"Your {plugin} {what}.", fix)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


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
