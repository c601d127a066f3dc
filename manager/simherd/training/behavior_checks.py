"""Checks that a behavior, as a simulator shows it, goes together with its settings.

Sensors, actions and memory are checked at first contact, and its rollouts as they arrive.
"""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Iterator

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec, DimensionProperty

from simherd.algorithms.footprint import footprint
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.herd.system.limits import describe_bytes, memory_limit
from simherd.networks.normalizer import LARGEST_SIGNAL_INPUT
from simherd.registries import ALGORITHMS, VISUAL_ENCODERS
from simherd.rollouts.rollout import Rollout
from simherd.settings import BehaviorSettings, NetworkSettings
from simherd.specs import describe_sensor
from simherd.training.collector import NewBehavior
from simherd.unity.images import ImageLayout, may_have_float_images

_MOST_OF_MEMORY = 0.75
"""Buffers may take this share. Open trajectories, networks and simulators need memory too."""
_CPU = torch.device("cpu")
_LONGEST_WAIT_FOR_GROUPS = 10_000
_log = logging.getLogger("simherd.training.first_contact")


def check_spec(name: str, spec: BehaviorSpec) -> None:
    """Raises if the behavior's sensors or actions cannot be trained with any settings."""
    actions = spec.action_spec
    if 0 in actions.discrete_branches:
        raise KnownFailure(
            "bad-behavior",
            f"Discrete branch {actions.discrete_branches.index(0)} of behavior {name} has size 0 "
            f"(the branches are {list(actions.discrete_branches)}).",
            "In Behavior Parameters, give that branch a size or lower Discrete Branches.",
        )
    if not actions.continuous_size and not actions.discrete_branches:
        raise KnownFailure(
            "bad-behavior",
            f"Behavior {name} has no actions.",
            "In Behavior Parameters, set Continuous Actions or Discrete Branches.",
        )
    if all(0 in sensor.shape for sensor in spec.observation_specs):
        raise KnownFailure(
            "bad-behavior",
            f"Behavior {name} has no observations.",
            "In Behavior Parameters, set Space Size, or add a sensor component.",
        )


def check_behavior(name: str, spec: BehaviorSpec, settings: BehaviorSettings) -> None:
    """Raises if the behavior's sensors or actions cannot be trained with these settings."""
    check_spec(name, spec)
    if problems := list(_problems(spec, settings)):
        raise SettingsError("\n".join(f"Behavior {name}: {problem}" for problem in problems))


def warn_of_scrambled_images(behavior: NewBehavior) -> None:
    """Warns that weights from mlagents-learn may have learned on images that it misread."""
    layout = ImageLayout.of_package(behavior.package or "")
    is_misread = layout.shape_is_channels_first and not layout.floats_are_channels_first
    if is_misread and may_have_float_images(behavior.sample):
        _log.warning(
            "If %s has uncompressed images, mlagents-learn has trained it on scrambled pixels, "
            "as it misreads those of package %s. Add --float-image-order chw to go on with "
            "those; without it, the policy must learn to see anew.",
            behavior.behavior,
            behavior.package,
        )


def _signal_networks(settings: BehaviorSettings) -> dict[str, NetworkSettings]:
    """The settings of the reward signals' own networks, by their key in the config."""
    _, *of_signals = settings.networks.items()
    return {".".join(map(str, path)): network for path, network in of_signals}


def _problems(spec: BehaviorSpec, settings: BehaviorSettings) -> Iterator[str]:
    networks = {"network_settings": settings.network_settings} | _signal_networks(settings)
    for index, sensor in enumerate(spec.observation_specs):
        shape = sensor.shape
        label = f"{describe_sensor(index, sensor.name)} with shape {list(shape)}"
        is_list = DimensionProperty.VARIABLE_SIZE in sensor.dimension_property[:1]
        if len(shape) not in (1, 3) and not (len(shape) == 2 and is_list):
            yield f"{label} is no vector, image or list of entities. Send it as a flat vector."
        for key, network in networks.items() if len(shape) == 3 and 0 not in shape else ():
            least = VISUAL_ENCODERS[network.vis_encode_type].smallest_side
            if min(shape[1:]) < least and not network.encoder:
                fitting = [
                    name
                    for name, each in VISUAL_ENCODERS.items()
                    if each.smallest_side <= min(shape[1:])
                ]
                yield (
                    f"{label} is too small for {key}.vis_encode_type {network.vis_encode_type}, "
                    f"which needs {least} x {least}. Enlarge it, or use {' or '.join(fitting)}."
                )
    # A plug-in may well return one sentence, or None if it finds nothing.
    found = ALGORITHMS[settings.trainer_type].problems_with(spec, settings) or ()
    yield from [found] if isinstance(found, str) else found


