"""The means of what an update's gradient steps report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor


class Stats:
    """Values stay tensors until the end, so that no step waits for a GPU."""

    def __init__(self) -> None:
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._settings: dict[str, float] = {}

    def add(self, values: Mapping[str, Tensor]) -> None:
        for tag, value in values.items():
            self._values[tag].append(value.detach())

    def set(self, tag: str, value: float) -> None:
        self._settings[tag] = value

    def means(self) -> dict[str, float]:
        means = {tag: float(torch.stack(values).mean()) for tag, values in self._values.items()}
        return means | self._settings
