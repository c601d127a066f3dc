"""One Play: a connection, and the scene that runs for as long as it lasts."""

import contextlib
import time
from functools import partial
from typing import NamedTuple

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import wire
from unity_stub.academy import Academy
from unity_stub.agent import Agent, Episode
from unity_stub.faults import Faults
from unity_stub.handshake import Welcome, shake_hands
from unity_stub.link import Link, LinkError
from unity_stub.options import Options
from unity_stub.player_log import PlayerLog, UnityException
from unity_stub.report import Report
from unity_stub.side_channels import SideChannels
from unity_stub.trainer_brain import TrainerBrain


class Process(NamedTuple):
    """What lasts from one Play to the next."""

    options: Options
    log: PlayerLog
    report: Report
    faults: Faults


class _TrainerGone(Exception):
    """Python closed the connection, asked Unity to quit, or died."""


class Play:
    """A scene connected to a trainer."""

    @classmethod
    def connect(cls, process: Process, port: int) -> "Play | None":
        """Dial once. None means that Unity would run inference from here on."""
        options, log, report, faults = process
        link = Link(port)  # connects at its first call
        faults.say_goodbye = partial(_say_goodbye, link)
        faults.trigger("launch")
        welcome = shake_hands(
            lambda request: link.exchange(faults.spoil(request)),
            options.release,
            log,
            report,
            faults,
        )
        if welcome is None:
            link.close()
            log.write(
                f"Couldn't connect to trainer on port {port} using API version "
                f"{options.release.communication}. Will perform inference instead."
            )
            return None
        play = cls(process, link, welcome)
        faults.trigger("reset")
        return play

    def __init__(self, process: Process, link: Link, welcome: Welcome) -> None:
        self._options, self._log, self._report, self._faults = process
        self._link = link
        options, settings = self._options, welcome.settings
        channels = SideChannels(self._report, self._log.write, editor=options.editor)
        brain = TrainerBrain(
            self._exchange,
            channels,
            self._log,
            options.release,
            settings.capabilities,
            options.behavior_names,
            blank_cameras=options.blank_cameras and options.no_graphics,
        )
        self._academy = Academy(
            options.scene_type,
            brain,
            channels,
            seed=settings.seed,
            agents=options.agents,
            areas=max(settings.num_areas, 1),
        )
        self._academy.on_forbidden_action = self._note_forbidden_action
        if options.report_episodes:
            self._academy.on_episode = self._note_episode
        try:
            channels.receive(welcome.side_channel)
        except UnityException as exception:
            self._log.write(str(exception))

    def step(self) -> bool:
        """Run one academy step. False means that Python has ended the Play."""
        try:
            self._academy.step()
        except UnityException as exception:
            self._log.write(str(exception))
            time.sleep(0.02)  # one fixed update, lest an exception at every step fill the disk
        except _TrainerGone:
            self._link.close()
            self._faults.say_goodbye = lambda: None
            self._faults.trigger("close")
            return False
        return True

    def stop(self) -> None:
        """End the Play from Unity's side."""
        _say_goodbye(self._link)

    def _exchange(self, request: bytes, decisions: int) -> pb.RLInput | None:
        if self._options.step_delay:
            time.sleep(self._options.step_delay)
        self._faults.trigger(self._report.exchanges + 1)
        self._report.count_exchange(decisions)
        try:
            response = self._link.exchange(self._faults.spoil(request))
        except LinkError as error:
            if not error.unavailable:
                self._log.write(f"GRPC Exception: {error}. Disconnecting from trainer.")
            raise _TrainerGone from None
        unity_input = response.unity_input
        rl_input = unity_input.rl_input
        if response.header.status != 200 or rl_input.command == pb.QUIT:
            raise _TrainerGone
        if rl_input.command == pb.RESET:
            self._report.write("reset", exchanges=self._report.exchanges)
        return rl_input if unity_input.HasField("rl_input") else None

    def _note_episode(self, episode: Episode) -> None:
        self._report.write(
            "episode",
            behavior=self._options.behavior_names[episode.behavior.name],
            team=episode.behavior.team,
            reward=episode.reward,
            length=episode.length,
            agent_steps=self._report.agent_steps,
        )

    def _note_forbidden_action(self, agent: Agent) -> None:
        self._report.forbidden_actions += 1
        self._log.write(
            f"ERROR: agent {agent.id} took the forbidden action {agent.action.discrete}"
        )


def _say_goodbye(link: Link) -> None:
    """The last call, which blocks like any other although nobody reads the response."""
    with contextlib.suppress(LinkError):
        link.exchange(wire.CLOSING)
    link.close()
