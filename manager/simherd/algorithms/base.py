"""The class that every algorithm derives from."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn

from simherd.algorithms.cloning import BehavioralCloning
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.fast.parallel import ParallelUpdate
from simherd.algorithms.large_values import LargeValues
from simherd.algorithms.plugin_checks import plugin_failure
from simherd.algorithms.rewards.signals import RewardSignals
from simherd.algorithms.schedules import LEARNING_RATE_FLOOR, scheduled
from simherd.algorithms.stats import UpdateStats
from simherd.networks.actor_critic import Actor, Critic
from simherd.networks.body import Body
from simherd.networks.layers import as_array
from simherd.networks.normalizer import move_to_device
from simherd.rollouts.batches import Demonstrations, Transitions, forward_chunks
from simherd.rollouts.replay import ReplayBuffer
from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import BehaviorSettings, NetworkSettings
from simherd.settings.hyperparameters import Hyperparameters
from simherd.specs import Array

_WORK_PER_PIXEL = 200
ShouldStop = Callable[[], bool]
"""Called between gradient steps. If it returns True, the update ends early."""


class RolloutStats(NamedTuple):
    """What an algorithm reports about a rollout: by tag, one value for each row."""

    estimates: dict[str, Array]
    rewards: dict[str, Array]
    """These are summed over each episode."""


class Algorithm(ABC):
    """Trains one behavior's actor. It owns all networks, the reward signals and the optimizers.

    The trainer gives it each rollout with `add`, and calls `update` when `steps_until_update` is
    0 or less. Checkpoints hold `networks` and `optimizers`. The class attributes tell the trainer
    all else that it needs to know.
    """

    settings_model: ClassVar[type[Hyperparameters]]
    """Its `hyperparameters` block."""
    is_on_policy: ClassVar[bool]
    """Whether rollouts go stale as the weights move on. If not, it is taken to have a `replay`."""
    needs_groups: ClassVar[bool] = False
    """Whether its rollouts must say what each agent's groupmates did."""
    squashes_actions: ClassVar[bool] = False
    """Whether its actor has a `SquashedGaussian`."""
    acts_greedily: ClassVar[bool] = False
    """Whether its actor's discrete head is `EpsilonGreedy`, as Q-learning needs."""
    networks_in_a_step: ClassVar[int] = 2
    """How many networks' activations a gradient step holds, for the memory check before a run."""
    memories_in_a_row: ClassVar[int] = 2
    """How many LSTM states its buffer keeps for each sequence, for the same check."""

    replay: ReplayBuffer | None = None
    saves_replay = False
    """Whether `replay` is saved with its checkpoints."""
    parallel: ParallelUpdate | None = None
    """Runs the actor's and the critic's updates in parallel threads, or None."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: BehaviorSettings,
        seed: int,
        device: torch.device,
        demos: Mapping[str, Demonstrations] | None = None,
    ) -> None:
        """`demos` has those of every `demo_path` in the settings, by that path."""
        self.settings = settings
        self.hyperparameters = settings.hyperparameters
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)
        memory = settings.network_settings.memory
        self.sequence_length = memory.sequence_length if memory else 1

        self.actor = self.new_actor(spec, settings.network_settings, self.generator)
        critics: object = self.build_critics()
        if not isinstance(critics, Mapping) or critics.keys() & {"actor", "signals"}:
            raise plugin_failure(
                f"algorithm {settings.trainer_type}",
                "does not return its other networks from `build_critics`",
                "Return a dict of them by name. The names actor and signals are taken.",
            )
        self.networks = nn.ModuleDict({"actor": self.actor, **critics})
        move_to_device(self.networks, device)
        self.optimizer = FlatAdam.of(self.networks)

        demos = {path: each.scaled(self.actor.head.scale) for path, each in (demos or {}).items()}
        self.signals = RewardSignals(
            spec, settings.reward_signals, demos=demos, generator=self.generator, device=device
        )
        self.networks["signals"] = self.signals.networks
        self.optimizers = {"main": self.optimizer, **self.signals.optimizers}
        self.cloning = None
        if cloning := settings.behavioral_cloning:
            self.optimizers["cloning"] = self.optimizer.another_for("actor.")
            self.cloning = BehavioralCloning(
                actor=self.actor,
                optimizer=self.optimizers["cloning"],
                settings=settings,
                demos=demos[cloning.demo_path],
                generator=self.generator,
            )
        self.large_values = LargeValues(self.actor, self.networks, self.optimizers, settings)

    @classmethod
    def new_actor(
        cls, spec: BehaviorSpec, settings: NetworkSettings, generator: torch.Generator
    ) -> Actor:
        return Actor(spec, settings, generator, cls.squashes_actions, cls.acts_greedily)

    def build_critics(self) -> dict[str, nn.Module]:
        """Returns its networks other than the actor, by the names that checkpoints give them."""
        return {}

    @property
    @abstractmethod
    def steps_until_update(self) -> int: ...

    @property
    @abstractmethod
    def steps_between_updates(self) -> int: ...

    @abstractmethod
    def add(self, rollout: Rollout) -> RolloutStats: ...

    @abstractmethod
    def update(self, step: int, should_stop: ShouldStop) -> UpdateStats: ...

    def resume_at(self, step: int) -> None:  # noqa: B027
        """Is called before the first rollout of a resumed run."""

    @classmethod
    def problems_with(cls, spec: BehaviorSpec, settings: BehaviorSettings) -> list[str]:
        """Says why it cannot train this behavior with these settings, if there is a reason."""
        return []

    @property
    def work_per_row(self) -> int:
        """Roughly how many multiplications one row costs in a gradient step."""
        sensors = self.actor.spec.observation_specs
        pixels = sum(math.prod(sensor.shape) for sensor in sensors if len(sensor.shape) > 1)
        return len(self.optimizer.weights) + _WORK_PER_PIXEL * pixels

    @torch.no_grad()
    def is_finite(self) -> bool:
        """Whether all its state is finite, and small enough to give finite actions."""
        state = [vector for each in self.optimizers.values() for vector in each.vectors]
        body, head = self.actor.body, self.actor.head
        sensors = self.actor.spec.observation_specs
        inputs = [torch.ones(1, *sensor.shape, device=self.device) for sensor in sensors]
        hidden, _ = body(inputs, torch.zeros(1, body.memory_size, device=self.device))
        if head.continuous:
            mean, log_std = head.continuous(hidden)
            state += [mean, log_std.abs().exp()]
        if head.discrete:
            state.append(head.discrete.logits(hidden))
        buffers = self.networks.named_buffers()
        state += [values for name, values in buffers if name in self._saved_names]
        return all(map(_is_finite, state))

    @functools.cached_property
    def _saved_names(self) -> set[str]:
        """A plug-in's other buffers may be infinite on purpose, as a mask for attention is."""
        return set(self.networks.state_dict())

    def load(self, weights: Mapping[str, Tensor], optimizers: Mapping[str, Any]) -> None:
        """Whatever is left out keeps its present state."""
        self.networks.load_state_dict(weights, strict=False)
        for name in self.optimizers.keys() & optimizers.keys():
            self.optimizers[name].load_state(optimizers[name])

    def load_replay(self, state: Mapping[str, Array]) -> None:
        assert self.replay is not None
        self.replay.load_state(state)
        self.large_values.guard_if_large(state.values())

    # The rest is for subclasses to call.

    def new_critic(self, extra_inputs: int = 0, outputs: int = 1) -> Critic:
        body = Body(self.actor.spec, self.settings.network_settings, self.generator, extra_inputs)
        return Critic(body, body.size, self.settings.reward_signals, self.generator, outputs)

    def observe(self, rollout: Rollout) -> Transitions:
        """Shows a new rollout to the normalizer and the reward signals. Call it first in `add`."""
        self.large_values.note_observations(rollout)
        transitions = Transitions.of(rollout, self.device, self.signals.need_next_observations)
        self.actor.normalizer.update(transitions.observations)
        self.signals.observe(transitions)
        return transitions

    def compute_rewards(self, transitions: Transitions, lengths: Array) -> Tensor:
        """Returns [rows, signals]. It may rescale the critic, so estimate values after it."""
        rewards = self.signals.rewards(transitions)
        self.large_values.note_rewards(rewards, lengths)
        return rewards

    def forward_in_chunks(
        self,
        network: Callable[[list[Tensor], Tensor | None], Tensor],
        observations: Sequence[Tensor],
        memory: Tensor | None = None,
    ) -> Tensor:
        """Runs `network` on any number of raw observations, each with its own row of memory."""
        outputs = []
        for rows in forward_chunks(observations):
            inputs = self.actor.normalizer([values[rows] for values in observations])
            outputs.append(network(inputs, None if memory is None else memory[rows]))
        return torch.cat(outputs)

    def hidden_units(self, network: Actor, observations: Sequence[Tensor]) -> Tensor:
        """Runs the body of the actor, or of a copy of it, on raw observations with no memory."""
        hidden: Tensor = network.body(self.actor.normalizer(observations))[0]
        return hidden

    def progress(self, step: int) -> float:
        return step / max(self.settings.max_steps, 1)

    def learning_rate(self, step: int) -> float:
        hyper = self.hyperparameters
        schedule, start = hyper.learning_rate_schedule, hyper.learning_rate
        return scheduled(schedule, start, LEARNING_RATE_FLOOR, self.progress(step))

    def by_signal(self, what: str, values: Tensor) -> dict[str, Array]:
        """Gives each column of [rows, signals] a tag, such as `Policy/Extrinsic Reward`."""
        tags = (f"Policy/{label} {what}" for label in self.signals.labels)
        return dict(zip(tags, as_array(values).T, strict=True))


def _is_finite(values: Tensor) -> bool:
    """Takes one pass, with no array of flags."""
    return not values.numel() or all(math.isfinite(end) for end in values.aminmax())
