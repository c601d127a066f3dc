"""Scales the first layers of the networks to vector observations that are large from the start."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from simherd.learning.adam import FlatAdam
from simherd.learning.group_critic import GroupBody
from simherd.learning.layers import Dense
from simherd.learning.networks import Actor, Body, Senses
from simherd.learning.rollout import Rollout
from simherd.settings import BehaviorSettings
from simherd.settings.behavior import LearnedRewardSettings
from simherd.specs import Array, describe_sensor

LARGE = 1e4
_FIRST_ROWS = 1024
"""Only these set units. Later, exploding physics could blind an input that has been learned."""
_FEWEST_VALUES = 16
_SHRUNK_BELOW, _FEWEST_WEIGHTS = 1e-3, 8
"""An input with that many weights, all that small, has been given a unit in an earlier session."""
_log = logging.getLogger(__name__)


@dataclass
class _Reader:
    """The columns of a layer's weights that read one sensor, and the unit of each."""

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
        self._readers = [
            reader
            for senses in _unnormalized_senses(networks, settings)
            for reader in _readers(senses)
            if reader.sensor in vectors
        ]
        self._read_vectors = {reader.sensor for reader in self._readers}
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
        if self._readers and not self._optimizers["main"].steps:
            self._first_rows_left = _FIRST_ROWS
        has_units = False
        for reader in self._readers:
            largest = reader.weight[:, reader.columns].abs().amax(0)
            is_shrunk = (largest > 0) & (largest < _SHRUNK_BELOW)
            if len(reader.weight) >= _FEWEST_WEIGHTS and is_shrunk.any():
                self._set_units(reader, torch.where(is_shrunk, largest.log2().round().exp2(), 1.0))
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
        for reader in self._readers:
            if reader.sensor == sensor:
                factors = torch.where(reader.units == 1, wanted.to(reader.units.device), 1.0)
                reader.weight[:, reader.columns] *= factors
                self._set_units(reader, reader.units * factors)
        self._warn_once(
            f"Values of {self._describe(sensor)} are large and not normalized, so the weights that "
            "read them are scaled down to suit. That removes no offset: `normalize: true` in each "
            "network_settings, which does, learns better."
        )

    def _warn_if_still_large(self, sensor: int, values: Array) -> None:
        if values.dtype.kind != "f" or not values.size:
            return
        sizes = np.abs(values).reshape(len(values), -1)
        if reader := next((each for each in self._readers if each.sensor == sensor), None):
            sizes = sizes * reader.units.cpu().numpy()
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

    def _set_units(self, reader: _Reader, units: Tensor) -> None:
        reader.units = units
        for optimizer in self._optimizers.values():
            optimizer.set_unit(reader.weight, units, reader.columns)

    def _describe(self, sensor: int) -> str:
        return describe_sensor(sensor, self._sensors[sensor].name)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("%s", text)


def power_of_two(size: float) -> float:
    """The nearest. Scaling by it rounds nothing."""
    return 2.0 ** round(math.log2(size))


def _typical_sizes(values: Array) -> Array:
    """For each column, the median size of its values other than 0; 0 if there are too few."""
    columns = (np.abs(column[column != 0], dtype=np.float64) for column in values.T)
    return np.array([np.median(each) if len(each) >= _FEWEST_VALUES else 0.0 for each in columns])


def _unnormalized_senses(networks: nn.ModuleDict, settings: BehaviorSettings) -> Iterator[Senses]:
    owners = []
    if not settings.network_settings.normalize:
        owners += [network for name, network in networks.items() if name != "signals"]
    for name, signal in settings.reward_signals.items():
        if isinstance(signal, LearnedRewardSettings) and not signal.network_settings.normalize:
            owners.append(networks.get_submodule(f"signals.{name}"))
    return (each for owner in owners for each in owner.modules() if isinstance(each, Senses))


def _readers(senses: Senses) -> Iterator[_Reader]:
    """None where the first layer's weights are themselves made from a goal."""
    layers: list[tuple[Dense, Iterable[int]]] = []
    if isinstance(senses, GroupBody):
        layers = [(senses.seeing, senses.fixed_sizes), (senses.acting, senses.fixed_sizes)]
    elif isinstance(senses, Body) and senses.stack.dense:
        layers = [(senses.stack.dense[0], senses.fixed_sizes)]
        if senses.goal_layer:
            layers.append((senses.goal_layer.stack.dense[0], senses.goal_sensors))
    if layers and senses.attention and senses.attention.own:
        layers.append((senses.attention.own, senses.fixed_sizes))
    for layer, sensors in layers:
        start = 0
        for sensor in sensors:
            size = senses.fixed_sizes[sensor]
            yield _Reader(
                sensor, layer.weight, slice(start, start + size), layer.weight.new_ones(size)
            )
            start += size
