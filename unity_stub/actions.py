"""A behavior's actions on the wire: how they are declared, and how they are read."""

import struct

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub.agent import Action, Behavior
from unity_stub.player_log import UnityException
from unity_stub.versions import Release


def brain_parameters(
    key: str, behavior: Behavior, release: Release, trainer: pb.Capabilities
) -> pb.BrainParameters:
    """The declaration. The deprecated fields are filled if either side predates hybrid actions."""
    parameters = pb.BrainParameters(brain_name=key, is_training=True)
    if release.has_action_spec:
        parameters.action_spec.num_continuous_actions = behavior.continuous
        parameters.action_spec.num_discrete_actions = len(behavior.branches)
        parameters.action_spec.discrete_branch_sizes.extend(behavior.branches)
        if trainer.hybrid_actions:
            return parameters
    if behavior.is_hybrid:
        raise UnityException(
            "UnityAgentsException",
            "The trainer cannot mix continuous and discrete actions.",
            "GrpcExtensions.ToBrainParametersProto",
        )
    parameters.vector_action_size_deprecated.extend(behavior.branches or [behavior.continuous])
    space = pb.CONTINUOUS if behavior.continuous else pb.DISCRETE
    parameters.vector_action_space_type_deprecated = space
    return parameters


class ActionReader:
    """Reads one behavior's actions. An empty field means zeros, and values are not checked."""

    def __init__(self, behavior: Behavior, release: Release) -> None:
        self._zero = behavior.zero_action
        self._branches = len(behavior.branches)
        self.read = self._read_current if release.has_action_spec else self._read_deprecated
        deprecated_count = 0 if release.has_action_spec else self._branches
        self._floats = struct.Struct(f"<{behavior.continuous or deprecated_count}f")

    def _read_current(self, message: pb.AgentAction) -> Action:
        packed = message.continuous_actions
        continuous = self._unpack(packed) if packed else self._zero.continuous
        discrete = message.discrete_actions
        if not discrete:
            return Action(continuous, self._zero.discrete)
        if len(discrete) != self._branches:
            raise _wrong_count(len(discrete), self._branches)
        return Action(continuous, tuple(discrete))

    def _read_deprecated(self, message: pb.AgentAction) -> Action:
        if not message.vector_actions_deprecated:
            return self._zero
        values = self._unpack(message.vector_actions_deprecated)
        return Action((), tuple(map(int, values))) if self._branches else Action(values)

    def _unpack(self, packed: bytes) -> tuple[float, ...]:
        if len(packed) != self._floats.size:
            raise _wrong_count(len(packed) // 4, self._floats.size // 4)
        return self._floats.unpack(packed)


def _wrong_count(received: int, declared: int) -> UnityException:
    return UnityException(
        "ArgumentException",
        f"An action has {received} values where {declared} were declared.",
        "Actuators.ActuatorManager.UpdateActions",
    )
