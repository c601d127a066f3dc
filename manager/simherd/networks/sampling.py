"""What the action distributions share: their noise, and the forms of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from simherd.specs import Array

if TYPE_CHECKING:
    pass

_Values = TypeVar("_Values", Tensor, Array)
LogProbsWithBackward = tuple[Tensor, Callable[[Tensor, float], Tensor]]
"""The log-probabilities of given actions, and a function that writes out the head's gradients.

That takes the loss's gradient at the log-probabilities and the weight of its bonus for the mean
entropy, and returns the gradient at the hidden units.
"""


class NonFiniteOutputs(ArithmeticError):
    """A policy's outputs are NaN or infinite, so it has no action to take."""


class ActionNoise:
    """The random numbers that acting uses. Without a seed they are zeros, which gives the mode."""

    def __init__(self, seed: int | None) -> None:
        self._random = None if seed is None else np.random.default_rng(seed)

    def normal(self, shape: tuple[int, ...]) -> Array:
        random = self._random
        return random.standard_normal(shape, np.float32) if random else np.zeros(shape, np.float32)

    def gumbel(self, shape: tuple[int, ...]) -> Array:
        """The arg max of logits plus this noise is a sample of their softmax."""
        return self._random.gumbel(size=shape) if self._random else np.zeros(shape)


class Sample(NamedTuple, Generic[_Values]):
    """The continuous or the discrete actions that a policy takes, with one row for each agent."""

    actions: _Values
    """As they are learned from."""
    scaled: _Values
    """As the simulator gets them."""
    log_probs: _Values
    entropy: _Values


Samples = tuple[Sample[_Values] | None, Sample[_Values] | None]
"""The continuous and the discrete actions. A behavior may lack either kind."""


class ActionEvaluation(NamedTuple):
    """What a policy makes of actions that were taken earlier."""

    log_probs: Tensor
    """[rows, continuous dimensions + branches]. Not summed, as PPO clips each on its own."""
    entropy: Tensor
    """[rows]: the mean over continuous dimensions, plus the sum over branches."""


def require_finite(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not all(each.isfinite().all() for each in outputs):
        raise NonFiniteOutputs
    return outputs
