"""The settings that `--recipe fast` turns on, each on its own."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.algorithms.policy_change import PolicyChange
from simherd.algorithms.recovery import Recovery
from simherd.algorithms.reward_density import RewardDensity
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

SPEC = spec_of(ACTIONS["hybrid"])
PLAIN_NETWORK = {"hidden_units": 16}


def algorithm_with(trainer_type="ppo", network=PLAIN_NETWORK, time_horizon=64, **hyper):
    sizes = {"buffer_size": 60, "batch_size": 30, "learning_rate_schedule": "constant"}
    return new_algorithm(
        SPEC,
        trainer_type=trainer_type,
        network_settings=network,
        time_horizon=time_horizon,
        hyperparameters=sizes | hyper,
    )


def update(algorithm, reward=1.0, step=0):
    algorithm.add(Scene(algorithm, agents=4, group=1).episodes(16, reward))
    return algorithm.update(step, lambda: False).means()


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
@pytest.mark.parametrize("memory", [None, {"sequence_length": 4, "memory_size": 8}])
def test_joined_trajectories_have_the_returns_of_uncut_ones(trainer_type, memory):
    def returns_and_advantages(time_horizon, join_trajectories):
        network = PLAIN_NETWORK | {"memory": memory}
        algorithm = algorithm_with(trainer_type, network, join_trajectories=join_trajectories)
        scene = Scene(algorithm, agents=3, time_horizon=time_horizon)
        for step in range(26):
            ended = [1] if step == 10 else scene.keys if step == 25 else []
            scene.step(math.sin(step), ended, interrupted=step == 25, absent=ended * (step == 25))
            if scene.assembler.ready_steps:
                algorithm.add(scene.assembler.take())
        batch = algorithm.take_buffer()
        columns = (batch.returns, batch.advantages)
        return torch.stack([batch.only_valid(each)[:, 0].sort().values for each in columns])

    uncut = returns_and_advantages(100, False)
    torch.testing.assert_close(returns_and_advantages(3, True), uncut, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(returns_and_advantages(3, False), uncut, atol=0.1)


def test_the_buffer_grows_with_the_root_of_the_step_up_to_its_size():
    ppo = algorithm_with(initial_buffer_size=50, buffer_size=400)
    sizes = []
    for step in (0, 1000, 4000, 16_000, 10**6):
        ppo.resume_at(step)
        sizes.append(ppo.steps_until_update)
    assert sizes == [50, 50, 100, 200, 400]


def test_a_growing_buffer_holds_a_trajectory_of_every_agent():
    ppo = algorithm_with(initial_buffer_size=10, buffer_size=400, time_horizon=4)
    scene = Scene(ppo, agents=30, time_horizon=4)
    for _ in range(5):
        scene.step()
    ppo.add(scene.assembler.take())
    ppo.update(120, lambda: False)
    assert ppo.steps_until_update == 120
    assert ppo.optimizer.steps == 3 * 4


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_with_normalized_values_the_scale_of_rewards_does_not_matter(trainer_type):
    def last_loss(reward, normalize_values):
        algorithm = algorithm_with(trainer_type, normalize_values=normalize_values)
        return [update(algorithm, reward) for _ in range(3)][-1]["Losses/Value Loss"]

    assert last_loss(1e-3, True) == pytest.approx(last_loss(1e6, True), rel=0.01)
    assert 100 * last_loss(1e-3, False) < last_loss(100, False)


def test_normalized_values_survive_rewards_of_zero_and_one_glitch():
    ppo = algorithm_with(normalize_values=True, max_grad_norm=1.0)
    for reward in (0.0, 1.0, 1e25, 1.0):
        update(ppo, reward)
    assert ppo.is_finite()
    assert ppo.large_values.reward_unit < 100


def test_the_actors_and_the_critics_gradients_are_clipped_apart():
    ppo = algorithm_with(max_grad_norm=0.01)
    update(ppo, reward=100.0)
    for network in (ppo.actor, ppo.critic):
        norm = torch.cat([each.grad.flatten() for each in network.parameters()]).norm()
        assert float(norm) == pytest.approx(0.01, rel=1e-3)


def test_target_kl_slows_an_actor_that_moves_too_far():
    def last_of_ten(**hyper):
        ppo = algorithm_with(learning_rate=0.03, **hyper)
        return [update(ppo) for _ in range(10)][-1]

    held, free = last_of_ten(target_kl=0.005), last_of_ten()
    assert held["Policy/Approximate KL"] < 0.015 < free["Policy/Approximate KL"]
    assert held["Policy/Actor Learning Rate"] < held["Policy/Learning Rate"] / 2


def test_kl_and_clip_fraction_by_hand():
    change = PolicyChange.of(torch.tensor([[2.0, 1.0], [1.1, 0.5]]).log(), epsilon=0.2)
    assert change == pytest.approx(((0.30685 + 0.00469 + 0.19315) / 2, 0.5), abs=1e-4)


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_every_update_reports_how_far_it_moved_and_what_the_critic_knew(trainer_type):
    still = update(algorithm_with(trainer_type, learning_rate=0))
    assert still["Policy/Approximate KL"] == pytest.approx(0, abs=1e-6)
    assert still["Policy/Clip Fraction"] == 0
    # A critic that starts at zero explains nothing.
    moved = update(algorithm_with(trainer_type, learning_rate=0.05, normalize_values=True))
    assert moved["Policy/Approximate KL"] > 0.01
    assert moved["Policy/Clip Fraction"] > 0.1
    assert moved["Policy/Explained Variance"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("rewards", "is_sparse"),
    [
        ([0] * 99 + [1], True),
        ([-0.01] * 99 + [5], True),
        ([1] * 100, False),
        (range(-90, 9), False),
    ],
)
def test_sparse_rewards_are_told_from_dense_ones(rewards, is_sparse):
    density = RewardDensity()
    density.note(np.array(rewards, np.float32))
    assert density.is_sparse == is_sparse


def test_lambda_follows_the_density_of_the_rewards():
    for reward, expected in ((0.0, 0.5), (1.0, 0.9)):
        ppo = algorithm_with(lambd=0.9, sparse_lambd=0.5)
        update(ppo, reward)
        assert ppo.lambd == expected


class Rounds:
    """Shows a `Recovery` 40 episodes an update. Its one weight is the number of the update."""

    def __init__(self, max_steps=10**9):
        self.network = torch.nn.Linear(1, 1)
        self.recovery = Recovery([self.network], max_steps)
        self._rollout = Scene(algorithm_with(), agents=40).episodes(2)
        self._random = np.random.default_rng(0)
        self._updates = 0

    def play(self, *means, noise=1.0, lesson=0):
        notices = []
        for mean in means:
            self._updates += 1
            rewards = self._random.normal(mean, noise, 40)
            episodes = replace(self._rollout.episodes, reward=rewards, lesson=np.full(40, lesson))
            self.recovery.note(replace(self._rollout, episodes=episodes))
            self.network.bias.data.fill_(self._updates)
            notices += filter(None, [self.recovery.after_update(80 * self._updates)])
        return notices


def test_a_collapse_brings_back_the_weights_that_did_best_but_only_once():
    rounds = Rounds()
    (notice,) = rounds.play(0, 0, 5, 20, 18, 3)
    assert "goes back to its weights of step 240" in notice
    assert (rounds.network.bias.item(), rounds.recovery.rate_share) == (3, 0.5)
    assert rounds.play(*[3] * 10) == [], "the game has become harder"
    assert rounds.recovery.rate_share == 1


def test_noise_a_dip_and_a_harder_lesson_are_no_collapse():
    assert not any("goes back" in each for each in Rounds().play(*[0] * 300, noise=5))
    assert Rounds().play(0, 0, 10, 20, 14, 20) == []
    rounds = Rounds()
    assert rounds.play(0, 0, 10, 20) + rounds.play(0, 0, 0, lesson=1) == []


def test_a_stall_raises_exploration_until_the_reward_rises_but_not_near_the_end():
    rounds = Rounds()
    assert rounds.play(*range(0, 60, 2)) == []
    (notice,) = rounds.play(*[58] * 25, noise=0)
    assert "explores more" in notice
    assert (rounds.recovery.beta(0.001), rounds.recovery.lambd(0.9)) == (0.05, 0.95)
    rounds.play(70)
    assert (rounds.recovery.beta(0.001), rounds.recovery.lambd(0.9)) == (0.001, 0.9)
    assert Rounds(max_steps=2000).play(*[1] * 25, noise=0) == []


@pytest.mark.parametrize(("noise", "goes_back"), [(0.0, True), (1.0, False)])
def test_a_reliable_policy_comes_back_if_exploring_finds_nothing_better(noise, goes_back):
    rounds = Rounds()
    rounds.play(0, 0, 11)
    while not rounds.recovery.is_exploring:
        rounds.play(10, noise=noise)
    reached = rounds.network.bias.item()
    while rounds.recovery.is_exploring:
        rounds.play(9)
    assert (rounds.network.bias.item() < reached) == goes_back


def test_a_worn_policy_is_replaced_near_the_end_unless_the_game_has_changed():
    rounds = Rounds(max_steps=800)
    assert rounds.play(0, 0, 10, 10, 9.5, 9.5, 9.5, noise=0) == []
    notices = rounds.play(*[9.5] * 6, noise=0)
    assert ["weights of step 240" in each for each in notices] == [True] * 3


@pytest.mark.parametrize("recover", [False, True])
def test_recovery_frees_a_policy_that_has_settled_on_the_worse_action(recover):
    ppo = new_algorithm(
        spec_of(ActionSpec(0, (2,)), sizes=(1,)),
        network_settings={"hidden_units": 4},
        hyperparameters={"buffer_size": 60, "batch_size": 64, "beta": 0, "learning_rate": 0.05}
        | {"normalize_values": True, "recover": recover},
    )
    ppo.actor.head.discrete.logits.bias.data[0] = 14
    scene = Scene(ppo, agents=64)
    for number in range(1, 61):
        rollout = scene.episodes(1)
        rewards = rollout.discrete[:, 0].astype(np.float32)
        ppo.add(
            replace(rollout, reward=rewards, episodes=replace(rollout.episodes, reward=rewards))
        )
        ppo.update(64 * number, lambda: False)
        scene.policy.load(ppo.actor.state_dict(), number)
    assert (rewards.mean() > 0.3) == recover
