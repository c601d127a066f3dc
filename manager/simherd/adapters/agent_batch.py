"""A batch in which each agent of one behavior is an environment."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from mlagents_envs.base_env import ActionTuple

from simherd.adapters.agent_rows import AgentRows, Ending
from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.batch import AgentOptions, StepResult
from simherd.adapters.supervision import CAUSE_KEY, STATS_KEY, Supervisor
from simherd.errors import UsageError
from simherd.herd.deadline import Deadline
from simherd.herd.events import Event, EventKind
from simherd.python_envs.requests import EnvDescription
from simherd.specs import Array, split_behavior_key

_MOST_STEPS_COUNTED, _LONGEST_COUNT_S = 100, 10.0


class AgentBatch:
    """An `EnvBatch` over Unity or a `BaseEnv`, in which each agent of one behavior has a row.

    A step lasts until some row of every simulator decides. For the others it is a filler: their
    action is not used, since the simulator cannot go on before those that decide have theirs.
    """

    resets_singly = False

    def __init__(
        self, supervisor: Supervisor, first_events: Sequence[Event], options: AgentOptions
    ) -> None:
        self._supervisor = supervisor
        self._herd = supervisor.herd
        self._options = options
        self._behavior = options.behavior or _only_behavior(self._herd.specs)
        self._simulators: dict[int, AgentRows] = {}
        self._deadlines: dict[int, Deadline] = {}
        self._worker_ids = [event.worker_id for event in first_events]
        self._advance(first_events)
        self._has_stepped = self._count_agents()
        simulators = [self._simulators[worker_id] for worker_id in self._worker_ids]
        starts = list(itertools.accumulate((simulator.size for simulator in simulators), initial=0))
        self._layout = [
            (simulator, range(start, start + simulator.size))
            for simulator, start in zip(simulators, starts, strict=False)
        ]
        description = EnvDescription(
            self._spaces.observation_space, self._spaces.action_space, {"render_modes": []}, None
        )
        self.descriptions = [description] * starts[-1]
        self._is_reset = False
        self._step: tuple[Collection[int], bool] | None = None

    def _count_agents(self) -> bool:
        """Plays until every agent has decided again and no new one has come, as some start late.

        Returns whether it has played.
        """
        simulators, deadline = self._simulators.values(), time.monotonic() + _LONGEST_COUNT_S
        steps = 0
        while steps < _MOST_STEPS_COUNTED and time.monotonic() < deadline:
            uncounted = [each for each in simulators if each.unheard]
            if not uncounted or any(each.cause for each in simulators):
                break
            for simulator in uncounted:
                self._act(simulator, self._spaces.neutral(simulator.allowed))
            self._advance()
            steps += 1
        for simulator in simulators:
            simulator.grows = False
        return steps > 0

    def reset(self, arguments: Mapping[int, Mapping[str, Any]]) -> tuple[Any, dict[int, Any]]:
        if len(arguments) != len(self.descriptions):
            raise UsageError(
                "Agents cannot be reset one by one: a simulator resets all of its own."
            )
        seed, options = arguments[0].get("seed"), arguments[0].get("options")
        is_untouched = not (self._is_reset or self._has_stepped)
        if self._supervisor.restart_episodes(seed, options, is_untouched):
            for simulator, _ in self._layout:
                simulator.begin_reset()
            self._advance()
        self._is_reset, self._step = True, None
        return self._spaces.observation(self._observations()), dict(enumerate(self._infos()))

    def start_step(
        self, actions: Sequence[Any], resetting: Collection[int], same_step: bool
    ) -> None:
        if not self._is_reset:
            raise UsageError("Call reset() before step().")
        allowed = self._allowed()
        chosen = self._spaces.actions(actions, allowed)
        if resetting:
            # Unity has begun their next episodes already, and wants an action along with the
            # others'. They take a neutral one, and its reward is added to their next step.
            rows = list(resetting)
            neutral = self._spaces.neutral(allowed[rows])
            chosen.continuous[rows], chosen.discrete[rows] = neutral.continuous, neutral.discrete
            self._first_observations = self._observations()
        self._step = (resetting, same_step)
        self._is_filler = np.ones(len(self.descriptions), np.bool_)
        for simulator, envs in self._layout:
            own = slice(envs.start, envs.stop)
            is_used = simulator.deciding.copy()
            is_used[[index - envs.start for index in resetting if index in envs]] = False
            simulator.begin_step()
            if simulator.open_step and is_used.any() and not simulator.late_endings:
                self._is_filler[own] = ~is_used
                self._act(simulator, ActionTuple(chosen.continuous[own], chosen.discrete[own]))

    def finish_step(self) -> StepResult:
        if self._step is None:
            raise UsageError("No step has been started.")
        (resetting, same_step), self._step = self._step, None
        self._advance()
        observations = self._spaces.observation(self._observations())
        endings: dict[int, Ending] = {}
        for simulator, envs in self._layout:
            if not same_step:
                rows = [index - envs.start for index in resetting if index in envs]
                self._keep_reset_steps_empty(simulator, envs, rows, observations)
            endings |= {envs[row]: ending for row, ending in simulator.endings.items()}
        infos, finals = self._infos(), {}
        rewards = self._rewards(infos)
        for info, is_filler in zip(infos, self._is_filler.tolist(), strict=True):
            info["filler"] = is_filler
        terminated, truncated = np.zeros((2, len(rewards)), np.bool_)
        for index, ending in endings.items():
            (truncated if ending.interrupted else terminated)[index] = True
            total = ending.reward + ending.group_reward * bool(self._options.add_group_reward)
            totals = {
                self._options.episode_key: {"r": total, "l": ending.length, "t": ending.seconds}
            }
            if same_step:
                kept = {key: value for key, value in infos[index].items() if key != "action_mask"}
                finals[index] = (ending.observation, kept | totals)
            else:
                infos[index] |= totals | {"deciding": False}
                _set_row(observations, index, ending.observation)
        return StepResult(observations, rewards, terminated, truncated, infos, finals)

    def _keep_reset_steps_empty(
        self, simulator: AgentRows, envs: range, resetting: list[int], observations: Any
    ) -> None:
        """Gymnasium's reset step has no reward and no ending, so those wait for the next step."""
        late, simulator.late_endings = simulator.late_endings, {}
        for row, (ending, rewards) in late.items():
            simulator.carry_over([row])
            simulator.endings[row], simulator.rewards[row] = ending, rewards
        for row in simulator.endings.keys() & resetting:
            ending = simulator.endings.pop(row)
            if not simulator.cause:
                simulator.late_endings[row] = (ending, simulator.rewards[row].copy())
                first = self._spaces.observation(self._first_observations, envs[row])
                _set_row(observations, envs[row], first)
            simulator.rewards[row] = 0
        simulator.carry_over(resetting)

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]], is_setter: bool
    ) -> list[Any]:
        allowed = self._allowed()
        return [function(_AgentView(allowed[index]), *given) for index, given in arguments.items()]

    def _act(self, simulator: AgentRows, actions: ActionTuple) -> None:
        if event := simulator.open_step:
            self._herd.act(event, simulator.answer(actions))

    def _advance(self, events: Iterable[Event] = ()) -> None:
        """Polls the herd until every simulator waits for the actions of some row."""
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
            waiting = sum(each.open_step is not None for each in self._simulators.values())
            if waiting == len(self._worker_ids):
                return
            events = self._herd.poll()

    def _on_step(self, event: Event) -> None:
        keys = [key for key in event.steps if self._behavior in (key, split_behavior_key(key)[0])]
        if len(keys) < len(event.steps) and not self._options.behavior:
            self._supervisor.warn_once(
                f"Only {self._behavior} is steered, and the scene's other behaviors act with "
                "zeros. Choose one with behavior=..., or steer all with HerdParallelEnv."
            )
        if keys and event.worker_id not in self._simulators:
            self._add_simulator(event, keys[0])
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
            neutral = simulator.answer(self._spaces.neutral(simulator.allowed)) if simulator else {}
            self._herd.act(event, neutral)

    def _add_simulator(self, event: Event, key: str) -> None:
        sample = event.steps[key][0]
        if not self._simulators:
            self._spaces = AgentSpaces(
                self._behavior,
                event.specs[key],
                sample.obs,
                package=self._herd.versions.get("package"),
                hybrid_actions=self._options.hybrid_actions,
            )
        self._simulators[event.worker_id] = AgentRows(
            self._spaces, sample, self._options.agents or 0, self._supervisor.warn_once
        )

    def _observations(self) -> list[Array]:
        sensors = zip(*(simulator.observations for simulator, _ in self._layout), strict=True)
        return [np.concatenate(parts) for parts in sensors]

    def _deciding(self) -> Array:
        parts = [each.deciding & (not each.late_endings) for each, _ in self._layout]
        return np.concatenate(parts)

    def _allowed(self) -> Array:
        """A row that is not deciding has no choice, so a masked learner learns nothing from it."""
        allowed = np.concatenate([simulator.allowed for simulator, _ in self._layout])
        allowed[~self._deciding()] = self._spaces.only_first_allowed
        return allowed

    def _rewards(self, infos: list[dict[str, Any]]) -> Array:
        own, of_group = np.concatenate([simulator.rewards for simulator, _ in self._layout]).T
        for index in np.flatnonzero(of_group).tolist():
            infos[index]["group_reward"] = float(of_group[index])
            if self._options.add_group_reward is None:
                self._supervisor.warn_once(
                    'Group rewards are only in info["group_reward"]. To learn from them, pass '
                    "add_group_reward=True. With False, this warning goes."
                )
        rewards: Array = own + of_group * bool(self._options.add_group_reward)
        return rewards

    def _infos(self) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{"deciding": each} for each in self._deciding().tolist()]
        if self._spaces.has_choices:
            for info, allowed in zip(infos, self._allowed(), strict=True):
                info["action_mask"] = allowed
        for worker_id, (simulator, envs) in zip(self._worker_ids, self._layout, strict=True):
            if stats := self._supervisor.take_stats(worker_id):
                infos[envs.start][STATS_KEY] = stats
            for index in envs if simulator.cause else ():
                infos[index][CAUSE_KEY] = simulator.cause
        return infos


def _set_row(observations: Any, index: int, observation: Any) -> None:
    if isinstance(observations, dict):
        for key, values in observations.items():
            values[index] = observation[key]
    else:
        observations[index] = observation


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
            f"This scene has the behaviors {names}, and a vector environment steers one. Choose it "
            "with behavior=..., and the others act with zeros. To steer all, use "
            "simherd.EnvManager or HerdParallelEnv."
        )
    return names[0]
