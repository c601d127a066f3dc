"""Plays a build at random, compares it with the settings, and looks for why it would not learn."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from simherd.algorithms.built_checks import check_built
from simherd.cause import Cause
from simherd.cli.doctor_checks.action_effect import COMPARED_STEPS, check_action_effects
from simherd.cli.doctor_checks.check import Check
from simherd.cli.doctor_checks.random_play import PlayedBehavior, Stopwatch, random_steps
from simherd.diagnosis.diagnose import cause_of
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import EnvExitedError, SettingsError, SimherdError
from simherd.exporting.actor import export_actor
from simherd.herd.events import Event
from simherd.herd.manager import EnvManager
from simherd.recording.answers import Answer, answer_of_steps, digest_of
from simherd.registries import ALGORITHMS
from simherd.reporting.findings import Finding
from simherd.rollouts.batches import Demonstrations
from simherd.settings import BehaviorSettings, RunSettings
from simherd.specs import describe_actions, describe_sensor, split_behavior_key
from simherd.training.behavior_checks import MemoryBudget, check_behavior
from simherd.training.collector import NewBehavior
from simherd.training.curriculum import Curriculum
from simherd.training.demos import load_demos
from simherd.training.ending import explain
from simherd.training.recipe import apply_recipe
from simherd.training.scaling.capacity import CoreMeter, most_simulators, room_in_memory
from simherd.training.simulators import launch_simulators
from simherd.training.watching.behavior import ENDLESS_DECISIONS
from simherd.training.watching.lessons import lessons_beyond_max_steps
from simherd.training.watching.observations import ObservationWatch
from simherd.training.watching.rewards import RewardWatch

_FEWEST_STEPS, _MOST_STEPS = 30, 50_000
_SHORTEST_PLAY_S, _LONGEST_PLAY_S = 1.0, 15.0
_STEPS_FOR_A_RARE_REWARD = 50_000
_BEYOND_FULL_CORES, _TRAINER_BYTES = 2, 500 << 20


def check_build(settings: RunSettings) -> Iterator[Check]:
    def launch() -> EnvManager:
        return launch_simulators(settings, seed=0, count=1, keeps_stats=False).herd

    play = _FirstPlay(settings)
    checks: list[Check] = []
    with _failure_as_check(checks), launch() as herd:
        checks.append(play.run(herd))
    yield from checks
    if play.recommendation and not settings.simherd.in_process:
        yield play.recommendation
    memory, counted = MemoryBudget(), set[str]()
    for key, new_behavior in play.shown.items():  # The teams of one behavior share a buffer.
        budget = MemoryBudget() if new_behavior.behavior in counted else memory
        counted.add(new_behavior.behavior)
        checks.append(_check_behavior(key, new_behavior, settings, budget))
        yield checks[-1]
    seen = {settings.entry_for(key) for key in play.shown}
    if play.shown and (unseen := [name for name in settings.behaviors if name not in seen]):
        detail = f"the config lists {', '.join(unseen)}, which the build has not shown so far"
        yield Check("behaviors", "warning", detail, "Check the names, unless they appear later.")
    if any(check.status == "problem" for check in checks):
        return
    checks = [*map(Check.of_finding, play.findings()), *play.open_questions()]
    actions = {each.behavior: each.spec.action_spec for each in play.shown.values()}
    with _failure_as_check(checks):
        for check in check_action_effects(launch, play.digests, actions):
            checks.append(check)
    yield from checks


@contextlib.contextmanager
def _failure_as_check(checks: list[Check]) -> Iterator[None]:
    try:
        yield
    except EnvExitedError as error:
        checks.append(Check.of_cause("build", error.cause))
    except SimherdError as error:
        checks.append(Check("build", "problem", str(error)))


class _FirstPlay:
    """Plays a few hundred steps, and longer while a reward or an episode's end has yet to come."""

    def __init__(self, settings: RunSettings) -> None:
        self.shown: dict[str, NewBehavior] = {}
        self.digests: list[Answer] = []
        self.recommendation: Check | None = None
        self._settings = settings
        self._played: dict[str, PlayedBehavior] = {}

    def run(self, herd: EnvManager) -> Check:
        stopwatch, agent_steps, checking_s = Stopwatch(), 0, 0.0
        for steps, event in enumerate(random_steps(herd), 1):
            if steps == 1:
                cores = CoreMeter(herd.workers)
            seconds = stopwatch.playing_s()
            self._note(event, herd.versions.get("package"))
            checking_s += stopwatch.playing_s() - seconds
            agent_steps += sum(len(decisions) for decisions, _ in event.steps.values())
            is_late = seconds > _LONGEST_PLAY_S or steps >= _MOST_STEPS
            is_enough = steps >= COMPARED_STEPS and seconds > _SHORTEST_PLAY_S
            if steps >= _FEWEST_STEPS and (is_late or (is_enough and not self._is_in_doubt)):
                break
        seconds = stopwatch.playing_s() - checking_s
        self.recommendation = _recommend_count(
            cores.growth_that_fills_the_cores(),
            room_in_memory(herd.workers, _TRAINER_BYTES),
            self._settings.simherd.envs_per_worker,
        )
        data = {
            "start_s": round(stopwatch.start_s, 2),
            "steps_per_s": round(steps / seconds, 1),
            "agent_steps_per_s": round(agent_steps / seconds, 1),
        }
        detail = (
            f"first step after {data['start_s']} s; one simulator makes {data['steps_per_s']:,.0f} "
            f"steps/s, or {data['agent_steps_per_s']:,.0f} agent steps/s"
        )
        return Check("build", "ok", detail, data=data)

    def findings(self) -> Iterator[Finding]:
        found: dict[tuple[str, str, str], Finding] = {}
        for key, played in self._played.items():
            rewards, longest = played.rewards, max(played.lengths.values(), default=0)
            is_endless = not rewards.episodes and longest >= ENDLESS_DECISIONS
            # A slow scene has had too few steps to tell a rare reward from none.
            has_waited = is_endless or rewards.steps >= _STEPS_FOR_A_RARE_REWARD // 10
            for each in (
                *played.observations.findings(rewards.episodes),
                *rewards.findings(has_waited),
                *([rewards.endless_episodes(longest)] if is_endless else []),
                *lessons_beyond_max_steps(self._settings, self.shown[key].behavior),
            ):
                found.setdefault((each.behavior, each.code, each.subject), each)
        yield from found.values()

    def open_questions(self) -> Iterator[Check]:
        """Says what a slow scene has had too few steps to show."""
        for key, played in self._played.items():
            rewards, longest = played.rewards, max(played.lengths.values(), default=0)
            if rewards.lacks_signal and rewards.steps < _STEPS_FOR_A_RARE_REWARD // 10:
                detail = f"no reward has come or varied in {rewards.steps:,} steps"
                yield Check(
                    "learning", "ok", f"{key}: {detail}, too few to tell if it is only rare"
                )
            if not rewards.episodes and longest < ENDLESS_DECISIONS:
                detail = (
                    f"no episode has ended by decision {longest:,}, too early to tell if one will"
                )
                yield Check("learning", "ok", f"{key}: {detail}")

    @property
    def _is_in_doubt(self) -> bool:
        return any(
            (each.rewards.lacks_signal and each.rewards.steps < _STEPS_FOR_A_RARE_REWARD)
            or not (
                each.rewards.episodes or max(each.lengths.values(), default=0) >= ENDLESS_DECISIONS
            )
            for each in self._played.values()
        )

    def _note(self, event: Event, package: str | None) -> None:
        if len(self.digests) < COMPARED_STEPS:
            self.digests.append(digest_of(answer_of_steps(event.steps, event.specs)))
        for key, (decisions, terminals) in event.steps.items():
            if key not in self.shown:
                (name, team), spec = split_behavior_key(key), event.specs[key]
                self.shown[key] = NewBehavior(name, team, spec, decisions.obs, package)
                if spec.observation_specs and (settings := self._settings_of(name)):
                    lessons = Curriculum(self._settings).has_lessons
                    self._played[key] = PlayedBehavior(
                        ObservationWatch(name, spec, settings.network_settings.normalize, lessons),
                        RewardWatch(
                            name, settings, lessons, self._settings.simherd.recipe != "none"
                        ),
                    )
            if key in self._played:
                self._played[key].note(decisions, terminals)

    def _settings_of(self, name: str) -> BehaviorSettings | None:
        with contextlib.suppress(SettingsError):  # The check of the behavior says so.
            return self._settings.for_behavior(name)
        return None


