"""What must hold of a behavior before it can be trained."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from mlagents_envs.base_env import BehaviorSpec, DimensionProperty

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.learning.attention import HEADS
from simherd.learning.cameras import SMALLEST_SIDE
from simherd.settings import BehaviorSettings
from simherd.specs import describe_sensor
from simherd.training.collector import Newcomer
from simherd.unity.images import ImageLayout, may_have_float_images

_log = logging.getLogger(__name__)


def check_behavior(name: str, spec: BehaviorSpec, settings: BehaviorSettings) -> None:
    """At first contact, when its sensors and actions are known."""
    actions = spec.action_spec
    if 0 in actions.discrete_branches:
        raise Finding(
            "bad-behavior",
            f"Discrete branch {actions.discrete_branches.index(0)} of behavior {name} has size 0 "
            f"(the branches are {list(actions.discrete_branches)}).",
            "In Behavior Parameters, give that branch a size or lower Discrete Branches.",
        )
    if not actions.continuous_size and not actions.discrete_branches:
        raise Finding(
            "bad-behavior",
            f"Behavior {name} has no actions.",
            "In Behavior Parameters, set Continuous Actions or Discrete Branches.",
        )
    if all(0 in sensor.shape for sensor in spec.observation_specs):
        raise Finding(
            "bad-behavior",
            f"Behavior {name} has no observations.",
            "In Behavior Parameters, set Space Size, or add a sensor component.",
        )
    if problems := list(_misfits(spec, settings)):
        raise SettingsError("\n".join(f"Behavior {name}: {problem}" for problem in problems))


def warn_of_scrambled_images(behavior: Newcomer) -> None:
    """For weights from mlagents-learn, which misreads what some packages send."""
    layout = ImageLayout.of_package(behavior.package or "")
    is_misread = layout.shape_is_channels_first and not layout.floats_are_channels_first
    if is_misread and may_have_float_images(behavior.sample):
        _log.warning(
            "If %s has uncompressed images, mlagents-learn has trained it on scrambled pixels, "
            "as it misreads those of package %s. Add --float-image-order chw to go on with "
            "those; without it, the policy must learn to see anew.",
            *(behavior.behavior, behavior.package),
        )


def _misfits(spec: BehaviorSpec, settings: BehaviorSettings) -> Iterator[str]:
    networks = {"network_settings": settings.network_settings} | {
        f"reward_signals.{name}.network_settings": signal.network_settings
        for name, signal in settings.reward_signals.items()
        if name != "extrinsic"
    }
    for index, sensor in enumerate(spec.observation_specs):
        shape = sensor.shape
        label = f"{describe_sensor(index, sensor.name)} with shape {list(shape)}"
        is_list = DimensionProperty.VARIABLE_SIZE in sensor.dimension_property[:1]
        if len(shape) not in (1, 3) and not (len(shape) == 2 and is_list):
            yield f"{label} is no vector, image or list of entities. Send it as a flat vector."
        for key, network in networks.items() if len(shape) == 3 and 0 not in shape else ():
            if min(shape[1:]) < (least := SMALLEST_SIDE[network.vis_encode_type]):
                fitting = [kind for kind, side in SMALLEST_SIDE.items() if side <= min(shape[1:])]
                yield (
                    f"{label} is too small for {key}.vis_encode_type {network.vis_encode_type}, "
                    f"which needs {least} x {least}. Enlarge it, or use {' or '.join(fitting)}."
                )
    if (
        settings.trainer_type == "poca"
        and (units := settings.network_settings.hidden_units) % HEADS
    ):
        yield f"POCA needs network_settings.hidden_units to be a multiple of {HEADS}, not {units}."
