"""Causes in the data that a simulator or the policy produces."""

from __future__ import annotations

from simherd.diagnosis.signatures import (
    ABRUPT,
    SIMULATOR,
    KnownCause,
    Restart,
    Signature,
)

CAUSES = (
    KnownCause(
        "nan-data",
        "An observation or a reward is NaN or infinite, or has exploded to a huge finite value.",
        "Look for a division by zero, a normalised zero vector or exploding physics behind that "
        "value.",
        Restart.HELPS,
    ),
    KnownCause(
        "nan-action",
        "The policy itself diverged.",
        "Lower learning_rate, set `normalize: true` or scale very large rewards and "
        "observations down, then resume from the last checkpoint.",
        Restart.USELESS,
    ),
    KnownCause(
        "obs-size",
        "An observation's size differs between steps, agents or players, or does not fit its "
        "declared space.",
        "Give all agents of a behavior the same sensors, and keep Space Size equal to the number "
        "of values that CollectObservations adds.",
        Restart.AFTER_GOOD_STEPS,
        (
            Signature(
                "An agent adds {made} observations where Space Size is {declared}; Unity pads "
                "the rest with zeros.",
                marker=r"Fewer observations \((?P<made>\d+)\) made than vector observation size "
                r"\((?P<declared>\d+)\)",
                symptoms=("marker",),
                live="warn",
            ),
            Signature(
                "An agent adds {made} observations where Space Size is {declared}; Unity drops "
                "the rest.",
                marker=r"More observations \((?P<made>\d+)\) made than vector observation size "
                r"\((?P<declared>\d+)\)",
                symptoms=("marker",),
                live="warn",
            ),
        ),
    ),
    KnownCause(
        "blank-camera",
        "Cameras render nothing, because the player runs without graphics.",
        "Cameras need a run without --no-graphics, and a build that is no Dedicated Server. "
        "Without a display, run under Xvfb: xvfb-run simherd learn ...",
        Restart.USELESS,
    ),
    KnownCause(
        "bad-behavior",
        "A behavior is not in the config, its actions are unusable, or a Python environment does "
        "not keep to its API.",
        "Correct the agent's Behavior Parameters in Unity.",
        Restart.USELESS,
    ),
    KnownCause(
        "bad-message",
        "The simulator sent bytes that are not valid protobuf, PNG or side-channel data.",
        "Check custom sensors and side channels, and that only ML-Agents players use this port.",
        Restart.HELPS,
    ),
    KnownCause(
        "grpc-4mb",
        "One message is larger than gRPC allows: 1 GiB to simherd, 4 MiB to Unity.",
        "Put fewer agents in a scene and use more environments, or send less on side channels.",
        Restart.IF_IT_RAN_BEFORE,
        (
            Signature(
                "The player hung up because a message was larger than gRPC allows.",
                marker=r"[Rr]eceived message larger than max",
                processes=SIMULATOR,
                unless=ABRUPT,
            ),
        ),
    ),
)
