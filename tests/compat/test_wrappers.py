"""The Gym and PettingZoo wrappers have the interfaces of 1.1.0. Each script asserts for itself."""

import textwrap

START = """
import sys
import numpy as np
import pytest
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.envs.unity_aec_env import UnityAECEnv
from mlagents_envs.envs.unity_gym_env import ActionFlattener, UnityGymException, UnityToGymWrapper
from mlagents_envs.envs.unity_parallel_env import UnityParallelEnv
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

def unity(scene, *arguments):
    common = {"base_port": int(sys.argv[1]), "side_channels": [StatsSideChannel()]}
    return UnityEnvironment(f"stub:{scene}", additional_args=arguments, **common)
"""


def check(run_script, port, text):
    assert run_script(f"{START}{textwrap.dedent(text)}print('end')", port).stdout == "end\n"


def test_the_gym_wrapper(run_script, free_port):
    text = """
        env = UnityToGymWrapper(unity("picture", "--agents", "1"), uint8_visual=True)
        observation, done = env.reset(), False
        while not done:
            assert observation in env.observation_space and env.render() is observation
            observation, reward, done, info = env.step(env.action_space.sample())
            assert reward == info["step"].reward[0]
        with pytest.raises(UnityGymException, match="Call reset"):
            env.step(0)
        assert env.reset().dtype == np.uint8
        env.close()
        with pytest.raises(UnityGymException, match="has 12. Use simherd's HerdVecEnv"):
            UnityToGymWrapper(unity("balance"))
        assert ActionFlattener([2, 3]).lookup_action(np.int64(4)) == [1, 1]
    """
    check(run_script, free_port, text)


def test_the_parallel_wrapper_sends_every_value_of_an_action(run_script, free_port):
    text = """
        plain = unity("balance")
        plain.step(), plain.reset()
        env = UnityParallelEnv(unity("balance"))
        observations = env.reset()
        assert list(env.side_channel) == ["StatsSideChannel"]
        assert sorted(observations) == env.agents == env.possible_agents and env.num_agents == 12
        for _ in range(5):
            observations, rewards, dones, infos = env.step(dict.fromkeys(env.agents, [0.5, -0.25]))
            plain.set_actions("3DBall?team=0", ActionTuple(np.tile([0.5, -0.25], (12, 1))))
            plain.step()
        decisions, _ = plain.get_steps("3DBall?team=0")
        agent = f"3DBall?team=0?agent_id={decisions.agent_id[3]}"
        assert (observations[agent] == decisions.obs[0][3]).all()
        assert (rewards[agent], dones[agent]) == (decisions.reward[3], False)
        assert infos[agent] == {"behavior_name": "3DBall?team=0", "group_id": 0, "group_reward": 0}
        with pytest.raises(Exception, match="is not in Box"):
            env.step({agent: [2, 0]})
        env.close(), env.close()
    """
    check(run_script, free_port, text)


def test_the_aec_wrapper_takes_turns_with_masks_and_both_kinds_of_action(run_script, free_port):
    text = """
        for scene in ("corridor", "harbor"):
            env = UnityAECEnv(unity(scene), seed=1)
            assert env.reset() is None
            endings = 0
            for agent in env.agent_iter(3000):
                observation, reward, done, info = env.last()
                if isinstance(observation, dict):
                    assert sorted(observation) == ["action_mask", "observation"]
                endings += "interrupted" in info
                env.step(None if done else env.action_space(agent).sample())
            assert endings
            env.close()
    """
    check(run_script, free_port, text)


def test_a_subclass_of_the_gym_wrapper_replaces_its_parts(run_script, free_port):
    text = """
        class Red(UnityToGymWrapper):
            action_space = property(lambda self: self._action_space.n)

            def _check_agents(self, agents):
                self._observation_space = agents

            def _preprocess_single(self, image):
                return super()._preprocess_single(0 * image[:1] + 0.5)

        with Red(unity("fetch"), uint8_visual=True) as env:
            assert (env.observation_space, env.action_space) == (9, 4)
            assert env.reset().tolist() == np.full((1, 28, 28), 127).tolist()
    """
    check(run_script, free_port, text)
