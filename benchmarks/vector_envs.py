"""The environments of `vector_speed` and `overheads`, apart so that workers import little."""

from typing import Any

import gymnasium
import numpy as np


def cartpole() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("CartPole-v1")


class Locking(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A CartPole that holds a lock during each step."""

    def __init__(self, lock: Any) -> None:
        super().__init__(cartpole())
        self._lock = lock

    def step(self, action: Any) -> Any:
        with self._lock:
            return self.env.step(action)


class Frames(gymnasium.Env[Any, Any]):
    """Stacked frames of Atari's size that cost almost nothing to make, so transport shows."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._frame(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return self._frame(), 1.0, self._steps == 200, False, {}

    def _frame(self) -> Any:
        return np.full((84, 84, 4), self._steps, np.uint8)
