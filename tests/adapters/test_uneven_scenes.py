"""Scenes whose agents respawn, take turns or come late, as vector environments."""

import contextlib
import json

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from mlagents_envs.base_env import (
    ActionSpec,
    BaseEnv,
    DecisionSteps,
    TerminalSteps,
)
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from simherd import UnityPlayer, UsageError, export_onnx
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.adapters.sb3 import HerdVecEnv
from simherd.cli.main import main
from simherd.side_channels import StatsSideChannel
from tests.exporting.models import behavior, run
from tests.support import free_ports, read_jsonl

pytestmark = pytest.mark.usefixtures("log_put_back")
MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def player(scene, *args):
    return UnityPlayer(f"stub:{scene}", args=args, base_port=free_ports(2))


def random_actions(envs, infos, random):
    actions = envs.action_space.sample()
    if isinstance(actions, dict) or "action_mask" not in infos:
        return actions
    scores = random.random(infos["action_mask"].shape) * infos["action_mask"]
    sizes = np.ravel(getattr(envs.single_action_space, "nvec", scores.shape[1]))
    choices = [each.argmax(1) for each in np.split(scores, sizes.cumsum()[:-1], 1)]
    return np.stack(choices, 1).reshape(actions.shape)


def play(envs, steps):
    """Returns the reward and the totals of each finished episode, and the number of fillers."""
    random, returns = np.random.default_rng(0), np.zeros(envs.num_envs)
    finished, fillers = [], 0
    envs.action_space.seed(0)
    _, infos = envs.reset(seed=1)
    for _ in range(steps):
        was_deciding = infos["deciding"]
        _, rewards, terminated, truncated, infos = envs.step(random_actions(envs, infos, random))
        assert not (infos["filler"] == was_deciding).any()
        returns, fillers = returns + rewards, fillers + infos["filler"].sum()
        for row in np.flatnonzero(terminated | truncated):
            totals = infos.get("final_info", infos)["agent_episode"]
            assert totals["r"][row] == pytest.approx(returns[row])
            finished.append((round(returns[row], 4), totals["l"][row]))
            returns[row] = 0
    return finished, fillers


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("scene", "name", "rows"),
    [("corridor", None, 16), ("harbor", "Tug", 8), ("harbor", "Crane", 8)],
)
def test_each_agents_return_and_length_are_the_stubs_own(scene, name, rows, mode, tmp_path):
    source = player(scene, "--report", tmp_path, "--report-episodes")
    with contextlib.closing(HerdVectorEnv([source], autoreset_mode=mode, behavior=name)) as envs:
        assert envs.num_envs == rows
        finished, fillers = play(envs, 300)
        report = read_jsonl(tmp_path / f"{envs.workers[0].simulator_pid}.jsonl")
    episodes = [each for each in report if each["event"] == "episode"]
    own = [
        (each["reward"], each["length"]) for each in episodes if name in (None, each["behavior"])
    ]
    assert len(finished) > 50
    assert fillers or name
    np.testing.assert_allclose(
        sorted(finished), sorted((round(r, 4), n) for r, n in own), atol=2e-4
    )


@pytest.mark.parametrize("mode", MODES)
def test_members_that_join_late_are_counted_and_get_their_groups_reward(mode, tmp_path):
    source = player("rescue", "--report", tmp_path, "--report-episodes")
    with contextlib.closing(
        HerdVectorEnv([source], autoreset_mode=mode, add_group_reward=True)
    ) as envs:
        assert envs.num_envs == 36
        finished, fillers = play(envs, 100)
    assert fillers
    # Each decision that an agent survives pays 0.01, and the group gets 0, 0.5 or 1.
    extras = {round(reward - 0.01 * length, 2) for reward, length in finished}
    assert extras == {-0.01, 0, 0.5, 1}


class Turns(BaseEnv):
    """Agents decide one at a time, and are paid their own action later. Episodes have 3 turns."""

    behavior_specs = {"Player": behavior((1,))._replace(action_spec=ActionSpec(1, ()))}  # noqa: RUF012
    agents, joins_at = 2, 0

    def reset(self):
        self.turn, self.owed, self.ended = 0, {}, []

    def step(self):
        self.turn += 1
        self.ended = [agent for agent, owed in self.owed.items() if len(owed) == 3]
        self.last = {agent: self.owed.pop(agent)[-1] for agent in self.ended}

    @property
    def mover(self):
        return self.turn % (self.agents if self.turn >= self.joins_at else 1)

    def get_steps(self, name):
        def columns(agents, rewards):
            count = len(agents)
            values = [np.full((count, 1), self.turn, np.float32)]
            return (
                values,
                np.float32(rewards),
                np.int32(agents),
                np.zeros(count, np.int32),
                np.zeros(count, np.float32),
            )

        obs, reward, ids, *group = columns([self.mover], self.owed.get(self.mover, [0.5])[-1:])
        last_obs, last_reward, ended, *last_group = columns(
            self.ended, [self.last[each] for each in self.ended]
        )
        interrupted = np.zeros(len(ended), bool)
        return (
            DecisionSteps(obs, reward, ids, None, *group),
            TerminalSteps(last_obs, last_reward, interrupted, ended, *last_group),
        )

    def set_actions(self, name, action):
        self.owed.setdefault(self.mover, []).append(float(action.continuous[0, 0]))

    def set_action_for_agent(self, name, agent_id, action):
        self.set_actions(name, action)

    def close(self):
        self.reset()


class Latecomer(Turns):
    joins_at = 5