def _recommend_count(filling_the_cores: float, more_that_fit: int, envs_per_worker: int) -> Check:
    """Beyond full cores, some more still pay, because all that are ready share one forward pass."""
    wanted = min(math.ceil(_BEYOND_FULL_CORES * filling_the_cores), most_simulators())
    workers = min(wanted, 1 + more_that_fit)
    count = workers * envs_per_worker
    why = "no more fit in memory" if workers < wanted else "that keeps the free cores busy"
    detail = (
        f"try --num-envs {count}, as {why}. --num-envs auto measures it while training, and also "
        "takes the time for learning into account"
    )
    data = {"num_envs": count, "limit": "memory" if workers < wanted else "the simulators"}
    return Check("num-envs", "ok", detail, data=data)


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
        demos = load_demos(new_behavior, behavior, settings.simherd.float_image_order)
        if behavior.has_plugins and (cause := _failure_of_plugins(new_behavior, behavior, demos)):
            return Check.of_cause("plug-ins", cause)
    except SettingsError as error:
        return Check("behavior", "problem", f"{detail}\n{error}", data=data)
    except KnownFailure as failure:
        cause = cause_of(failure, "simulator", "reset")
        return Check("behavior", "problem", f"{detail}\n{cause.summary}", cause.fix, data)
    return Check("behavior", "ok", detail, data=data)


def _failure_of_plugins(
    behavior: NewBehavior, settings: BehaviorSettings, demos: Mapping[str, Demonstrations]
) -> Cause | None:
    """Builds and exports the networks, as the start of a run does."""
    try:
        algorithm = ALGORITHMS[settings.trainer_type](
            behavior.spec, settings, 0, torch.device("cpu"), demos
        )
        check_built(algorithm, settings.trainer_type)
        export_actor(algorithm.actor, behavior.package)
    except Exception as error:
        return explain(error, "launch", Path())
    return None
