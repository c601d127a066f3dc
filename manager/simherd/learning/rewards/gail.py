"""GAIL: a reward for being hard to tell from the demonstrations."""

from __future__ import annotations

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning.actions import flat_action_size, flat_actions
from simherd.learning.batch import Transitions
from simherd.learning.cameras import as_floats
from simherd.learning.layers import joined, noise_like, normal_dense, xavier_dense
from simherd.learning.rewards.base import LearnedReward
from simherd.settings.behavior import GAILSettings

_EPSILON = 1e-7
_PENALTY_WEIGHT = 10.0
_BOTTLENECK, _INFORMATION_TARGET, _BETA_STEP = 128, 0.5, 0.0005


class Bottleneck(nn.Module):
    """`use_vail`: noise that limits how much the discriminator can know."""

    beta: Tensor

    def __init__(self, inputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.mean = normal_dense(inputs, _BOTTLENECK, generator, gain=0.1)
        self.std = nn.Parameter(torch.ones(_BOTTLENECK))
        self.register_buffer("beta", torch.zeros(()))

    def loss(self, ours: Tensor, experts: Tensor, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        """From the means of both. Also moves the weight of this loss towards the target."""
        variance = self.std.square()
        terms = 0.5 * (ours.square() + experts.square()) + variance - variance.log() - 1
        divergence = terms.sum(1).mean()
        excess = divergence - _INFORMATION_TARGET
        self.beta.add_(share * _BETA_STEP * excess.detach()).clamp_(min=0)
        stats = {"Policy/GAIL Beta": self.beta.clone(), "Losses/GAIL KL Loss": divergence}
        return self.beta * excess, stats


class GAIL(LearnedReward):
    def __init__(
        self,
        spec: BehaviorSpec,
        settings: GAILSettings,
        generator: torch.Generator,
        demos: Transitions,
        action_scale: float,
    ) -> None:
        extra_inputs = flat_action_size(spec.action_spec) + 1 if settings.use_actions else 0
        super().__init__(spec, settings, generator, extra_inputs)
        self._uses_actions = settings.use_actions
        self._generator = generator
        self._demos = demos
        self._action_scale = action_scale
        self.bottleneck = Bottleneck(self.body.size, generator) if settings.use_vail else None
        size = _BOTTLENECK if self.bottleneck else self.body.size
        self.verdict = xavier_dense(size, 1, generator, gain=0.2)

    def reward(self, batch: Transitions) -> Tensor:
        chance = self.verdict.forward(self._features(self._inputs(batch)))[:, 0].sigmoid()
        return -self._strength * (1 - chance * (1 - _EPSILON)).log()

    def loss(self, batch: Transitions, share: float) -> tuple[Tensor, dict[str, Tensor]]:
        expert = self._sample_demos(len(batch)).to(batch.reward.device)
        self.normalizer.update(expert.observations)
        inputs = self._inputs(batch), self._inputs(expert)
        features = [self._features(each) for each in inputs]
        ours, experts = map(self._chance_of_expert, features)
        loss = -((experts + _EPSILON).log() + (1 - ours + _EPSILON).log()).mean()
        penalty = _PENALTY_WEIGHT * self._slope_penalty(*inputs)
        stats = {
            "Losses/GAIL Loss": loss,
            "Policy/GAIL Policy Estimate": ours.mean(),
            "Policy/GAIL Expert Estimate": experts.mean(),
            "Policy/GAIL Grad Mag Loss": penalty,
        }
        if self.bottleneck:
            information, more = self.bottleneck.loss(features[0], features[1], share)
            return loss + penalty + information, stats | more
        return loss + penalty, stats

    def _sample_demos(self, count: int) -> Transitions:
        sample = self._demos[torch.randint(len(self._demos), (count,), generator=self._generator)]
        sample.continuous *= self._action_scale
        return sample

    def _inputs(self, batch: Transitions) -> list[Tensor]:
        inputs = [as_floats(values) for values in batch.observations]
        if self._uses_actions:
            actions = flat_actions(batch.continuous, batch.discrete, self._branches)
            inputs.append(joined([actions, batch.ended[:, None]]))
        return inputs

    def _features(self, inputs: list[Tensor]) -> Tensor:
        hidden = self.encode(inputs[:-1], inputs[-1]) if self._uses_actions else self.encode(inputs)
        return self.bottleneck.mean.forward(hidden) if self.bottleneck else hidden

    def _chance_of_expert(self, features: Tensor) -> Tensor:
        if self.bottleneck:
            features = features + noise_like(features, self._generator) * self.bottleneck.std
        return self.verdict.forward(features).sigmoid()

    def _slope_penalty(self, ours: list[Tensor], experts: list[Tensor]) -> Tensor:
        """Keeps the discriminator's slope near 1 between the two, where the policy must climb."""
        blends = [
            torch.lerp(end, start, torch.rand(end.shape, generator=self._generator).to(end.device))
            for start, end in zip(ours, experts, strict=True)
        ]
        varying = [blend.requires_grad_() for blend in blends if blend.numel()]
        chances = self._chance_of_expert(self._features(blends))
        slopes = torch.autograd.grad(chances.sum(), varying, create_graph=True)
        squares = joined([slope.flatten(1) for slope in slopes]).square().sum(1)
        return ((squares + _EPSILON).sqrt() - 1).square().mean()
