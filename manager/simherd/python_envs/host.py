"""Serves Python environments, in a worker or, for a debugger, in the caller's process."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from mlagents_envs.base_env import BehaviorSpec

from simherd import agent_codec
from simherd.cause import Phase
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd import system
from simherd.herd.channel import Message, MessageKind
from simherd.herd.owner import OwnerConnection
from simherd.herd.source import HostFailure, LaunchSpec, Sender
from simherd.python_envs.base_env_agents import BaseEnvAgents
from simherd.python_envs.global_rngs import InProcessRngs, WorkerRngs
from simherd.python_envs.group import ENV_ERRORS, EnvFailed, EnvGroup, evidence_of
from simherd.python_envs.pickling import let_environments_pickle_script_code
from simherd.python_envs.shared_objects import (
    adopt_authentication_key,
    flush_queues,
    leave_shared_memory_alone,
)
from simherd.python_envs.sources import PythonSettings, is_base_env
from simherd.specs import AgentEntries, Array

if TYPE_CHECKING:
    from simherd.python_envs.request_server import RequestServer

_PHASES: dict[int, Phase] = {MessageKind.START: "launch", MessageKind.RESET: "reset"}


class _Agents(Protocol):
    """The interface through which the host steps a `BaseEnv` or Gymnasium environments."""

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]: ...

    def reset(self) -> dict[str, AgentEntries]: ...

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, AgentEntries]: ...


class PythonHost:
    """Answers its owner's messages with the environments of one worker."""

    def __init__(self, owner: Sender) -> None:
        self._owner = owner
        self._group: EnvGroup | None = None
        self._agents: _Agents | None = None
        self._server: RequestServer | None = None
        self._announced: set[str] = set()
        self._worker_rngs: WorkerRngs | None = None
        self._in_process_rngs: InProcessRngs | None = None

    def run(self, launch: LaunchSpec) -> HostFailure:
        owner = self._owner
        assert isinstance(owner, OwnerConnection)
        adopt_authentication_key(launch.plan.settings.authentication_key)
        leave_shared_memory_alone()
        let_environments_pickle_script_code()
        self._worker_rngs = WorkerRngs(launch.seed)
        failure = self._answer(Message(MessageKind.START, launch, memoryview(b"")))
        if self._server:
            system.yield_to_owner()  # The same gains nothing for a Unity worker.
        while failure is None:
            try:
                failure = self._answer(
                    owner.next_message(self._server.serve if self._server else None)
                )
            except (EnvFailed, KnownFailure) as error:
                failure = _failure(error, "step")
        return failure

    def handle(self, message: Message) -> HostFailure | None:
        """Handles one message in the caller's process, where `run` is not used."""
        # Under a vector adapter they share the caller's generators, as under SyncVectorEnv.
        if message.kind == MessageKind.START and not message.body.plan.settings.serves_requests:
            self._in_process_rngs = InProcessRngs(message.body.seed)
        if self._in_process_rngs is None:
            return self._answer(message)
        with self._in_process_rngs.in_use():
            return self._answer(message)

    def close(self) -> None:
        if self._group:
            self._group.close()
        if isinstance(self._owner, OwnerConnection):
            flush_queues()

    def _answer(self, message: Message) -> HostFailure | None:
        kind, body, raw = message
        try:
            if kind == MessageKind.START:
                self._start(body)
            elif kind == MessageKind.REJECT:
                raise body
            elif self._server:
                reply = (
                    self._server.serve(bytes(raw))
                    if kind == MessageKind.REQUEST
                    else self._server.describe()
                )
                self._owner.send(MessageKind.REPLY, None, (reply,))
            elif kind == MessageKind.RESET:
                assert self._agents
                self._send_step(self._agents.reset(), side_messages=body)
            else:
                assert self._agents
                self._send_step(self._agents.step(agent_codec.read_actions(body[0], raw)), body[1])
        except (EnvFailed, *ENV_ERRORS) as error:
            return _failure(error, _PHASES.get(kind, "step"))
        return None

    def _start(self, launch: LaunchSpec) -> None:
        settings: PythonSettings = launch.plan.settings
        group = self._group = EnvGroup(settings, self._owner)
        group.build_all()
        if self._worker_rngs:
            self._worker_rngs.note_used_generators()
        if any(map(is_base_env, group.envs)):
            if len(group.envs) > 1:
                raise KnownFailure(
                    "bad-behavior",
                    "A BaseEnv cannot share its worker.",
                    "Use envs_per_worker=1, and put more agents into each environment.",
                )
            self._agents = BaseEnvAgents(group.envs[0], settings.separates_teams, group.warn)
        else:
            self._start_gymnasium(group, launch, settings.serves_requests)
        self._owner.send(MessageKind.READY, {})

    def _start_gymnasium(self, group: EnvGroup, launch: LaunchSpec, serves_requests: bool) -> None:
        # Imported here so that a worker with a BaseEnv does not load Gymnasium.
        from simherd.python_envs.gym_agents import GymAgents
        from simherd.python_envs.gym_api import require_spaces
        from simherd.python_envs.request_server import RequestServer

        for env in group.envs:
            require_spaces(env)
        if serves_requests:
            self._server = RequestServer(group, self._worker_rngs, launch.seed)
        else:
            self._agents = GymAgents(group, launch.seed, launch.images)

    def _send_step(self, entries: dict[str, AgentEntries], side_messages: list[object]) -> None:
        assert self._agents
        if side_messages:
            warning = "Python environments have no side channels; messages to them are dropped."
            self._owner.send(MessageKind.NOTICE, (logging.WARNING, warning))
        new_specs = {}
        if not self._announced.issuperset(entries):
            specs = self._agents.specs
            new_specs = {name: specs[name] for name in entries.keys() - self._announced}
            self._announced.update(new_specs)
        header, raw = agent_codec.write_step(entries, new_specs)
        self._owner.send(MessageKind.STEP, (header, []), raw)


def _failure(error: BaseException, phase: Phase) -> HostFailure:
    return HostFailure(
        error.evidence if isinstance(error, EnvFailed) else evidence_of(error, phase)
    )
