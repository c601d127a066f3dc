"""Launches a build, plays it at random for a moment, and compares it with the settings."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np
from mlagents_envs.base_env import ActionSpec, ActionTuple, DecisionSteps

from simherd.cli.doctor_checks.check import Check
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import EnvExitedError, SettingsError, SimherdError
from simherd.herd.manager import EnvManager
from simherd.settings import RunSettings
from simherd.specs import describe_actions, describe_sensor, split_behavior_key
from simherd.training.behavior_checks import MemoryBudget, check_behavior
from simherd.training.collector import NewBehavior
from simherd.training.demos import load_demos
from simherd.training.recipe import apply_recipe
from simherd.training.simulators import launch_simulators

_PLAY_S = 2.0
_FEWEST_STEPS = 30


def check_build(settings: RunSettings) -> Iterator[Check]:
    shown: dict[str, NewBehavior] = {}
    try:
        with launch_simulators(settings, seed=0, count=1).herd as herd:
            played = _play(herd, shown)
    except EnvExitedError as error:
        played = Check.of_cause("build", error.cause)
    except SimherdError as error:
        played = Check("build", "problem", str(error))
    yield played
    memory, counted = MemoryBudget(), set[str]()
    for key, new_behavior in shown.items():  # The teams of one behavior share a buffer.
        budget = MemoryBudget() if new_behavior.behavior in counted else memory
        counted.add(new_behavior.behavior)
        yield _check_behavior(key, new_behavior, settings, budget)
    seen = {settings.entry_for(key) for key in shown}
    if shown and (unseen := [name for name in settings.behaviors if name not in seen]):
        detail = f"the config lists {', '.join(unseen)}, which the build has not shown so far"
        yield Check("behaviors", "warning", detail, "Check the names, unless they appear later.")


def _play(herd: EnvManager, shown: dict[str, NewBehavior]) -> Check:
    random = np.random.default_rng(0)
    launched = time.monotonic()
    started = None
    steps = agent_steps = 0
    while started is None or steps < _FEWEST_STEPS or time.monotonic() - started < _PLAY_S:
        for event in herd.poll():
            if event.cause:
                raise EnvExitedError(event.cause)
            started = started or time.monotonic()
            for key, (decisions, _) in event.steps.items():
                (name, team), package = split_behavior_key(key), herd.versions.get("package")
                shown[key] = NewBehavior(name, team, event.specs[key], decisions.obs, package)
            steps += 1
            agent_steps += sum(len(decisions) for decisions, _ in event.steps.values())
            actions = {
                key: _random_actions(event.specs[key].action_spec, decisions, random)
                for key, (decisions, _) in event.steps.items()
            }
            herd.act(event, actions)
    seconds = time.monotonic() - started
    data = {
        "start_s": round(started - launched, 2),
        "steps_per_s": round(steps / seconds, 1),
        "agent_steps_per_s": round(agent_steps / seconds, 1),
    }
    detail = (
        f"first step after {data['start_s']} s; one simulator makes {data['steps_per_s']:,.0f} "
        f"steps/s, or {data['agent_steps_per_s']:,.0f} agent steps/s"
    )
    return Check("build", "ok", detail, data=data)


def _random_actions(
    spec: ActionSpec, decisions: DecisionSteps, random: np.random.Generator
) -> ActionTuple:
    rows = len(decisions)
    discrete = np.zeros((rows, spec.discrete_size), np.int32)
    for branch, action_mask in enumerate(decisions.action_mask or ()):
        if action_mask.size:
            discrete[:, branch] = (random.random(action_mask.shape) - action_mask).argmax(1)
    return ActionTuple(random.uniform(-1, 1, (rows, spec.continuous_size)), discrete)


def _check_behavior(
    key: str, new_behavior: NewBehavior, settings: RunSettings, memory: MemoryBudget
) -> Check:
    name, spec = new_behavior.behavior, new_behavior.spec
    sensors = [
        f"{describe_sensor(index, sensor.name)}: {list(sensor.shape)}"
        for index, sensor in enumerate(spec.observation_specs)
    ]
    detail = "\n".join([key, f"actions: {describe_actions(spec.action_spec)}", *sensors])
    data = {
        "behavior": key,
        "sensors": [{"name": each.name, "shape": each.shape} for each in spec.observation_specs],
        "continuous_size": spec.action_spec.continuous_size,
        "discrete_branches": spec.action_spec.discrete_branches,
    }
    try:
        behavior = settings.for_behavior(name)
        if settings.simherd.recipe != "none":
            behavior = apply_recipe(new_behavior, settings)
        check_behavior(name, spec, behavior)
        memory.reserve(new_behavior, behavior)
        load_demos(new_behavior, behavior, settings.simherd.float_image_order)
    except SettingsError as error:
        return Check("behavior", "problem", f"{detail}\n{error}", data=data)
    except KnownFailure as failure:
        cause = cause_of(failure, "simulator", "reset")
        return Check("behavior", "problem", f"{detail}\n{cause.summary}", cause.fix, data)
    return Check("behavior", "ok", detail, data=data)
