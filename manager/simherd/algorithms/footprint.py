"""How many bytes an algorithm's buffer and minibatches will take, worked out before it exists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationType

from simherd.algorithms.accumulation import micro_batch_rows
from simherd.networks.action_heads import flat_action_size
from simherd.registries import ALGORITHMS, REWARD_SIGNALS, VISUAL_ENCODERS
from simherd.rollouts.frames import is_stored
from simherd.rollouts.replay import replay_bytes
from simherd.settings import BehaviorSettings
from simherd.specs import Array

_FLOAT = 4
_MOST_BUFFER_ON_DEVICE = 128 << 20
_FRAME_BOOKKEEPING, _STEP_BOOKKEEPING = 160, 16


class Footprint(NamedTuple):
    """The bytes needed in main memory, and on the device if that is not the CPU."""

    host: int
    device: int


def keeps_buffer_on_host(spec: BehaviorSpec, buffer_size: int) -> bool:
    """Whether PPO and POCA send only their minibatches to the device. Frames always stay here."""
    shapes = [sensor.shape for sensor in spec.observation_specs if len(sensor.shape) < 3]
    row = _FLOAT * sum(map(math.prod, shapes)) + _step_bytes(spec)
    return buffer_size * row > _MOST_BUFFER_ON_DEVICE


def footprint(
    spec: BehaviorSpec,
    sample: Sequence[Array],
    settings: BehaviorSettings,
    device: torch.device,
    buffer_size: int,
    batch_size: int,
) -> Footprint:
    """Uses these two sizes in place of the settings'. `sample` shows each sensor's type.

    Open trajectories are left out, as only the scene knows how long its episodes are.
    """
    algorithm = ALGORITHMS[settings.trainer_type]
    size, steps = max(buffer_size, batch_size), settings.max_steps + 1
    if not algorithm.is_on_policy:  # A replay buffer is allocated ahead, whatever max_steps is.
        host = replay_bytes(size, sample, spec.action_spec) + _memory_bytes(size, settings)
        sampled = 2 * sum(map(_row_bytes, sample))  # Each observation, and the next.
        learning = batch_size * (sampled + _activation_bytes(spec, settings))
    else:
        rows = min(size, steps)
        host, learning = _on_policy_bytes(spec, sample, settings, rows, updates=steps > size)
        if keeps_buffer_on_host(spec, buffer_size):
            host, learning = host + learning, 0
        if steps > size:
            part = min(batch_size, micro_batch_rows(spec, device, buffer_size) or batch_size)
            learning += part * _activation_bytes(spec, settings)
        if settings.threaded:  # The next buffer's rollouts wait while an update runs.
            waiting = sum(map(_row_bytes, sample)) * (1 + algorithm.needs_groups)
            host += min(size, steps - rows) * (waiting + _step_bytes(spec))
    return Footprint(host + learning, 0) if device.type == "cpu" else Footprint(host, learning)


def _on_policy_bytes(
    spec: BehaviorSpec,
    sample: Sequence[Array],
    settings: BehaviorSettings,
    rows: int,
    updates: bool,
) -> tuple[int, int]:
    """Returns the bytes of the frames, which stay in main memory, and those on the device."""
    frames = sum(_row_bytes(values) + _FRAME_BOOKKEEPING for values in sample if is_stored(values))
    others = sum(_row_bytes(values) for values in sample if not is_stored(values))
    # A decision may be held again as a groupmate's, and an observation again as the next.
    has_next = any(REWARD_SIGNALS[name].needs_next_observations for name in settings.reward_signals)
    held = 1 + ALGORITHMS[settings.trainer_type].needs_groups + has_next
    copies = 1
    if updates:  # An update joins the buffer's parts, and then normalizes the whole.
        copies = 3 if settings.network_settings.normalize else 2
    on_device = rows * (others * (held + copies - 1) + _step_bytes(spec) * min(copies, 2))
    return rows * frames, on_device + _memory_bytes(rows, settings) * min(copies, 2)


def _row_bytes(values: Array) -> int:
    return values.itemsize * math.prod(values.shape[1:])


def _step_bytes(spec: BehaviorSpec) -> int:
    """Counts a step's action, its log-probabilities and masks, its return and its advantage."""
    actions = spec.action_spec
    taken = 8 * actions.continuous_size + 12 * actions.discrete_size
    return taken + sum(actions.discrete_branches) + _STEP_BOOKKEEPING


def _memory_bytes(rows: int, settings: BehaviorSettings) -> int:
    """The LSTMs' states at the start of each sequence."""
    if not (memory := settings.network_settings.memory):
        return 0
    each: int = ALGORITHMS[settings.trainer_type].memories_in_a_row * memory.memory_size * _FLOAT
    return rows // memory.sequence_length * each


def _activation_bytes(spec: BehaviorSpec, settings: BehaviorSettings) -> int:
    """What one row of a minibatch takes in a gradient step, roughly."""
    network, sensors = settings.network_settings, spec.observation_specs
    width = network.widths[-1]
    each = 2 * sum(network.widths) + flat_action_size(spec.action_spec)
    pixels = sum(math.prod(sensor.shape[1:]) for sensor in sensors if len(sensor.shape) == 3)
    each += pixels * VISUAL_ENCODERS[network.vis_encode_type].floats_per_pixel
    has_goal = any(sensor.observation_type is ObservationType.GOAL_SIGNAL for sensor in sensors)
    if has_goal and network.goal_conditioning_type == "hyper":
        each += width * width  # Each row has a layer's weights of its own.
    inputs = sum(math.prod(sensor.shape) for sensor in sensors)
    networks: int = ALGORITHMS[settings.trainer_type].networks_in_a_step
    return int(_FLOAT * (inputs + networks * each))
