"""Runs a scene while it is connected to a trainer, as one press of the Editor's Play does."""

import contextlib
import secrets
import time
from functools import partial
from typing import NamedTuple

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import bad_data, wire
from unity_stub.academy import Academy
from unity_stub.agent import Agent, Episode
from unity_stub.communicator import InitParameters, RpcCommunicator, RpcException, initialize
from unity_stub.faults import Faults
from unity_stub.options import Options
from unity_stub.player_log import PlayerLog, UnityException
from unity_stub.report import Report
from unity_stub.side_channels import SideChannels
from unity_stub.trainer_brain import TrainerBrain


class ProcessState(NamedTuple):
    """The options, log, report and faults of the process, which outlast each Play."""

    options: Options
    log: PlayerLog
    report: Report
    faults: Faults


class _TrainerGone(Exception):
    """Python closed the connection, asked Unity to quit, or died."""


class Play:
    """One run of a scene, from connecting to a trainer until either side ends it."""

    @classmethod
    def connect(cls, process: ProcessState, port: int) -> "Play | None":
        """Try once to connect. None means that Unity would run inference from here on."""
        options, log, report, faults = process
        communicator = RpcCommunicator(port)  # connects at its first call
        faults.send_closing_message = partial(_send_closing_message, communicator)
        faults.trigger("launch")
        parameters = initialize(
            lambda request: communicator.exchange(faults.corrupt(request)),
            options.release,
            log,
            report,
            faults,
        )
        if parameters is None:
            communicator.close()
            log.write(
                f"Couldn't connect to trainer on port {port} using API version "
                f"{options.release.communication}. Will perform inference instead."
            )
            return None
        play = cls(process, communicator, parameters)
        faults.trigger("reset")
        return play

    def __init__(
        self, process: ProcessState, communicator: RpcCommunicator, parameters: InitParameters
    ) -> None:
        self._options, self._log, self._report, self._faults = process
        self._communicator = communicator
        options, settings = self._options, parameters.settings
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
            seed=secrets.randbits(31) if options.ignore_seed else settings.seed,
            agents=options.agents,
            areas=max(settings.num_areas, 1),
        )
        self._academy.on_forbidden_action = self._note_forbidden_action
        if options.report_episodes:
            self._academy.on_episode = self._note_episode
        try:
            channels.receive(parameters.side_channel)
        except UnityException as exception:
            self._log.write(str(exception))

    def step(self) -> bool:
        """Run one academy step. False means that Python has ended the Play."""
        try:
            self._academy.step()
        except UnityException as exception:
            self._log.write(str(exception))
            time.sleep(0.02)  # one fixed update, so that repeated exceptions cannot fill the disk
        except _TrainerGone:
            self._communicator.close()
            self._faults.send_closing_message = lambda: None
            self._faults.trigger("close")
            return False
        return True

    def stop(self) -> None:
        """End the Play from Unity's side."""
        _send_closing_message(self._communicator)

    def _exchange(self, request: bytes, decisions: int) -> pb.RLInput | None:
        if self._options.step_delay:
            time.sleep(self._options.step_delay)
        self._faults.trigger(self._report.exchanges + 1)
        self._faults.trigger_by_state(request)
        if self._options.noise:
            request = bad_data.with_noise(request, self._options.noise)
        self._report.count_exchange(decisions)
        try:
            sent_at = time.perf_counter()
            response = self._communicator.exchange(self._faults.corrupt(request))
            self._report.waited_s += time.perf_counter() - sent_at
        except RpcException as error:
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


def _send_closing_message(communicator: RpcCommunicator) -> None:
    """Tell the trainer that Unity is closing. The call blocks, although its answer is unused."""
    with contextlib.suppress(RpcException):
        communicator.exchange(wire.CLOSING)
    communicator.close()
