from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from simherd.rollouts.carryover import EpisodeSums
from simherd.rollouts.rollout import PARTIAL
from simherd.rollouts.row_pool import RowPool
from simherd.settings.parameters import Sampler
from simherd.training.curriculum import stamp_of
from tests.learning.builders import new_algorithm
from tests.training.scripted import POLICY, Step, collecting, train

MEMORY = {"hidden_units": 8, "memory": {"sequence_length": 2, "memory_size": 4}}


def trajectories(rollout):
    """Each one's first input, with its final observation's."""
    parts = np.split(rollout.observations[0][:, 0], rollout.lengths.cumsum()[:-1])
    finals = rollout.final_observations[0][:, 0].tolist()
    return [[*part.tolist(), final] for part, final in zip(parts, finals, strict=True)]


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_the_simulator_gets_the_actions_that_are_learned_from_at_its_own_scale(trainer_type):
    with collecting(lambda t, _: [Step(0, [0.5])], 50, trainer_type=trainer_type) as run:
        weights = run.algorithm.actor.state_dict()
        weights.get("head.continuous.log_std", np.zeros(1))[:] = 1
        run.collector.load_weights(POLICY, weights, 1)
        learned = run.until_step(50).all.continuous[:, 0]
    sent = np.concatenate(run.envs[0].actions)[:50]
    if trainer_type == "ppo":
        assert np.abs(learned).max() > 3
        learned = learned.clip(-3, 3) / 3
    np.testing.assert_allclose(sent, learned, rtol=1e-6)
    assert 0.9 < np.abs(sent).max() <= 1


def counting(t, env):
    if (env.generation, t) == (0, 4):
        raise RuntimeError("The simulator has crashed.")
    return [Step(0, [10 * env.generation + t], 1)]


def test_a_crash_cuts_trajectories_at_once_and_the_successor_begins_anew():
    with collecting(counting) as run:
        assert trajectories(run.until(lambda: run.exits).all) == [[0, 1, 2, 3]]
        rollout = run.until_step(8).all
    assert trajectories(rollout) == [[0, 1, 2, 3], list(range(10, 19))]
    assert rollout.begins.all()
    assert not rollout.terminated.any()


@pytest.mark.parametrize("by_the_trainer", [True, False])
def test_a_reset_cuts_trajectories(by_the_trainer):
    with collecting(lambda t, _: [Step(0, [t], 1)]) as run:
        run.until_step(3)
        if by_the_trainer:
            assert trajectories(run.collector.restart_episodes()[POLICY]) == [[0, 1, 2, 3]]
        else:
            run.herd.reset()
        *before, after = trajectories(run.until_step(13).all)
    assert before == ([] if by_the_trainer else [[0, 1, 2, 3]])
    assert after == list(range(5, 14))


def test_an_episode_is_of_the_lesson_that_the_simulator_had_when_it_began():
    """Agent n begins anew at step n, and decides two steps later. An episode's reward is n."""

    def script(t, _):
        steps = [Step(99, [0])]
        for agent in range(1, 9):
            if t in (0, agent + 2):
                steps.append(Step(agent, [0]))
            elif t in (agent, 20):
                steps.append(Step(agent, [0], agent if t == 20 else 0, done=True))
        return steps

    constant = {"sampler_type": "constant", "sampler_parameters": {"value": 1, "seed": 0}}
    harder = {"wall": Sampler.model_validate(constant)}
    with collecting(script) as run:
        run.until_step(4)  # The actions for step 5 have left already.
        run.collector.set_parameters(harder)
        episodes = run.until_step(20).all.episodes
    assert episodes.reward[episodes.began_under(stamp_of(harder))].tolist() == [6, 7, 8]
    assert episodes.began_under(stamp_of({})).sum() == 8 + 5


def size_of(value):
    return len(cloudpickle.dumps(value))


def vanishing(decisions, at_once, group=0):
    """Ever new agents, each of which decides so often and is never heard of again."""

    def script(t, _):
        first = t // decisions * at_once
        return [Step(first + n, [t % decisions], 1, group=group) for n in range(at_once)]

    return script


