"""Plays a simulator at random, and keeps what the checks on its behaviors need."""

from __future__ import annotations

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps, TerminalSteps

from simherd.errors import EnvExitedError
from simherd.herd.events import Event
from simherd.herd.manager import EnvManager
from simherd.specs import split_behavior_key
from simherd.training.watching.observations import ObservationWatch
from simherd.training.watching.rewards import RewardWatch

Action = tuple[str, int]
"""A behavior, and the place of one of its actions. The continuous ones come first."""


def random_steps(
    herd: EnvManager, varied: Callable[[int], Collection[Action]] = lambda step: ()
) -> Iterator[Event]:
    """Yields each step. Every play takes the same actions, except those `varied` in that step."""
    step = 0
    while True:
        for event in herd.poll():
            if event.cause:
                raise EnvExitedError(event.cause)
            step += 1
            yield event
            others = varied(step)
            herd.act(event, {key: _actions(event, key, step, others) for key in event.steps})


def _actions(event: Event, key: str, step: int, varied: Collection[Action]) -> ActionTuple:
    spec, decisions = event.specs[key].action_spec, event.steps[key][0]
    name, rows = split_behavior_key(key)[0], len(decisions)
    random = np.random.default_rng([step, zlib.crc32(key.encode())])
    continuous = random.uniform(-1, 1, (rows, spec.continuous_size))
    for place in range(spec.continuous_size) if varied else ():
        if (name, place) in varied:
            continuous[:, place] -= np.sign(continuous[:, place])
    discrete = np.zeros((rows, spec.discrete_size), np.int32)
    for branch, action_mask in enumerate(decisions.action_mask or ()):
        if action_mask.size:
            draws = random.random(action_mask.shape)
            draws = 1 - draws if (name, spec.continuous_size + branch) in varied else draws
            discrete[:, branch] = (draws - 2 * action_mask).argmax(1)
    return ActionTuple(continuous, discrete)


@dataclass
class PlayedBehavior:
    """Hands one behavior's steps to the checks that `learn` makes on its rollouts."""

    observations: ObservationWatch
    rewards: RewardWatch
    lengths: Counter[int] = field(default_factory=Counter)
    """The decisions of each agent's open episode."""
    _returns: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def note(self, decisions: DecisionSteps, terminals: TerminalSteps) -> None:
        ended = self._pay(terminals)
        agents = terminals.agent_id[ended].tolist()
        self.rewards.note_episodes(
            np.array([self._returns.pop(agent) for agent in agents]),
            np.array([self.lengths.pop(agent) for agent in agents]),
            ~terminals.interrupted[ended],
        )
        self._pay(decisions)
        self.lengths.update(deciding := decisions.agent_id.tolist())
        self.observations.note(decisions.obs, deciding)

    def _pay(self, steps: DecisionSteps | TerminalSteps) -> list[int]:
        """Books the rewards of the agents that have acted, and returns a row for each of those."""
        rows = {
            agent: row for row, agent in enumerate(steps.agent_id.tolist()) if agent in self.lengths
        }
        rewards = (steps.reward + steps.group_reward)[[*rows.values()]]
        self.rewards.note_rewards(rewards)
        for agent, reward in zip(rows, rewards.tolist(), strict=True):
            self._returns[agent] += reward
        return [*rows.values()]


class Stopwatch:
    """Times a play from its launch, and from its first step."""

    def __init__(self) -> None:
        self._launched = time.monotonic()
        self._started: float | None = None
        self.start_s = 0.0

    def playing_s(self) -> float:
        """The first call marks the first step."""
        if self._started is None:
            self._started = time.monotonic()
            self.start_s = self._started - self._launched
        return time.monotonic() - self._started
