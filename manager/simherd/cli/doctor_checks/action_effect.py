"""Finds actions that have no effect, by playing one seed again with other actions."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from mlagents_envs.base_env import ActionSpec

from simherd.cli.doctor_checks.check import Check
from simherd.cli.doctor_checks.random_play import Action, random_steps
from simherd.cli.replaying.compare import Difference, compare
from simherd.herd.manager import EnvManager
from simherd.recording.answers import Answer, answer_of_steps
from simherd.reporting.findings import Finding

COMPARED_STEPS = 400
_SAME_STEPS = 20
"""A play begins with the same actions, to see whether the scene repeats at all."""
_PROMPT_STEPS = 2
"""A difference that follows other actions this closely is their effect."""
_FEWEST_DECISIONS = 50
_TIME_FOR_SINGLE_ACTIONS_S = 15.0
_FIX = (
    "Check that OnActionReceived is an override, and that it reads {what}. Check too that no other "
    "script moves the agent back, and that a Rigidbody that gets forces is not kinematic."
)


def check_action_effects(
    launch: Callable[[], EnvManager], first_play: Sequence[Answer], specs: Mapping[str, ActionSpec]
) -> Iterator[Check]:
    """`first_play` has the digests of a play with no action varied."""
    working: list[Action] = []
    unvaried = functools.cache(lambda: _first_difference(launch, first_play, (), len(first_play)))
    for name, spec in specs.items():
        actions = [(name, place) for place in range(spec.continuous_size + spec.discrete_size)]
        steps = [step for step, each in enumerate(first_play, 1) if _decides(name, each)]
        if len(steps) < _FEWEST_DECISIONS:
            detail = f"{name} decided in too few steps ({len(steps)}) to tell if its actions work"
            yield Check("actions", "ok", detail)
            continue
        first_varied = steps[0] + _SAME_STEPS
        difference = _first_difference(launch, first_play, actions, first_varied)
        if difference is None:
            evidence = f"its actions have no effect. {_played_twice('other actions', first_play)}"
            fix = _FIX.format(what="the actions")
            yield Check.of_finding(
                Finding("no-action-effect", name, evidence, fix, is_problem=True)
            )
        elif by_chance := _by_chance(difference, first_varied, unvaried):
            yield Check(
                "actions",
                "note",
                "The scene does not repeat well enough to tell whether actions have an effect. "
                f"With the same seed and actions, in step {by_chance.step}, {by_chance.what}.",
                "Training does not need that, but a replay of a crash does. Draw all random "
                "numbers from UnityEngine.Random, or in Python from self.np_random.",
            )
            return
        else:
            yield Check("actions", "ok", f"those of {name} have an effect")
            working += actions if len(actions) > 1 else []
    yield from _check_single_actions(launch, first_play, specs, working)


def _by_chance(
    difference: Difference, first_varied: int, unvaried: Callable[[], Difference | None]
) -> Difference | None:
    """Returns a difference that came with the same actions, if this one may be chance too."""
    if difference.step <= first_varied:
        return difference
    return None if difference.step <= first_varied + _PROMPT_STEPS else unvaried()


def _check_single_actions(
    launch: Callable[[], EnvManager],
    first_play: Sequence[Answer],
    specs: Mapping[str, ActionSpec],
    actions: Sequence[Action],
) -> Iterator[Check]:
    """Each needs a launch of its own, since one difference spreads to everything."""
    deadline = time.monotonic() + _TIME_FOR_SINGLE_ACTIONS_S
    for tried, (name, place) in enumerate(actions):
        if time.monotonic() > deadline:
            detail = f"there was time to try {tried} of {len(actions)} actions on their own"
            yield Check("actions", "ok", detail)
            return
        spec = specs[name]
        branch = place - spec.continuous_size
        if branch >= 0 and spec.discrete_branches[branch] < 2:
            continue
        if _first_difference(launch, first_play, [(name, place)], first_varied=1) is None:
            subject = f"continuous action {place}" if branch < 0 else f"discrete branch {branch}"
            what = f"ContinuousActions[{place}]" if branch < 0 else f"DiscreteActions[{branch}]"
            yield Check.of_finding(
                Finding(
                    "unused-action",
                    name,
                    f"{subject} had no effect. {_played_twice('other values for it', first_play)}",
                    f"Unless it matters only rarely, check that OnActionReceived reads {what}, or "
                    "remove it in Behavior Parameters.",
                    subject,
                )
            )


def _played_twice(how: str, first_play: Sequence[Answer]) -> str:
    return (
        f"One seed was played twice for {len(first_play)} steps, the second time with {how}. All "
        "observations and rewards were the same."
    )


def _decides(name: str, answer: Answer) -> bool:
    return any(
        key.partition("?team=")[0] == name and not np.all(table.ended)
        for key, table in answer.items()
    )


def _first_difference(
    launch: Callable[[], EnvManager],
    first_play: Sequence[Answer],
    varied: Collection[Action],
    first_varied: int,
) -> Difference | None:
    """Rounding noise is no difference, unless the same actions have shown that there is none."""
    is_exact = True
    with launch() as herd:
        events = random_steps(herd, lambda step: varied if step >= first_varied else ())
        for step, (before, event) in enumerate(zip(first_play, events, strict=False), 1):
            answer = answer_of_steps(event.steps, event.specs)
            if difference := compare(step, before, answer):
                is_exact &= step > first_varied
                if is_exact or not difference.is_noise:
                    return difference
    return None
