"""`environment_parameters`, as messages for the simulators."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from simherd.settings import RunSettings
from simherd.settings.parameters import (
    ConstantParameters,
    GaussianParameters,
    Sampler,
    UniformParameters,
)
from simherd.side_channels import EnvironmentParametersChannel


def stamp_of(samplers: Mapping[str, Sampler]) -> int:
    """A number for these parameters, on which the trainer and all collectors agree."""
    described = sorted(f"{name!r}{each.model_dump_json()}" for name, each in samplers.items())
    return zlib.crc32("".join(described).encode())


class Parameters:
    """Sends the environment parameters to the simulators, starting with each one's first lesson."""

    def __init__(self, settings: RunSettings, run_seed: int) -> None:
        self.channel = EnvironmentParametersChannel()
        given = settings.environment_parameters or {}
        self._seeds = {name: run_seed + index for index, name in enumerate(given)}
        self._sent: dict[str, Sampler] = {}
        self.send({name: parameter.curriculum[0].value for name, parameter in given.items()})

    def send(self, samplers: Mapping[str, Sampler]) -> None:
        """Only what has changed: a sampler that is sent again would repeat its values."""
        for name, sampler in samplers.items():
            if self._sent.get(name) != sampler:
                self._sent[name] = sampler
                self._send(name, sampler)
        self.stamp = stamp_of(self._sent)

    def _send(self, name: str, sampler: Sampler) -> None:
        given, channel = sampler.sampler_parameters, self.channel
        seed = self._seeds[name] if given.seed == -1 else given.seed
        if isinstance(given, ConstantParameters):
            channel.set_float_parameter(name, given.value)
        elif isinstance(given, UniformParameters):
            channel.set_uniform_sampler_parameters(name, given.min_value, given.max_value, seed)
        elif isinstance(given, GaussianParameters):
            channel.set_gaussian_sampler_parameters(name, given.mean, given.st_dev, seed)
        else:
            channel.set_multirangeuniform_sampler_parameters(name, given.intervals, seed)
