"""`environment_parameters`, as messages for the simulators."""

from __future__ import annotations

from simherd.settings import RunSettings
from simherd.settings.parameters import (
    ConstantParameters,
    GaussianParameters,
    Sampler,
    UniformParameters,
)
from simherd.side_channels import EnvironmentParametersChannel


def parameters_channel(settings: RunSettings, run_seed: int) -> EnvironmentParametersChannel:
    channel = EnvironmentParametersChannel()
    for index, (name, parameter) in enumerate((settings.environment_parameters or {}).items()):
        _send(channel, name, parameter.curriculum[0].value, run_seed + index)
    return channel


def _send(
    channel: EnvironmentParametersChannel, name: str, sampler: Sampler, default_seed: int
) -> None:
    given = sampler.sampler_parameters
    seed = default_seed if given.seed == -1 else given.seed
    if isinstance(given, ConstantParameters):
        channel.set_float_parameter(name, given.value)
    elif isinstance(given, UniformParameters):
        channel.set_uniform_sampler_parameters(name, given.min_value, given.max_value, seed)
    elif isinstance(given, GaussianParameters):
        channel.set_gaussian_sampler_parameters(name, given.mean, given.st_dev, seed)
    else:
        channel.set_multirangeuniform_sampler_parameters(name, given.intervals, seed)
