"""Launches the simulators, plays the models, and computes the figures."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from simherd.checkpoints.model_sources import ModelSources
from simherd.cli.evaluation.compare import compare
from simherd.cli.evaluation.figures import EpisodeSample
from simherd.cli.evaluation.play import Evaluation
from simherd.errors import SettingsError
from simherd.reporting.estimates import estimate
from simherd.settings import RunSettings
from simherd.training.curriculum import Curriculum
from simherd.training.simulators import launch_simulators
from simherd.unity_models.model import Model, runtime

_log = logging.getLogger("simherd.evaluation.evaluate")


def evaluate(
    played: Sequence[tuple[str, ModelSources]],
    settings: RunSettings,
    episodes: int,
    deterministic: bool,
) -> dict[str, Any]:
    """Plays `episodes` episodes for each team, and returns the figures as `--json` prints them.

    All that are `played`, each under its name, get one seed and the lessons of the first run.
    """
    seed = settings.env_settings.draw_seed()
    lessons = next((each.lessons for _, each in played if each.lessons is not None), None)
    for _, sources in played[1:]:  # Refuses a bad one before the first has played.
        for each in sources.by_behavior.values():
            Model(each.content, each.label, deterministic)
    named = [(name, set(each.by_behavior)) for name, each in played if not each.any_name]
    for name, behaviors in named[1:]:
        if behaviors.isdisjoint(named[0][1]):
            raise SettingsError(
                f"{name} has models of {', '.join(sorted(behaviors))}, and {named[0][0]} of "
                f"{', '.join(sorted(named[0][1]))}, so they cannot be compared. Name the .onnx "
                "files if one behavior was only renamed."
            )
    results = [
        _play(sources._replace(lessons=lessons), settings, seed, episodes, deterministic)
        for _, sources in played
    ]
    if len(results) == 1:
        return results[0][0]
    names = [name for name, _ in played]
    return {
        "seed": seed,
        "results": [{"name": name} | own for name, (own, _) in zip(names, results, strict=True)],
        "comparisons": compare(names, [samples for _, samples in results]),
    }


def _play(
    sources: ModelSources, settings: RunSettings, seed: int, episodes: int, deterministic: bool
) -> tuple[dict[str, Any], Mapping[str, EpisodeSample]]:
    runtime().set_seed(seed)
    models = {
        name: Model(each.content, each.label, deterministic)
        for name, each in sources.by_behavior.items()
    }
    labels = {name: model.label for name, model in models.items()}
    _log.info("Playing %s, with seed %d.", "; ".join(dict.fromkeys(labels.values())), seed)
    curriculum = Curriculum(settings)
    if sources.lessons is not None:
        curriculum.resume(sources.lessons)
    curriculum.announce()
    simulators = launch_simulators(
        settings, seed=seed, samplers=curriculum.samplers, keeps_stats=False
    )
    with simulators.herd as herd:
        evaluation = Evaluation(
            models, episodes, sources.any_name, settings.simherd.float_image_order
        )
        samples = evaluation.run(herd, settings.env_settings.timeout_wait)
    figures = {
        "models": labels,
        "seed": seed,
        "deterministic": deterministic,
        "lessons": curriculum.numbers,
        "behaviors": {key: _figures(sample) for key, sample in samples.items()},
    }
    return figures, samples


def _figures(sample: EpisodeSample) -> dict[str, Any]:
    episodes = sample.finished
    stayed = [episode for episode in episodes if not episode.left_early] or episodes
    return {
        "episodes": len(episodes),
        "lost_episodes": sample.lost,
        "reward": estimate([episode.reward for episode in episodes])._asdict(),
        "group_reward": estimate([episode.group_reward for episode in stayed])._asdict(),
        "length": estimate([episode.length for episode in episodes])._asdict(),
    }
