"""A batch in which each agent of one behavior is an environment."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from mlagents_envs.base_env import ActionTuple, DecisionSteps

from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.agent_tracking import AgentPositions
from simherd.adapters.batch import StepResult
from simherd.adapters.supervision import CAUSE_KEY, Supervisor
from simherd.cause import Cause
from simherd.errors import UsageError
from simherd.herd.deadline import Deadline
from simherd.herd.events import Event, EventKind
from simherd.python_envs.requests import EnvDescription
from simherd.specs import Array, split_behavior_key

_USE_THE_MANAGER = (
    "A vector environment needs the same number of agents deciding together in every step. Use "
    "simherd.EnvManager, which takes agents as they come, or HerdParallelEnv."
)


class AgentBatch:
    """An `EnvBatch` over Unity or a `BaseEnv`, in which each agent of one behavior is one row."""

    resets_singly = False

    def __init__(
        self, supervisor: Supervisor, first_events: Sequence[Event], behavior: str | None
    ) -> None:
        self._supervisor = supervisor
        self._herd = supervisor.herd
        self._is_chosen = behavior is not None
        self._behavior = behavior or _only_behavior(self._herd.specs)
        self._simulators: dict[int, SimulatorAgents] = {}
        self._deadlines: dict[int, Deadline] = {}
        self._size = len(first_events)
        self._advance(first_events)
        simulators = [self._simulators[worker_id] for worker_id in range(self._size)]
        starts = list(itertools.accumulate((simulator.size for simulator in simulators), initial=0))
        self._layout = [
            (simulator, range(start, start + simulator.size))
            for simulator, start in zip(simulators, starts, strict=False)
        ]
        description = EnvDescription(
            self._spaces.observation_space, self._spaces.action_space, {"render_modes": []}, None
        )
        self.descriptions = [description] * starts[-1]
        self._is_untouched = True
        self._carried_rewards = np.zeros(starts[-1])
        self._step: tuple[Collection[int], bool] | None = None

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        if len(arguments) != len(self.descriptions):
            raise UsageError(
                "Agents cannot be reset one by one: a simulator resets all of its own."
            )
        seed, options = arguments[0].get("seed"), arguments[0].get("options")
        if self._supervisor.restart_episodes(seed, options, self._is_untouched):
            for simulator, _ in self._layout:
                simulator.open_step = None
                simulator.clear_results()
            self._advance()
        self._is_untouched = False
        self._carried_rewards[:] = 0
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
        for simulator, envs in self._layout:
            simulator.clear_results()
            if simulator.open_step and not all(index in resetting for index in envs):
                own_rows = slice(envs.start, envs.stop)
                own = ActionTuple(chosen.continuous[own_rows], chosen.discrete[own_rows])
                self._herd.act(simulator.open_step, simulator.actions_by_team(own))
                simulator.open_step = None

    def finish_step(self) -> StepResult:
        if self._step is None:
            raise UsageError("No step has been started.")
        (resetting, same_step), self._step = self._step, None
        self._advance()
        rewards = self._carried_rewards + np.concatenate(
            [simulator.rewards for simulator, _ in self._layout]
        )
        self._carried_rewards[:] = 0
        terminated, truncated = np.zeros((2, len(rewards)), np.bool_)
        observations, infos = self._spaces.observation(self._observations()), self._infos()
        finals = {}
        endings = {
            envs[position]: ending
            for simulator, envs in self._layout
            for position, ending in simulator.endings.items()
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
            self._carried_rewards[index], rewards[index] = (
                0 if index in endings else rewards[index],
                0,
            )
        return StepResult(observations, rewards, terminated, truncated, infos, finals)

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        allowed = self._allowed()
        return [function(_AgentView(allowed[index]), *given) for index, given in arguments.items()]

    def _advance(self, events: Iterable[Event] = ()) -> None:
        """Polls the herd until every simulator waits for the behavior's actions."""
        self._deadlines.clear()
        while True:
            for event in events:
                if event.kind is EventKind.STEP:
                    self._on_step(event)
                else:
                    cause = self._supervisor.handle_exit(event)
                    self._deadlines.pop(event.worker_id, None)
                    if simulator := self._simulators.get(event.worker_id):
                        simulator.lose_simulator(cause)
            if (
                sum(simulator.open_step is not None for simulator in self._simulators.values())
                == self._size
            ):
                return
            events = self._herd.poll()

    def _on_step(self, event: Event) -> None:
        keys = [key for key in event.steps if self._behavior in (key, split_behavior_key(key)[0])]
        if len(keys) < len(event.steps) and not self._is_chosen:
            _only_behavior(self._herd.specs)
        if keys and not self._simulators:
            sample = event.steps[keys[0]][0].obs
            self._spaces = AgentSpaces(
                self._behavior, event.specs[keys[0]], sample, self._herd.versions.get("package")
            )
        if keys and event.worker_id not in self._simulators:
            self._simulators[event.worker_id] = SimulatorAgents(
                event.worker_id, self._behavior, self._spaces
            )
        simulator = self._simulators.get(event.worker_id)
        if simulator:
            simulator.observe(event, keys)
        if not simulator or not simulator.open_step:
            deadline = self._deadlines.setdefault(event.worker_id, Deadline(self._herd.timeout))
            if not deadline.next_wait():
                raise UsageError(
                    f"No agent of behavior {self._behavior!r} has asked for a decision in "
                    f"{self._herd.timeout:g} s. The scene has {list(self._herd.specs)}."
                )
            self._herd.act(event, {})

    def _observations(self) -> list[Array]:
        sensors = zip(*(simulator.observations for simulator, _ in self._layout), strict=True)
        return [np.concatenate(parts) for parts in sensors]

    def _allowed(self) -> Array:
        return np.concatenate([simulator.allowed for simulator, _ in self._layout])

    def _infos(self) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in self.descriptions]
        if self._spaces.has_choices:
            for info, allowed in zip(infos, self._allowed(), strict=True):
                info["action_mask"] = allowed
        for simulator, envs in self._layout:
            for position in np.flatnonzero(simulator.group_rewards):
                infos[envs[position]]["group_reward"] = float(simulator.group_rewards[position])
            for index in envs if simulator.cause else ():
                infos[index][CAUSE_KEY] = simulator.cause
        return infos


