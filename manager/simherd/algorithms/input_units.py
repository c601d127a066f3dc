"""Scales the first layers of the networks to vector observations that are large from the start."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from simherd.algorithms.fast.adam import FlatAdam
from simherd.networks.actor_critic import Actor
from simherd.networks.body import ObservationEncoder
from simherd.registries import signal_key
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.settings.behavior import LearnedRewardSettings
from simherd.specs import Array, describe_sensor

LARGE = 1e4
_FIRST_ROWS = 1024
"""Only these rows set units. Later, exploding physics could blind an input that was learned."""
_FEWEST_VALUES = 16
_SHRUNK_BELOW, _FEWEST_WEIGHTS = 1e-3, 8
"""An input with that many weights, all that small, has been given a unit before it was saved."""
_log = logging.getLogger(__name__)


@dataclass
class _InputWeights:
    """The columns of a layer's weights that read one sensor, and Adam's unit for each."""

    sensor: int
    weight: Tensor
    columns: slice
    units: Tensor


class InputUnits:
    """Shrinks the weights that read large inputs, or else warns of those inputs by name."""

    def __init__(
        self,
        actor: Actor,
        networks: nn.ModuleDict,
        optimizers: Mapping[str, FlatAdam],
        settings: BehaviorSettings,
    ) -> None:
        self._sensors, self._optimizers = actor.spec.observation_specs, optimizers
        vectors = {index for index, each in enumerate(self._sensors) if len(each.shape) == 1}
        self._input_weights = [
            weights
            for encoder in _unnormalized_encoders(networks, settings)
            for weights in _input_weights(encoder)
            if weights.sensor in vectors
        ]
        self._read_vectors = {weights.sensor for weights in self._input_weights}
        self._raw = [
            index
            for index in range(len(self._sensors))
            if index in self._read_vectors
            or index not in vectors
            or not settings.network_settings.normalize
        ]
        self._first: list[list[Array]] = []
        self._first_rows_left = 0
        self._rows_too_large = dict.fromkeys(self._raw, 0)
        self._warnings: set[str] = set()

    def unnormalized(self, rollout: Rollout) -> list[Array]:
        """The observations that some network gets as they are."""
        return [rollout.observations[index] for index in self._raw]

    def begin(self) -> bool:
        """Call it once weights are loaded. Returns whether any have a unit already."""
        if self._input_weights and not self._optimizers["main"].steps:
            self._first_rows_left = _FIRST_ROWS
        has_units = False
        for weights in self._input_weights:
            largest = weights.weight[:, weights.columns].abs().amax(0)
            is_shrunk = (largest > 0) & (largest < _SHRUNK_BELOW)
            if len(weights.weight) >= _FEWEST_WEIGHTS and is_shrunk.any():
                self._set_units(weights, torch.where(is_shrunk, largest.log2().round().exp2(), 1.0))
                has_units = True
        return has_units

    def note(self, rollout: Rollout, may_be_large: bool) -> None:
        if self._first_rows_left > 0:
            self._first_rows_left -= len(rollout)
            self._first.append([rollout.observations[index] for index in self._read_vectors])
            if may_be_large:
                for index, parts in zip(
                    self._read_vectors, zip(*self._first, strict=True), strict=True
                ):
                    self._shrink(index, _typical_sizes(np.concatenate(parts)))
        else:
            self._first.clear()
        if may_be_large:
            for index in self._raw:
                self._warn_if_still_large(index, rollout.observations[index])

    def _shrink(self, sensor: int, sizes: Array) -> None:
        if not (sizes > LARGE).any():
            return
        wanted = torch.tensor([1 / power_of_two(size) if size > LARGE else 1.0 for size in sizes])
        for weights in self._input_weights:
            if weights.sensor == sensor:
                factors = torch.where(weights.units == 1, wanted.to(weights.units.device), 1.0)
                weights.weight[:, weights.columns] *= factors
                self._set_units(weights, weights.units * factors)
        self._warn_once(
            f"Values of {self._describe(sensor)} are large and not normalized, so the weights that "
            "read them are scaled down to suit. That removes no offset: `normalize: true` in each "
            "network_settings, which does, learns better."
        )

    def _warn_if_still_large(self, sensor: int, values: Array) -> None:
        if values.dtype.kind != "f" or not values.size:
            return
        sizes = np.abs(values).reshape(len(values), -1)
        if weights := next((each for each in self._input_weights if each.sensor == sensor), None):
            sizes = sizes * weights.units.cpu().numpy()
        is_usual = np.median(sizes.max(1)) > LARGE
        self._rows_too_large[sensor] = is_usual * (self._rows_too_large[sensor] + len(values))
        if self._rows_too_large[sensor] >= _FIRST_ROWS:
            fix = "Scale them to about -1 to 1 in the scene"
            if values.ndim == 2:
                fix += ", or start anew with `normalize: true` in each network_settings"
            self._warn_once(
                f"Values of {self._describe(sensor)} are above {LARGE:,.0f} in most steps, and a "
                f"network cannot learn from such inputs. {fix}."
            )

    def _set_units(self, weights: _InputWeights, units: Tensor) -> None:
        weights.units = units
        for optimizer in self._optimizers.values():
            optimizer.set_unit(weights.weight, units, weights.columns)

    def _describe(self, sensor: int) -> str:
        return describe_sensor(sensor, self._sensors[sensor].name)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("%s", text)


def power_of_two(size: float) -> float:
    """Returns the nearest one, because scaling by a power of two causes no rounding."""
    return 2.0 ** round(math.log2(size))


def _typical_sizes(values: Array) -> Array:
    """For each column, the median size of its values other than 0; 0 if there are too few."""
    columns = (np.abs(column[column != 0], dtype=np.float64) for column in values.T)
    return np.array([np.median(each) if len(each) >= _FEWEST_VALUES else 0.0 for each in columns])


def _unnormalized_encoders(
    networks: nn.ModuleDict, settings: BehaviorSettings
) -> Iterator[ObservationEncoder]:
    owners = []
    if not settings.network_settings.normalize:
        owners += [network for name, network in networks.items() if name != "signals"]
    for name, signal in settings.reward_signals.items():
        if isinstance(signal, LearnedRewardSettings) and not signal.network_settings.normalize:
            owners.append(networks.get_submodule(f"signals.{signal_key(name)}"))
    return (
        each for owner in owners for each in owner.modules() if isinstance(each, ObservationEncoder)
    )


def _input_weights(encoder: ObservationEncoder) -> Iterator[_InputWeights]:
    for layer, sensors in () if encoder.custom else encoder.input_layers():
        start = 0
        for sensor in sensors:
            size = encoder.fixed_sizes[sensor]
            yield _InputWeights(
                sensor, layer.weight, slice(start, start + size), layer.weight.new_ones(size)
            )
            start += size
