"""A batch in which each agent of one behavior is an environment."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from mlagents_envs.base_env import ActionTuple

from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.batch import Stepped
from simherd.adapters.lane import USE_THE_MANAGER, Lane
from simherd.adapters.supervision import CAUSE_KEY, Supervision
from simherd.errors import UsageError
from simherd.herd.deadline import Deadline
from simherd.herd.events import Event, EventKind
from simherd.hosts.python.requests import Description
from simherd.specs import Array, split_behavior_key


class AgentBatch:
    resets_singly = False

    def __init__(
        self, supervision: Supervision, firsts: Sequence[Event], behavior: str | None
    ) -> None:
        self._supervision = supervision
        self._herd = supervision.herd
        self._is_chosen = behavior is not None
        self._behavior = behavior or _only_behavior(self._herd.specs)
        self._lanes: dict[int, Lane] = {}
        self._patience: dict[int, Deadline] = {}
        self._size = len(firsts)
        self._advance(firsts)
        lanes = [self._lanes[worker_id] for worker_id in range(self._size)]
        starts = list(itertools.accumulate((lane.size for lane in lanes), initial=0))
        self._layout = [
            (lane, range(start, start + lane.size))
            for lane, start in zip(lanes, starts, strict=False)
        ]
        description = Description(
            self._spaces.observation_space, self._spaces.action_space, {"render_modes": []}, None
        )
        self.descriptions = [description] * starts[-1]
        self._is_untouched = True
        self._carried = np.zeros(starts[-1])
        self._step: tuple[Collection[int], bool] | None = None

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        if len(arguments) != len(self.descriptions):
            raise UsageError(
                "Agents cannot be reset one by one: a simulator resets all of its own."
            )
        seed, options = arguments[0].get("seed"), arguments[0].get("options")
        if self._supervision.restart_episodes(seed, options, self._is_untouched):
            for lane, _ in self._layout:
                lane.turn = None
                lane.clear_results()
            self._advance()
        self._is_untouched = False
        self._carried[:] = 0
        return self._spaces.observation(self._observations()), dict(enumerate(self._infos()))

    def start_step(
        self, actions: Sequence[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        if self._is_untouched:
            raise UsageError("Call reset() before step().")
        chosen = self._spaces.actions(actions)
        if resetting:
            # Unity has begun their next episodes already, and wants an action along with the
            # others'. They take a neutral one, and its reward is added to their next step.
            rows = list(resetting)
            neutral = self._spaces.neutral(self._allowed()[rows])
            chosen.continuous[rows], chosen.discrete[rows] = neutral.continuous, neutral.discrete
        self._step = (resetting, same_step)
        for lane, envs in self._layout:
            lane.clear_results()
            if lane.turn and not all(index in resetting for index in envs):
                rows_of_lane = slice(envs.start, envs.stop)
                own = ActionTuple(chosen.continuous[rows_of_lane], chosen.discrete[rows_of_lane])
                self._herd.act(lane.turn, lane.take_turn(own))
                lane.turn = None

    def finish_step(self) -> Stepped:
        if self._step is None:
            raise UsageError("No step has been started.")
        (resetting, same_step), self._step = self._step, None
        self._advance()
        rewards = self._carried + np.concatenate([lane.rewards for lane, _ in self._layout])
        self._carried[:] = 0
        terminated, truncated = np.zeros((2, len(rewards)), np.bool_)
        observations, infos = self._spaces.observation(self._observations()), self._infos()
        finals = {}
        endings = {
            envs[place]: ending
            for lane, envs in self._layout
            for place, ending in lane.endings.items()
        }
        for index, (last, interrupted) in endings.items():
            if index in resetting:
                continue
            (truncated if interrupted else terminated)[index] = True
            if same_step:
                kept = {key: value for key, value in infos[index].items() if key != "action_mask"}
                finals[index] = (last, kept)
            elif isinstance(observations, dict):
                for key, values in observations.items():
                    values[index] = last[key]
            else:
                observations[index] = last
        for index in resetting:
            self._carried[index], rewards[index] = 0 if index in endings else rewards[index], 0
        return Stepped(observations, rewards, terminated, truncated, infos, finals)

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        allowed = self._allowed()
        return [function(_Agent(allowed[index]), *given) for index, given in arguments.items()]

    def _advance(self, events: Iterable[Event] = ()) -> None:
        """Until every simulator waits for the behavior's actions."""
        self._patience.clear()
        while True:
            for event in events:
                if event.kind is EventKind.STEP:
                    self._on_step(event)
                else:
                    cause = self._supervision.absorb_exit(event)
                    self._patience.pop(event.worker_id, None)
                    if lane := self._lanes.get(event.worker_id):
                        lane.lose_simulator(cause)
            if sum(lane.turn is not None for lane in self._lanes.values()) == self._size:
                return
            events = self._herd.poll()

    def _on_step(self, event: Event) -> None:
        keys = [key for key in event.steps if self._behavior in (key, split_behavior_key(key)[0])]
        if len(keys) < len(event.steps) and not self._is_chosen:
            _only_behavior(self._herd.specs)
        if keys and not self._lanes:
            sample = event.steps[keys[0]][0].obs
            self._spaces = AgentSpaces(self._behavior, event.specs[keys[0]], sample)
        if keys and event.worker_id not in self._lanes:
            self._lanes[event.worker_id] = Lane(event.worker_id, self._behavior, self._spaces)
        lane = self._lanes.get(event.worker_id)
        if lane:
            lane.observe(event, keys)
        if not lane or not lane.turn:
            patience = self._patience.setdefault(event.worker_id, Deadline(self._herd.timeout))
            if not patience.next_wait():
                raise UsageError(
                    f"No agent of behavior {self._behavior!r} has asked for a decision in "
                    f"{self._herd.timeout:g} s. The scene has {list(self._herd.specs)}."
                )
            self._herd.act(event, {})

    def _observations(self) -> list[Array]:
        sensors = zip(*(lane.observations for lane, _ in self._layout), strict=True)
        return [np.concatenate(parts) for parts in sensors]

    def _allowed(self) -> Array:
        return np.concatenate([lane.allowed for lane, _ in self._layout])

    def _infos(self) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in self.descriptions]
        if self._spaces.has_choices:
            for info, allowed in zip(infos, self._allowed(), strict=True):
                info["action_mask"] = allowed
        for lane, envs in self._layout:
            for place in np.flatnonzero(lane.group_rewards):
                infos[envs[place]]["group_reward"] = float(lane.group_rewards[place])
            for index in envs if lane.cause else ():
                infos[index][CAUSE_KEY] = lane.cause
        return infos


class _Agent:
    """What `call` and `get_attr` see of one agent."""

    render_mode = None
    spec = None
    _allowed: Array

    def __init__(self, allowed: Array) -> None:
        object.__setattr__(self, "_allowed", allowed)

    def action_masks(self) -> Array:
        """The name that sb3-contrib's MaskablePPO looks for."""
        return self._allowed.astype(np.bool_)

    def render(self) -> None:
        return None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"An agent has no attribute {name!r}; use a side channel.")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{name!r} cannot be set on an agent; use a side channel.")


def _only_behavior(specs: Iterable[str]) -> str:
    names = sorted({split_behavior_key(key)[0] for key in specs})
    if len(names) != 1:
        raise UsageError(
            f"This scene has the behaviors {names}. Choose one with behavior=..., and the others "
            f"act with zeros. {USE_THE_MANAGER}"
        )
    return names[0]