class MemoryBudget:
    """Adds up what a run's behaviors need, in main memory and on a CUDA device."""

    def __init__(self, host_bytes: int = 0) -> None:
        self.host_bytes = host_bytes
        self._device_bytes = 0

    def reserve(
        self, behavior: NewBehavior, settings: BehaviorSettings, device: torch.device = _CPU
    ) -> None:
        """Adds a behavior's needs, or raises a `SettingsError` that names sizes which would fit."""
        hyper = settings.hyperparameters

        def needs(buffer_size: int, batch_size: int) -> tuple[int, int]:
            spec, sample = behavior.spec, behavior.sample
            host, on_device = footprint(spec, sample, settings, device, buffer_size, batch_size)
            # Apple's GPUs, like other devices that torch cannot ask, count as main memory.
            return (host, on_device) if device.type == "cuda" else (host + on_device, 0)

        memories = [("memory", memory_limit(), self.host_bytes)]
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            memories.append((f"memory on {device}", total, self._device_bytes))

        def fits_in(share: float, buffer_size: int, batch_size: int) -> bool:
            pairs = zip(needs(buffer_size, batch_size), memories, strict=False)
            return all(
                size <= min(share * (limit - taken), _MOST_OF_MEMORY * limit - taken)
                for size, (_, limit, taken) in pairs
            )

        needed = needs(hyper.buffer_size, hyper.batch_size)
        for size, (name, limit, taken) in zip(needed, memories, strict=False):
            if size + taken > _MOST_OF_MEMORY * limit:
                others = f", beside {describe_bytes(taken)} for other behaviors" if taken else ""
                raise SettingsError(
                    f"Behavior {behavior.behavior}: {_describe_need(settings, size)}{others}, "
                    f"which is over {_MOST_OF_MEMORY:.0%} of the "
                    f"{describe_bytes(limit)} of {name}. {_advice(settings, fits_in)}"
                )
        self.host_bytes += needed[0]
        self._device_bytes += needed[1]


def _describe_need(settings: BehaviorSettings, size: int) -> str:
    hyper, is_replay = settings.hyperparameters, not ALGORITHMS[settings.trainer_type].is_on_policy
    second = (
        " and the next buffer of `threaded: true`" if settings.threaded and not is_replay else ""
    )
    return (
        f"a {'replay ' * is_replay}buffer of {hyper.buffer_size:,} steps needs "
        f"{describe_bytes(size)} with its minibatches of {hyper.batch_size:,}{second}"
    )


def _advice(settings: BehaviorSettings, fits_in: Callable[[float, int, int], bool]) -> str:
    """Names sizes that take half of the memory that is left, since all else needs the rest."""
    hyper = settings.hyperparameters
    batch = hyper.batch_size
    if not fits_in(0.5, 1, batch):
        batch = _largest(batch, lambda size: fits_in(0.25, 1, size))
    if not batch:
        return "Lower the other behaviors' hyperparameters.buffer_size, or use smaller sensors."
    buffer = _largest(hyper.buffer_size, lambda size: fits_in(0.5, size, batch))
    changes = [
        f"hyperparameters.{key} to {fitting:,} or less"
        for key, fitting in (("buffer_size", buffer), ("batch_size", batch))
        if fitting < getattr(hyper, key)
    ]
    return f"Lower {', and '.join(changes)}."


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest size from 1 to `most` that fits, or 0 if none does."""
    return bisect.bisect(range(1, min(most, 1 << 62) + 1), False, key=lambda size: not fits(size))


class SceneAdvice:
    """Watches one behavior's rollouts, and warns once of each setting that does not suit them."""

    def __init__(self, behavior: str, settings: BehaviorSettings) -> None:
        self._behavior = behavior
        self._trainer_type = settings.trainer_type
        self._watches_groups = True
        self._steps_left_for_groups = min(settings.max_steps, _LONGEST_WAIT_FOR_GROUPS)
        self._unnormalized = [
            f"{key}.normalize"
            for key, network in _signal_networks(settings).items()
            if not network.normalize
        ]

    def note(self, rollout: Rollout) -> None:
        if self._watches_groups and ALGORITHMS[self._trainer_type].needs_groups:
            self._expect_groups(rollout)
        elif self._watches_groups and rollout.group_reward.any():
            self._watches_groups = False
            _log.warning(
                "Behavior %s gets group rewards, but %s knows no groups: each agent takes them as "
                "its own, and one that leaves early misses them. Set `trainer_type: poca`.",
                self._behavior,
                self._trainer_type,
            )
        if self._unnormalized:
            self._check_signal_inputs(rollout)

    def _expect_groups(self, rollout: Rollout) -> None:
        self._steps_left_for_groups -= len(rollout)
        if rollout.group.any():
            self._watches_groups = False
        elif self._steps_left_for_groups <= 0:
            self._watches_groups = False
            _log.warning(
                "Behavior %s trains with %s, but none of its agents has been in a group so far. "
                "Register them with a SimpleMultiAgentGroup, or use ppo, which is faster.",
                self._behavior,
                self._trainer_type,
            )

    def _check_signal_inputs(self, rollout: Rollout) -> None:
        vectors = [values for values in rollout.observations if values.ndim == 2]
        largest = max((np.abs(values).max(initial=0) for values in vectors), default=0)
        if largest > LARGEST_SIGNAL_INPUT:
            _log.warning(
                "Behavior %s has observations of %.3g, which drown a reward signal that does not "
                "normalize them. Set %s to true.",
                self._behavior,
                largest,
                " and ".join(self._unnormalized),
            )
            self._unnormalized = []
