"""Environment parameter samplers. Unity draws from them, on every read."""

import random
from collections.abc import Sequence


class Sampler:
    """A distribution with its own random sequence, which starts again when it is resent."""

    def __init__(self, kind: str, seed: int, values: Sequence[float]) -> None:
        self.kind = kind
        self.seed = seed
        self.values = list(values)
        self._random = random.Random(seed)

    def draw(self) -> float:
        if self.kind == "gaussian":
            mean, deviation = self.values
            return self._random.gauss(mean, deviation)
        # A uniform sampler is a multi-range one with a single range.
        ranges = list(zip(self.values[::2], self.values[1::2], strict=False)) or [(0.0, 0.0)]
        widths = [abs(high - low) for low, high in ranges]
        ((low, high),) = self._random.choices(ranges, widths if any(widths) else None)
        return self._random.uniform(low, high)
