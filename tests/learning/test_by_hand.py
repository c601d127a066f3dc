"""What whole updates and the reward signals compute, against sums that need no other trainer."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec
from torch.nn.functional import silu

from simherd.algorithms.stats import UpdateStats
from simherd.rollouts.batches import Demonstrations, Transitions
from tests.learning.builders import Scene, new_algorithm, spec_of, trained_looking

CPU = torch.device("cpu")
SPEC = spec_of(ActionSpec(1, ()), sizes=(3,))
MEMORY = {"sequence_length": 2, "memory_size": 4}
SMALL = {"hidden_units": 8}


def minibatches_of_an_update(algorithm, step=0):
    """The arguments of each gradient step: the minibatch, epsilon and beta."""
    with mock.patch.object(
        algorithm, "compute_gradients", wraps=algorithm.compute_gradients
    ) as watched:
        stats = algorithm.update(step, lambda: False).means()
    return [call.args for call in watched.call_args_list], stats


def set_output(layer, value):
    layer.weight.data.zero_()
    layer.bias.data[:] = torch.tensor(value)


@pytest.mark.parametrize("memory", [None, MEMORY])
@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_advantages_are_standardized_over_the_whole_buffer(trainer_type, memory):
    algorithm = new_algorithm(
        SPEC,
        trainer_type=trainer_type,
        network_settings=SMALL | {"memory": memory},
        hyperparameters={"batch_size": 2, "num_epoch": 1},
        reward_signals={"extrinsic": {"gamma": 0}},
    )
    set_output(algorithm.critic.heads["extrinsic"], 0.0)
    for length, reward in ((1, 13), (3, 5), (2, 10)):  # The mean is 8, and the variance 10.
        algorithm.add(Scene(algorithm, agents=1).episodes(length, reward))
    steps, _ = minibatches_of_an_update(algorithm)
    seen = torch.cat([batch.only_valid(batch.advantages) for batch, _, _ in steps])
    expected = np.array([-3, -3, -3, 2, 2, 5]) / math.sqrt(10)
    assert sorted(seen.flatten().tolist()) == pytest.approx(expected)


def test_an_update_uses_the_scheduled_rate_epsilon_and_beta():
    hyper = {"num_epoch": 1, "learning_rate": 0.04, "epsilon": 0.5, "beta": 0.8}
    ppo = new_algorithm(SPEC, max_steps=100, hyperparameters=hyper)
    ppo.add(Scene(ppo).episodes(4, reward=1))
    before = ppo.optimizer.weights.clone()
    ((_, epsilon, beta),), _ = minibatches_of_an_update(ppo, step=75)
    # Adam's first step is as long as the rate.
    rate = (ppo.optimizer.weights - before).abs().max().item()
    assert (rate, epsilon, beta) == pytest.approx((0.01, 0.2, 0.2), rel=1e-3)


def test_lambda_mixes_the_critics_values_into_the_returns():
    signals = {"extrinsic": {"gamma": 0.5}}
    ppo = new_algorithm(SPEC, hyperparameters={"lambd": 0.25}, reward_signals=signals)
    set_output(ppo.critic.heads["extrinsic"], 8.0)
    ppo.add(Scene(ppo, agents=1).episodes(2, reward=1))
    assert ppo.take_buffer().returns.flatten().tolist() == [1 + 0.5 * (0.75 * 8 + 0.25 * 1), 1]


def test_a_cut_trajectory_gets_the_value_of_what_followed_it():
    ppo = trained_looking(SPEC, reward_signals={"extrinsic": {"gamma": 0.5}})
    rollout = Scene(ppo, agents=1).episodes(1, reward=1, interrupted=True)
    ppo.add(rollout)
    final = ppo.actor.normalizer([torch.from_numpy(rollout.final_observations[0])])
    expected = 1 + 0.5 * ppo.critic(final, None).item()
    assert ppo.take_buffer().returns.item() == pytest.approx(expected)


def plain_value_and_baseline(critic, own, mates, mates_actions):
    """For one row: the value sees every member, and the baseline what the others did too."""
    body, estimates = critic.body, []
    for others in (
        body.observation_embedding(mates),
        body.observation_action_embedding(torch.cat([mates, mates_actions], 1)),
    ):
        members = silu(torch.cat([body.observation_embedding(own[None]), others]))[None]
        hidden = body.stack(
            body.member_attention.attend(members, torch.ones(members.shape[:2], dtype=bool))
        )
        estimates.append(critic.estimate(torch.cat([hidden, torch.ones(1, 1)], 1)).item())
    return estimates


def test_pocas_advantage_and_losses_use_the_baseline_and_its_returns_the_value():
    poca = trained_looking(
        SPEC,
        trainer_type="poca",
        network_settings=SMALL,
        hyperparameters={"lambd": 0},
        reward_signals={"extrinsic": {"gamma": 0.5}},
    )
    rollout = Scene(poca, agents=2, group=1).episodes(2, reward=1)
    estimates = poca.add(rollout).estimates
    seen, did = torch.from_numpy(rollout.observations[0]), torch.from_numpy(rollout.continuous)
    values, baselines = np.transpose(
        [
            plain_value_and_baseline(poca.critic, seen[row], seen[[mate]], did[[mate]])
            for row, mate in enumerate([2, 3, 0, 1])
        ]
    )
    assert np.abs(values - baselines).min() > 1e-3
    returns = 2 + 0.5 * np.array([values[1], 0, values[3], 0])
    assert estimates["Policy/Extrinsic Baseline Estimate"] == pytest.approx(baselines, abs=1e-5)
    batch, advantages = poca.take_buffer(), returns - baselines
    standardized = (advantages - advantages.mean()) / advantages.std()
    assert batch.advantages.flatten().numpy() == pytest.approx(standardized, abs=1e-4)
    assert batch.baselines.flatten().numpy() == pytest.approx(baselines, abs=1e-5)

    # The baseline's loss is the larger of that of the new estimate, and of one clipped to the old.
    batch.baselines += torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    clipped = baselines + 0.75 * np.array([1, -1, 1, -1])
    value_loss = np.mean((returns - values) ** 2)
    baseline_loss = np.maximum(advantages**2, (returns - clipped) ** 2).mean()
    total, parts = poca.losses(batch, epsilon=0.25, beta=0)
    assert parts["Losses/Value Loss"].item() == pytest.approx(value_loss, rel=1e-4)
    assert parts["Losses/Baseline Loss"].item() == pytest.approx(baseline_loss, rel=1e-4)
    critics = (total - parts["Losses/Policy Loss"]).item()
    assert critics == pytest.approx(0.5 * value_loss + 0.25 * baseline_loss, rel=1e-4)


def test_pocas_baseline_has_a_memory_of_its_own():
    poca = trained_looking(SPEC, trainer_type="poca", network_settings=SMALL | {"memory": MEMORY})
    rollout = Scene(poca, agents=2, group=1).episodes(6, reward=1)
    estimates = poca.add(rollout).estimates
    batch = poca.take_buffer()
    # Whole episodes from a blank memory, in place of sequences from stored ones.
    mates = poca.buffer.mates_of(batch)
    hidden = poca.critic.body(batch.observations, mates)
    parts = poca.losses(batch, epsilon=9, beta=0).parts
    for half, name in enumerate(["Value", "Baseline"]):
        expected = poca.critic(hidden[half], mates.present, torch.zeros(2, 4)).detach()
        actual = estimates[f"Policy/Extrinsic {name} Estimate"]
        assert actual == pytest.approx(expected.flatten().numpy(), abs=1e-5)
        torch.testing.assert_close(
            parts[f"Losses/{name} Loss"], (batch.returns - expected).square().mean()
        )


def new_sac(**hyper):
    return new_algorithm(
        SPEC,
        trainer_type="sac",
        network_settings=SMALL,
        hyperparameters={"batch_size": 4} | hyper,
        reward_signals={"extrinsic": {"gamma": 0.5, "strength": 3}},
    )


def test_each_of_sacs_steps_moves_the_target_by_tau_towards_the_value_network():
    sac = new_sac(tau=0.25, steps_per_update=4, learning_rate=0.1)
    flat = torch.nn.utils.parameters_to_vector
    target = flat(sac.target.parameters())
    assert torch.equal(target, flat(sac.critic.parameters()))
    for _ in range(3):
        actor = flat(sac.actor.parameters())
        sac.add(Scene(sac).episodes(2, reward=1))
        sac.update(0, lambda: False)
        critic = flat(sac.critic.parameters())
        assert (critic - target).abs().max() > 0.05
        target = 0.75 * target + 0.25 * critic
        torch.testing.assert_close(flat(sac.target.parameters()), target)
        assert not torch.equal(flat(sac.actor.parameters()), actor)


@pytest.mark.parametrize(("q1", "q2"), [(1.0, 2.0), (2.0, 1.0)])
def test_sacs_continuous_losses_and_who_learns_from_which(q1, q2):
    sac = new_sac(init_entcoef=0.5)
    for network, value in ((sac.q1, q1), (sac.q2, q2), (sac.target, 8.0), (sac.critic, 0.0)):
        set_output(network.heads["extrinsic"], value)
    set_output(sac.actor.head.continuous.mean, 0.5)
    set_output(sac.actor.head.continuous.log_std, -1.0)
    sac.add(Scene(sac).episodes(1, reward=2, interrupted=True))
    batch = sac.replay.sample(4, torch.Generator(), CPU)
    log_p = -0.5 + 1 - 0.5 * math.log(2 * math.pi) - math.log(1 - math.tanh(0.5 + 1 / math.e) ** 2)
    q_target, value_target = 3 * 2 + 0.5 * 8, 1 - 0.5 * log_p
    with mock.patch("simherd.networks.gaussians.noise_like", lambda like, _: torch.ones_like(like)):
        losses = [loss.item() for loss in sac.losses(batch)]
        sac.gradient_step(batch, 0)
    assert losses == pytest.approx(
        [
            0.5 * log_p - q1,
            0.5 * (q1 - q_target) ** 2,
            0.5 * (q2 - q_target) ** 2,
            0.5 * value_target**2,
            -math.log(0.5) * (log_p - 1),
        ],
        rel=1e-5,
    )
    biases = [each.heads["extrinsic"].bias for each in (sac.q1, sac.q2, sac.critic)]
    gradients = [each.grad.item() for each in (*biases, sac.entropy.continuous)]
    assert gradients == pytest.approx(
        [q1 - q_target, q2 - q_target, -value_target, 1 - log_p], rel=1e-5
    )


def test_sacs_future_is_the_targets_value_of_the_next_observation():
    signals = {"extrinsic": {"gamma": 0.5}}
    sac = trained_looking(SPEC, trainer_type="sac", reward_signals=signals)
    set_output(sac.q1.heads["extrinsic"], 0.0)
    rollout = Scene(sac, agents=1).episodes(1, interrupted=True)
    sac.add(rollout)
    final = sac.actor.normalizer([torch.from_numpy(rollout.final_observations[0])])
    following = sac.target(final, None).item()
    loss = sac.losses(sac.replay.sample(1, torch.Generator(), CPU)).q1.item()
    assert loss == pytest.approx(0.5 * (0.5 * following) ** 2)


def signal_and_batch(name, **settings):
    batch = Transitions.of(Scene(new_algorithm(SPEC)).episodes(2), CPU, with_next=True)
    batch.continuous[:] = 2.0
    expert = Transitions.of(Scene(new_algorithm(SPEC)).episodes(1), CPU, with_next=False)
    expert.observations[0][:] = 1.0
    algorithm = new_algorithm(
        SPEC,
        demos={"demo": Demonstrations(expert, np.array([1, 1]))},
        reward_signals={name: {"strength": 0.01, "network_settings": SMALL} | settings},
    )
    return algorithm.signals, algorithm.signals.learned[name], batch


def test_curiosity_pays_for_half_the_squared_error_of_its_forecast():
    signals, curiosity, batch = signal_and_batch("curiosity", learning_rate=0.125)
    set_output(curiosity.forward_head, 1.0)
    set_output(curiosity.continuous_head, 0.5)
    error = 0.5 * (curiosity.body(batch.next_observations)[0] - 1).square().sum(1).detach()
    loss, _ = curiosity.loss(batch, 1.0)
    assert loss.item() == pytest.approx(2 * error.mean().item() + 8 * 1.5**2)
    torch.testing.assert_close(signals.rewards(batch)[:, 0], 0.01 * error)
    signals.learn(batch, UpdateStats())
    assert curiosity.continuous_head.bias.item() == pytest.approx(0.5 + 0.125)


def test_rnd_pays_for_the_squared_distance_to_a_network_that_never_learns():
    signals, rnd, batch = signal_and_batch("rnd")
    fixed = rnd.target(batch.observations)[0].clone()
    signals.learn(batch, UpdateStats())
    distance = (rnd.body(batch.observations)[0] - fixed).square().sum(1).detach()
    torch.testing.assert_close(signals.rewards(batch)[:, 0], 0.01 * distance)
    assert signals.bootstraps(torch.tensor([True])).item()


def test_gail_pays_minus_the_log_of_the_chance_of_being_no_expert():
    signals, gail, batch = signal_and_batch("gail", demo_path="demo")
    set_output(gail.discriminator, math.log(3))  # A chance of 3 in 4, with no slope anywhere.
    assert signals.rewards(batch)[:, 0].tolist() == pytest.approx(
        [0.01 * math.log(4)] * 4, rel=1e-4
    )
    loss, _ = gail.loss(batch, 1.0)
    assert loss.item() == pytest.approx(-math.log(3 / 4) - math.log(1 / 4) + 10, rel=1e-3)
    assert not signals.bootstraps(torch.tensor([True])).item()


def test_cloning_learns_at_its_strength_times_the_learning_rate():
    expert = Transitions.of(Scene(new_algorithm(SPEC)).episodes(2), CPU, with_next=False)
    ppo = new_algorithm(
        SPEC,
        demos={"demo": Demonstrations(expert, np.array([2, 2]))},
        hyperparameters={"learning_rate": 0.04},
        behavioral_cloning={"demo_path": "demo", "strength": 0.25, "num_epoch": 1},
    )
    before = ppo.optimizer.weights.clone()
    ppo.cloning.update(0, UpdateStats(), lambda: False)
    assert (ppo.optimizer.weights - before).abs().max().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_an_update_trains_the_normalizer_the_signals_and_the_clone(trainer_type):
    expert = Transitions.of(Scene(new_algorithm(SPEC)).episodes(2), CPU, with_next=False)
    algorithm = new_algorithm(
        SPEC,
        demos={"demo": Demonstrations(expert, np.array([2, 2]))},
        trainer_type=trainer_type,
        hyperparameters={"batch_size": 4}
        | ({"steps_per_update": 4} if trainer_type == "sac" else {}),
        reward_signals={"rnd": {"network_settings": SMALL}},
        behavioral_cloning={"demo_path": "demo"},
    )
    rollout = Scene(algorithm).episodes(2)
    rollout.observations[0][:] += 100
    algorithm.add(rollout)
    normalized = algorithm.actor.normalizer([torch.from_numpy(rollout.observations[0])])[0]
    assert normalized.abs().max() < 3
    algorithm.update(0, lambda: False)
    assert all(optimizer.steps for optimizer in algorithm.optimizers.values())


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_an_update_begins_from_the_values_that_the_advantages_came_from(trainer_type):
    algorithm = trained_looking(
        SPEC, trainer_type=trainer_type, reward_signals={"extrinsic": {"gamma": 0}}
    )
    values = algorithm.add(Scene(algorithm, group=1).episodes(4)).estimates[
        "Policy/Extrinsic Value Estimate"
    ]
    loss = algorithm.losses(algorithm.take_buffer(), 0.2, 0).parts["Losses/Value Loss"]
    assert loss.item() == pytest.approx(np.mean(values**2), rel=1e-4)


def test_pocas_cut_trajectory_gets_the_value_of_what_followed_it_and_not_the_baseline():
    signals = {"extrinsic": {"gamma": 0.5}}
    poca = trained_looking(
        SPEC, trainer_type="poca", network_settings=SMALL, reward_signals=signals
    )
    rollout = Scene(poca, group=1).episodes(1, interrupted=True)
    poca.add(rollout)
    finals = torch.from_numpy(rollout.final_observations[0])
    value, _ = plain_value_and_baseline(poca.critic, finals[0], finals[1:], torch.zeros(1, 1))
    assert poca.take_buffer().returns[0].item() == pytest.approx(0.5 * value, abs=1e-5)


def test_sac_learns_at_the_scheduled_rate():
    hyper = {"batch_size": 4, "learning_rate": 0.04, "learning_rate_schedule": "linear"}
    sac = new_algorithm(SPEC, trainer_type="sac", max_steps=100, hyperparameters=hyper)
    sac.add(Scene(sac).episodes(2, reward=1))
    before = sac.optimizer.weights.clone()
    sac.gradient_step(sac.replay.sample(4, torch.Generator(), CPU), step=75)
    assert (sac.optimizer.weights - before).abs().max().item() == pytest.approx(0.01, rel=1e-3)


def test_curiosity_normalizes_what_arrives_and_tells_the_branch_by_cross_entropy():
    signals = {"curiosity": {"network_settings": SMALL | {"normalize": True}}}
    ppo = new_algorithm(spec_of(ActionSpec(0, (4,)), sizes=(3,)), reward_signals=signals)
    rollout, curiosity = Scene(ppo).episodes(2), ppo.signals.learned["curiosity"]
    rollout.observations[0][:] += 100
    ppo.add(rollout)
    batch = Transitions.of(rollout, CPU, with_next=True)
    assert curiosity.normalizer(batch.observations)[0].abs().max() < 3
    set_output(curiosity.discrete_head, 0.0)
    _, parts = curiosity.loss(batch, 1.0)
    assert parts["Losses/Curiosity Inverse Loss"].item() == pytest.approx(math.log(4))


def test_vails_weight_rises_with_the_information_beyond_its_target():
    _, gail, batch = signal_and_batch("gail", demo_path="demo", use_vail=True)
    set_output(gail.bottleneck.mean, 1.0)  # A divergence of 1 in each of 128 dimensions.
    for share in (0.25, 0.75):
        gail.loss(batch, share)
    assert gail.bottleneck.beta.item() == pytest.approx(0.0005 * (128 - 0.5))
