"""Side channels, under ML-Agents' class and method names. They live in the caller's process."""

from simherd.unity.side_channels.base import SideChannel
from simherd.unity.side_channels.builtin import (
    EngineConfig,
    EngineConfigurationChannel,
    EnvironmentParametersChannel,
    FloatPropertiesChannel,
    RawBytesChannel,
    StatsAggregationMethod,
    StatsSideChannel,
)
from simherd.unity.side_channels.payloads import IncomingMessage, OutgoingMessage

__all__ = [
    "EngineConfig",
    "EngineConfigurationChannel",
    "EnvironmentParametersChannel",
    "FloatPropertiesChannel",
    "IncomingMessage",
    "OutgoingMessage",
    "RawBytesChannel",
    "SideChannel",
    "StatsAggregationMethod",
    "StatsSideChannel",
]
