"""The gRPC client that talks to the trainer, and the handshake that opens a connection."""

import re
from collections.abc import Callable
from typing import NamedTuple

import grpc

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import wire
from unity_stub.faults import Faults
from unity_stub.player_log import PlayerLog
from unity_stub.report import Report
from unity_stub.versions import Release

_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_UNEXPECTED = "Unexpected exception when trying to initialize communication: System."
_OPTIONS = [
    # The shared pool would hand a new Play the last one's connection, or its back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
]


class RpcException(Exception):
    """A call to the trainer failed. The message has the form that C# gives it."""

    def __init__(self, code: grpc.StatusCode, detail: str | None) -> None:
        name = code.name.title().replace("_", "")
        super().__init__(f'Status(StatusCode={name}, Detail="{detail}")')
        self.unavailable = code is grpc.StatusCode.UNAVAILABLE


class RpcCommunicator:
    """A connection to localhost. It has gRPC's default limits and proxy rules, and no deadline."""

    def __init__(self, port: int) -> None:
        self._channel = grpc.insecure_channel(f"localhost:{port}", _OPTIONS)
        self._call: grpc.UnaryUnaryMultiCallable[bytes, pb.UnityMessage] = (
            self._channel.unary_unary(_METHOD, response_deserializer=pb.UnityMessage.FromString)
        )

    def exchange(self, request: bytes) -> pb.UnityMessage:
        """Send a serialized message and block until Python answers."""
        try:
            return self._call(request)
        except grpc.RpcError as error:
            raise RpcException(error.code(), error.details()) from None

    def close(self) -> None:
        self._channel.close()


class InitParameters(NamedTuple):
    """What the trainer sent during the handshake."""

    settings: pb.InitializationInput
    side_channel: bytes


def initialize(
    call: Callable[[bytes], pb.UnityMessage],
    release: Release,
    log: PlayerLog,
    report: Report,
    faults: Faults,
) -> InitParameters | None:
    """Make the two calls that open a connection. Return None where Unity gives up on training.

    As in Unity, both calls are made before either answer is checked.
    """
    try:
        first = call(_initialization_message(release))
        settings = first.unity_input.rl_initialization_input
        if first.unity_input.HasField("rl_initialization_input"):
            _report_settings(report, settings)
        faults.trigger("handshake")
        second = call(wire.OK)
    except RpcException as error:
        if not error.unavailable:
            log.write(f"GRPC Exception: {error}")
        return None

    if first.header.status != 200:
        return None
    if not settings.HasField("capabilities"):
        log.write(f"{_UNEXPECTED}NullReferenceException: the trainer sent no capabilities")
        return None
    if not re.fullmatch(r"\d+(\.\d+){1,3}", settings.communication_version):
        log.write(f"{_UNEXPECTED}FormatException: version '{settings.communication_version}'")
        return None
    if second.header.status != 200 or not second.unity_input.HasField("rl_input"):
        # Versions never make Unity refuse; they only explain why Python hung up.
        if not _compatible(release.communication, settings.communication_version):
            log.write(
                f"The communication protocols of Python ({settings.communication_version}) "
                f"and Unity ({release.communication}) are incompatible."
            )
        return None
    if not settings.capabilities.base_rl_capabilities:
        log.write("The trainer lacks the base capabilities; training may not work.")
    return InitParameters(settings, second.unity_input.rl_input.side_channel)


def _initialization_message(release: Release) -> bytes:
    initialization = pb.InitializationOutput(
        name="AcademySingleton",
        communication_version=release.communication,
        package_version=release.package,
        capabilities=pb.Capabilities(
            base_rl_capabilities=True,
            concatenated_png_observations=release.has_communicator(1),
            compressed_channel_mapping=release.has_communicator(2),
            hybrid_actions=release.has_communicator(3),
            training_analytics=release.has_communicator(4),
            variable_length_observation=release.has_communicator(5),
            multi_agent_groups=release.has_communicator(5),
        ),
    )
    output = pb.UnityOutput(rl_initialization_output=initialization)
    return wire.OK + pb.UnityMessage(unity_output=output).SerializeToString()


def _report_settings(report: Report, settings: pb.InitializationInput) -> None:
    flags = [flag.name for flag in pb.Capabilities.DESCRIPTOR.fields]
    report.write(
        "handshake",
        seed=settings.seed,
        num_areas=settings.num_areas,
        communication_version=settings.communication_version,
        package_version=settings.package_version,
        capabilities={flag: getattr(settings.capabilities, flag) for flag in flags},
    )


def _compatible(ours: str, theirs: str) -> bool:
    significant = 2 if ours.startswith("0.") else 1
    return ours.split(".")[:significant] == theirs.split(".")[:significant]
