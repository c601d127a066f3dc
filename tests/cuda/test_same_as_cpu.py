"""A card computes what the CPU computes, for every kind of network."""

import copy

import numpy as np
import pytest
import torch

from simherd.registries import ALGORITHMS
from simherd.rollouts import policy
from tests.learning.builders import Scene, algorithm_for, inputs_for
from tests.learning.network_cases import CASES

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHORT_UPDATES = {
    "ppo": {"batch_size": 16, "num_epoch": 1},
    "poca": {"batch_size": 16, "num_epoch": 1},
    "sac": {"batch_size": 16, "steps_per_update": 16},
}


def on_both(case, trainer_type):
    model = algorithm_for(CASES[case], trainer_type=trainer_type)
    hyper = model.hyperparameters.model_copy(update=SHORT_UPDATES[trainer_type])
    settings = model.settings.model_copy(update={"hyperparameters": hyper})
    return [ALGORITHMS[trainer_type](model.actor.spec, settings, 0, each) for each in (CPU, CUDA)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trainer_type", SHORT_UPDATES)
@pytest.mark.parametrize("case", CASES)
def test_an_update_has_the_same_losses_and_gradients(case, trainer_type):
    on_cpu, on_cuda = on_both(case, trainer_type)
    rollout = Scene(on_cpu, agents=4, time_horizon=8, group=1).episodes(8, reward=0.5)
    stats = []
    for algorithm in (on_cpu, on_cuda):
        algorithm.add(copy.deepcopy(rollout))
        stats.append(algorithm.update(0, lambda: False).means())
    assert on_cuda.optimizer.steps == on_cpu.optimizer.steps > 0
    assert stats[1] == pytest.approx(stats[0], rel=1e-2, abs=1e-4)
    expected, found = (each.optimizer.vectors[1].cpu() for each in (on_cpu, on_cuda))
    assert (found - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("agents", [1, 2, 100], ids=["always", "for a crowd", "too few"])
@pytest.mark.parametrize("case", CASES)
def test_acting_gives_the_same_actions(case, agents, monkeypatch):
    monkeypatch.setattr(policy, "fewest_agents_for_a_gpu", lambda work: agents)
    chosen = []
    for algorithm in on_both(case, "ppo"):
        acting = policy.Policy("B", algorithm.actor, 0, deterministic=False)
        observations, mask = inputs_for(algorithm)
        size = acting.memory_size
        memory = np.ones((len(mask), size), np.float32) if size else None
        chosen.append(acting.choose(observations, mask, memory))
    np.testing.assert_array_equal(chosen[1].discrete, chosen[0].discrete)
    np.testing.assert_allclose(chosen[1].log_probs, chosen[0].log_probs, atol=1e-4)
    np.testing.assert_allclose(chosen[1].continuous, chosen[0].continuous, atol=1e-4)
