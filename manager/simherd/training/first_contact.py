"""What must hold of a behavior before it can be trained."""

from __future__ import annotations

from collections.abc import Iterator

from mlagents_envs.base_env import BehaviorSpec, ObservationType

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings
from simherd.specs import describe_sensor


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
    if problems := list(_unsupported_sensors(spec, settings)):
        raise SettingsError("\n".join(f"Behavior {name}: {problem}" for problem in problems))


def _unsupported_sensors(spec: BehaviorSpec, settings: BehaviorSettings) -> Iterator[str]:
    for index, sensor in enumerate(spec.observation_specs):
        label = f"{describe_sensor(index, sensor.name)} with shape {list(sensor.shape)}"
        is_goal = sensor.observation_type is ObservationType.GOAL_SIGNAL
        if len(sensor.shape) != 1:
            kind = "visual" if len(sensor.shape) == 3 else "variable-length"
            yield f"{label} is a {kind} observation, which is not yet supported; only vectors are."
        elif is_goal and settings.network_settings.goal_conditioning_type == "hyper":
            yield (
                f"{label} is a goal signal, and `goal_conditioning_type: hyper` is not yet "
                "supported. Set it to `none` to treat the goal as a plain observation."
            )