def test_agents_that_take_turns_each_get_their_own_actions_and_rewards():
    with contextlib.closing(HerdVecEnv([Turns], in_process=True)) as envs:
        assert envs.reset().tolist() == [[0], [0]]
        steps = [envs.step(np.array([[0.1], [-0.2]])) for _ in range(6)]
    fillers = [[info["filler"] for info in infos] for *_, infos in steps]
    assert fillers == [[False, True], [True, False]] * 3
    totals = [info["episode"] for *_, infos in steps for info in infos if "episode" in info]
    # The 0.5 comes before an episode's first action, and so belongs to no step.
    assert [(round(each["r"], 4), each["l"]) for each in totals] == [(0.3, 3), (-0.6, 3)]
    assert sum(rewards[1] for _, rewards, *_ in steps) == pytest.approx(-0.6)


def test_sb3_counts_no_filler_in_an_episodes_length():
    with contextlib.closing(HerdVecEnv([Turns], in_process=True)) as envs:
        model = PPO("MlpPolicy", envs, n_steps=16, batch_size=32, n_epochs=1).learn(32)
        _, lengths = evaluate_policy(model, envs, 4, return_episode_rewards=True)
    assert {*lengths} == {each["l"] for each in model.ep_info_buffer} == {3}


@pytest.mark.parametrize(("agents", "rows"), [(None, 1), (2, 2)])
def test_an_agent_that_comes_too_late_to_be_counted_is_warned_of(agents, rows, said):
    with contextlib.closing(HerdVectorEnv([Latecomer], in_process=True, agents=agents)) as envs:
        assert envs.num_envs == rows
        assert play(envs, 40)[0]
    assert said.text.count("agents=N") == (agents is None)


def test_several_behaviors_at_the_start_are_refused_and_later_ones_warned_of(said):
    with pytest.raises(UsageError, match=r"behavior=.*HerdParallelEnv"):
        HerdVectorEnv([player("load", "--behavior-name", "A", "--behavior-name", "B")])
    with contextlib.closing(HerdVectorEnv([player("harbor")])) as envs:
        play(envs, 50)
    assert said.text.count("Only Tug is steered") == 1


def test_the_games_stats_reach_info_unless_a_channel_of_the_users_takes_them(said):
    for channels in ([], [StatsSideChannel()]):
        with contextlib.closing(HerdVecEnv([player("balance")], side_channels=channels)) as envs:
            envs.reset()
            infos = [info for _ in range(30) for info in envs.step(np.ones((12, 2)))[3]]
        speeds = [info["stats"]["Balance/Fall Speed"] for info in infos if "stats" in info]
        assert bool(speeds) != bool(channels and channels[0].stats)
    assert not [each for each in said.records if each.levelname == "WARNING"]


def test_a_step_can_be_sent_and_waited_for_apart():
    with contextlib.closing(HerdVectorEnv([Turns], in_process=True)) as envs:
        RecordEpisodeStatistics(envs).reset()
        with pytest.raises(NoAsyncCallError):
            envs.step_wait()
        envs.step_async(np.zeros((2, 1)))
        with pytest.raises(AlreadyPendingCallError):
            envs.step_async(np.zeros((2, 1)))
        assert envs.step_wait()[0].tolist() == [[0], [1]]


def test_hybrid_actions_are_scores_that_the_export_maps_back(tmp_path):
    with contextlib.closing(HerdVecEnv([player("harbor")], behavior="Tug")) as envs:
        assert envs.action_space.shape == (5,)
        observations = envs.reset()
        cargo = observations["obs_0"]
        scored = envs.step(np.concatenate([np.zeros((8, 2)), cargo], 1))[1]
        named = envs.step([{"continuous": [0, 0], "discrete": each.argmax()} for each in cargo])[1]
        assert np.median(scored) == np.median(named) == pytest.approx(-0.02)  # The right flag.
        model = PPO("MultiInputPolicy", envs, seed=0)
        path = export_onnx(model, tmp_path / "Tug.onnx")
    expected, _ = model.predict(observations, deterministic=True)
    outputs = run(path, *observations.values())
    np.testing.assert_allclose(
        outputs["deterministic_continuous_actions"], expected[:, :2], atol=1e-5
    )
    assert (
        outputs["deterministic_discrete_actions"][:, 0].tolist()
        == expected[:, 2:].argmax(1).tolist()
    )
    repeated = run(path, *(values.repeat(20, 0) for values in observations.values()))
    assert set(repeated["discrete_actions"].ravel()) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scene", "name", "algorithm", "policy", "steps", "solved"),
    [
        ("corridor", "Corridor", MaskablePPO, "MlpPolicy", 25_000, 0.77),
        ("harbor", "Tug", PPO, "MultiInputPolicy", 30_000, 1.44),
    ],
)
def test_sb3_solves_the_scene_and_its_export_does(
    scene, name, algorithm, policy, steps, solved, tmp_path, free_port, capsys
):
    with contextlib.closing(HerdVecEnv([player(scene)], behavior=name)) as envs:
        options = {"n_steps": 1024 // envs.num_envs, "batch_size": 256, "gamma": 0.95}
        model = algorithm(policy, envs, learning_rate=3e-3, seed=0, **options).learn(steps)
        path = export_onnx(model, tmp_path / f"{name}.onnx")
    flags = ["--env", f"stub:{scene}", "--base-port", str(free_port), "--seed", "0", "--json"]
    capsys.readouterr()
    assert main(["eval", str(path), "--behavior", name, *flags]) == 0
    figures = json.loads(capsys.readouterr().out)["behaviors"][f"{name}?team=0"]
    assert figures["reward"]["mean"] > solved
