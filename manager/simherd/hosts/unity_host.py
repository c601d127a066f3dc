"""The host for Unity: serves one player, or one Play of the Editor after another."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from typing import NoReturn

from simherd.cause import Phase
from simherd.diagnosis.evidence import Evidence, Finding
from simherd.herd.channel import Kind
from simherd.herd.deadline import Deadline
from simherd.herd.owner import Owner
from simherd.herd.source import Failure, HostStatus, Launch
from simherd.hosts import agent_codec
from simherd.hosts.unity_client import Client, Ended
from simherd.hosts.unity_player import Player
from simherd.hosts.unity_sources import UnitySettings
from simherd.unity.conversation import GOODBYE, Conversation, is_hello
from simherd.unity.link import Link
from simherd.unity.messages import communicator_pb2 as pb
from simherd.unity.players import has_flag
from simherd.unity.ports import HIGHEST_PORT, localhost_problem

_QUIT_WAIT_S = 4.0
_LAST_CALL_WAIT_S = 1.0
_HINT_AFTER_S = 10.0


class UnityHost:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._link: Link | None = None
        self._player: Player | None = None
        self._client: Client | None = None
        self._has_stepped = False

    def run(self, launch: Launch) -> Failure:
        settings: UnitySettings = launch.plan.settings
        self._has_stepped = False
        try:
            self._client = self._start(launch, settings)
            self._serve(self._client, launch, settings)
        except (Ended, Finding) as ending:
            failure = self._failure(ending, settings)
            self._client = None
            return failure

    def close(self) -> None:
        client, self._client = self._client, None
        # During the handshake a goodbye does not end a player.
        told_to_quit = client is not None and client.phase in ("reset", "step")
        if client and self._link and told_to_quit:
            deadline = time.monotonic() + _LAST_CALL_WAIT_S
            while not (client.unanswered or self._link.calls) and time.monotonic() < deadline:
                if self._player and self._player.child.returncode is not None:
                    break
                self._owner.waiter.wait(deadline - time.monotonic())
        if self._link:
            self._link.close()  # Says goodbye to every open call.
        if self._player:
            self._player.stop(_QUIT_WAIT_S if told_to_quit else 0.0)

    def _start(self, launch: Launch, settings: UnitySettings) -> Client:
        link = self._link = self._link or self._listen(launch, settings)
        status = HostStatus(port=link.port)
        if settings.command:
            for warning in settings.warnings:
                self._owner.notice(logging.WARNING, warning)
            player = self._player = Player(launch, settings, link.port)
            self._owner.waiter.watch(player.child.exited, lambda: None)
            status = HostStatus("launch", link.port, player.child.pid, player.own_logs)
        self._owner.report_status(status)
        return Client(self._owner, link, self._player)

    def _listen(self, launch: Launch, settings: UnitySettings) -> Link:
        launched = bool(settings.command)
        port = min(settings.port + launch.worker_id, HIGHEST_PORT) if launched else settings.port
        try:
            link = Link(self._owner.waiter, port, settings.listen, may_move=launched)
        except Finding as finding:
            if settings.is_editor and not finding.fix:
                finding.fix = (
                    "End that process; it is likely another training run. Or change the port in "
                    "Project Settings > ML-Agents, and give --editor-port."
                )
            raise
        if link.port != port:
            self._owner.notice(
                logging.INFO, f"Port {port} is taken; worker {launch.worker_id} uses {link.port}."
            )
        return link

    def _serve(self, client: Client, launch: Launch, settings: UnitySettings) -> NoReturn:
        owner = self._owner
        talk = self._shake_hands(client, launch, settings)
        timeout = math.inf if settings.is_editor else launch.timeout  # It may be paused.
        while True:
            kind, body, raw = client.next_order()
            if kind == Kind.REJECT:
                raise body
            if kind == Kind.RESET:
                self._enter(client, "reset")
                client.answer(talk.reset(body))
            else:
                header, mail = body
                client.answer(talk.act(agent_codec.read_actions(header, raw), mail))
            if self._has_stepped:
                message = client.next_message(timeout)
            else:
                message = self._first_step(client, launch, settings)
            step = talk.read_step(message)
            if self._player:
                self._player.note_step()
            header, arrays = agent_codec.write_step(step.entries, step.new_specs)
            owner.send(Kind.STEP, (header, step.mail), arrays)
            if client.phase != "step":
                self._has_stepped = True
                client.phase = "step"
                owner.status = dataclasses.replace(owner.status, phase="step")

    def _shake_hands(self, client: Client, launch: Launch, settings: UnitySettings) -> Conversation:
        if settings.command:
            hello = client.next_message(launch.quiet_start_timeout, launch)
        else:
            hello = client.next_message(settings.connect_timeout or math.inf)
        if self._player:
            self._player.note_connection()
        self._enter(client, "handshake")
        if not is_hello(hello):
            raise Finding("bad-message", "The simulator's first message is no handshake.")
        no_graphics = settings.no_graphics or has_flag(settings.arguments, "-nographics")
        talk = Conversation(
            hello, launch.images, settings.float_image_order, no_graphics=no_graphics
        )
        warnings = talk.versions.check()
        self._owner.notice(logging.INFO, f"Connected: {talk.versions.describe()}.")
        for warning in warnings:
            self._owner.notice(logging.WARNING, warning)
        client.answer(talk.welcome(launch.seed, settings.num_areas))
        client.next_message(launch.quiet_start_timeout)
        identity = {"package": talk.versions.package, "communicator": talk.versions.communicator}
        self._owner.send(Kind.READY, identity)
        return talk

    def _first_step(
        self, client: Client, launch: Launch, settings: UnitySettings
    ) -> pb.UnityMessage:
        if not settings.is_editor:
            return client.next_message(launch.quiet_start_timeout, launch)
        # The Editor may have been paused before Play, so silence earns a hint, not an end.
        try:
            return client.next_message(min(_HINT_AFTER_S, launch.timeout))
        except Ended as ending:
            if ending.symptom != "silence":
                raise
        self._owner.notice(
            logging.WARNING,
            "The Editor is connected, but no agent has asked for a decision. Unless it is paused, "
            "set Behavior Type to Default and add a Decision Requester.",
        )
        return client.next_message(settings.connect_timeout or math.inf)

    def _enter(self, client: Client, phase: Phase) -> None:
        client.phase = phase
        self._owner.report_status(dataclasses.replace(self._owner.status, phase=phase))

    def _failure(self, ending: Ended | Finding, settings: UnitySettings) -> Failure:
        client = self._client
        evidence = Evidence(
            process="simulator", phase=client.phase if client else "launch", symptom="finding"
        )
        if isinstance(ending, Finding):
            evidence.finding = ending
        else:
            evidence.symptom, evidence.facts = ending.symptom, dict(ending.facts)
        if evidence.symptom == "disconnect":
            evidence.transport_error = "the gRPC connection was closed"
        if self._player:
            self._end_player(self._player, evidence)
            return Failure(evidence)
        if not client:
            return Failure(evidence)
        client.answer(GOODBYE)
        if evidence.symptom == "silence" and evidence.phase == "launch":
            evidence.finding = _nobody_came(settings, evidence.facts["waited"])
            return Failure(evidence, "retire")
        evidence.facts["activity"] = "out of simherd's sight"
        return Failure(evidence, "wait")

    def _end_player(self, player: Player, evidence: Evidence) -> None:
        if evidence.symptom == "silence":
            evidence.facts["activity"] = player.activity()
            if player.child.returncode is not None:
                evidence.symptom = "exit"
        elif evidence.symptom == "quit" and self._client:
            self._client.answer(GOODBYE)
            deadline = Deadline(_QUIT_WAIT_S)  # It may have files to write.
            while (seconds := deadline.next_wait()) and not player.child.wait(seconds):
                self._owner.heartbeat()
        self._owner.waiter.forget(player.child.exited)
        player.end(evidence)
        self._player = None
        self._owner.report_status(dataclasses.replace(self._owner.status, simulator_pid=None))


def _nobody_came(settings: UnitySettings, waited: str) -> Finding:
    if settings.listen is None and (problem := localhost_problem()):
        return Finding(
            "localhost-unresolved",
            f"Nothing connected to port {settings.port} within {waited} s. Unity dials "
            f"`localhost`, which {problem}.",
        )
    if settings.is_editor:
        return Finding(
            "never-connects",
            f"The Unity Editor did not connect to port {settings.port} within {waited} s.",
            "Press Play once simherd is listening, and check the port in Project Settings > "
            "ML-Agents. Raise --timeout-wait for more time, or give --env to launch a build.",
        )
    return Finding(
        "never-connects",
        f"No player connected to port {settings.port} within {waited} s.",
        f"Start one with `--mlagents-port {settings.port}` once simherd is listening, or raise "
        "--timeout-wait.",
    )
