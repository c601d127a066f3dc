"""Serves Python environments, in a worker or, for a debugger, in the caller's process."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from mlagents_envs.base_env import BehaviorSpec

from simherd.cause import Phase
from simherd.diagnosis.evidence import Finding
from simherd.herd import system
from simherd.herd.channel import Kind, Message
from simherd.herd.owner import Owner
from simherd.herd.source import Failure, Launch, Sender
from simherd.hosts import agent_codec
from simherd.hosts.python.base_env_agents import BaseEnvAgents
from simherd.hosts.python.env_kinds import is_base_env
from simherd.hosts.python.global_rngs import BorrowedRngs, WorkerRngs
from simherd.hosts.python.group import ENV_ERRORS, EnvFailed, EnvGroup, evidence_of
from simherd.hosts.python.pickling import let_environments_pickle_script_code
from simherd.hosts.python.sharing import (
    adopt_authentication_key,
    flush_queues,
    leave_shared_memory_alone,
)
from simherd.hosts.python.sources import PythonSettings
from simherd.specs import Array, Entries

if TYPE_CHECKING:
    from simherd.hosts.python.request_server import RequestServer

_PHASES: dict[int, Phase] = {Kind.START: "launch", Kind.RESET: "reset"}


class _Agents(Protocol):
    @property
    def specs(self) -> Mapping[str, BehaviorSpec]: ...

    def reset(self) -> dict[str, Entries]: ...

    def step(self, actions: Mapping[str, tuple[Array, Array]]) -> dict[str, Entries]: ...


class PythonHost:
    """Answers its owner's messages with the environments of one worker."""

    def __init__(self, owner: Sender) -> None:
        self._owner = owner
        self._group: EnvGroup | None = None
        self._agents: _Agents | None = None
        self._server: RequestServer | None = None
        self._announced: set[str] = set()
        self._own_rngs: WorkerRngs | None = None
        self._borrowed_rngs: BorrowedRngs | None = None

    def run(self, launch: Launch) -> Failure:
        owner = self._owner
        assert isinstance(owner, Owner)
        adopt_authentication_key(launch.plan.settings.authentication_key)
        leave_shared_memory_alone()
        let_environments_pickle_script_code()
        self._own_rngs = WorkerRngs(launch.seed)
        failure = self._answer(Message(Kind.START, launch, memoryview(b"")))
        if self._server:
            system.yield_to_owner()
        while failure is None:
            try:
                failure = self._answer(
                    owner.next_message(self._server.serve if self._server else None)
                )
            except (EnvFailed, Finding) as error:
                failure = _failure(error, "step")
        return failure

    def handle(self, message: Message) -> Failure | None:
        """In the caller's process, in place of `run`."""
        # Under a vector adapter they share the caller's generators, as under SyncVectorEnv.
        if message.kind == Kind.START and not message.body.plan.settings.serves_requests:
            self._borrowed_rngs = BorrowedRngs(message.body.seed)
        if self._borrowed_rngs is None:
            return self._answer(message)
        with self._borrowed_rngs.in_use():
            return self._answer(message)

    def close(self) -> None:
        if self._group:
            self._group.close()
        if isinstance(self._owner, Owner):
            flush_queues()

    def _answer(self, message: Message) -> Failure | None:
        kind, body, raw = message
        try:
            if kind == Kind.START:
                self._start(body)
            elif kind == Kind.REJECT:
                raise body
            elif self._server:
                reply = (
                    self._server.serve(bytes(raw))
                    if kind == Kind.REQUEST
                    else self._server.describe()
                )
                self._owner.send(Kind.REPLY, None, (reply,))
            elif kind == Kind.RESET:
                assert self._agents
                self._send_step(self._agents.reset(), mail=body)
            else:
                assert self._agents
                self._send_step(self._agents.step(agent_codec.read_actions(body[0], raw)), body[1])
        except (EnvFailed, *ENV_ERRORS) as error:
            return _failure(error, _PHASES.get(kind, "step"))
        return None

    def _start(self, launch: Launch) -> None:
        settings: PythonSettings = launch.plan.settings
        group = self._group = EnvGroup(settings, self._owner)
        group.build_all()
        if self._own_rngs:
            self._own_rngs.note_claims()
        if any(map(is_base_env, group.envs)):
            if len(group.envs) > 1:
                raise Finding(
                    "bad-behavior",
                    "A BaseEnv cannot share its worker.",
                    "Use envs_per_worker=1, and put more agents into each environment.",
                )
            self._agents = BaseEnvAgents(group.envs[0], settings.separates_teams, group.warn)
        else:
            self._start_gymnasium(group, launch, settings.serves_requests)
        self._owner.send(Kind.READY, {})

    def _start_gymnasium(self, group: EnvGroup, launch: Launch, serves_requests: bool) -> None:
        # Imported here so that a worker with a BaseEnv does not load Gymnasium.
        from simherd.hosts.python.gym_agents import GymAgents
        from simherd.hosts.python.gym_api import require_spaces
        from simherd.hosts.python.request_server import RequestServer

        for env in group.envs:
            require_spaces(env)
        if serves_requests:
            self._server = RequestServer(group, self._own_rngs)
        else:
            self._agents = GymAgents(group, launch.seed, launch.images)

    def _send_step(self, entries: dict[str, Entries], mail: list[object]) -> None:
        assert self._agents
        if mail:
            warning = "Python environments have no side channels; messages to them are dropped."
            self._owner.send(Kind.NOTICE, (logging.WARNING, warning))
        new_specs = {}
        if not self._announced.issuperset(entries):
            specs = self._agents.specs
            new_specs = {name: specs[name] for name in entries.keys() - self._announced}
            self._announced.update(new_specs)
        header, raw = agent_codec.write_step(entries, new_specs)
        self._owner.send(Kind.STEP, (header, []), raw)


def _failure(error: BaseException, phase: Phase) -> Failure:
    return Failure(error.evidence if isinstance(error, EnvFailed) else evidence_of(error, phase))