class _AgentView:
    """Stands in for one agent's environment in `call` and `get_attr`."""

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
            f"act with zeros. {_USE_THE_MANAGER}"
        )
    return names[0]


class SimulatorAgents:
    """Holds one simulator's share of the batch: its agents' observations, rewards and endings."""

    def __init__(self, worker_id: int, behavior: str, spaces: AgentSpaces) -> None:
        self.open_step: Event | None = None
        """The step at which the simulator waits for actions."""
        self.size = 0
        self.observations: list[Array] = []
        self.allowed: Array = np.zeros((0, 0), np.int8)
        self._label = f"behavior {behavior} in worker {worker_id}"
        self._spaces = spaces
        # By id and behavior key, as each team of a BaseEnv may number its agents from 0.
        self._positions_by_id: AgentPositions[tuple[int, str]] = AgentPositions()
        self._teams: set[str] = set()
        self._positions: dict[str, list[int]] = {}
        self.clear_results()

    def clear_results(self) -> None:
        self.rewards = np.zeros(self.size)
        self.group_rewards = np.zeros(self.size)
        self.endings: dict[int, tuple[Any, bool]] = {}
        """By position: the last observation, and whether the episode was cut off."""
        self.cause: Cause | None = None

    def actions_by_team(self, actions: ActionTuple) -> dict[str, ActionTuple]:
        """Reorders actions from the batch's positions to the order of the simulator's decisions."""
        return {
            key: ActionTuple(actions.continuous[positions], actions.discrete[positions])
            for key, positions in self._positions.items()
        }

    def lose_simulator(self, cause: Cause) -> None:
        self.open_step, self.cause = None, self.cause or cause
        for position in set(range(self.size)) - self.endings.keys():
            self.endings[position] = (self._spaces.observation(self.observations, position), True)

    def observe(self, event: Event, keys: list[str]) -> None:
        """Records a step of the teams in `keys`. Sets `open_step` if their agents decide."""
        if event.first:
            self._positions_by_id = AgentPositions()
        for key in keys:
            terminals = event.steps[key][1]
            for row, agent_id in enumerate(terminals.agent_id.tolist()):
                position = self._positions_by_id.release((agent_id, key))
                if position is not None and position not in self.endings:
                    last = self._spaces.observation(terminals.obs, row)
                    self.endings[position] = (last, bool(terminals.interrupted[row]))
                    self.rewards[position] = terminals.reward[row]
                    self.group_rewards[position] = terminals.group_reward[row]
        if deciding := {key: event.steps[key][0] for key in keys if len(event.steps[key][0])}:
            self._record_decisions(deciding)
            self.open_step = event

    def _record_decisions(self, deciding: dict[str, DecisionSteps]) -> None:
        ids = [(each, key) for key, steps in deciding.items() for each in steps.agent_id.tolist()]
        self._teams.update(deciding)
        if len(self._teams) > 1:
            self._follow_team_changes(ids)
        positions = self._positions_by_id.assign(ids)
        if not self.size:
            self._allocate(len(ids), next(iter(deciding.values())))
        if len(ids) != self.size or self._positions_by_id.size != self.size:
            others = "other " if len(ids) == self.size else ""
            raise UsageError(
                f"This scene does not fit a fixed batch: {len(ids)} {others}agents of "
                f"{self._label} asked for a decision, where {self.size} did at first. "
                f"{_USE_THE_MANAGER}"
            )
        self._positions = {}
        for key, steps in deciding.items():
            own, positions = positions[: len(steps)], positions[len(steps) :]
            self._positions[key] = own
            for stored, values in zip(self.observations, steps.obs, strict=True):
                stored[own] = values
            self.allowed[own] = self._spaces.allowed(steps)
            # A reward before an episode's first action belongs to no step.
            goes_on = np.array([position not in self.endings for position in own])
            self.rewards[own] += steps.reward * goes_on
            self.group_rewards[own] += steps.group_reward * goes_on

    def _follow_team_changes(self, ids: list[tuple[int, str]]) -> None:
        """Keeps the position of a Unity agent that has changed its team, but not its id."""
        if new_ids := [each for each in ids if each not in self._positions_by_id]:
            present = set(ids)
            for agent_id, key in new_ids:
                for team in sorted(self._teams):
                    if (agent_id, team) not in present:
                        self._positions_by_id.rename((agent_id, team), (agent_id, key))

    def _allocate(self, size: int, sample: DecisionSteps) -> None:
        self.size = size
        self.observations = [np.zeros((size, *v.shape[1:]), v.dtype) for v in sample.obs]
        self.allowed = np.zeros((size, self._spaces.allowed(sample).shape[1]), np.int8)
        self.clear_results()
