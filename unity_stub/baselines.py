"""What random play and the scripted experts score: `python -m unity_stub.baselines`."""

import argparse
import json
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from unity_stub.agent import Episode
from unity_stub.offline import Policy, ScriptedBrain
from unity_stub.scene_flags import positive_int
from unity_stub.scenes import SCENES, Scene

_EPISODES = 500


class Baseline(NamedTuple):
    """Mean episode rewards. `solved` is 90% of the way from `random` to `expert`."""

    random: float
    expert: float
    solved: float


def measure(scene_name: str, episodes: int = _EPISODES, seed: int = 0) -> dict[str, Baseline]:
    """Play both policies offline, for `episodes` episodes of each behavior's team 0."""
    scene = SCENES[scene_name]
    random = _mean_rewards(scene, scene.random_action, episodes, seed)
    expert = _mean_rewards(scene, scene.expert, episodes, seed)
    return {
        name: Baseline(low, expert[name], low + 0.9 * (expert[name] - low))
        for name, low in random.items()
    }


def _mean_rewards(scene: type[Scene], policy: Policy, episodes: int, seed: int) -> dict[str, float]:
    rewards: dict[str, list[float]] = {behavior.name: [] for behavior in scene.behaviors}

    def note(episode: Episode) -> None:
        if episode.behavior.team == 0:  # the mean over both sides of a zero-sum game is always 0
            rewards[episode.behavior.name].append(episode.reward)

    academy = ScriptedBrain(scene, policy, seed=seed, agents=scene.agents_per_area).academy
    academy.on_episode = note
    for key, value in scene.baseline_parameters:
        academy.channels.fix_parameter(key, value)
    while min(map(len, rewards.values())) < episodes:
        academy.step()
    return {name: fmean(values[:episodes]) for name, values in rewards.items()}


def main(argv: Sequence[str] | None = None) -> None:
    """Print the baselines of one scene, or of all."""
    parser = argparse.ArgumentParser(prog="python -m unity_stub.baselines")
    parser.add_argument("scene", nargs="?", choices=SCENES)
    parser.add_argument("--episodes", type=positive_int, default=_EPISODES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true", help="print {scene: {behavior: figures}}")
    options = parser.parse_args(argv)

    scenes = [options.scene] if options.scene else SCENES
    measured = {scene: measure(scene, options.episodes, options.seed) for scene in scenes}
    if options.json:
        plain = {
            scene: {name: baseline._asdict() for name, baseline in baselines.items()}
            for scene, baselines in measured.items()
        }
        print(json.dumps(plain, indent=2))
        return
    print(f"{'scene':10}{'behavior':10}{'random':>9}{'expert':>9}{'solved':>9}")
    for scene, baselines in measured.items():
        for name, baseline in baselines.items():
            print(f"{scene:10}{name:10}" + "".join(f"{value:9.3f}" for value in baseline))


if __name__ == "__main__":
    main()
