"""Finds observations that never change, or that are far out of scale."""

from __future__ import annotations

import math
import zlib
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
from mlagents_envs.base_env import BehaviorSpec, ObservationType

from simherd.reporting.findings import Finding
from simherd.specs import Array, describe_sensor

_FEWEST_VALUES_IN_A_DEAD_SENSOR = 3
_FEWEST_DECISIONS, _FEWEST_EPISODES, _FEWEST_EPISODES_FOR_A_DEAD_SENSOR = 30, 5, 50
_MOST_AGENTS = 4096
_SAMPLED_BATCHES, _ROWS_OF_A_BATCH = 64, 32
_LARGE, _TINY = 100.0, 1e-4
_USUAL_QUANTILE = 0.75
_MOST_NAMED = 4


class ObservationWatch:
    """Follows one behavior's sensors."""

    def __init__(
        self, behavior: str, spec: BehaviorSpec, normalizes: bool, has_lessons: bool
    ) -> None:
        self._has_lessons = has_lessons
        self._behavior = behavior
        self._sensors = sensors = spec.observation_specs
        self._rows = 0
        self._constant: dict[int, Array | None] = {
            index: None for index, sensor in enumerate(sensors) if math.prod(sensor.shape)
        }
        """The one value of each sensor that has had no other."""
        self._sensors_with_values = len(self._constant)
        self._first_of_agent: dict[int, int] | None = {}
        """A checksum of each agent's observations, until any agent's have changed."""
        self._rows_at_last_new_agent = 0
        self._samples: dict[int, deque[Array]] = {
            index: deque(maxlen=_SAMPLED_BATCHES)
            for index in self._constant
            if len(sensors[index].shape) == 2 or (len(sensors[index].shape) == 1 and not normalizes)
        }

    @property
    def follows_agents(self) -> bool:
        """True until any agent's observations have changed. Until then, `note` needs the agents."""
        return self._first_of_agent is not None

    def note(self, observations: Sequence[Array], agents: Sequence[int]) -> None:
        if not (rows := len(observations[0])):
            return
        self._rows += rows
        for index, first in list(self._constant.items()):
            first = observations[index][0].copy() if first is None else first
            if (observations[index] == first).all():
                self._constant[index] = first
            else:
                del self._constant[index]
        for index, samples in self._samples.items():
            samples.append(observations[index][:: 1 + rows // _ROWS_OF_A_BATCH].copy())
        if (known := self._first_of_agent) is not None:
            for row, agent in enumerate(agents):
                checksum = zlib.crc32(b"".join(values[row].tobytes() for values in observations))
                if agent not in known:
                    self._rows_at_last_new_agent = self._rows
                if known.setdefault(agent, checksum) != checksum or len(known) > _MOST_AGENTS:
                    self._first_of_agent = None
                    break

    def findings(self, episodes: int) -> Iterator[Finding]:
        agents = self._first_of_agent
        is_early = (
            agents and self._rows < _FEWEST_DECISIONS * len(agents) and episodes < _FEWEST_EPISODES
        )
        if self._rows < _FEWEST_DECISIONS or is_early:
            return
        # An agent that returns under a new id may see one thing in each episode, and that is fine.
        # So is a goal that differs between agents, and has had no new episode in which to change.
        is_frozen = (
            agents and 2 * self._rows_at_last_new_agent < self._rows and episodes >= 2 * len(agents)
        )
        if len(self._constant) == self._sensors_with_values or is_frozen:
            yield self._all_constant()
            return
        # A first lesson may leave out what a sensor is for.
        for index, value in () if self._has_lessons else self._constant.items():
            sensor = self._sensors[index]
            is_goal = sensor.observation_type is ObservationType.GOAL_SIGNAL
            is_large = math.prod(sensor.shape) >= _FEWEST_VALUES_IN_A_DEAD_SENSOR
            if is_large and not is_goal and episodes >= _FEWEST_EPISODES_FOR_A_DEAD_SENSOR:
                yield Finding(
                    "constant-sensor",
                    self._behavior,
                    f"{self._label(index)} has {_always(value)} in {self._rows:,} steps and "
                    f"{episodes:,} episodes, at every index.",
                    _fix_for_constant(sensor.shape),
                    subject=self._label(index),
                )
        yield from self._out_of_scale()

    def _all_constant(self) -> Finding:
        sensors = [
            f"{self._label(index)} has "
            + (
                _always(self._constant[index])
                if index in self._constant
                else "kept each agent's first values"
            )
            for index, sensor in enumerate(self._sensors)
            if math.prod(sensor.shape)
        ]
        fixes = dict.fromkeys(_fix_for_constant(sensor.shape) for sensor in self._sensors)
        return Finding(
            "constant-observations",
            self._behavior,
            f"its observations never change. In {self._rows:,} steps, {', and '.join(sensors)}, at "
            "every index. So the agent cannot tell one situation from another.",
            " ".join(fixes),
            is_problem=True,
        )

    def _out_of_scale(self) -> Iterator[Finding]:
        spreads = []
        for index, samples in self._samples.items():
            values = np.concatenate(samples).astype(np.float64)
            if values.ndim == 3:  # A Buffer Sensor is padded with zeros.
                values = values[values.any(2)] if values.any() else values[0]
            sizes = np.quantile(np.abs(values), _USUAL_QUANTILE, axis=0, method="lower")
            spreads.append((float(np.ptp(values, axis=0).max()), index))
            if (large := np.flatnonzero(sizes >= _LARGE)).size:
                named = large[np.argsort(-sizes[large])[:_MOST_NAMED]]
                places = ", ".join(f"{sizes[each]:.3g} at index {each}" for each in named)
                more = f", and likewise at {len(large) - len(named)} more" * (
                    len(large) > len(named)
                )
                yield self._scale_finding(
                    index, f"has values far out of scale, often {places}{more}"
                )
        # One small input among larger ones is normal.
        if len(spreads) == self._sensors_with_values and 0 < max(spreads)[0] < _TINY:
            spread, index = max(spreads)
            yield self._scale_finding(
                index, f"is far out of scale: no index varies by over {spread:.3g}"
            )

    def _scale_finding(self, index: int, evidence: str) -> Finding:
        is_vector = len(self._sensors[index].shape) == 1
        return Finding(
            "observation-scale",
            self._behavior,
            f"{self._label(index)} {evidence}. A network learns best from values between -1 and 1.",
            "Scale the values in CollectObservations"
            + (", or set `normalize: true` under network_settings." if is_vector else "."),
            subject=self._label(index),
        )

    def _label(self, index: int) -> str:
        return describe_sensor(index, self._sensors[index].name)


def _always(value: Array | None) -> str:
    return "been 0" if value is not None and not value.any() else "had the same values"


def _fix_for_constant(shape: Sequence[int]) -> str:
    if len(shape) == 3:
        return "Check that the camera or grid sees the scene, and that the player renders."
    if len(shape) == 2:
        return "Call the Buffer Sensor's AppendObservation in CollectObservations."
    return (
        "Check that CollectObservations is an override, and passes current values to "
        "AddObservation. For rays, check Detectable Tags and the layer mask."
    )
