import copy

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from simherd import EnvExitedError, UnityPlayer
from simherd.adapters.sb3 import HerdVecEnv
from tests.adapters.helpers import BOX, assert_same, kill
from tests.python_envs.envs import Counter, Sampled


@pytest.fixture(autouse=True)
def one_torch_thread():
    """More would spin against the workers and the other tests."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "space",
    [BOX, spaces.Discrete(3), spaces.Dict(a=BOX, b=spaces.Discrete(2)), spaces.Tuple((BOX, BOX))],
)
def test_it_gives_what_dummy_vec_env_does(space):
    sources = [lambda: TimeLimit(Sampled(copy.deepcopy(space), BOX), 4)] * 3
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (30, 3, *BOX.shape))
    seen = []
    for envs in (HerdVecEnv(sources, envs_per_worker=2, in_process=True), DummyVecEnv(sources)):
        envs.seed(3)
        envs.set_options([{"a": 1}, {}, {}])
        envs.set_attr("label", "x", indices=[0, 2])
        steps = [(envs.reset(), copy.deepcopy(envs.reset_infos))]
        steps += [(*envs.step(action), copy.deepcopy(envs.reset_infos)) for action in actions]
        steps = [
            (dict(first) if isinstance(first, dict) else first, *rest) for first, *rest in steps
        ]
        for _, *_, infos, _ in steps[1:]:
            for info in infos:
                info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
        calls = (
            envs.get_attr("label", [2, -3]),
            envs.env_method("scaled", 2, offset=1, indices=1),
            [envs.has_attr("gain"), envs.has_attr("label"), envs.render_mode],
            envs.env_is_wrapped(TimeLimit) + envs.env_is_wrapped(Monitor),
            envs.render(),
        )
        seen.append((steps, calls))
        envs.close()
    assert_same(*seen)


def loose(space, observation):
    class Loose(Counter):
        observation_space = space

        def reset(self, *, seed=None, options=None):
            return observation, {}

    return [Loose] * 2


def test_loose_observations_are_taken_as_dummy_vec_env_does():
    one, byte = spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (2,), np.uint8)
    assert_same(
        HerdVecEnv(loose(one, 3.0), in_process=True).reset(), DummyVecEnv(loose(one, 3.0)).reset()
    )
    sources = loose(spaces.Dict(a=one, b=byte), {"a": 3.0, "b": np.ones((1, 2))})
    assert_same(HerdVecEnv(sources, in_process=True).reset(), dict(DummyVecEnv(sources).reset()))
    with pytest.raises(EnvExitedError, match=r"observation\['b'\] of shape \(3,\)"):
        HerdVecEnv(loose(spaces.Dict(b=byte), {"b": np.ones(3)}), in_process=True).reset()


def test_a_call_in_the_middle_of_a_step_is_not_taken_for_a_loss():
    envs = HerdVecEnv([Counter], in_process=True)
    envs.reset()
    envs.step_async(np.zeros(1))
    envs.get_attr("label")
    with pytest.raises(ValueError, match="between step_async"):
        envs.step_wait()


def test_a_restart_is_a_time_limit_with_its_cause():
    envs = HerdVecEnv([Counter] * 2)
    envs.reset()
    envs.step(np.zeros(2))
    kill(envs, 0)
    observations, _, dones, infos = envs.step(np.zeros(2))
    assert (observations[:, 0].tolist(), dones.tolist()) == ([0, 2], [True, False])
    assert (infos[0]["TimeLimit.truncated"], infos[0]["terminal_observation"][0]) == (True, 1)
    assert infos[0]["env_exited"].signal == "SIGKILL"
    assert envs.env_is_wrapped(Monitor) == [False, False]
    libraries = psutil.Process(envs.workers[1].pid).memory_maps()
    assert not any("libtorch" in each.path for each in libraries)
    envs.close()


@pytest.mark.slow
def test_ppo_learns_through_make_vec_env():
    options = {"envs_per_worker": 4}
    envs = make_vec_env("CartPole-v1", 4, seed=0, vec_env_cls=HerdVecEnv, vec_env_kwargs=options)
    assert envs.env_is_wrapped(Monitor) == [True] * 4
    model = PPO("MlpPolicy", envs, n_steps=256, n_epochs=4, learning_rate=2e-3, seed=0).learn(5000)
    envs.close()
    assert np.mean([episode["r"] for episode in list(model.ep_info_buffer)[-20:]]) > 40


@pytest.mark.slow
def test_ppo_runs_on_unity_agents(free_port):
    envs = VecMonitor(HerdVecEnv([UnityPlayer("stub:balance", base_port=free_port)]))
    model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0).learn(12 * 64)
    envs.close()
    assert (model.n_envs, len(model.ep_info_buffer) > 10) == (12, True)
