"""All of one behavior's reward signals together."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.algorithms.accumulation import accumulate_gradients
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.rewards.base import LearnedReward, RewardSignal
from simherd.algorithms.stats import UpdateStats
from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.normalizer import move_to_device
from simherd.registries import REWARD_SIGNALS, signal_key
from simherd.rollouts.batches import Demonstrations, Transitions, forward_chunks
from simherd.rollouts.frames import FrameStore
from simherd.settings.behavior import RewardSignalSettings
from simherd.specs import Array


class RewardSignals:
    """Works out every signal's rewards, and trains those signals that have a network.

    Its tensors have one column for each signal, in the order of the settings.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: Mapping[str, RewardSignalSettings],
        *,
        demos: Mapping[str, Demonstrations],
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self.by_name: dict[str, RewardSignal] = {}
        for name, own in settings.items():
            expert = demos[own.demos].transitions if own.demos else None
            self.by_name[signal_key(name)] = REWARD_SIGNALS[name](spec, own, generator, expert)
        short = [name.rpartition(":")[2] if ":" in name else name.capitalize() for name in settings]
        self.labels = short if len(set(short)) == len(short) else list(settings)
        """For the tags of their statistics."""
        self._plugins = {
            self.by_name[signal_key(name)]: name
            for name in settings
            if name not in REWARD_SIGNALS.paths
        }
        self.networks = nn.ModuleDict(self.by_name)
        move_to_device(self.networks, device)
        signals = self.by_name.values()
        self.learned = {
            name: signal
            for name, signal in self.by_name.items()
            if isinstance(signal, LearnedReward)
        }
        self.optimizers = {name: FlatAdam.of(signal) for name, signal in self.learned.items()}
        self.need_next_observations = any(signal.needs_next_observations for signal in signals)
        self.gammas = [signal.settings.gamma for signal in signals]
        self.discounts = torch.tensor(self.gammas, device=device)
        self._ignore_termination = torch.tensor(
            [signal.ignores_termination for signal in signals], device=device
        )

    def observe(self, batch: Transitions) -> None:
        for signal in self.by_name.values():
            signal.observe(batch)

    @torch.no_grad()
    def rewards(self, batch: Transitions) -> Tensor:
        """Returns [rows, signals], each multiplied by its strength."""
        slices = list(forward_chunks(batch.observations))
        chunks = [batch] if len(slices) == 1 else [batch[rows] for rows in slices]
        columns = [
            torch.cat([self._reward(signal, chunk) for chunk in chunks])
            for signal in self.by_name.values()
        ]
        return torch.stack(columns, 1)

    def _reward(self, signal: RewardSignal, batch: Transitions) -> Tensor:
        reward = signal.reward(batch)
        if signal not in self._plugins:
            return reward
        if not isinstance(reward, Tensor):
            found = f"a {type(reward).__name__}"
        elif reward.shape != (len(batch),):
            found = f"a tensor of shape {list(reward.shape)} for {len(batch)} steps"
        elif not reward.isfinite().all():
            found = "NaN or infinity"
        else:
            return reward.to(batch.reward)
        raise KnownFailure(
            "plugin-error",
            f"Your reward signal {self._plugins[signal]} returned {found}.",
            "Its `reward` must return a tensor of shape [steps], with a finite number for each.",
        )

    def bootstraps(self, terminated: Tensor | Array) -> Tensor:
        """Returns [rows, signals]: whether the next state's value counts."""
        if not isinstance(terminated, Tensor):
            terminated = torch.from_numpy(terminated).to(self.discounts.device)
        return ~terminated[:, None] | self._ignore_termination

    def learn(
        self,
        batch: Transitions,
        stats: UpdateStats,
        frames: FrameStore | None = None,
        most_rows: int | None = None,
    ) -> None:
        """Takes one gradient step for each learned signal.

        `frames` holds the images if `batch` has only their numbers. A batch of more than
        `most_rows` goes through the networks in several parts.
        """

        def backward(name: str, part: Transitions, share: float) -> dict[str, Tensor]:
            if frames:
                part = replace(
                    part,
                    observations=frames.look_up(part.observations),
                    next_observations=frames.look_up(part.next_observations),
                )
            loss, losses = self.learned[name].loss(part, share)
            self.optimizers[name].backward(loss)
            return losses

        for name, optimizer in self.optimizers.items():
            of_part = functools.partial(backward, name)
            stats.add(accumulate_gradients(optimizer.gradient, batch, most_rows, of_part))
            optimizer.step(self.learned[name].settings.learning_rate)
