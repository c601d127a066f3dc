import math

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.schedules import scheduled
from simherd.networks.normalizer import RunningMoments
from simherd.rollouts.advantages import estimate_advantages
from simherd.rollouts.batches import Batch
from tests.learning.builders import (
    ACTIONS,
    Scene,
    new_algorithm,
    spec_of,
)


def test_loss_on_a_case_worked_out_by_hand():
    ppo = new_algorithm(spec_of(ActionSpec(1, (2,)), sizes=(1,)))
    ppo.optimizer.weights.zero_()  # A standard normal, a fair coin, and a value of 0.
    now = torch.tensor([[-0.5 - 0.5 * math.log(2 * math.pi), math.log(0.5)]])
    batch = Batch(
        [torch.ones(1, 1)],
        torch.tensor([[False, False]]),
        torch.tensor([[1.0]]),
        torch.tensor([[1]]),
        now - torch.tensor([[2.0, 0.5]]).log(),
        advantages=torch.tensor([[3.0]]),
        returns=torch.tensor([[2.0]]),
    )
    losses = ppo.losses(batch, epsilon=0.2, beta=0.1)
    # Each ratio is clipped on its own: 2 becomes 1.2, while 0.5 stays. Their product is 1.
    policy = -(1.2 * 3 + 0.5 * 3) / 2
    entropy = 0.5 * math.log(2 * math.pi * math.e) + math.log(2)
    assert losses.parts["Losses/Policy Loss"].item() == pytest.approx(policy)
    assert losses.total.item() == pytest.approx(policy + 0.5 * 4 - 0.1 * entropy, abs=1e-6)


def test_advantages_on_a_case_worked_out_by_hand():
    advantages = estimate_advantages(
        rewards=np.array([1.0, 2.0, 1.0, 2.0, 5.0]),
        values=np.array([4.0, 2.0, 4.0, 2.0, 1.0]),
        final_values=np.array([0.0, 8.0, 0.0]),
        lengths=np.array([2, 2, 1]),
        gamma=0.5,
        lambd=0.5,
    )
    assert advantages.tolist() == [-2 + 0.25 * 0, 0, -2 + 0.25 * 4, 4, 4]


def test_advantages_of_long_trajectories_equal_the_plain_recursion():
    random = np.random.default_rng(0)
    lengths = np.array([1000, 1, 257, 64])
    rewards, values = random.normal(size=(2, lengths.sum()))
    finals = random.normal(size=4)
    expected = np.zeros(lengths.sum())
    for end, length, following in zip(lengths.cumsum(), lengths, finals, strict=True):
        advantage = 0.0
        for row in reversed(range(end - length, end)):
            advantage = rewards[row] + 0.999 * following - values[row] + 0.999 * advantage
            expected[row], following = advantage, values[row]
    actual = estimate_advantages(rewards, values, finals, lengths, 0.999, 1.0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_only_a_real_ending_has_no_future_value():
    signal = {"extrinsic": {"gamma": 0.5, "strength": 2.0}}
    ppo = new_algorithm(spec_of(ACTIONS["continuous"]), reward_signals=signal)
    ppo.optimizer.weights.zero_()
    ppo.critic.heads["extrinsic"].bias.data.fill_(10.0)
    for interrupted in (False, True):
        rollout = Scene(ppo, agents=1).episodes(1, reward=1, interrupted=interrupted)
        rollout.group_reward[:] = 0.5
        ppo.add(rollout)
    reward = 2.0 * (1 + 0.5)  # Own and group reward, times strength.
    assert ppo.take_buffer().returns.flatten().tolist() == [reward, reward + 0.5 * 10]


def test_an_update_needs_more_than_buffer_size_and_runs_every_full_minibatch():
    hyper = {"buffer_size": 100, "batch_size": 16, "num_epoch": 3}
    ppo = new_algorithm(spec_of(ACTIONS["hybrid"]), hyperparameters=hyper)
    ppo.add(Scene(ppo).episodes(50))
    assert ppo.steps_until_update == 1
    ppo.add(Scene(ppo).episodes(10))
    stats = ppo.update(step=250_000, should_stop=lambda: False).means()
    assert ppo.optimizer.steps == 3 * (120 // 16)
    assert ppo.steps_until_update == 101
    assert stats["Policy/Learning Rate"] == pytest.approx(1.5e-4)
    assert stats["Policy/Epsilon"] == pytest.approx(0.15)


def test_padding_counts_towards_the_buffer():
    network = {"memory": {"sequence_length": 8, "memory_size": 2}}
    hyper = {"buffer_size": 79, "batch_size": 8}
    ppo = new_algorithm(spec_of(ACTIONS["hybrid"]), network_settings=network, hyperparameters=hyper)
    ppo.add(Scene(ppo).episodes(2))
    assert (ppo.steps_between_updates, ppo.steps_until_update) == (20, 16)


def test_schedules_end_at_their_floor_even_from_below():
    assert scheduled("linear", 0.05, 0.1, 0.5) == pytest.approx(0.075)
    assert scheduled("linear", 0.3, 0.1, 1.7) == pytest.approx(0.1)
    assert scheduled("constant", 0.3, 0.1, 0.9) == 0.3


def test_flat_adam_equals_torchs():
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(3, 4, generator=generator)
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    flat, reference = FlatAdam({"weight": ours}), torch.optim.Adam([theirs], lr=0.01)
    for _ in range(20):
        theirs.grad = torch.randn(3, 4, generator=generator) * torch.tensor([1, 1e-3, 1e-8, 0])
        ours.grad.copy_(theirs.grad)
        flat.step(0.01)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_normalizer_starts_from_one_imagined_zero_and_does_not_depend_on_batching():
    whole, pieces = RunningMoments(1), RunningMoments(1)
    values = torch.tensor([[2.0], [4.0], [6.0]])
    whole.update(values)
    for piece in values.split(2):
        pieces.update(piece)
    for moments in (whole, pieces):
        assert moments.mean.item() == pytest.approx(3)
        assert moments.deviation.item() == pytest.approx(math.sqrt((1 + 9 + 1 + 1 + 9) / 4))
    assert whole(torch.tensor([[1e6], [-1e6]])).flatten().tolist() == [5, -5]


def test_building_networks_leaves_the_global_generator_alone():
    before = torch.random.get_rng_state()
    new_algorithm(spec_of(ACTIONS["hybrid"]))
    assert torch.equal(before, torch.random.get_rng_state())
