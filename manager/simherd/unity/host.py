"""The host for Unity: serves one player, or one Play of the Editor after another."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from typing import NoReturn

from simherd import agent_codec
from simherd.cause import Phase
from simherd.defaults import HIGHEST_PORT
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.herd.channel import MessageKind
from simherd.herd.deadline import Deadline
from simherd.herd.owner import OwnerConnection
from simherd.herd.source import HostFailure, HostStatus, LaunchSpec
from simherd.unity.client import SimulatorEnded, UnityClient
from simherd.unity.communicator import GOODBYE, Communicator, is_handshake
from simherd.unity.grpc_server import GrpcServer
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.player_process import PlayerProcess
from simherd.unity.players import has_flag
from simherd.unity.ports import localhost_problem
from simherd.unity.sources import UnitySettings

_QUIT_WAIT_S = 4.0
_LAST_CALL_WAIT_S = 1.0
_HINT_AFTER_S = 10.0


class UnityHost:
    """Runs in a worker: listens for Unity, launches the player, and relays steps and actions."""

    def __init__(self, owner: OwnerConnection) -> None:
        self._owner = owner
        self._server: GrpcServer | None = None
        self._player: PlayerProcess | None = None
        self._client: UnityClient | None = None
        self._has_stepped = False

    def run(self, launch: LaunchSpec) -> HostFailure:
        settings: UnitySettings = launch.plan.settings
        self._has_stepped = False
        try:
            self._client = self._start(launch, settings)
            self._serve(self._client, launch, settings)
        except (SimulatorEnded, KnownFailure) as ending:
            failure = self._failure(ending, settings)
            self._client = None
            return failure

    def close(self) -> None:
        client, self._client = self._client, None
        # During the handshake a goodbye does not end a player.
        told_to_quit = client is not None and client.phase in ("reset", "step")
        if client and self._server and told_to_quit:
            deadline = time.monotonic() + _LAST_CALL_WAIT_S
            while not (client.unanswered or self._server.calls) and time.monotonic() < deadline:
                if self._player and self._player.child.returncode is not None:
                    break
                self._owner.loop.wait(deadline - time.monotonic())
        if self._server:
            self._server.close()  # Says goodbye to every open call.
        if self._player:
            self._player.stop(_QUIT_WAIT_S if told_to_quit else 0.0)

    def _start(self, launch: LaunchSpec, settings: UnitySettings) -> UnityClient:
        server = self._server = self._server or self._listen(launch, settings)
        status = HostStatus(port=server.port)
        if settings.command:
            for warning in settings.warnings:
                self._owner.notice(logging.WARNING, warning)
            player = self._player = PlayerProcess(launch, settings, server.port)
            self._owner.loop.watch(player.child.exited, lambda: None)
            status = HostStatus("launch", server.port, player.child.pid, player.own_logs)
        self._owner.report_status(status)
        return UnityClient(self._owner, server, self._player)

    def _listen(self, launch: LaunchSpec, settings: UnitySettings) -> GrpcServer:
        launched = bool(settings.command)
        port = min(settings.port + launch.worker_id, HIGHEST_PORT) if launched else settings.port
        try:
            server = GrpcServer(self._owner.loop, port, settings.listen, may_move=launched)
        except KnownFailure as failure:
            if settings.is_editor and not failure.fix:
                failure.fix = (
                    "End that process; it is likely another training run. Or change the port in "
                    "Project Settings > ML-Agents, and give --editor-port."
                )
            raise
        if server.port != port:
            self._owner.notice(
                logging.INFO, f"Port {port} is taken; worker {launch.worker_id} uses {server.port}."
            )
        return server

    def _serve(self, client: UnityClient, launch: LaunchSpec, settings: UnitySettings) -> NoReturn:
        owner = self._owner
        communicator = self._handshake(client, launch, settings)
        timeout = math.inf if settings.is_editor else launch.timeout  # It may be paused.
        while True:
            kind, body, raw = client.next_command()
            if kind == MessageKind.REJECT:
                raise body
            if kind == MessageKind.RESET:
                self._enter(client, "reset")
                client.answer(communicator.reset(body))
            else:
                header, side_messages = body
                client.answer(
                    communicator.act(agent_codec.read_actions(header, raw), side_messages)
                )
            if self._has_stepped:
                message = client.next_message(timeout)
            else:
                message = self._first_step(client, launch, settings)
            step = communicator.read_step(message)
            header, arrays = agent_codec.write_step(step.entries, step.new_specs)
            owner.send(MessageKind.STEP, (header, step.side_messages), arrays)
            if self._player:  # Meanwhile it is frozen, and logs nothing.
                self._player.note_step()
            if client.phase != "step":
                self._has_stepped = True
                client.phase = "step"
                owner.status = dataclasses.replace(owner.status, phase="step")

    def _handshake(
        self, client: UnityClient, launch: LaunchSpec, settings: UnitySettings
    ) -> Communicator:
        if settings.command:
            handshake = client.next_message(launch.quiet_start_timeout, launch)
        else:
            handshake = client.next_message(settings.connect_timeout or math.inf)
        if self._player:
            self._player.note_connection()
        self._enter(client, "handshake")
        if not is_handshake(handshake):
            raise KnownFailure("bad-message", "The simulator's first message is no handshake.")
        no_graphics = settings.no_graphics or has_flag(settings.arguments, "-nographics")
        communicator = Communicator(
            handshake, launch.images, settings.float_image_order, no_graphics=no_graphics
        )
        warnings = communicator.versions.check()
        self._owner.notice(logging.INFO, f"Connected: {communicator.versions.describe()}.")
        for warning in warnings:
            self._owner.notice(logging.WARNING, warning)
        client.answer(communicator.handshake_reply(launch.seed, settings.num_areas))
        client.next_message(launch.quiet_start_timeout)
        identity = {
            "package": communicator.versions.package,
            "communicator": communicator.versions.communicator,
        }
        self._owner.send(MessageKind.READY, identity)
        return communicator

    def _first_step(
        self, client: UnityClient, launch: LaunchSpec, settings: UnitySettings
    ) -> pb.UnityMessage:
        if not settings.is_editor:
            return client.next_message(launch.quiet_start_timeout, launch)
        # The Editor may have been paused before Play, so silence earns a hint, not an end.
        try:
            return client.next_message(min(_HINT_AFTER_S, launch.timeout))
        except SimulatorEnded as ending:
            if ending.symptom != "silence":
                raise
        self._owner.notice(
            logging.WARNING,
            "The Editor is connected, but no agent has asked for a decision. Unless it is paused, "
            "set Behavior Type to Default and add a Decision Requester.",
        )
        return client.next_message(settings.connect_timeout or math.inf)

    def _enter(self, client: UnityClient, phase: Phase) -> None:
        client.phase = phase
        self._owner.report_status(dataclasses.replace(self._owner.status, phase=phase))

    def _failure(
        self, ending: SimulatorEnded | KnownFailure, settings: UnitySettings
    ) -> HostFailure:
        client = self._client
        evidence = Evidence(
            process="simulator", phase=client.phase if client else "launch", symptom="finding"
        )
        if isinstance(ending, KnownFailure):
            evidence.finding = ending
        else:
            evidence.symptom, evidence.facts = ending.symptom, dict(ending.facts)
        if evidence.symptom == "disconnect":
            evidence.transport_error = "the gRPC connection was closed"
        if self._player:
            self._end_player(self._player, evidence)
            return HostFailure(evidence)
        if not client:
            return HostFailure(evidence)
        client.answer(GOODBYE)
        if evidence.symptom == "silence" and evidence.phase == "launch":
            evidence.finding = _never_connected(settings, evidence.facts["waited"])
            return HostFailure(evidence, "retire")
        evidence.facts["activity"] = "out of simherd's sight"
        return HostFailure(evidence, "wait")

    def _end_player(self, player: PlayerProcess, evidence: Evidence) -> None:
        if evidence.symptom == "silence":
            evidence.facts["activity"] = player.activity()
            if player.child.returncode is not None:
                evidence.symptom = "exit"
        elif evidence.symptom == "quit" and self._client:
            self._client.answer(GOODBYE)
            deadline = Deadline(_QUIT_WAIT_S)  # It may have files to write.
            while (seconds := deadline.next_wait()) and not player.child.wait(seconds):
                self._owner.heartbeat()
        self._owner.loop.forget(player.child.exited)
        player.end(evidence)
        self._player = None
        self._owner.report_status(dataclasses.replace(self._owner.status, simulator_pid=None))


def _never_connected(settings: UnitySettings, waited: str) -> KnownFailure:
    if settings.listen is None and (problem := localhost_problem()):
        return KnownFailure(
            "localhost-unresolved",
            f"Nothing connected to port {settings.port} within {waited} s. Unity dials "
            f"`localhost`, which {problem}.",
        )
    if settings.is_editor:
        return KnownFailure(
            "never-connects",
            f"The Unity Editor did not connect to port {settings.port} within {waited} s.",
            "Press Play once simherd is listening, and check the port in Project Settings > "
            "ML-Agents. Raise --timeout-wait for more time, or give --env to launch a build.",
        )
    return KnownFailure(
        "never-connects",
        f"No player connected to port {settings.port} within {waited} s.",
        f"Start one with `--mlagents-port {settings.port}` once simherd is listening, or raise "
        "--timeout-wait.",
    )