@pytest.mark.parametrize(
    ("settings", "decisions", "at_once"),
    [
        ({}, 2, 10),
        ({"network_settings": MEMORY}, 3, 15),
        pytest.param({"trainer_type": "sac"}, 3, 15, marks=pytest.mark.slow),
        pytest.param({"trainer_type": "poca"}, 4, 1, marks=pytest.mark.slow),
    ],
    ids=["within a trajectory", "at a horizon", "replay", "groups"],
)
def test_vanished_agents_leave_their_steps_and_nothing_else(
    settings, decisions, at_once, said, monkeypatch
):
    capacities, claim = [], RowPool.claim

    def noting_capacity(pool, count):
        rows = claim(pool, count)
        capacities.append(pool.capacity)
        return rows

    monkeypatch.setattr(RowPool, "claim", noting_capacity)
    script = vanishing(decisions, at_once, group=int(at_once == 1))
    with collecting(script, time_horizon=2, **settings) as run:
        run.until_step(1400)
    rollout, born = run.all, 1400 // decisions * at_once
    given_up = {*rollout.agent[~rollout.continues].tolist(), *rollout.abandoned}
    assert len(given_up) > 0.55 * born
    assert max(capacities) < 0.65 * born * decisions
    assert len(rollout) >= len(given_up) * (decisions - 1)
    assert not rollout.terminated.any()
    assert said.text.count("agents of behavior A have stopped deciding") == 1
    if rollout.mates:
        assert rollout.mates.of_rows.shape[1] < 0.45 * born

    # What is carried over between an agent's trajectories must go when the agent is given up.
    as_if_all_go_on = replace(rollout, continues=np.ones_like(rollout.continues), abandoned=())
    sums = EpisodeSums(), EpisodeSums()
    sums[0].add(rollout, rollout.reward)
    sums[1].add(as_if_all_go_on, rollout.reward)
    assert size_of(sums[0]) < 0.5 * size_of(sums[1])
    if rollout.abandoned:
        other = new_algorithm(run.algorithm.actor.spec, **settings)
        run.algorithm.add(rollout)
        other.add(as_if_all_go_on)
        # SAC keeps only an agent's id and a row number, which pickle to at most three bytes each.
        bytes_per_agent = 5 if run.algorithm.replay is not None else 8
        assert size_of(other) - size_of(run.algorithm) > bytes_per_agent * len(given_up)


@pytest.mark.slow
def test_agents_that_decide_thousands_of_steps_apart_lose_nothing(said):
    def script(t, _):
        rare = [Step(n, [t / 1000], 1, done=t == 4000) for n in range(1, 200) if t % 2000 == 0]
        return [Step(0, [0]), *rare]

    with collecting(script, time_horizon=1000) as run:
        episodes = run.until_step(4000).all.episodes
    assert episodes.reward.tolist() == episodes.length.tolist() == [2] * 199
    assert "stopped deciding" not in said.text


@pytest.mark.slow
def test_a_crowd_that_was_given_up_and_comes_back_is_waited_for_from_then_on():
    def script(t, _):
        crowd = [Step(n, [0], 1, done=t == 1200) for n in range(1, 1100) if t % 400 == 0]
        return [Step(0, [0]), *crowd]

    with collecting(script, time_horizon=1000) as run:
        episodes = run.until_step(1200).all.episodes
    assert episodes.length.tolist() == [2] * 1099
    assert set(episodes.lesson.tolist()) == {PARTIAL}, "its first reward is missing"


@pytest.mark.parametrize(
    ("trainer_type", "group", "warning"),
    [
        ("ppo", 1, "Behavior A gets group rewards, but ppo"),
        ("sac", 1, "Behavior A gets group rewards, but sac"),
        ("poca", 0, "Behavior A trains with poca, but none"),
        ("poca", 1, None),
        ("ppo", 0, None),
    ],
)
def test_groups_and_a_trainer_that_do_not_fit_are_named(
    project, said, trainer_type, group, warning
):
    def script(t, _):
        return [Step(n, [0], group=group, group_reward=group) for n in range(4)]

    train(project, script, trainer_type=trainer_type, max_steps=60)
    warnings = [record.getMessage() for record in said.records if record.levelname == "WARNING"]
    assert [warning in text for text in warnings] == [True] * bool(warning)
