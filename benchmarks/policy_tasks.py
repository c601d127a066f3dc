"""The tasks of `time_to_policy`, and how their exported models are judged."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from benchmarks.playing import mean_reward_in_gym, mean_reward_in_scene
from benchmarks.trainers import read_config

GYM_AGENTS = 10
_CHECKPOINTS = 100
_LEAST_GROWTH = 1.12
"""Each checkpoint that is judged has this many times the steps of the one before."""
_SCREENING_SHARE, _SCREENING_MARGIN = 0.2, 0.25


class Task(NamedTuple):
    """A scene, the example config that is its baseline, and the reward that counts as good."""

    name: str
    kind: str
    env: str
    """A scene of the stub, or `gym:ID`."""
    example: str
    """In benchmarks/policy_tasks.yaml."""
    budget: int
    """The `max_steps` of both configs."""
    random: float
    good: float
    """For a scene, its "solved" reward. For Gymnasium, its own threshold, except for Hopper."""
    episodes: int
    is_tuned_on: bool = True
    parameters: Mapping[str, float] = MappingProxyType({})

    @property
    def is_gym(self) -> bool:
        return self.env.startswith("gym:")

    def config(self) -> dict[str, Any]:
        behavior = read_config(Path(__file__).with_suffix(".yaml"))[self.example] | {
            "max_steps": self.budget,
            "checkpoint_interval": self.budget // _CHECKPOINTS,
            "keep_checkpoints": 2 * _CHECKPOINTS,
        }
        parameters = {"environment_parameters": dict(self.parameters)} if self.parameters else {}
        return {"default_settings": behavior} | parameters

    def reward_of(self, model: Path, episodes: int, seed: int) -> float:
        if self.is_gym:
            return mean_reward_in_gym(model, self.env.removeprefix("gym:"), episodes, seed)
        return mean_reward_in_scene(model, self.env, self.parameters, episodes, seed)

    def first_good(self, models: Mapping[int, Path]) -> int | None:
        """Returns the step of the first good one. A few episodes screen out the hopeless ones."""
        judged = 0
        for step, model in sorted(models.items()):
            if step >= _LEAST_GROWTH * judged or step == max(models):
                judged = step
                screened = self.reward_of(model, round(_SCREENING_SHARE * self.episodes), step)
                has_hope = screened >= self.good - _SCREENING_MARGIN * (self.good - self.random)
                if has_hope and self.reward_of(model, self.episodes, step + 1) >= self.good:
                    return step
        return None


# The last three were set aside before the recipe was written, and must never be tuned on.
# fmt: off
TASKS = (
    Task("balance", "Dense continuous control", "balance", "3DBall", 200_000, 0.83, 18.08, 100),
    Task("push", "Sparse and discrete", "push", "PushBlock", 120_000, -0.87, 4.29, 200),
    Task("hopper", "Locomotion", "gym:Hopper-v5", "Walker", 400_000, 17, 700, 20),
    Task("lander", "LunarLander", "gym:LunarLanderContinuous-v3", "3DBall", 400_000, -210, 200, 25),
    Task("fetch", "Camera", "fetch", "GridWorld", 80_000, -0.04, 0.87, 200),
    Task("recall", "Memory", "recall", "Hallway", 25_000, 0.33, 0.93, 200,
         parameters={"decisions": 16}),
    Task("rescue", "POCA", "rescue", "DungeonEscape", 150_000, 0.21, 0.92, 200, False),
    Task("duel", "Self-play", "duel", "SoccerTwos", 400_000, -0.90, 0.70, 400, False),
    Task("pendulum", "Dense continuous control", "gym:InvertedPendulum-v5", "3DBall", 200_000, 5,
         950, 15, False),
)
# fmt: on
