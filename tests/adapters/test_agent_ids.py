"""Agents whose ids clash across teams, or who vanish with no terminal step."""

import contextlib
import itertools

import numpy as np
import pytest
from mlagents_envs.base_env import DecisionSteps, TerminalSteps

from simherd import UnityEnv
from simherd.adapters import agent_tracking
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.adapters.pettingzoo import HerdParallelEnv
from simherd.errors import ActionError
from tests.herd import internals
from tests.python_envs.envs import Teams


def vector(factory):
    return contextlib.closing(HerdVectorEnv([factory], autoreset_mode="SameStep", in_process=True))


def test_teams_that_share_ids_are_separate_environments():
    with vector(Teams) as envs:
        observations, _ = envs.reset()
        assert observations.tolist() == [[0, 0], [1, 0], [0, 1], [1, 1]]
        steps = [envs.step(np.zeros((4, 2))) for _ in range(6)]
        with pytest.raises(ActionError, match=r"0\.5 is no choice of MultiDiscrete"):
            envs.step(np.full((4, 2), 0.5))
    assert [(o.tolist(), r.tolist()) for o, r, *_ in steps] == [
        (observations.tolist(), [1, 10, 1, 10])
    ] * 6
    assert [done.sum() for _, _, done, *_ in steps] == [0, 0, 4] * 2


def test_an_agent_that_changes_its_team_keeps_its_place():
    class Swapping(Teams):
        def ids(self, team):
            return np.array([(team + self.count) % 2])

    with vector(Swapping) as envs:
        envs.reset()
        assert [envs.step(np.zeros((2, 2)))[0][:, 1].tolist() for _ in range(7)] == [[0, 1]] * 7


class Vanishing(Teams):
    """Agent 0 of team 0 stays. Team 1 is five new agents in each step, who are never seen again."""

    def ids(self, team):
        return 5 * self.count + np.arange(5) if team else np.zeros(1, int)

    def get_steps(self, behavior_name):
        return super().get_steps(behavior_name)[0], TerminalSteps.empty(self.spec)


@pytest.fixture
def small_limits(monkeypatch):
    internals.limit_silent_agents(monkeypatch, agents=20, steps=2)


def test_pettingzoo_truncates_vanished_agents_and_reuses_their_names(small_limits, said):
    truncated = set()
    with contextlib.closing(HerdParallelEnv(Vanishing, in_process=True)) as env:
        env.reset()
        for _ in range(40):
            cut = env.step({agent: [0, 0] for agent in env.agents})[3]
            truncated.update(agent for agent in cut if cut[agent])
        assert (env.agents, len(env.possible_agents) <= 26) == (["A_0"], True)
        assert truncated == set(env.possible_agents) - {"A_0"}
    assert ["stopped deciding" in message for message in said.messages] == [True]


def test_a_step_ends_if_the_only_live_agents_have_vanished(said):
    class OneLeaves(Teams):
        def get_steps(self, behavior_name):
            if self.count and behavior_name.endswith("1"):
                return DecisionSteps.empty(self.spec), TerminalSteps.empty(self.spec)
            return super().get_steps(behavior_name)

    with contextlib.closing(HerdParallelEnv(OneLeaves, in_process=True, timeout=0.05)) as env:
        env.reset()
        *_, last = (env.step({agent: [0, 0] for agent in env.agents}) for _ in range(4))
        assert (last[3], env.agents) == ({"A_team1_0": True, "A_team1_1": True}, [])
    assert "stopped deciding" in said.text


def test_a_crowd_that_takes_turns_has_not_vanished():
    episodes = agent_tracking.SilenceWatch()
    for turn in itertools.islice(itertools.cycle(range(50)), 200):
        episodes.note("A", ended=[], deciding=range(turn * 40, turn * 40 + 40))
        assert episodes.end_step() == []


def test_unity_env_cuts_off_only_the_agents_that_it_still_knows(small_limits, said, monkeypatch):
    class Failing(Vanishing):
        def step(self):
            super().step()
            assert self.count < 40

    internals.run_in_place_of_unity(monkeypatch, Failing)
    with UnityEnv(max_restarts=1) as env:
        while not env.last_cause:
            env.step()
        assert env.get_steps("A?team=0")[1].agent_id.tolist() == [0]
        assert env.get_steps("A?team=1")[1].agent_id.tolist() == list(range(181, 200))
    assert "They are forgotten" in said.text
