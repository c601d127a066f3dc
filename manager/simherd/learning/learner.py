"""What PPO, POCA and SAC share: an actor, reward signals, cloning, and saving all of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.learning import schedules
from simherd.learning.actions import Gaussian
from simherd.learning.adam import FlatAdam
from simherd.learning.batch import Demonstrations
from simherd.learning.carryover import CriticMemory
from simherd.learning.cloning import Cloning
from simherd.learning.networks import Actor, Body, Critic
from simherd.learning.pair import Pair
from simherd.learning.rewards.signals import RewardSignals
from simherd.learning.rollout import Rollout
from simherd.learning.rows import in_parts
from simherd.learning.schedules import scheduled
from simherd.learning.stats import Stats
from simherd.settings import BehaviorSettings
from simherd.specs import Array

_WORK_PER_PIXEL = 200


class Absorbed(NamedTuple):
    """Statistics of a rollout, one value a row."""

    estimates: dict[str, Array]
    """By tag."""
    rewards: dict[str, Array]
    """By tag, to be summed over episodes."""


class Learner(ABC):
    squashes_actions: ClassVar[bool] = False

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        """`demos` has those of every `demo_path` in the settings, by that path."""
        self._settings = settings
        self._device = device
        self._generator = generator = torch.Generator().manual_seed(seed)
        memory = settings.network_settings.memory
        self._sequence_length = memory.sequence_length if memory else 1
        self.actor = Actor(spec, settings.network_settings, generator, self.squashes_actions)
        self.networks = nn.ModuleDict({"actor": self.actor, **self._build_critics()}).to(device)
        parameters = self.networks.named_parameters()
        self.optimizer = FlatAdam({name: each for name, each in parameters if each.requires_grad})

        scale, demos = self.actor.head.scale, demos or {}
        self.signals = RewardSignals(spec, settings.reward_signals, demos, scale, generator, device)
        self.networks["signals"] = self.signals.networks
        self.optimizers = {"main": self.optimizer, **self.signals.optimizers}
        self._cloning = None
        if cloning := settings.behavioral_cloning:
            optimizer = self.optimizers["cloning"] = self.optimizer.another_for("actor.")
            expert = demos[cloning.demo_path]
            self._cloning = Cloning(self.actor, optimizer, settings, expert, generator)
        self.pair: Pair | None = None
        """Set if its updates are two halves that can use a share of the cores each."""
        self._prepare()

    @property
    @abstractmethod
    def steps_until_update(self) -> int: ...

    @property
    @abstractmethod
    def steps_between_updates(self) -> int: ...

    @abstractmethod
    def add(self, rollout: Rollout) -> Absorbed: ...

    @abstractmethod
    def update(self, step: int, should_stop: Callable[[], bool]) -> Stats:
        """Call when `steps_until_update` is 0 or less."""

    @abstractmethod
    def _build_critics(self) -> dict[str, nn.Module]: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Sets up the algorithm's own state, once all networks and optimizers exist."""

    @property
    def work_per_row(self) -> int:
        """Of a gradient step, roughly, in multiplications."""
        sensors = self.actor.spec.observation_specs
        spread = sum(math.prod(sensor.shape) for sensor in sensors if len(sensor.shape) > 1)
        return len(self.optimizer.weights) + _WORK_PER_PIXEL * spread

    @torch.no_grad()
    def is_sound(self) -> bool:
        """Whether all state is finite, and small enough to give finite actions."""
        state = [vector for each in self.optimizers.values() for vector in each.vectors]
        body, head = self.actor.body, self.actor.head
        sensors = self.actor.spec.observation_specs
        inputs = [torch.ones(1, *sensor.shape, device=self._device) for sensor in sensors]
        hidden = body(inputs, torch.zeros(1, body.memory_size, device=self._device))
        if head.continuous:
            state.append(head.continuous.mean(hidden))
        if isinstance(head.continuous, Gaussian):
            state.append(head.continuous.log_std.abs().exp())
        if head.discrete:
            state.append(head.discrete.logits(hidden))
        return all(map(_is_finite, (*state, *self.networks.buffers())))

    def load(self, weights: Mapping[str, Tensor], optimizers: Mapping[str, Any]) -> None:
        """Whatever is left out keeps its present state."""
        self.networks.load_state_dict(weights, strict=False)
        for name in self.optimizers.keys() & optimizers.keys():
            self.optimizers[name].load_state(optimizers[name])

    def _new_critic(self, extra_inputs: int = 0, outputs: int = 1) -> Critic:
        settings, generator = self._settings, self._generator
        body = Body(self.actor.spec, settings.network_settings, generator, extra_inputs)
        return Critic(body, body.size, settings.reward_signals, generator, outputs)

    def _progress(self, step: int) -> float:
        return step / max(self._settings.max_steps, 1)

    def _learning_rate(self, step: int) -> float:
        hyper, floor = self._settings.hyperparameters, schedules.LEARNING_RATE_FLOOR
        schedule, start = hyper.learning_rate_schedule, hyper.learning_rate
        return scheduled(schedule, start, floor, self._progress(step))

    def _over_rows(
        self,
        network: Callable[..., Tensor],
        observations: Sequence[Tensor],
        *others: Tensor | None,
    ) -> Tensor:
        """Runs `network` on any number of raw observations, of which none depends on another."""
        return torch.cat(
            [
                network(
                    self.actor.normalizer([values[rows] for values in observations]),
                    *(None if other is None else other[rows] for other in others),
                )
                for rows in in_parts(observations)
            ]
        )

    def _replay_memory(
        self, critic: Critic, memory: CriticMemory | None, rows: Sequence[Tensor], rollout: Rollout
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if not (memory and critic.body):
            return None, None
        return memory.replay(self._over_rows(critic.body.before_memory, rows), rollout)

    def _by_signal(self, what: str, values: Tensor) -> dict[str, Array]:
        columns: Iterable[Array] = values.cpu().numpy().T
        titles = (f"Policy/{name.capitalize()} {what}" for name in self._settings.reward_signals)
        return dict(zip(titles, columns, strict=True))


def _is_finite(values: Tensor) -> bool:
    """In one pass, with no array of flags."""
    return not values.numel() or all(math.isfinite(end) for end in values.aminmax())
