"""Records a scene's scripted expert as Unity's Demonstration Recorder would."""

import argparse
import struct
import sys
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NoReturn

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import wire
from unity_stub.actions import brain_parameters
from unity_stub.agent import Agent, Behavior
from unity_stub.observations import make_encoder
from unity_stub.offline import ScriptedBrain
from unity_stub.player_log import PlayerLog
from unity_stub.scene_flags import ConfiguredScene, add_scene_flags, positive_int, read_scene_flags
from unity_stub.scenes import SCENES
from unity_stub.sensors import Reading
from unity_stub.versions import Release

_EPISODES = 20
_PACKAGE = "3.0.0"
_BRAIN_OFFSET = 33


def record_demo(
    scene: str,
    path: str | PathLike[str],
    episodes: int = _EPISODES,
    behavior: str | None = None,
    seed: int = 0,
    *,
    package_version: str = _PACKAGE,
    flags: Sequence[str] = (),
) -> Path:
    """Write whole episodes of one agent of `behavior` (default: the first), and return the path.

    `flags` are the stub's scene flags. Raises ValueError for a request that does not fit the scene.
    """
    if scene not in SCENES:
        raise ValueError(f"there is no scene {scene!r}; choose from: {', '.join(SCENES)}")
    if episodes < 1:
        raise ValueError("a demo needs at least one episode")
    parser = _RaisingParser(add_help=False, allow_abbrev=False)
    add_scene_flags(parser)
    release = Release.claim(package_version)
    return _record(scene, Path(path), episodes, behavior, seed, release, parser.parse_args(flags))


class _RaisingParser(argparse.ArgumentParser):
    """Raises ValueError for a bad flag, where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _record(
    scene: str,
    path: Path,
    episodes: int,
    name: str | None,
    seed: int,
    release: Release,
    flags: argparse.Namespace,
) -> Path:
    configured = read_scene_flags(scene, flags, release)
    behavior = _find_behavior(configured, name)
    recorder = _Recorder(behavior, release, episodes)
    agents = flags.agents or configured.scene.agents_per_game
    brain = ScriptedBrain(
        configured.scene, configured.scene.expert, seed=seed, agents=agents, watch=recorder.watch
    )
    while not recorder.is_full:
        brain.academy.step()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(recorder.file(f"Expert{scene.title()}", configured.names[behavior.name]))
    return path


def _find_behavior(configured: ConfiguredScene, name: str | None) -> Behavior:
    for behavior in configured.scene.behaviors:
        if name in (None, configured.names[behavior.name]):
            return behavior
    raise ValueError(
        f"the scene has no behavior {name!r}, only: {', '.join(configured.names.values())}"
    )


class _Recorder:
    """Records the first slot of a behavior, through every agent that is spawned there."""

    def __init__(self, behavior: Behavior, release: Release, episodes: int) -> None:
        self._behavior = behavior
        self._release = release
        self._wanted = episodes
        # With no trainer connected, Unity uses every capability.
        everything = pb.Capabilities(**{f.name: True for f in pb.Capabilities.DESCRIPTOR.fields})
        log = PlayerLog(None, sys.stderr)
        self._encoders = [make_encoder(s, release, everything, log) for s in behavior.sensors]
        self._slot: int | None = None
        self._last_action = behavior.zero_action
        self._records: list[bytes] = []
        self._endings = 0
        self._reward = 0.0

    @property
    def is_full(self) -> bool:
        return self._endings == self._wanted

    def watch(self, agent: Agent, readings: Sequence[Reading]) -> None:
        if agent.behavior is not self._behavior or self.is_full:
            return
        if self._slot is None:
            self._slot = agent.slot
        if agent.slot != self._slot:
            return
        seen = b"".join(encode(r) for encode, r in zip(self._encoders, readings, strict=True))
        # An element of an AgentInfoList and a record's agent_info are both field 1.
        record = wire.entry(agent, seen, with_group=self._release.has_groups)
        self._records.append(_delimited(record + wire.field(b"\x12", self._action_message())))
        self._reward += agent.reward
        self._endings += agent.done
        self._last_action = self._behavior.zero_action if agent.done else agent.action

    def file(self, title: str, behavior_name: str) -> bytes:
        episodes = self._endings + 1  # Unity counts one more when the recording is closed
        meta = pb.DemonstrationMeta(
            api_version=1,
            demonstration_name=title,
            number_steps=len(self._records),
            number_episodes=episodes,
            mean_reward=self._reward / episodes,
        ).SerializeToString()
        # A recording also has the deprecated fields, wherever they can describe the actions.
        reader = pb.Capabilities(hybrid_actions=self._behavior.is_hybrid)
        key = f"{behavior_name}?team={self._behavior.team}"
        brain = brain_parameters(key, self._behavior, self._release, reader)
        brain.is_training = False
        header = _delimited(meta).ljust(_BRAIN_OFFSET, b"\0")
        return b"".join([header, _delimited(brain.SerializeToString()), *self._records, meta])

    def _action_message(self) -> bytes:
        action = self._last_action
        if self._release.has_action_spec:
            floats = _packed(action.continuous)
            message = pb.AgentAction(continuous_actions=floats, discrete_actions=action.discrete)
        else:
            floats = _packed(action.continuous or action.discrete)
            message = pb.AgentAction(vector_actions_deprecated=floats)
        return message.SerializeToString()


def _packed(values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}f", *values)


def _delimited(message: bytes) -> bytes:
    return wire.varint(len(message)) + message


def main(argv: Sequence[str] | None = None) -> None:
    """Record one file."""
    parser = argparse.ArgumentParser(prog="python -m unity_stub.record", allow_abbrev=False)
    add = parser.add_argument
    add("scene", choices=SCENES)
    add("file", type=Path, metavar="FILE.demo")
    add("--episodes", type=positive_int, default=_EPISODES, metavar="N")
    add("--behavior", metavar="NAME", help="the behavior to record; default: the first")
    add("--seed", type=int, default=0, metavar="N")
    add("--package-version", default=_PACKAGE, metavar="V", help="the Unity package to imitate")
    add_scene_flags(parser)
    own = parser.parse_args(argv)
    release = Release.claim(own.package_version)
    try:
        _record(own.scene, own.file, own.episodes, own.behavior, own.seed, release, own)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
