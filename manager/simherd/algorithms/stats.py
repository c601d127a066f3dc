"""The statistics of one update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


class UpdateStats:
    """Averages what an update's gradient steps report, by tag.

    The values stay tensors until the end, so that no step waits for a GPU.
    """

    def __init__(self, constants: Mapping[str, float] | None = None) -> None:
        """`constants` hold for the whole update, as its learning rate does."""
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.constants = dict(constants or {})
        self.notice: str | None = None
        """Something to tell the user, as a sentence that follows the behavior's name."""

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for tag, value in values.items():
            own = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))
            if own.ndim or not own.is_floating_point():  # From a plug-in.
                own = own.float().mean()
            self._values[tag].append(own)

    def means(self) -> dict[str, float]:
        means = {tag: float(torch.stack(values).mean()) for tag, values in self._values.items()}
        return means | {tag: float(value) for tag, value in self.constants.items()}
