"""From models and settings, to figures."""

from __future__ import annotations

import logging
from typing import Any

import onnxruntime

from simherd.evaluation.contenders import Contenders
from simherd.evaluation.model import Model
from simherd.evaluation.play import Play
from simherd.evaluation.tally import Tally, estimate
from simherd.settings import RunSettings
from simherd.side_channels import IncomingMessage, StatsSideChannel
from simherd.training.curriculum import Curriculum
from simherd.training.parameters import Parameters
from simherd.training.simulators import launch_herd

_log = logging.getLogger(__name__)


class _UnreadStats(StatsSideChannel):
    def on_message_received(self, msg: IncomingMessage) -> None:
        """The game's own stats are no part of the figures, and must not pile up."""


def evaluate(
    contenders: Contenders, settings: RunSettings, episodes: int, deterministic: bool
) -> dict[str, Any]:
    """Plain data, as `--json` prints it."""
    env = settings.env_settings
    seed = env.draw_seed()
    onnxruntime.set_seed(seed)
    models = {name: Model(*each, deterministic) for name, each in contenders.by_behavior.items()}
    labels = {name: model.label for name, model in models.items()}
    _log.info("Playing %s, with seed %d.", "; ".join(dict.fromkeys(labels.values())), seed)
    curriculum, parameters = Curriculum(settings), Parameters(settings, seed)
    if contenders.lessons is not None:
        curriculum.resume(contenders.lessons)
    curriculum.announce()
    parameters.send(curriculum.samplers)
    stats = [_UnreadStats() for _ in range(env.num_envs)]
    with launch_herd(settings, seed, None, stats, parameters) as herd:
        play = Play(models, episodes, contenders.any_name, settings.simherd.float_image_order)
        tallies = play.run(herd, env.timeout_wait)
    return {
        "models": labels,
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
