"""PPO's actor and critic learn the same in parallel threads as they do together."""

import itertools

import pytest
import torch

from simherd.algorithms.fast.parallel import ParallelUpdate
from tests.learning.builders import ACTIONS, Scene, algorithm_for, new_algorithm, spec_of
from tests.learning.network_cases import case, sensor

SMALL = {"batch_size": 8, "buffer_size": 32, "learning_rate": 0.003}
GUARDED = {"max_grad_norm": 0.1, "target_kl": 1e-5, "normalize_values": True}
MEMORY = {"hidden_units": 16, "memory": {"sequence_length": 4, "memory_size": 8}}


@pytest.fixture(autouse=True)
def threads_are_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def filled(cores, spec=None, hyperparameters=None, **settings):
    spec = spec or spec_of(ACTIONS["hybrid"])
    ppo = new_algorithm(spec, hyperparameters=SMALL | (hyperparameters or {}), **settings)
    ppo.parallel.cores = cores
    ppo.add(Scene(ppo, agents=3).episodes(12, reward=0.1))
    return ppo


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hyperparameters": GUARDED},
        {"network_settings": MEMORY},
        {"reward_signals": {"extrinsic": {}, "rnd": {}}},
        {"spec": algorithm_for(case(sensor(3, 24, 24), sensor(2))).actor.spec},
    ],
    ids=["dense", "guarded", "memory", "signals", "camera"],
)
def test_two_updates_in_parallel_end_where_two_on_one_thread_do(settings):
    ends = []
    for cores in (1, 2):
        ppo = filled(cores, **settings)
        start = ppo.optimizer.weights.clone()
        first = ppo.update(36, lambda: False).means()
        ppo.add(Scene(ppo, agents=3).episodes(12, reward=-0.1))
        second = ppo.update(72, lambda: False).means()
        assert ppo.optimizer.steps == 2 * 3 * 4
        ends.append((ppo.optimizer.weights - start, ppo.optimizer.state(), first, second))
    assert ends[0][0].abs().max() > 0.01
    torch.testing.assert_close(*ends, rtol=1e-2, atol=2e-4)


def test_a_stop_ends_both_networks_updates():
    ppo, calls = filled(2, hyperparameters={"num_epoch": 100_000}), itertools.count(1)
    ppo.update(36, lambda: next(calls) >= 3)
    assert 3 <= ppo.optimizer.steps < 100_000
    assert torch.get_num_threads() == 2


def test_a_stop_is_heard_after_the_first_training_has_ended():
    def endless(should_stop):
        while not should_stop():
            pass

    asked = []
    ParallelUpdate().run(lambda _: None, endless, lambda: asked.append(1) or True)
    assert asked


@pytest.mark.parametrize("failing", ["_actor_backward", "_critic_backward"])
def test_an_error_in_either_thread_ends_the_update_and_is_raised(failing, monkeypatch):
    def fail(*_):
        raise MemoryError(failing)

    ppo = filled(2, hyperparameters={"num_epoch": 100_000})
    monkeypatch.setattr(ppo, failing, fail)
    with pytest.raises(MemoryError, match=failing):
        ppo.update(36, lambda: False)
    assert ppo.optimizer.steps < 100_000


def test_a_shared_critic_has_no_thread_of_its_own():
    settings = {"hyperparameters": {"shared_critic": True}}
    assert new_algorithm(spec_of(ACTIONS["hybrid"]), **settings).parallel is None
