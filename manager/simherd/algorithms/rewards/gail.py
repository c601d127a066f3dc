"""Generative adversarial imitation learning, after Ho and Ermon (2016)."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.algorithms.rewards.base import LearnedReward
from simherd.networks.action_heads import flat_action_size, flat_actions
from simherd.networks.layers import concat, noise_like, normal_dense, xavier_dense
from simherd.networks.visual_encoders import as_floats
from simherd.rollouts.batches import Transitions
from simherd.settings.behavior import GAILSettings

_EPSILON = 1e-7
_PENALTY_WEIGHT = 10.0
_BOTTLENECK, _INFORMATION_TARGET, _BETA_STEP = 128, 0.5, 0.0005


class Bottleneck(nn.Module):
    """The noisy layer of `use_vail`, which limits how much the discriminator can know."""

    beta: Tensor

    def __init__(self, inputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, _BOTTLENECK, generator, gain=0.1)
        self.std = nn.Parameter(torch.ones(_BOTTLENECK))
        self.register_buffer("beta", torch.zeros(()))

    def loss(
        self, policy_mean: Tensor, expert_mean: Tensor, share: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Penalizes information beyond the target, and adapts the weight of that penalty."""
        variance = self.std.square()
        terms = 0.5 * (policy_mean.square() + expert_mean.square()) + variance - variance.log() - 1
        divergence = terms.sum(1).mean()
        excess = divergence - _INFORMATION_TARGET
        self.beta.add_(share * _BETA_STEP * excess.detach()).clamp_(min=0)
        stats = {"Policy/GAIL Beta": self.beta.clone(), "Losses/GAIL KL Loss": divergence}
        return self.beta * excess, stats


class GAIL(LearnedReward):
    """Rewards transitions that a discriminator mistakes for the demonstrations."""

    settings_model = GAILSettings

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: GAILSettings,
        generator: torch.Generator,
        demos: Transitions | None = None,
    ) -> None:
        assert demos is not None
        extra_inputs = flat_action_size(spec.action_spec) + 1 if settings.use_actions else 0
        super().__init__(spec, settings, generator, extra_inputs=extra_inputs)
        self._uses_actions = settings.use_actions
        self._generator = generator
        self._demos = demos
        self.bottleneck = Bottleneck(self.body.size, generator) if settings.use_vail else None
        size = _BOTTLENECK if self.bottleneck else self.body.size
        self.discriminator = xavier_dense(size, 1, generator, gain=0.2)

    def reward(self, batch: Transitions) -> Tensor:
        logits: Tensor = self.discriminator(self._features(self._inputs(batch)))
        return -self.settings.strength * (1 - logits[:, 0].sigmoid() * (1 - _EPSILON)).log()

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        sampled = torch.randint(len(self._demos), (len(batch),), generator=self._generator)
        demos = self._demos[sampled].to(batch.reward.device)
        self.normalizer.update(demos.observations)
        policy_inputs, expert_inputs = self._inputs(batch), self._inputs(demos)
        policy_features = self._features(policy_inputs)
        expert_features = self._features(expert_inputs)
        policy_prob = self._prob_of_expert(policy_features)
        expert_prob = self._prob_of_expert(expert_features)
        loss = -((expert_prob + _EPSILON).log() + (1 - policy_prob + _EPSILON).log()).mean()
        penalty = _PENALTY_WEIGHT * self._gradient_penalty(policy_inputs, expert_inputs)
        stats = {
            "Losses/GAIL Loss": loss,
            "Policy/GAIL Policy Estimate": policy_prob.mean(),
            "Policy/GAIL Expert Estimate": expert_prob.mean(),
            "Policy/GAIL Grad Mag Loss": penalty,
        }
        if self.bottleneck:
            information, more = self.bottleneck.loss(policy_features, expert_features, share)
            return loss + penalty + information, stats | more
        return loss + penalty, stats

    def _inputs(self, batch: Transitions) -> list[Tensor]:
        inputs = [as_floats(values) for values in batch.observations]
        if self._uses_actions:
            branches = self.spec.action_spec.discrete_branches
            actions = flat_actions(batch.continuous, batch.discrete, branches)
            inputs.append(concat([actions, batch.ended[:, None]]))
        return inputs

    def _features(self, inputs: list[Tensor]) -> Tensor:
        hidden = self.encode(inputs[:-1], inputs[-1]) if self._uses_actions else self.encode(inputs)
        return self.bottleneck.mean(hidden) if self.bottleneck else hidden

    def _prob_of_expert(self, features: Tensor) -> Tensor:
        if self.bottleneck:
            features = features + noise_like(features, self._generator) * self.bottleneck.std
        return torch.sigmoid(self.discriminator(features))

    def _gradient_penalty(self, policy_inputs: list[Tensor], expert_inputs: list[Tensor]) -> Tensor:
        """Keeps the discriminator's gradient near 1 between the two, where the policy climbs."""
        blends = [
            torch.lerp(end, start, torch.rand(end.shape, generator=self._generator).to(end.device))
            for start, end in zip(policy_inputs, expert_inputs, strict=True)
        ]
        varying = [blend.requires_grad_() for blend in blends if blend.numel()]
        probs = self._prob_of_expert(self._features(blends))
        grads = torch.autograd.grad(probs.sum(), varying, create_graph=True)
        squares = concat([grad.flatten(1) for grad in grads]).square().sum(1)
        return ((squares + _EPSILON).sqrt() - 1).square().mean()
