"""The gradients of the policy loss and of PPO's value loss, written out for dense networks.

On a small minibatch autograd's bookkeeping takes as long as the arithmetic. This computes the same
numbers without it, which tests/learning/test_ppo.py checks. Change the two together.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from simherd.learning.actions import HALF_LOG_2PI, Branches, Gaussian
from simherd.learning.batch import Batch
from simherd.learning.layers import Dense, joined
from simherd.learning.networks import Actor, Critic


class ActorGradients:
    """Holds plain views of the parameters and their `.grad`, which must stay where they are."""

    def __init__(self, actor: Actor) -> None:
        self._body = _Stack(actor.body.stack.dense)
        head = actor.head
        self._parts: list[_GaussianPart | _BranchesPart] = []
        if isinstance(head.continuous, Gaussian):
            self._parts.append(_GaussianPart(head.continuous))
        if head.discrete:
            self._parts.append(_BranchesPart(head.discrete))

    def compute(self, batch: Batch, epsilon: float, beta: float) -> Tensor:
        """Overwrites the actor's `.grad`, and returns the size of the policy loss."""
        hidden = self._body.forward(joined(batch.observations))
        each = [part.log_probs(hidden, batch) for part in self._parts]
        ratio = joined(each).sub_(batch.log_probs).exp_()
        gain = ratio * batch.advantages
        surrogate = torch.minimum(gain, ratio.clamp_(1 - epsilon, 1 + epsilon) * batch.advantages)
        # Where the clipped term is the smaller, it is constant. Elsewhere d gain / d log p = gain.
        slope = gain.masked_fill_(gain > surrogate, 0.0).mul_(-1 / gain.numel())

        slopes = [slope] if len(each) == 1 else slope.split([p.shape[1] for p in each], 1)
        to_hidden = self._parts[0].backward(slopes[0], beta)
        if len(each) > 1:
            to_hidden += self._parts[1].backward(slopes[1], beta)
        self._body.backward(to_hidden)
        return surrogate.mean().abs_()


class CriticGradients:
    def __init__(self, critic: Critic, weight: float) -> None:
        assert critic.body
        self._weight = weight
        self._body = _Stack(critic.body.stack.dense)
        self._heads = [_Layer(head) for head in critic.dense_heads]

    def compute(self, batch: Batch) -> Tensor:
        """Overwrites the critic's `.grad`, and returns the value loss."""
        hidden = self._body.forward(joined(batch.observations))
        values = joined([head.forward(hidden) for head in self._heads])
        loss = functional.mse_loss(values, batch.returns)
        slope = values.sub_(batch.returns).mul_(2 * self._weight / values.numel())
        first, *others = self._heads
        to_hidden = first.backward(slope[:, :1] if others else slope)
        for index, head in enumerate(others, 1):
            to_hidden += head.backward(slope[:, index : index + 1])
        self._body.backward(to_hidden)
        return loss


class _Layer:
    def __init__(self, layer: Dense) -> None:
        assert layer.weight.grad is not None
        assert layer.bias.grad is not None
        self._weight, self._bias = layer.weight.detach(), layer.bias.detach()
        self._transposed = self._weight.t()
        self._weight_grad, self._bias_grad = layer.weight.grad, layer.bias.grad

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return torch.addmm(self._bias, inputs, self._transposed)

    def fill_gradients(self, slope: Tensor) -> None:
        torch.mm(slope.t(), self._inputs, out=self._weight_grad)
        torch.sum(slope, 0, out=self._bias_grad)

    def backward(self, slope: Tensor) -> Tensor:
        """From the loss's slope at the outputs to that at the inputs."""
        self.fill_gradients(slope)
        return torch.mm(slope, self._weight)


class _Stack:
    def __init__(self, layers: Sequence[Dense]) -> None:
        self._layers = [_Layer(layer) for layer in layers]
        self._one = layers[0].bias.new_ones(())
        self._swish_slopes: list[Tensor] = []

    def forward(self, values: Tensor) -> Tensor:
        for layer in self._layers:
            values = layer.forward(values)
            gate = values.sigmoid()
            # With y = x s(x), dy/dx = y + s (1 - y). torch's own kernel takes three times as long.
            self._swish_slopes.append(torch.lerp(values.mul_(gate), self._one, gate))
        return values

    def backward(self, slope: Tensor) -> None:
        for layer in self._layers[:0:-1]:
            slope = layer.backward(slope.mul_(self._swish_slopes.pop()))
        self._layers[0].fill_gradients(slope.mul_(self._swish_slopes.pop()))


class _GaussianPart:
    def __init__(self, gaussian: Gaussian) -> None:
        assert gaussian.log_std.grad is not None
        self._mean = _Layer(gaussian.mean)
        self._log_std, self._log_std_grad = gaussian.log_std.detach(), gaussian.log_std.grad

    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._std = self._log_std.exp()
        self._noise = torch.sub(batch.continuous, self._mean.forward(hidden)).div_(self._std)
        peak = torch.rsub(self._log_std, -HALF_LOG_2PI)
        return torch.addcmul(peak, self._noise, self._noise, value=-0.5)

    def backward(self, slope: Tensor, beta: float) -> Tensor:
        # d log p / d mean = noise / std, and d log p / d log std = noise^2 - 1.
        scaled = slope * self._noise
        torch.sum((scaled * self._noise).sub_(slope), 0, out=self._log_std_grad)
        self._log_std_grad.sub_(beta / len(self._log_std))
        return self._mean.backward(scaled.div_(self._std))


class _BranchesPart:
    def __init__(self, branches: Branches) -> None:
        self._branches = branches
        self._logits = _Layer(branches.logits)
        self._real_columns = (~branches.padding).flatten().nonzero()[:, 0]

    def log_probs(self, hidden: Tensor, batch: Batch) -> Tensor:
        self._forbidden, self._taken = batch.forbidden, batch.discrete.unsqueeze(2)
        self._log_p = self._branches.log_softmax(self._logits.forward(hidden), batch.forbidden)
        return self._log_p.gather(2, self._taken).squeeze(2)

    def backward(self, slope: Tensor, beta: float) -> Tensor:
        # d log p[taken] / d logit = one-hot - p, and d entropy / d logit = -p (log p + entropy).
        p, slope = self._log_p.exp(), slope.unsqueeze(2)
        centred = self._log_p.sub_((p * self._log_p).sum(2, keepdim=True))
        to_logits = centred.mul_(beta / len(p)).sub_(slope).mul_(p)
        to_logits = to_logits.scatter_add_(2, self._taken, slope).flatten(1)
        if self._branches.is_padded:
            to_logits = to_logits.index_select(1, self._real_columns)
        return self._logits.backward(to_logits.masked_fill_(self._forbidden, 0.0))
