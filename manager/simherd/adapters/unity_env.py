"""One simulator as a `BaseEnv`, for scripts that were written for `UnityEnvironment`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from mlagents_envs import exception
from mlagents_envs.base_env import (
    ActionTuple,
    BaseEnv,
    BehaviorSpec,
    DecisionSteps,
    TerminalSteps,
)

from simherd import defaults
from simherd.adapters.agent_tracking import VANISHED_ADVICE, SilenceWatch
from simherd.adapters.supervision import Supervisor
from simherd.agent_codec import checked_actions
from simherd.cause import Cause
from simherd.errors import ActionError, EnvExitedError, SimherdError
from simherd.herd.events import Event, EventKind
from simherd.herd.slot import WorkerInfo
from simherd.herd.source import SideChannelLike
from simherd.specs import Array, Steps
from simherd.unity.sources import UnityEditor, UnityPlayer
from simherd.unity.versions import COMMUNICATOR_VERSION

_log = logging.getLogger(__name__)


# Each is also the exception that such scripts catch for that failure.
class _Stopped(EnvExitedError, exception.UnityCommunicatorStoppedException):
    """The simulator quit."""


class _TimedOut(EnvExitedError, exception.UnityTimeOutException):
    """The simulator did not connect or answer in time."""


class _BadObservation(EnvExitedError, exception.UnityObservationException):
    """An observation did not have its declared size."""


class _PortInUse(EnvExitedError, exception.UnityWorkerInUseException):
    """Another process listens on the Editor's port."""

    def __str__(self) -> str:
        return str(self.cause)  # Not wrapped in the sentence of ML-Agents' class.


class _NotLoaded(SimherdError, exception.UnityEnvironmentException):
    """The environment was used after it was closed."""


_ERRORS: dict[str, type[EnvExitedError]] = {
    "sim-quit": _Stopped,
    "obs-size": _BadObservation,
    "port-in-use": _PortInUse,
    **dict.fromkeys(("step-hang", "never-connects", "behavior-type", "slow-start"), _TimedOut),
}


class _LastDecision(NamedTuple):
    """Keeps an agent's latest decision, to make its terminal step from after a restart."""

    observations: list[Array]
    group_id: int


