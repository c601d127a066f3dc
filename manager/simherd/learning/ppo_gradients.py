"""The gradients of the policy loss and of PPO's value loss, written out for dense networks.

On a small minibatch autograd's bookkeeping takes as long as the arithmetic. This computes the same
numbers without it, which tests/learning/test_ppo.py checks. Change the two together.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from simherd.learning.actions import HALF_LOG_2PI, Branches, Gaussian
from simherd.learning.arithmetic import Arithmetic, Values
from simherd.learning.batch import Batch
from simherd.learning.layers import Dense, joined
from simherd.learning.networks import Actor, Critic

_quietly = np.errstate(all="ignore")
"""As in torch. Weights that are no longer finite are reported after the update."""


class ActorGradients:
    """Holds plain views of the parameters and their `.grad`, which must stay where they are."""

    def __init__(self, actor: Actor, math: Arithmetic) -> None:
        self._math = math
        self._body = _Stack(actor.body.stack.dense, math)
        head = actor.head
        self._parts: list[_GaussianPart | _BranchesPart] = []
        if isinstance(head.continuous, Gaussian):
            self._parts.append(_GaussianPart(head.continuous, math))
        if head.discrete:
            self._parts.append(_BranchesPart(head.discrete, math))

    @_quietly
    def compute(self, batch: Batch, epsilon: float, beta: float) -> Tensor:
        """Overwrites the actor's `.grad`, and returns the policy loss."""
        math, library = self._math, self._math.library
        hidden = self._body.forward(math.view(joined(batch.observations)))
        each = [part.log_probs(hidden, batch) for part in self._parts]
        ratio = library.exp(math.joined(each) - math.view(batch.log_probs))
        advantages = math.view(batch.advantages) / (ratio.shape[0] * ratio.shape[1])
        gain = ratio * advantages
        surrogate = library.minimum(gain, ratio.clip(1 - epsilon, 1 + epsilon) * advantages)
        # Where the clipped term is the smaller, it is constant. Elsewhere d gain / d log p = gain.
        slope = library.where(gain > surrogate, 0.0, -gain)

        first = each[0].shape[1]
        to_hidden = self._parts[0].backward(slope[:, :first], beta)
        if len(each) > 1:
            to_hidden += self._parts[1].backward(slope[:, first:], beta)
        self._body.backward(to_hidden)
        return math.tensor(-surrogate.sum())


class CriticGradients:
    def __init__(self, critic: Critic, weight: float, math: Arithmetic) -> None:
        assert critic.body
        self._weight, self._math = weight, math
        self._body = _Stack(critic.body.stack.dense, math)
        self._heads = [_Layer(head, math) for head in critic.dense_heads]

    @_quietly
    def compute(self, batch: Batch, unit: float) -> Tensor:
        """Overwrites the critic's `.grad`, and returns the value loss, with errors in `unit`s."""
        math, count = self._math, batch.returns.numel()
        hidden = self._body.forward(math.view(joined(batch.observations)))
        errors = math.joined([head.forward(hidden) for head in self._heads])
        errors -= math.view(batch.returns)
        if unit != 1:
            errors /= unit
        slope = errors * (2 * self._weight / count / unit)
        first, *others = self._heads
        to_hidden = first.backward(slope[:, :1])
        for index, head in enumerate(others, 1):
            to_hidden += head.backward(slope[:, index : index + 1])
        self._body.backward(to_hidden)
        return math.tensor((errors * errors).sum() / count)


class _Layer:
    def __init__(self, layer: Dense, math: Arithmetic) -> None:
        self._math = math
        self._weight, self._weight_grad = _with_gradient(layer.weight, math)
        self._bias, self._bias_grad = _with_gradient(layer.bias, math)

    def forward(self, inputs: Values) -> Values:
        self._inputs = inputs
        return self._math.affine(inputs, self._weight, self._bias)

    def fill_gradients(self, slope: Values) -> None:
        self._math.product(slope.T, self._inputs, self._weight_grad)
        self._math.sum_rows(slope, self._bias_grad)

    def backward(self, slope: Values) -> Values:
        """From the loss's slope at the outputs to that at the inputs."""
        self.fill_gradients(slope)
        return self._math.product(slope, self._weight)


class _Stack:
    def __init__(self, layers: Sequence[Dense], math: Arithmetic) -> None:
        self._math = math
        self._layers = [_Layer(layer, math) for layer in layers]
        self._swish_slopes: list[Values] = []

    def forward(self, values: Values) -> Values:
        for layer in self._layers:
            values = layer.forward(values)
            self._swish_slopes.append(self._math.swish(values))
        return values

    def backward(self, slope: Values) -> None:
        for layer in self._layers[:0:-1]:
            slope *= self._swish_slopes.pop()
            slope = layer.backward(slope)
        slope *= self._swish_slopes.pop()
        self._layers[0].fill_gradients(slope)


class _GaussianPart:
    def __init__(self, gaussian: Gaussian, math: Arithmetic) -> None:
        self._math = math
        self._mean = _Layer(gaussian.mean, math)
        self._log_std, self._log_std_grad = _with_gradient(gaussian.log_std, math)

    def log_probs(self, hidden: Values, batch: Batch) -> Values:
        self._std = self._math.library.exp(self._log_std)
        self._noise = (self._math.view(batch.continuous) - self._mean.forward(hidden)) / self._std
        return -0.5 * self._noise * self._noise - (self._log_std + HALF_LOG_2PI)

    def backward(self, slope: Values, beta: float) -> Values:
        # d log p / d mean = noise / std, and d log p / d log std = noise^2 - 1.
        scaled = slope * self._noise
        self._math.sum_rows(scaled * self._noise - slope, self._log_std_grad)
        self._log_std_grad -= beta / len(self._log_std)
        return self._mean.backward(scaled / self._std)


class _BranchesPart:
    """The softmax is always torch's, as NumPy has no single call for it."""

    def __init__(self, branches: Branches, math: Arithmetic) -> None:
        self._branches, self._math = branches, math
        self._logits = _Layer(branches.logits, math)
        self._real_columns = (~branches.padding).flatten().nonzero()[:, 0]

    def log_probs(self, hidden: Values, batch: Batch) -> Values:
        self._forbidden, self._taken = batch.forbidden, batch.discrete.unsqueeze(2)
        logits = self._math.tensor(self._logits.forward(hidden))
        self._log_p = self._branches.log_softmax(logits, batch.forbidden)
        return self._math.view(self._log_p.gather(2, self._taken).squeeze(2))

    def backward(self, slope: Values, beta: float) -> Values:
        # d log p[taken] / d logit = one-hot - p, and d entropy / d logit = -p (log p + entropy).
        p, slope = self._log_p.exp(), self._math.tensor(slope[:, :, None])
        centred = self._log_p.sub_((p * self._log_p).sum(2, keepdim=True))
        to_logits = centred.mul_(beta / len(p)).sub_(slope).mul_(p)
        to_logits = to_logits.scatter_add_(2, self._taken, slope).flatten(1)
        if self._branches.is_padded:
            to_logits = to_logits.index_select(1, self._real_columns)
        return self._logits.backward(self._math.view(to_logits.masked_fill_(self._forbidden, 0.0)))


def _with_gradient(parameter: Tensor, math: Arithmetic) -> tuple[Values, Values]:
    assert parameter.grad is not None
    return math.view(parameter.detach()), math.view(parameter.grad)
