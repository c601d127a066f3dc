"""Batches entries for the trainer, and hands its actions out by position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import wire
from unity_stub.actions import ActionReader, brain_parameters
from unity_stub.agent import Agent, Behavior
from unity_stub.observations import Encoder, blanked, make_encoder
from unity_stub.player_log import PlayerLog, UnityException
from unity_stub.sensors import Reading
from unity_stub.side_channels import SideChannels
from unity_stub.versions import Release

# Takes a step message and its number of decision entries; returns the response's rl_input, if any.
Exchange = Callable[[bytes, int], pb.RLInput | None]

_METHOD = "RpcCommunicator.SendBatchedMessageHelper"


@dataclass(slots=True)
class _BehaviorBatch:
    """The entries to send for one behavior and team, and the agents that wait for an action."""

    key: str
    encoders: list[Encoder]
    actions: ActionReader
    entries: list[bytes]
    waiting: list[Agent]


class TrainerBrain:
    """Sends the agents' entries to the trainer, and gives them the actions that it returns."""

    def __init__(
        self,
        exchange: Exchange,
        channels: SideChannels,
        log: PlayerLog,
        release: Release,
        trainer: pb.Capabilities,
        names: Mapping[str, str],
        blank_cameras: bool = False,
    ) -> None:
        self._exchange = exchange
        self._channels = channels
        self._log = log
        self._release = release
        self._trainer = trainer
        self._names = names
        self._blank_cameras = blank_cameras
        self._with_groups = release.has_groups
        self._warn_of_groups = not trainer.multi_agent_groups
        self._batches: dict[Behavior, _BehaviorBatch] = {}
        self._announced: dict[str, _BehaviorBatch] = {}
        self._decisions = 0

    def register(self, behavior: Behavior) -> None:
        encoders = [
            make_encoder(sensor, self._release, self._trainer, self._log)
            for sensor in behavior.sensors
        ]
        if self._blank_cameras:
            encoders = list(map(blanked, behavior.sensors, encoders))
        self._batches[behavior] = _BehaviorBatch(
            key=f"{self._names[behavior.name]}?team={behavior.team}",
            encoders=encoders,
            actions=ActionReader(behavior, self._release),
            entries=[],
            waiting=[],
        )

    def put(self, agent: Agent, readings: Sequence[Reading]) -> None:
        batch = self._batches[agent.behavior]
        observations = b""
        for index, encode in enumerate(batch.encoders):
            observations += encode(readings[index])
        batch.entries.append(wire.entry(agent, observations, with_group=self._with_groups))
        if not agent.done:
            batch.waiting.append(agent)
            self._decisions += 1
        if agent.group and self._warn_of_groups:
            self._warn_of_groups = False
            self._log.write("The trainer does not support agent groups, and will ignore them.")

    def decide(self) -> bool:
        decisions, self._decisions = self._decisions, 0
        rl_input = self._exchange(self._take_message(), decisions)
        if rl_input is None:
            return False  # the waiting lists stay, so the next response is misaligned
        self._channels.receive(rl_input.side_channel)
        reset = rl_input.command == pb.RESET
        if reset:
            for batch in self._batches.values():
                batch.waiting.clear()
        self._assign_actions(rl_input)
        return reset

    def _take_message(self) -> bytes:
        entries = {}
        new = []
        for behavior, batch in self._batches.items():
            entries[batch.key], batch.entries = batch.entries, []
            if entries[batch.key] and batch.key not in self._announced:
                new.append(brain_parameters(batch.key, behavior, self._release, self._trainer))
                self._announced[batch.key] = batch
        announcement = b""
        if new:
            announcement = pb.InitializationOutput(brain_parameters=new).SerializeToString()
        return wire.step_message(entries, self._channels.take_outgoing(), announcement)

    def _assign_actions(self, rl_input: pb.RLInput) -> None:
        # As in C#, a bad key or too short a list throws before the waiting lists are cleared.
        answered = []
        lists = rl_input.agent_actions
        for key in lists:
            batch = self._announced.get(key)
            if batch is None:
                message = f"The given key '{key}' was not present in the dictionary."
                raise UnityException("KeyNotFoundException", message, _METHOD)
            actions = lists[key].value
            if 0 < len(actions) < len(batch.waiting):
                raise UnityException(
                    "ArgumentOutOfRangeException", "Index was out of range.", _METHOD
                )
            answered.append((batch.waiting, actions[:], batch.actions.read))
        for batch in self._batches.values():
            batch.waiting = []
        for agents, messages, read in answered:
            for agent, action in zip(agents, messages, strict=False):
                agent.action = read(action)