class UnityEnv(BaseEnv):
    """Takes `UnityEnvironment`'s arguments. A failure raises `EnvExitedError`.

    With `max_restarts`, a failed simulator is replaced instead: the agents that were in an episode
    then get an interrupted terminal step, and `last_cause` says why.
    """

    API_VERSION = COMMUNICATOR_VERSION
    DEFAULT_EDITOR_PORT = defaults.EDITOR_PORT
    BASE_ENVIRONMENT_PORT = defaults.BASE_PORT

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        seed: int = 0,
        no_graphics: bool = False,
        no_graphics_monitor: bool = False,
        timeout_wait: float = defaults.TIMEOUT_WAIT,
        additional_args: Sequence[str] | None = None,
        side_channels: Sequence[SideChannelLike] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
        num_areas: int = defaults.NUM_AREAS,
        *,
        max_restarts: int = 0,
    ) -> None:
        if base_port is None:
            base_port = (
                self.DEFAULT_EDITOR_PORT if file_name is None else self.BASE_ENVIRONMENT_PORT
            )
        port = base_port + worker_id
        source: UnityEditor | UnityPlayer
        if file_name is None:
            _log.info("Listening on port %d. Press Play in the Unity Editor.", port)
            source = UnityEditor(port, num_areas=num_areas, connect_timeout=timeout_wait)
        else:
            source = UnityPlayer(
                file_name,
                no_graphics=no_graphics or (no_graphics_monitor and worker_id != 0),
                args=additional_args or (),
                base_port=port,
                num_areas=num_areas,
            )
        options: dict[str, Any] = {
            "seed": seed,
            "side_channels": side_channels or (),
            "timeout": timeout_wait,
            "max_lifetime_restarts": max_restarts,
            # Instances that share a folder must not share their log files.
            "log_dir": os.path.join(log_folder, f"worker-{worker_id}") if log_folder else None,
        }
        self.last_cause: Cause | None = None
        self._may_restart = max_restarts != 0
        self._open_step: Event | None = None
        self._steps: Steps = {}
        self._actions: dict[str, ActionTuple] = {}
        self._open: dict[str, dict[int, _LastDecision]] = {}
        self._episodes = SilenceWatch()
        self._is_reset = False
        self._is_closed = False
        try:
            self._supervisor = Supervisor([source], options, as_agents=True)
        except EnvExitedError as error:
            raise _error_for(error.cause) from None
        try:
            self._supervisor.herd.await_handshakes()
        except EnvExitedError as error:
            self._fail(error.cause)
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> list[WorkerInfo]:
        return self._supervisor.herd.workers

    @property
    def behavior_specs(self) -> Mapping[str, BehaviorSpec]:
        return self._supervisor.herd.specs

    def reset(self) -> None:
        self._require_open()
        self._supervisor.herd.reset()
        self._open, self._episodes = {}, SilenceWatch()
        self._is_reset = True
        self._receive()

    def step(self) -> None:
        self._require_open()
        if not self._is_reset:
            self.reset()
            return
        if self._open_step:
            self._supervisor.herd.act(self._open_step, self._actions)
        self._receive()

    def get_steps(self, behavior_name: str) -> tuple[DecisionSteps, TerminalSteps]:
        spec = self._spec(behavior_name)
        return self._steps.get(behavior_name) or (
            DecisionSteps.empty(spec),
            TerminalSteps.empty(spec),
        )

    def set_actions(self, behavior_name: str, action: ActionTuple) -> None:
        decisions, _ = self.get_steps(behavior_name)
        spec = self._spec(behavior_name).action_spec
        checked_actions(behavior_name, action, spec, len(decisions))
        self._actions[behavior_name] = action

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: ActionTuple) -> None:
        decisions, _ = self.get_steps(behavior_name)
        spec = self._spec(behavior_name).action_spec
        continuous, discrete = checked_actions(behavior_name, action, spec, 1)
        if agent_id not in decisions.agent_id_to_index:
            raise IndexError(f"Agent {agent_id} has not asked for a decision in this step.")
        actions = self._actions.setdefault(behavior_name, spec.empty_action(len(decisions)))
        row = decisions.agent_id_to_index[agent_id]
        actions.continuous[row], actions.discrete[row] = continuous.ravel(), discrete.ravel()

    def close(self) -> None:
        self._is_closed = True
        self._supervisor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _receive(self) -> None:
        self._open_step, self._actions = None, {}
        events: list[Event] = []
        while not events:
            events = self._supervisor.herd.poll()
        event = events[-1]  # If an exit follows a step, that step cannot be answered.
        if event.kind is EventKind.STEP:
            self._open_step, self._steps = event, event.steps
            if self._may_restart:
                self._follow_episodes()
            return
        assert event.cause
        self.last_cause = event.cause
        if not self._may_restart:
            self._fail(event.cause)
        try:
            self._supervisor.handle_exit(event)
        except EnvExitedError:
            self._fail(event.cause)
        self._steps = {
            name: (DecisionSteps.empty(self._spec(name)), _cut_off(agents))
            for name, agents in self._open.items()
            if agents
        }
        self._open, self._episodes = {}, SilenceWatch()
        if not self._steps:
            self._receive()

    def _follow_episodes(self) -> None:
        for name, (decisions, terminals) in self._steps.items():
            agents = self._open.setdefault(name, {})
            ended, deciding = terminals.agent_id.tolist(), decisions.agent_id.tolist()
            for agent_id in ended:
                agents.pop(agent_id, None)
            for row, agent_id in enumerate(deciding):
                # Copies, so that an agent that falls silent does not keep a whole step alive.
                observations = [values[row].copy() for values in decisions.obs]
                agents[agent_id] = _LastDecision(observations, decisions.group_id[row])
            self._episodes.note(name, ended, deciding)
        for name, agent_id in self._episodes.end_step():
            del self._open[name][agent_id]
            self._supervisor.warn_once(
                "Agents have stopped deciding with no terminal step. They are forgotten, and get "
                f"none after a restart. {VANISHED_ADVICE}"
            )

    def _spec(self, name: str) -> BehaviorSpec:
        specs = self.behavior_specs
        if name not in specs:
            hint = "" if self._is_reset else " Behaviors are known only after reset()."
            raise ActionError(f"There is no behavior {name!r}; there are {list(specs)}.{hint}")
        return specs[name]

    def _require_open(self) -> None:
        if self._is_closed:
            raise _NotLoaded("This UnityEnv is closed.")

    def _fail(self, cause: Cause) -> NoReturn:
        self.close()
        raise _error_for(cause) from None


def _error_for(cause: Cause) -> EnvExitedError:
    return _ERRORS.get(cause.code, EnvExitedError)(cause)


def _cut_off(agents: Mapping[int, _LastDecision]) -> TerminalSteps:
    latest = [decision.observations for decision in agents.values()]
    return TerminalSteps(
        [np.stack(sensor) for sensor in zip(*latest, strict=True)],
        np.zeros(len(agents), np.float32),
        np.ones(len(agents), np.bool_),
        np.array(list(agents), np.int32),
        np.array([decision.group_id for decision in agents.values()], np.int32),
        np.zeros(len(agents), np.float32),
    )
