"""`--recipe fast`: chooses how a behavior is optimized, from its sensors, actions and network.

`benchmarks.time_to_policy` measures these choices. The following were tried, and gained nothing:
Muon and SOAP in place of Adam, learning again from earlier buffers with V-trace, raising the rate
to reach a target KL, turning on `normalize`, twice the first standard deviation, and putting off an
update until its buffer holds a few rewards. The last two doubled the steps on some tasks.
A `max_grad_norm` of 1 got Hopper to a good policy sooner, but made LunarLander stall.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from typing import Any

import torch
from mlagents_envs.base_env import BehaviorSpec

from simherd.herd.system.limits import usable_cpus
from simherd.networks.body import is_dense
from simherd.networks.products import has_bfloat16
from simherd.settings import BehaviorSettings, RunSettings
from simherd.settings.hyperparameters import OnPolicyHyperparameters
from simherd.training.behavior_checks import check_spec
from simherd.training.collector import NewBehavior

_FIRST_BUFFER, _FULL_BUFFER = 512, 8192
_MOST_BUFFER_VALUES = 1 << 30
_MANY_ACTIONS, _MANY_AGENTS = 12, 64
_RATE, _HIGHEST_RATE = 1.5e-3, 2e-3
_UNITS_AT_THAT_RATE, _PIXELS_AT_THAT_RATE = 2 * 128, 32 * 32
_UNITS_FOR_BFLOAT16 = 256
_log = logging.getLogger(__name__)


def apply_recipe(behavior: NewBehavior, run: RunSettings) -> BehaviorSettings:
    """Returns the behavior's settings with the recipe's choices in them, and says what changed."""
    name, given = behavior.behavior, run.for_behavior(behavior.behavior)
    check_spec(name, behavior.spec)
    if not isinstance(given.hyperparameters, OnPolicyHyperparameters):
        _log.warning(
            "--recipe fast is for PPO and POCA, so %s trains with %s as its config says.",
            name,
            given.trainer_type,
        )
        return given
    workers = math.ceil(run.env_settings.first_count / run.simherd.envs_per_worker)
    agents = len(behavior.sample[0]) * workers
    kept = run.kept_from_recipe(name)
    values, changes = given.model_dump(), []
    choices = _choices(behavior.spec, given, agents, kept)
    if _can_overlap(run, workers) and "threaded" not in given.model_fields_set:
        choices["threaded"] = True
    if "bfloat16" not in given.hyperparameters.model_fields_set and _bfloat16_pays(behavior, run):
        choices["hyperparameters.bfloat16"] = True
    for path, value in choices.items():
        block, _, key = path.rpartition(".")
        before = getattr(getattr(given, block) if block else given, key)
        if path not in kept and value != before:
            (values[block] if block else values)[key] = value
            changes.append(f"\n  {path}: {_as_yaml(before)} -> {_as_yaml(value)}")
    if changes:
        _log.info("The fast recipe changes these settings of %s:%s", name, "".join(changes))
    else:
        _log.info("The settings of %s follow the fast recipe already.", name)
    return BehaviorSettings.model_validate(values)


def _can_overlap(run: RunSettings, workers: int) -> bool:
    """Whether a core is left for learning while the simulators step. On Ray they do so anyway."""
    is_fixed = not (run.env_settings.is_auto or run.simherd.ray or run.simherd.in_process)
    return is_fixed and not run.is_repeatable and usable_cpus() > workers


def _bfloat16_pays(behavior: NewBehavior, run: RunSettings) -> bool:
    """Without `normalize`, rounding large activations could look like a change of the policy."""
    given, device = run.for_behavior(behavior.behavior), run.torch_settings.device
    network = given.network_settings
    return (
        network.normalize
        and len(network.widths) > 1
        and min(network.widths) >= _UNITS_FOR_BFLOAT16
        and has_bfloat16()
        and (device == "cpu" or (device is None and not torch.cuda.is_available()))
        and not (given.has_plugins or getattr(given.hyperparameters, "shared_critic", False))
        and is_dense(behavior.spec, network)
    )


def _choices(
    spec: BehaviorSpec, given: BehaviorSettings, agents: int, kept: Collection[str]
) -> dict[str, Any]:
    """By dotted path. Applied to their own result, they change nothing."""
    hyper, network = given.hyperparameters, given.network_settings
    assert isinstance(hyper, OnPolicyHyperparameters)
    actions = spec.action_spec.continuous_size + spec.action_spec.discrete_size
    sensors = [sensor.shape for sensor in spec.observation_specs]

    # Short trajectories keep the steps fresh, and `join_trajectories` undoes their cuts.
    horizon = 16 if agents < _MANY_AGENTS else 8
    sequence = network.memory.sequence_length if network.memory else 1
    smallest = max(_FIRST_BUFFER * (2 if actions >= _MANY_ACTIONS else 1), sequence)
    fitting = _MOST_BUFFER_VALUES // sum(map(math.prod, sensors))
    largest = max(hyper.buffer_size, smallest, min(_FULL_BUFFER, fitting))
    if "hyperparameters.buffer_size" in kept:
        largest = hyper.buffer_size

    # A step of Adam moves a network further if it is large, or if it reads a large image.
    units = sum(network.widths) * (2 if len(network.widths) == 1 else 1)
    rate = min(_RATE * math.sqrt(_UNITS_AT_THAT_RATE / units), _HIGHEST_RATE)
    pixels = max((shape[1] * shape[2] for shape in sensors if len(shape) == 3), default=0)
    rate = _rounded(rate * math.sqrt(_PIXELS_AT_THAT_RATE / max(pixels, _PIXELS_AT_THAT_RATE)))

    replaced = {
        "batch_size": min(smallest, max(largest, sequence)),
        "buffer_size": largest,
        "learning_rate": rate,
        "learning_rate_schedule": "linear",  # At this rate, a good policy would never settle.
        "beta_schedule": "linear",
        "epsilon": 0.3,
        "lambd": 0.97,
        "num_epoch": 6,
    }
    # mlagents-learn has none of these keys, so a config that has one means it.
    added = {
        "initial_buffer_size": min(max(smallest, agents * horizon), largest),
        "join_trajectories": True,
        **({} if "hyperparameters.lambd" in kept else {"sparse_lambd": 0.92}),
        "normalize_values": True,
        "target_kl": _rounded(0.05 * math.sqrt(actions)),
        **({} if given.self_play else {"recover": True}),
    }
    replaced |= {key: value for key, value in added.items() if key not in hyper.model_fields_set}
    choices: dict[str, Any] = {f"hyperparameters.{key}": each for key, each in replaced.items()}
    choices["time_horizon"] = max(horizon, sequence)
    if cloning := given.behavioral_cloning:  # It follows every update, and updates are now many.
        batch = cloning.batch_size or hyper.batch_size
        choices["behavioral_cloning.batch_size"] = batch
        choices["behavioral_cloning.samples_per_update"] = cloning.samples_per_update or max(
            batch, smallest
        )
    return choices


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _as_yaml(value: object) -> str:
    return "null" if value is None else str(value).lower()
