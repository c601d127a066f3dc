"""Plays exported models on `duel`, with no trainer. A part of `capabilities`."""

from pathlib import Path
from statistics import fmean

import numpy as np
import onnxruntime

from unity_stub.agent import Action, Agent
from unity_stub.offline import ScriptedBrain
from unity_stub.scenes import SCENES, Scene

GAMES = 400


def mean_result(model: Path, opponent: Path | None) -> float:
    """From -1 to 1, with sampled actions. Without an `opponent`, against the scene's script."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.set_seed(1)
    sessions = [onnxruntime.InferenceSession(path, options) for path in (model, opponent or model)]

    def choose(scene: Scene, agent: Agent) -> Action:
        (reading,) = scene.observe(agent)
        allowed = np.ones((1, sum(agent.behavior.branches)), np.float32)
        feed = {"obs_0": np.asarray(reading, np.float32)[None], "action_masks": allowed}
        (chosen,) = sessions[agent.behavior.team].run(["discrete_actions"], feed)
        return Action(discrete=chosen[0].tolist())

    results: list[float] = []
    academy = ScriptedBrain(SCENES["duel"], choose, seed=1, agents=32).academy
    academy.channels.fix_parameter("scripted_opponent", float(opponent is None))
    academy.on_episode = lambda game: results.extend([game.reward] * (game.behavior.team == 0))
    while len(results) < GAMES:
        academy.step()
    return fmean(results)
