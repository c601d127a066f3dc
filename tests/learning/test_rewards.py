import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.algorithms.stats import UpdateStats
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.rollouts.carryover import EpisodeSums
from simherd.rollouts.policy import Policy
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

SPEC = spec_of(ACTIONS["hybrid"])
SMALL = {"network_settings": {"hidden_units": 16}, "learning_rate": 3e-3}


def transitions(seed=0, rows=32):
    scene = Scene(new_algorithm(SPEC), agents=rows)
    scene.steps = 10 * seed
    return Transitions.of(scene.episodes(1), torch.device("cpu"), with_next=True)


def demos(continuous, discrete):
    expert = transitions(seed=5)
    expert.continuous[:], expert.discrete[:] = torch.tensor(continuous), torch.tensor(discrete)
    return {"demo": Demonstrations(expert, np.array([len(expert)]))}


def learn(signals, batch, steps):
    for _ in range(steps):
        signals.learn(batch, UpdateStats())


@pytest.mark.parametrize("name", ["curiosity", "rnd"])
def test_the_familiar_pays_less_than_the_new(name):
    signals = new_algorithm(SPEC, reward_signals={name: SMALL | {"strength": 0.01}}).signals
    learn(signals, familiar := transitions(), 250)
    assert 3 * signals.rewards(familiar).mean() < signals.rewards(transitions(seed=1)).mean()


def test_curiosity_pays_nothing_until_it_has_learned_and_at_most_one():
    signals = new_algorithm(SPEC, reward_signals={"curiosity": {"strength": 100}}).signals
    assert not signals.rewards(transitions()).any()
    learn(signals, transitions(), 1)
    assert signals.rewards(transitions()).unique().tolist() == [1]


@pytest.mark.parametrize("use_vail", [False, True])
def test_gail_pays_for_the_experts_actions_at_the_policys_scale(use_vail):
    own = SMALL | {"demo_path": "demo", "use_actions": True, "use_vail": use_vail}
    signals = new_algorithm(
        SPEC, demos=demos([1, -1], [1, 4, 0]), reward_signals={"gail": own}
    ).signals
    batch = transitions(seed=5)
    batch.continuous[:], batch.discrete[:] = torch.tensor([1, -1]), torch.tensor([1, 4, 0])
    learn(signals, batch, 60)
    a_third_as_strong = signals.rewards(batch).mean()
    batch.continuous *= 3
    assert signals.rewards(batch).mean() > 2 * a_third_as_strong


def test_each_signal_has_its_own_discount_and_only_curiosity_outlasts_an_episode():
    signals = {"curiosity": {"gamma": 0.25}, "extrinsic": {"gamma": 0.5}}
    ppo = new_algorithm(SPEC, reward_signals=signals, hyperparameters={"lambd": 1})
    ppo.optimizer.weights.zero_()
    ppo.critic.heads["curiosity"].bias.data.fill_(16)
    ppo.critic.heads["extrinsic"].bias.data.fill_(100)
    ppo.add(Scene(ppo, agents=1).episodes(2, reward=1))
    batch = ppo.take_buffer()
    assert batch.returns.tolist() == [[1, 1.5], [4, 1]]
    assert batch.advantages.flatten().tolist() == [
        -1,
        1,
    ]  # By the extrinsic reward alone, 1 and -1.


def test_rewards_are_summed_over_whole_episodes():
    scene, sums, totals = Scene(new_algorithm(SPEC), time_horizon=2), EpisodeSums(), []
    for step in range(9):
        scene.step(ended=[0] if step in (5, 8) else [1] if step == 7 else [])
        if scene.assembler.ready_steps and step != 4:
            rollout = scene.assembler.take()
            totals += sums.add(rollout, np.ones(len(rollout))).tolist()
    assert totals == [5, 7, 3]


@pytest.mark.parametrize("trainer_type", ["ppo", "sac"])
def test_a_clone_sends_the_simulator_what_the_expert_did(trainer_type):
    algorithm = new_algorithm(
        SPEC,
        demos=demos([0.8, -0.5], [1, 4, 0]),
        trainer_type=trainer_type,
        hyperparameters={"learning_rate": 0.005},
        behavioral_cloning={"demo_path": "demo", "num_epoch": 400},
    )
    algorithm.cloning.update(0, UpdateStats(), lambda: False)
    observations = [values.numpy() for values in transitions(seed=5).observations]
    chosen = Policy("B", algorithm.actor, 0, True).choose(observations, np.zeros((32, 8), bool))
    np.testing.assert_allclose(chosen.scaled.mean(0), [0.8, -0.5], atol=0.05)
    assert (chosen.discrete == [1, 4, 0]).all()


def test_cloning_takes_its_samples_per_update_and_ends_after_its_steps():
    cloning = {"demo_path": "demo", "steps": 100, "batch_size": 4, "samples_per_update": 9}
    spec = spec_of(ActionSpec(2, (2, 5, 1)))
    algorithm = new_algorithm(spec, demos=demos([0, 0], [0, 0, 0]), behavioral_cloning=cloning)
    critic = algorithm.critic.heads["extrinsic"].weight.clone()
    for step in (60, 120, 180):
        algorithm.cloning.update(step, UpdateStats(), lambda: False)
    assert algorithm.optimizers["cloning"].steps == 2 * 3 * 2  # Updates, epochs, minibatches.
    assert torch.equal(critic, algorithm.critic.heads["extrinsic"].weight)
