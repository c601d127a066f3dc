"""Rewards and observations that are large all the time are learned from, or named."""

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.checkpoints.format import detached
from simherd.diagnosis.evidence import KnownFailure
from simherd.rollouts.policy import Policy
from simherd.rollouts.trajectories import AgentSteps, TrajectoryAssembler
from tests.learning.builders import new_algorithm, spec_of

AGENTS = 64
ACTIONS = {"continuous": ActionSpec(1, ()), "discrete": ActionSpec(0, (2,))}


def bandit_algorithm(trainer_type, actions="continuous", network=None, **settings):
    hyper = {"batch_size": 32, "learning_rate": 0.01, "learning_rate_schedule": "constant"}
    if trainer_type == "sac":
        hyper |= {"steps_per_update": 12, "init_entcoef": 0.05}
    else:
        hyper |= {"buffer_size": AGENTS - 1, "num_epoch": 2}
    return new_algorithm(
        spec_of(ACTIONS[actions], sizes=(2,)),
        trainer_type=trainer_type,
        hyperparameters=hyper,
        network_settings={"hidden_units": 16, "num_layers": 1} | (network or {}),
        **settings,
    )


def play(algorithm, seed, reward_size=1.0, input_size=1.0):
    """Episodes of one step, which pay twice as much for acting with the first input's sign.

    Returns the rollout, and the share of right answers.
    """
    inputs = np.random.default_rng(seed).choice([-1, 1], (AGENTS, 2))
    observations, keys = [(inputs * input_size).astype(np.float32)], np.arange(AGENTS)
    action_mask = np.zeros((AGENTS, sum(algorithm.actor.spec.action_spec.discrete_branches)), bool)
    policy = Policy("B", algorithm.actor, seed, deterministic=False)
    memory = np.zeros((AGENTS, policy.memory_size), np.float32) if policy.memory_size else None
    chosen = policy.choose(observations, action_mask, memory)
    answers = chosen.scaled[:, 0] if chosen.scaled.size else chosen.discrete[:, 0] - 0.5
    is_right = answers * inputs[:, 0] > 0
    assembler, zeros = TrajectoryAssembler(8, tracks_groups=True), np.zeros(AGENTS, np.float32)
    groups = (keys // 2 + 1).astype(np.int32)
    assembler.record(
        AgentSteps(keys, observations, zeros, zeros), action_mask, chosen, 0 * keys, groups, 0
    )
    assembler.end_step()
    rewards = ((0.5 + 0.5 * is_right) * reward_size).astype(np.float32)
    assembler.end_episodes(AgentSteps(keys, observations, rewards, zeros), np.zeros(AGENTS, bool))
    assembler.end_step()
    return assembler.take(), is_right.mean()


def train(algorithm, reward_size=1.0, input_size=1.0, rounds=16):
    """Returns the share of right answers in the last rounds."""
    scores = []
    for seed in range(rounds):
        rollout, score = play(algorithm, seed, reward_size, input_size)
        algorithm.add(rollout)
        if algorithm.steps_until_update <= 0:
            stats = algorithm.update(0, lambda: False).means()
        scores.append(score)
    assert algorithm.is_finite()
    assert np.isfinite(list(stats.values())).all()
    return np.mean(scores[-3:])


@pytest.mark.parametrize(
    ("trainer_type", "actions", "reward_size", "input_size"),
    [
        ("ppo", "continuous", 1e6, 1),
        ("ppo", "discrete", 1e20, 1),
        ("ppo", "continuous", 1, 1e20),
        ("poca", "continuous", 1e20, 1e20),
        ("sac", "discrete", 1e20, 1e12),
    ],
)
def test_large_values_are_learned_from(trainer_type, actions, reward_size, input_size, caplog):
    assert train(bandit_algorithm(trainer_type, actions), reward_size, input_size) > 0.9
    assert caplog.text.count("Rewards are as large as") == (reward_size > 1)
    assert caplog.text.count("sensor 0 (size2) are large and not normalized") == (input_size > 1)


@pytest.mark.parametrize(
    ("trainer_type", "network"),
    [("ppo", {}), ("ppo", {"memory": {"sequence_length": 1, "memory_size": 4}}), ("sac", {})],
)
def test_large_rewards_teach_what_ordinary_ones_do(trainer_type, network):
    ordinary, large = (bandit_algorithm(trainer_type, network=network) for _ in range(2))
    train(ordinary, rounds=3)
    train(large, reward_size=2.0**66, rounds=3)
    for name, weights in large.networks.state_dict().items():
        unit = 2.0**66 if ".heads." in name else 1
        expected = ordinary.networks.state_dict()[name]
        torch.testing.assert_close(weights / unit, expected, atol=1e-4, rtol=1e-3)


def test_ordinary_values_change_nothing_and_say_nothing(caplog):
    ppo = bandit_algorithm("ppo")
    train(ppo, reward_size=5000, input_size=5000, rounds=2)
    assert (ppo.large_values.seen, ppo.optimizer.is_guarded, caplog.text) == (False, False, "")


@pytest.mark.parametrize("signal", ["curiosity", "rnd"])
def test_a_signals_own_network_copes_with_what_the_policy_normalizes(signal):
    signals = {"extrinsic": {}, signal: {"strength": 1e-4, "network_settings": {"hidden_units": 8}}}
    ppo = bandit_algorithm("ppo", network={"normalize": True}, reward_signals=signals)
    assert train(ppo, input_size=1e12) > 0.9


def test_a_resume_finds_its_units_in_the_weights():
    first, second = bandit_algorithm("ppo"), bandit_algorithm("ppo")
    train(first, 1e20, 1e20)
    second.load(detached(first.networks.state_dict()), {"main": first.optimizer.state()})
    assert train(second, 1e20, 1e20, rounds=4) > 0.9


def test_one_huge_reward_sets_no_unit_and_stops_no_learning():
    ppo = bandit_algorithm("ppo")
    rollout, _ = play(ppo, 99)
    rollout.reward[0] = 3e38
    ppo.add(rollout)
    ppo.update(0, lambda: False)
    assert ppo.large_values.reward_unit == 1
    assert train(ppo) > 0.9


def test_the_critic_recovers_when_rewards_become_ordinary():
    ppo = bandit_algorithm("ppo")
    train(ppo, reward_size=1e12, rounds=2)
    assert train(ppo, rounds=24) > 0.9
    values = ppo.add(play(ppo, 0)[0]).estimates["Policy/Extrinsic Value Estimate"]
    assert values.mean() == pytest.approx(1, abs=0.3)


def test_inputs_that_turn_large_later_are_named(caplog):
    ppo = bandit_algorithm("ppo")
    train(ppo)
    for seed in range(20):
        ppo.add(play(ppo, seed, input_size=1e20)[0])
    ppo.update(0, lambda: False)
    assert ppo.is_finite()
    assert caplog.text.count("sensor 0 (size2) are above 10,000 in most steps") == 1


def test_rewards_whose_sums_cannot_be_held_are_named():
    with pytest.raises(KnownFailure, match=r"Rewards reach 1e\+37"):
        train(bandit_algorithm("ppo"), reward_size=1e37)
