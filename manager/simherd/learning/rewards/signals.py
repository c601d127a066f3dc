"""A behavior's reward signals as one: a column for each, in the order of its settings."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning.adam import FlatAdam
from simherd.learning.batch import Demonstrations, Transitions
from simherd.learning.frames import FrameStore
from simherd.learning.pieces import accumulate
from simherd.learning.rewards.base import LearnedReward
from simherd.learning.rewards.curiosity import Curiosity
from simherd.learning.rewards.gail import GAIL
from simherd.learning.rewards.rnd import RND
from simherd.learning.rows import in_parts
from simherd.learning.stats import Stats
from simherd.settings.behavior import (
    CuriositySettings,
    GAILSettings,
    LearnedRewardSettings,
    RewardSignalSettings,
    RNDSettings,
)


class RewardSignals:
    """Works out every signal's rewards, and trains those signals that have a network."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: Mapping[str, RewardSignalSettings],
        demos: Mapping[str, Demonstrations],
        action_scale: float,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self._settings = settings
        self.frames = FrameStore()
        """Where the frames are, for transitions that give them by number."""
        self.piece_rows: int | None = None
        """If set, a larger minibatch goes through a signal's network in pieces."""
        self.learned: dict[str, LearnedReward] = {}
        for name, own in settings.items():
            if isinstance(own, CuriositySettings):
                self.learned[name] = Curiosity(spec, own, generator)
            elif isinstance(own, RNDSettings):
                self.learned[name] = RND(spec, own, generator)
            elif isinstance(own, GAILSettings):
                expert = demos[own.demo_path].transitions
                self.learned[name] = GAIL(spec, own, generator, expert, action_scale)
        self.networks = nn.ModuleDict(self.learned).to(device)
        self.optimizers = {
            name: FlatAdam({key: p for key, p in signal.named_parameters() if p.requires_grad})
            for name, signal in self.learned.items()
        }
        self.see_next = any(signal.sees_next for signal in self.learned.values())
        self.gammas = torch.tensor([own.gamma for own in settings.values()], device=device)
        endless = [name for name, signal in self.learned.items() if signal.outlasts_episodes]
        self._endless = torch.tensor([name in endless for name in settings], device=device)

    def observe(self, batch: Transitions) -> None:
        for signal in self.learned.values():
            signal.observe(batch)

    @torch.no_grad()
    def rewards(self, batch: Transitions) -> Tensor:
        """[rows, signals], times their strength."""
        columns = [
            torch.cat(
                [
                    signal.reward(self._with_frames(batch[rows]))
                    for rows in in_parts(batch.observations)
                ]
            )
            if (signal := self.learned.get(name))
            else batch.reward * own.strength
            for name, own in self._settings.items()
        ]
        return torch.stack(columns, 1)

    def future(self, is_over: Tensor) -> Tensor:
        """[rows, signals]: whether what comes next has a value."""
        return ~is_over[:, None] | self._endless

    def learn(self, batch: Transitions, stats: Stats) -> None:
        """One gradient step for each learned signal."""
        for name, optimizer in self.optimizers.items():
            own = self._settings[name]
            assert isinstance(own, LearnedRewardSettings)
            compute = functools.partial(self._gradients, name)
            stats.add(accumulate(optimizer.gradient, batch, self.piece_rows, compute))
            optimizer.step(own.learning_rate)

    def _gradients(self, name: str, piece: Transitions, share: float) -> dict[str, Tensor]:
        loss, parts = self.learned[name].loss(self._with_frames(piece), share)
        self.optimizers[name].backward(loss)
        return parts

    def _with_frames(self, batch: Transitions) -> Transitions:
        return replace(
            batch,
            observations=self.frames.look_up(batch.observations),
            next_observations=self.frames.look_up(batch.next_observations),
        )
