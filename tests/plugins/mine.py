"""A user's plug-ins, most of them faulty."""

import math

import torch
from torch import nn

from simherd.plugins import PPO, Algorithm, LearnedReward, PPOHyperparameters, RewardSignal

seen = []


class Encoder(nn.Module):
    def __init__(self, observation_specs, hidden_units, *, note=None, dropout=0.1):
        super().__init__()
        seen.append(note)
        self.dense = nn.LazyLinear(hidden_units)
        self.rest = nn.Sequential(nn.BatchNorm1d(hidden_units), nn.Dropout(dropout), nn.GELU())
        self.register_buffer("unused_mask", torch.full((2,), -math.inf), persistent=False)

    def forward(self, observations):
        return self.rest(self.dense(torch.cat([each.flatten(1) for each in observations], 1)))


class Watching(Encoder):
    def forward(self, observations):
        seen.append((self.training, torch.is_grad_enabled(), observations[0]))
        return super().forward(observations)


class TooWide(Encoder):
    def forward(self, observations):
        return super().forward(observations).repeat(1, 2)


class Raising(Encoder):
    def forward(self, observations):
        return observations[5]


class RaisingLater(Encoder):
    def forward(self, observations):
        if not torch.jit.is_tracing() and len(observations[0]) == 64:
            raise ValueError("only in a minibatch")
        return super().forward(observations)


class AfterACudaFault(Encoder):
    def forward(self, observations):
        raise RuntimeError("CUDA error: device-side assert triggered")


class InPlace(Encoder):
    def forward(self, observations):
        observations[0] /= 2
        return super().forward(observations)


class SpoilsItsGradient(Encoder):
    def forward(self, observations):
        return super().forward(observations).sigmoid().mul_(2)


class Spectral(Encoder):
    def forward(self, observations):
        return super().forward([torch.fft.rfft(observations[0]).real])


class NeedsDepth(Encoder):
    def __init__(self, observation_specs, hidden_units, depth):
        super().__init__(observation_specs, hidden_units)


class Column(RewardSignal):
    def reward(self, batch):
        return batch.reward[:, None]


class Dividing(RewardSignal):
    def reward(self, batch):
        return 1 // 0


class Learned(LearnedReward):
    def reward(self, batch):
        return self.encode(batch.observations).mean(1).double()

    def loss(self, batch, share):
        loss = self.encode(batch.observations).square().mean()
        return loss, {"Losses/Mine": loss}


class Unfinished(Algorithm):
    pass


class OwnKeys(PPOHyperparameters):
    sizes: list[int]
    pair: tuple[int, str] = (1, "a")


class OwnPPO(PPO):
    settings_model = OwnKeys


class Forgetful(PPO):
    def update(self, step, should_stop):
        super().update(step, should_stop)


class Failing(PPO):
    def losses(self, batch, epsilon, beta):
        raise KeyError("mine")


class InAList(Encoder):
    def __init__(self, observation_specs, hidden_units):
        super().__init__(observation_specs, hidden_units)
        self.more = [nn.Linear(hidden_units, hidden_units)]

    def forward(self, observations):
        return self.more[0](super().forward(observations))


class Logarithm(Encoder):
    def forward(self, observations):
        return super().forward([observations[0].log()])


class Doubled(RewardSignal):
    def reward(self, batch):
        return batch.reward * 2


class DoubledInPlace(RewardSignal):
    def observe(self, batch):
        batch.observations[0].zero_()

    def reward(self, batch):
        return batch.reward.mul_(2)


class FewArguments(Doubled):
    def __init__(self, spec, settings):
        pass


class WithADict(Doubled):
    def get_extra_state(self):
        return {}


class BareLoss(Learned):
    def loss(self, batch, share):
        return super().loss(batch, share)[0]


class Unbuilt(PPO):
    def __init__(self, *arguments):
        pass


class NoProperty(PPO):
    def steps_until_update(self):
        return 1


class FailingCheck(PPO):
    @classmethod
    def problems_with(cls, spec, settings):
        return 1 // 0


class OneEstimate(PPO):
    def add(self, rollout):
        return super().add(rollout)._replace(estimates={"Mine": 1.0})


class Unmeasured(PPO):
    def losses(self, batch, epsilon, beta):
        return sum(
            each.square().sum() for each in self.actor.parameters() if each.requires_grad
        ), {}


class Careful(PPO):
    pass


class Careless(PPO):
    @classmethod
    def problems_with(cls, spec, settings):
        pass

    def losses(self, batch, epsilon, beta):
        self.networks.zero_grad()
        total = super().losses(batch, epsilon, beta).total
        return total, {"Losses/Mine": total.item(), "Policy/Rows": torch.tensor(len(batch))}
