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
from simherd.algorithms.plugin_checks import (
    CALL_SUPER,
    check_saved_state,
    checked_loss,
    plugin_failure,
)
from simherd.algorithms.rewards.base import LearnedReward, RewardSignal
from simherd.algorithms.stats import UpdateStats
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
            self.by_name[signal_key(name)]: f"reward signal {name}"
            for name in settings
            if name not in REWARD_SIGNALS.paths
        }
        for signal, plugin in self._plugins.items():
            if "spec" not in vars(signal):
                raise plugin_failure(plugin, "does not build its base class", CALL_SUPER)
            check_saved_state(signal, plugin)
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
            signal.observe(self._own_copy(signal, batch))

    def _own_copy(self, signal: RewardSignal, batch: Transitions) -> Transitions:
        """A plug-in that writes `reward *= 2` must not change the steps that are learned from."""
        return batch.clone() if signal in self._plugins else batch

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
        reward = signal.reward(self._own_copy(signal, batch))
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
        raise plugin_failure(
            self._plugins[signal],
            f"returned {found}",
            "Its `reward` must return a tensor of shape [steps], with a finite number for each.",
        )

    def _loss(
        self, signal: LearnedReward, batch: Transitions, share: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        returned = signal.loss(self._own_copy(signal, batch), share)
        if not (plugin := self._plugins.get(signal)):
            return returned
        loss, stats = checked_loss(returned, plugin, "loss")
        if not loss.isfinite():
            raise plugin_failure(
                plugin,
                "returned NaN or infinity from `loss`",
                "Look there for a division by 0, or a logarithm or root of a negative number.",
            )
        return loss, stats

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
            loss, losses = self._loss(self.learned[name], part, share)
            self.optimizers[name].backward(loss)
            return losses

        for name, optimizer in self.optimizers.items():
            of_part = functools.partial(backward, name)
            stats.add(accumulate_gradients(optimizer.gradient, batch, most_rows, of_part))
            optimizer.step(self.learned[name].settings.learning_rate)
