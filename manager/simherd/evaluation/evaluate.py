"""From a run or a model, and settings, to figures."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime

from simherd.errors import SettingsError
from simherd.evaluation.model import Model
from simherd.evaluation.play import Play
from simherd.evaluation.tally import Tally, estimate
from simherd.settings import RunSettings
from simherd.side_channels import StatsSideChannel
from simherd.training.curriculum import Curriculum
from simherd.training.parameters import Parameters
from simherd.training.simulators import launch_herd


class Contender(NamedTuple):
    content: bytes
    label: str


class Contenders(NamedTuple):
    by_behavior: dict[str, Contender]
    any_name: bool
    lessons: Mapping[str, int] | None


def model_file(path: Path, behavior: str | None) -> Contenders:
    try:
        contender = Contender(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    return Contenders({behavior or path.stem: contender}, behavior is None, None)


def models_of_run(run: Path, step: int | None, best: bool, behavior: str | None) -> Contenders:
    from simherd.training.exports import export_run  # Only this needs torch.

    exports = export_run(run, step, best, behavior)
    checkpoints = [each.checkpoint for each in exports]
    by_behavior = {
        checkpoint.behavior: Contender(model, f"{run}, step {checkpoint.step}")
        for checkpoint, model, _ in exports
    }
    return Contenders(by_behavior, False, max(checkpoints, key=lambda each: each.saved_at).lessons)


def evaluate(
    contenders: Contenders, settings: RunSettings, episodes: int, deterministic: bool
) -> dict[str, Any]:
    """Plain data, as `--json` prints it."""
    env = settings.env_settings
    seed = secrets.randbelow(10_000) if env.seed == -1 else env.seed
    onnxruntime.set_seed(seed)
    models = {name: Model(*each, deterministic) for name, each in contenders.by_behavior.items()}
    curriculum, parameters = Curriculum(settings), Parameters(settings, seed)
    if contenders.lessons is not None:
        curriculum.resume(contenders.lessons)
    curriculum.announce()
    parameters.send(curriculum.samplers)
    stats = [StatsSideChannel() for _ in range(env.num_envs)]
    with launch_herd(settings, seed, None, stats, parameters) as herd:
        tallies = Play(models, episodes, contenders.any_name).run(herd, env.timeout_wait)
    return {
        "models": {name: model.label for name, model in models.items()},
        "seed": seed,
        "deterministic": deterministic,
        "lessons": curriculum.numbers,
        "behaviors": {key: _figures(tally) for key, tally in tallies.items()},
    }


def _figures(tally: Tally) -> dict[str, Any]:
    episodes = tally.finished
    stayed = [episode for episode in episodes if not episode.left_early] or episodes
    return {
        "episodes": len(episodes),
        "lost_episodes": tally.lost,
        "reward": estimate([episode.reward for episode in episodes])._asdict(),
        "group_reward": estimate([episode.group_reward for episode in stayed])._asdict(),
        "length": estimate([episode.length for episode in episodes])._asdict(),
    }
