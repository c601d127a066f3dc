"""How many bytes a learner's buffer and minibatches will take, worked out before it exists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationType

from simherd.learning.actions import flat_action_size
from simherd.learning.cameras import FLOATS_PER_PIXEL
from simherd.learning.frames import is_stored
from simherd.learning.pieces import rows_in_a_piece
from simherd.learning.replay import replay_bytes
from simherd.settings import BehaviorSettings
from simherd.specs import Array

_FLOAT = 4
_FRAME_BOOKKEEPING, _STEP_BOOKKEEPING = 160, 16
_NETWORKS = {"ppo": 2, "poca": 2, "sac": 4}
"""Whose activations a gradient step holds at once."""
_MEMORIES = {"ppo": 2, "poca": 3, "sac": 2}


class Footprint(NamedTuple):
    """Bytes in main memory, and on the device if that is not the CPU."""

    host: int
    device: int


def footprint(
    spec: BehaviorSpec,
    sample: Sequence[Array],
    settings: BehaviorSettings,
    device: torch.device,
    buffer_size: int,
    batch_size: int,
) -> Footprint:
    """With these two sizes in place of the settings'. `sample` shows each sensor's type.

    Open trajectories are left out, as only the scene knows how long its episodes are.
    """
    size, steps = max(buffer_size, batch_size), settings.max_steps + 1
    if settings.trainer_type == "sac":  # Its ring is allocated ahead, whatever max_steps is.
        host = replay_bytes(size, sample, spec.action_spec) + _memory_bytes(size, settings)
        sampled = 2 * sum(map(_row_bytes, sample))  # Each observation, and the next.
        learning = batch_size * (sampled + _activation_bytes(spec, settings))
    else:
        rows = min(size, steps)
        host, learning = _on_policy_bytes(spec, sample, settings, rows, updates=steps > size)
        if steps > size:
            piece = min(batch_size, rows_in_a_piece(spec, device, buffer_size) or batch_size)
            learning += piece * _activation_bytes(spec, settings)
        if settings.threaded:  # The next buffer's rollouts wait while an update runs.
            waiting = sum(map(_row_bytes, sample)) * (2 if settings.trainer_type == "poca" else 1)
            host += min(size, steps - rows) * (waiting + _step_bytes(spec))
    return Footprint(host + learning, 0) if device.type == "cpu" else Footprint(host, learning)


def _on_policy_bytes(
    spec: BehaviorSpec,
    sample: Sequence[Array],
    settings: BehaviorSettings,
    rows: int,
    updates: bool,
) -> tuple[int, int]:
    """Of the frames, which are held once in main memory, and of all that is on the device."""
    frames = sum(_row_bytes(values) + _FRAME_BOOKKEEPING for values in sample if is_stored(values))
    others = sum(_row_bytes(values) for values in sample if not is_stored(values))
    # POCA has each decision again as a teammate's, and curiosity each observation as the next.
    held = 1 + (settings.trainer_type == "poca") + ("curiosity" in settings.reward_signals)
    copies = 1
    if updates:  # An update joins the buffer's parts, and then normalizes the whole.
        copies = 3 if settings.network_settings.normalize else 2
    on_device = rows * (others * (held + copies - 1) + _step_bytes(spec) * min(copies, 2))
    return rows * frames, on_device + _memory_bytes(rows, settings) * min(copies, 2)


def _row_bytes(values: Array) -> int:
    return values.itemsize * math.prod(values.shape[1:])


def _step_bytes(spec: BehaviorSpec) -> int:
    """Its action, the action's log-probabilities and masks, its return and its advantage."""
    actions = spec.action_spec
    taken = 8 * actions.continuous_size + 12 * actions.discrete_size
    return taken + sum(actions.discrete_branches) + _STEP_BOOKKEEPING


def _memory_bytes(rows: int, settings: BehaviorSettings) -> int:
    """The LSTMs' states at the start of each sequence."""
    if not (memory := settings.network_settings.memory):
        return 0
    each = _MEMORIES[settings.trainer_type] * memory.memory_size * _FLOAT
    return rows // memory.sequence_length * each


def _activation_bytes(spec: BehaviorSpec, settings: BehaviorSettings) -> int:
    """What one row of a minibatch takes in a gradient step, roughly."""
    network, sensors = settings.network_settings, spec.observation_specs
    width = network.hidden_units
    each = 2 * width * max(network.num_layers, 1) + flat_action_size(spec.action_spec)
    pixels = sum(math.prod(sensor.shape[1:]) for sensor in sensors if len(sensor.shape) == 3)
    each += pixels * FLOATS_PER_PIXEL[network.vis_encode_type]
    has_goal = any(sensor.observation_type is ObservationType.GOAL_SIGNAL for sensor in sensors)
    if has_goal and network.goal_conditioning_type == "hyper":
        each += width * width  # Each row has a layer's weights of its own.
    inputs = sum(math.prod(sensor.shape) for sensor in sensors)
    return _FLOAT * (inputs + _NETWORKS[settings.trainer_type] * each)
