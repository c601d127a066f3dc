"""The gradients of the policy loss and the value loss, written out for dense networks.

On a small minibatch this takes half of autograd's time. tests/learning/test_gradients.py holds it
against autograd on the algorithms' `losses`, so change them together. Doing the same in NumPy
gained only 3% of a gradient step.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from simherd.algorithms.group_critic import GroupCritic
from simherd.networks.actor_critic import Actor, Critic
from simherd.networks.attention import FEW_ENTITIES
from simherd.networks.layers import is_built_in
from simherd.rollouts.batches import Batch
from simherd.rollouts.buffer import Mates


class PolicyGradients:
    """Overwrites the `.grad` of an actor, without autograd."""

    def __init__(self, actor: Actor, note_log_ratios: Callable[[Tensor], None]) -> None:
        self._note_log_ratios = note_log_ratios
        self._body, self._head = actor.body.to_backprop(), actor.head.to_backprop()

    @staticmethod
    def fit(actor: Actor) -> bool:
        return actor.body.is_dense and is_built_in(actor)

    @torch.inference_mode()
    def backward(self, batch: Batch, epsilon: float, beta: float) -> Tensor:
        """Includes the bonus for entropy in the gradient, but not in the loss that it returns."""
        hidden, body_backward = self._body(batch.observations)
        log_probs, head_backward = self._head(
            hidden, batch.action_mask, batch.continuous, batch.discrete
        )
        log_ratio = log_probs.sub_(batch.log_probs)
        self._note_log_ratios(log_ratio)
        ratio = log_ratio.exp()
        weights = batch.advantages * (-1 / ratio.numel())
        unclipped = ratio * weights
        losses = torch.maximum(unclipped, ratio.clamp_(1 - epsilon, 1 + epsilon).mul_(weights))
        # Where the clipped term counts, it is constant. Elsewhere d loss / d log p = loss.
        body_backward(head_backward(unclipped.masked_fill_(unclipped < losses, 0.0), beta))
        return losses.sum()


class ValueGradients:
    """Overwrites the `.grad` of PPO's critic, without autograd."""

    def __init__(self, critic: Critic) -> None:
        self._critic = critic.to_backprop()

    @staticmethod
    def fit(critic: Critic) -> bool:
        return critic.body is not None and critic.body.is_dense and is_built_in(critic)

    @torch.inference_mode()
    def backward(self, batch: Batch, weight: float, unit: float) -> Tensor:
        """Returns the loss without its `weight`, with the errors measured in `unit`s."""
        values, backward = self._critic(batch.observations)
        errors = values.sub_(batch.returns)
        if unit != 1:
            errors /= unit
        backward(errors * (2 * weight / errors.numel() / unit))
        return errors.mul_(errors).mean()


class GroupValueGradients:
    """Overwrites the `.grad` of POCA's critic, without autograd."""

    def __init__(self, critic: GroupCritic) -> None:
        self._critic = critic.to_backprop()

    @staticmethod
    def takes(batch: Batch) -> bool:
        return batch.mates is not None and batch.mates.shape[1] < FEW_ENTITIES

    @torch.inference_mode()
    def backward(
        self, batch: Batch, mates: Mates, *, weights: tuple[float, float], limit: float, unit: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the losses of the value and of the baseline, without their `weights`.

        Errors are measured in `unit`s, and so is `limit`, at which a baseline's change is clipped.
        """
        assert batch.baselines is not None
        estimates, backward = self._critic(batch.observations, mates)
        errors = estimates.view(2, *batch.returns.shape).sub_(batch.returns).div_(unit)
        before = (batch.baselines - batch.returns).div_(unit)
        clipped = errors[1].clamp(before - limit, before + limit).square_()
        squares = errors.square()
        errors[0] *= weights[0]
        errors[1].masked_fill_(squares[1] < clipped, 0.0).mul_(weights[1])
        backward(errors.flatten(0, 1).mul_(2 / clipped.numel() / unit))
        return squares[0].mean(), torch.maximum(squares[1], clipped).mean()
