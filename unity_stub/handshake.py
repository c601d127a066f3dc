"""The two calls that open a connection."""

import re
from collections.abc import Callable
from typing import NamedTuple

from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import wire
from unity_stub.faults import Faults
from unity_stub.link import LinkError
from unity_stub.player_log import PlayerLog
from unity_stub.report import Report
from unity_stub.versions import Release

_UNEXPECTED = "Unexpected exception when trying to initialize communication: System."


class Welcome(NamedTuple):
    """What a trainer answered to the two calls."""

    settings: pb.InitializationInput
    side_channel: bytes


def shake_hands(
    call: Callable[[bytes], pb.UnityMessage],
    release: Release,
    log: PlayerLog,
    report: Report,
    faults: Faults,
) -> Welcome | None:
    """Return None where Unity gives up on training. Both calls are made before either is judged."""
    try:
        first = call(_greeting(release))
        settings = first.unity_input.rl_initialization_input
        if first.unity_input.HasField("rl_initialization_input"):
            _report_settings(report, settings)
        faults.trigger("handshake")
        second = call(wire.OK)
    except LinkError as error:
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
    return Welcome(settings, second.unity_input.rl_input.side_channel)


def _greeting(release: Release) -> bytes:
    greeting = pb.InitializationOutput(
        name="AcademySingleton",
        communication_version=release.communication,
        package_version=release.package,
        capabilities=pb.Capabilities(
            base_rl_capabilities=True,
            concatenated_png_observations=release.speaks(1),
            compressed_channel_mapping=release.speaks(2),
            hybrid_actions=release.speaks(3),
            training_analytics=release.speaks(4),
            variable_length_observation=release.speaks(5),
            multi_agent_groups=release.speaks(5),
        ),
    )
    output = pb.UnityOutput(rl_initialization_output=greeting)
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
