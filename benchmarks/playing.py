"""Plays an exported model on fresh episodes, with sampled actions and none of simherd's code."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np
import onnxruntime

from unity_stub.academy import Academy
from unity_stub.agent import Action, Agent, Behavior
from unity_stub.report import Report
from unity_stub.scenes import SCENES
from unity_stub.sensors import Reading
from unity_stub.side_channels import SideChannels

_FRESH_SEEDS = 10**6
"""Far from those that any training has used."""


class _Model:
    """An .onnx, and the memory of each agent that it plays."""

    def __init__(self, path: Path, seed: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        onnxruntime.set_seed(seed)
        self._session = onnxruntime.InferenceSession(path, options)
        self._shapes = {each.name: each.shape[1:] for each in self._session.get_inputs()}
        self._outputs = [each.name for each in self._session.get_outputs()]
        self.memories: defaultdict[int, Reading] = defaultdict(
            lambda: np.zeros(self._shapes["recurrent_in"], np.float32)
        )

    def act(self, ids: Sequence[int], readings: Sequence[Sequence[Reading]]) -> list[Action]:
        """Every discrete action is allowed, as no task has masks."""
        feed = {}
        for index, sensor in enumerate(map(np.stack, zip(*readings, strict=True))):
            feed[f"obs_{index}"] = sensor.astype(np.float32) / (255 if sensor.ndim == 4 else 1)
        if shape := self._shapes.get("action_masks"):
            feed["action_masks"] = np.ones((len(ids), *shape), np.float32)
        if "recurrent_in" in self._shapes:
            feed["recurrent_in"] = np.stack([self.memories[id_] for id_ in ids])
        outputs = dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        self.memories.update(zip(ids, outputs.get("recurrent_out", ()), strict=False))
        none = np.zeros((len(ids), 0))
        kinds = (outputs.get(f"{kind}_actions", none) for kind in ("continuous", "discrete"))
        return list(map(Action, *(each.tolist() for each in kinds)))


class _ModelBrain:
    """Lets a model play all agents of a scene, and notes the first episode of those in team 0."""

    def __init__(self, model: _Model) -> None:
        self.first_rewards: dict[int, float] = {}
        self._model = model
        self._waiting: dict[Agent, list[Reading]] = {}

    def register(self, behavior: Behavior) -> None:
        pass

    def put(self, agent: Agent, readings: Sequence[Reading]) -> None:
        if not agent.done:
            self._waiting[agent] = [each.copy() for each in readings]
            return
        self._model.memories.pop(agent.id, None)
        if agent.behavior.team == 0:
            self.first_rewards.setdefault(agent.id, agent.episode_reward + agent.reward)

    def decide(self) -> bool:
        waiting, self._waiting = self._waiting, {}
        if waiting:
            actions = self._model.act([agent.id for agent in waiting], list(waiting.values()))
            for agent, action in zip(waiting, actions, strict=True):
                agent.action = action
        return False


def mean_reward_in_scene(
    model: Path, scene_name: str, parameters: Mapping[str, float], episodes: int, seed: int
) -> float:
    """All episodes are played side by side, since the first to end would be the short ones."""
    scene, brain = SCENES[scene_name], _ModelBrain(_Model(model, seed))
    channels = SideChannels(Report(None), print)
    for key, value in (*scene.baseline_parameters, *parameters.items()):
        channels.fix_parameter(key, value)
    agents = episodes * scene.agents_per_game
    academy = Academy(scene, brain, channels, seed=_FRESH_SEEDS + seed, agents=agents)
    reported: list[float] = []
    academy.on_episode = lambda episode: reported.append(episode.reward)
    rewards = reported if scene.reports_own_episodes else brain.first_rewards.values()
    while len(rewards) < episodes:
        academy.step()
    return fmean(rewards)


def mean_reward_in_gym(model: Path, env_id: str, episodes: int, seed: int) -> float:
    policy, total = _Model(model, seed), 0.0
    envs: list[Any] = [gymnasium.make(env_id, disable_env_checker=True) for _ in range(episodes)]
    first_seed = _FRESH_SEEDS + 1000 * seed
    playing = {index: [env.reset(seed=first_seed + index)[0]] for index, env in enumerate(envs)}
    high = envs[0].action_space.high  # A model's actions run from -1 to 1.
    while playing:
        actions = policy.act(list(playing), list(playing.values()))
        for index, action in zip(list(playing), actions, strict=True):
            seen, reward, terminated, truncated, _ = envs[index].step(high * action.continuous)
            total += float(reward)
            playing[index] = [seen]
            if terminated or truncated:
                del playing[index]
    return total / episodes
