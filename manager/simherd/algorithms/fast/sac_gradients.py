"""The gradients of SAC's five losses, written out for dense networks and continuous actions.

tests/learning/test_gradients.py holds this against autograd on `SAC.losses`. Change both.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from simherd.networks.actor_critic import Actor, Critic
from simherd.networks.gaussians import SquashedGaussian
from simherd.networks.layers import WithBackward, is_built_in, with_grad


class SACGradients:
    """Overwrites the `.grad` of the actor, the critics and the entropy's weight."""

    def __init__(
        self, actor: Actor, q1: Critic, q2: Critic, value: Critic, log_coefficient: nn.Parameter
    ) -> None:
        assert isinstance(actor.head.continuous, SquashedGaussian)
        self._body, self._head = actor.body.to_backprop(), actor.head.continuous.to_backprop()
        self._q1, self._q2, self._value = q1.to_backprop(), q2.to_backprop(), value.to_backprop()
        self._plain_q2 = q2
        self._log_coefficient, self._coefficient_grad = with_grad(log_coefficient)

    @staticmethod
    def fit(actor: Actor, critics: Sequence[Critic]) -> bool:
        networks: list[Actor | Critic] = [actor, *critics]
        are_plain = all(each.body and each.body.is_dense and is_built_in(each) for each in networks)
        return are_plain and not actor.head.discrete

    @torch.inference_mode()
    def backward(
        self,
        inputs: list[Tensor],
        taken: Tensor,
        q_target: Tensor,
        unit: float,
        generator: torch.Generator,
    ) -> tuple[Tensor, ...]:
        """Returns the losses in the order of `SACLosses`. Errors are measured in `unit`s."""
        rows, size = taken.shape
        hidden, body_backward = self._body(inputs)
        actions, log_prob, head_backward = self._head(hidden, generator)
        coefficient = self._log_coefficient.exp()
        q1, q1_backward = self._q1([*inputs, actions])
        to_inputs = q1_backward(torch.full_like(q1, -1 / unit / q1.numel()), to_inputs=True)
        body_backward(head_backward(to_inputs[:, -size:], coefficient / rows))

        mean_log_prob = log_prob.mean(0)
        torch.sub(size, mean_log_prob, out=self._coefficient_grad)
        lower_q = torch.minimum(q1, self._plain_q2.forward(inputs, None, actions))
        value_target = lower_q.addcmul_(log_prob, coefficient, value=-unit)
        return (
            (coefficient * mean_log_prob).sub_(q1.mean(), alpha=1 / unit)[0],
            _half_squared_error(self._q1([*inputs, taken]), q_target, unit),
            _half_squared_error(self._q2([*inputs, taken]), q_target, unit),
            _half_squared_error(self._value(inputs), value_target, unit),
            (self._log_coefficient * self._coefficient_grad)[0],
        )


def _half_squared_error(estimate: WithBackward, target: Tensor, unit: float) -> Tensor:
    values, backward = estimate
    errors = values.sub_(target)
    if unit != 1:
        errors /= unit
    backward(errors * (1 / errors.numel() / unit))
    return errors.mul_(errors).mean().mul_(0.5)
