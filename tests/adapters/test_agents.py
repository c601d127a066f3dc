"""The vector and PettingZoo adapters over Unity and BaseEnv sources."""

import contextlib
import os
import signal
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo.test import parallel_api_test

from simherd import UnityPlayer
from simherd.adapters.agent_tracking import AgentPositions
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.adapters.pettingzoo import HerdParallelEnv
from tests.python_envs.envs import Counter, Pair
from tests.support import free_ports, stub_reports


def player(scene, *args):
    return UnityPlayer(f"stub:{scene}", args=args, base_port=free_ports(2))


def vector(*args, **options):
    return contextlib.closing(HerdVectorEnv(*args, **options))


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_agent_is_an_environment_whose_returns_are_the_simulators(mode, tmp_path):
    source = player("balance", "--report", tmp_path, "--report-episodes")
    with vector([source] * 2, autoreset_mode=mode, seed=1) as envs:
        assert (envs.num_envs, envs.single_action_space) == (24, spaces.Box(-1, 1, (2,)))
        envs.reset()
        envs.action_space.seed(0)
        returns, finished = np.zeros(24), []
        for _ in range(60):
            observations, rewards, terminated, truncated, _ = envs.step(envs.action_space.sample())
            assert observations in envs.observation_space
            returns += rewards
            finished += returns[terminated | truncated].tolist()
            returns[terminated | truncated] = 0
    at_the_simulator = [episode["reward"] for episode in stub_reports(tmp_path, "episode")]
    assert len(finished) > 24
    np.testing.assert_allclose(sorted(finished), sorted(at_the_simulator), atol=1e-4)


def test_a_seed_repeats_a_unity_episode():
    with vector([player("balance")]) as envs:
        first, again, other = (envs.reset(seed=seed)[0] for seed in (4, 4, 5))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_sensors_masks_and_teams():
    with vector([player("probe")], images="uint8") as envs:
        observations, infos = envs.reset()
        for _ in range(6):
            assert observations in envs.observation_space
            np.testing.assert_array_equal(envs.call("action_masks"), infos["action_mask"])
            observations, *_, infos = envs.step(envs.action_space.sample())
            if not infos["action_mask"].all():
                break
        assert (envs.num_envs, infos["action_mask"].shape) == (4, (4, 5))
        assert not infos["action_mask"].all()
        assert set(envs.single_action_space) == {"continuous", "discrete"}
        assert np.uint8 in [values.dtype for values in observations.values()]


def test_a_crash_truncates_that_players_agents(tmp_path):
    with vector([player("balance")] * 2, autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        before, _ = envs.reset()
        os.kill(envs.workers[1].simulator_pid, signal.SIGKILL)
        *_, truncated, infos = envs.step(np.zeros((24, 2)))
        assert truncated.tolist() == [False] * 12 + [True] * 12
        assert infos["env_exited"][12].signal == "SIGKILL"
        np.testing.assert_array_equal(infos["final_obs"][12], before[12])
        assert not envs.step(np.zeros((24, 2)))[3].any()


def test_a_base_env_keeps_next_step_semantics():
    with vector([Pair], in_process=True) as envs:
        envs.reset()
        steps = [envs.step(np.array([[0.25], [0.5]])) for _ in range(5)]
    seen = [(o[1, 0], reward[1], done[1]) for o, reward, done, *_ in steps]
    # The step after an ending takes a neutral action, whose reward joins the next step's.
    assert seen == [
        (0.5, 1, False),
        (0.5, 1, False),
        (10.5, 5, True),
        (0, 0, False),
        (0.5, 2, False),
    ]


def test_respawned_agents_take_the_vacated_places():
    positions = AgentPositions()
    assert positions.assign([8, 2, 5]) == [2, 0, 1]
    assert [positions.release(agent) for agent in (2, 5, 99)] == [0, 1, None]
    assert (positions.assign([9, 8, 2]), positions.size) == ([1, 2, 0], 3)


@pytest.mark.parametrize("source", ["balance", "corridor", "harbor", "probe", Pair, Counter])
def test_pettingzoos_own_test_passes(source):
    source = player(source) if isinstance(source, str) else source
    with contextlib.closing(HerdParallelEnv(source, seed=0)) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "No agents present but not all possible_agents")
        parallel_api_test(env, num_cycles=60)
        assert env.reset()[0].keys() == set(env.agents) != set()


def test_in_pettingzoo_a_crash_truncates_everyone_and_reset_goes_on():
    with contextlib.closing(HerdParallelEnv(player("balance", "--fault", "exit:3@2"))) as env:
        env.reset()
        *_, truncated, infos = env.step({agent: np.zeros(2) for agent in env.agents})
        assert (list(truncated.values()), env.agents) == ([True] * 12, [])
        assert infos["3DBall_0"]["env_exited"].exit_code == 3
        assert list(env.reset()[0]) == env.possible_agents == [f"3DBall_{n}" for n in range(12)]
