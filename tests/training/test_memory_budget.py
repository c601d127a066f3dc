"""A buffer or minibatch that cannot fit is refused, with sizes that do."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings
from simherd.training import behavior_checks
from simherd.training.behavior_checks import MemoryBudget
from simherd.training.collector import NewBehavior

GIB = 2**30
FRAME = 3 * 128 * 128


@pytest.fixture(autouse=True)
def _memory_of_16_gib_and_a_card_of_2(monkeypatch):
    monkeypatch.setattr(behavior_checks, "memory_limit", lambda: 16 * GIB)
    card = SimpleNamespace(total_memory=2 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)


def behavior(shape=(3, 128, 128), dtype=np.uint8):
    sensor = ObservationSpec(shape, (1,) * len(shape), ObservationType.DEFAULT, "")
    spec = BehaviorSpec([sensor], ActionSpec(2, ()))
    return NewBehavior("B", 0, spec, [np.zeros((1, *shape), dtype)], None)


def settings(buffer_size, batch_size=128, **others):
    hyper = {"buffer_size": buffer_size, "batch_size": batch_size}
    return BehaviorSettings.model_validate({"max_steps": 10**9, "hyperparameters": hyper} | others)


def bytes_needed(behavior, settings, taken=0):
    budget = MemoryBudget(host_bytes=taken)
    budget.reserve(behavior, settings)
    return budget.host_bytes - taken


def advised(error):
    found = re.findall(r"hyperparameters\.(\w+) to ([\d,]+) or less", str(error.value))
    return {key: int(size.replace(",", "")) for key, size in found}


@pytest.mark.parametrize("trainer_type", ["ppo", "poca", "sac"])
def test_a_buffer_that_cannot_fit_is_refused_with_a_size_that_does(trainer_type):
    with pytest.raises(SettingsError, match=r"1,000,000 steps needs 4\d\.\d GiB") as error:
        bytes_needed(behavior(), settings(10**6, trainer_type=trainer_type))
    (size,) = advised(error).values()
    needed = bytes_needed(behavior(), settings(size, trainer_type=trainer_type))
    assert needed == pytest.approx(8 * GIB, rel=0.001)
    assert needed == pytest.approx(size * FRAME, rel=0.05)


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_a_buffer_that_max_steps_cannot_fill_counts_only_as_far_as_that(trainer_type):
    endless = settings(10**9, trainer_type=trainer_type, max_steps=100_000, threaded=True)
    assert bytes_needed(behavior(), endless) == pytest.approx(100_000 * FRAME, rel=0.05)


def test_floats_threads_and_other_behaviors_count():
    plain = bytes_needed(behavior(), settings(50_000))
    floats = bytes_needed(behavior(dtype=np.float32), settings(50_000))
    threaded = bytes_needed(behavior(), settings(50_000, threaded=True))
    assert (floats / plain, threaded / plain) == pytest.approx((4, 2), rel=0.05)
    with pytest.raises(SettingsError, match=r"beside 9\.2 GiB for other behaviors") as error:
        bytes_needed(behavior(), settings(100_000), taken=floats)
    bytes_needed(behavior(), settings(**advised(error)), taken=floats)
    with pytest.raises(SettingsError, match="Lower the other behaviors'"):
        bytes_needed(behavior(), settings(1000), taken=12 * GIB)


def test_teammates_vectors_and_an_lstms_states_count():
    vectors = behavior((1000,), np.float32)
    ppo = bytes_needed(vectors, settings(100_000))
    poca = bytes_needed(vectors, settings(100_000, trainer_type="poca"))
    assert poca - ppo == 100_000 * 4000
    network = {"memory": {"sequence_length": 2, "memory_size": 1000}}
    with_memory = bytes_needed(vectors, settings(100_000, network_settings=network))
    assert with_memory - ppo == 50_000 * 2 * 2 * 4000  # Actor and critic, in parts and joined.


def test_a_minibatch_that_cannot_fit_is_named():
    wide = {"network_settings": {"hidden_units": 4096}}
    with pytest.raises(SettingsError, match="minibatches of 500,000") as error:
        bytes_needed(behavior((8,), np.float32), settings(10**6, 500_000, **wide))
    assert list(advised(error)) == ["batch_size"]
    bytes_needed(behavior((8,), np.float32), settings(10**6, **advised(error), **wide))


def test_a_card_holds_whole_minibatches_but_no_large_buffer():
    cuda = torch.device("cuda", 0)
    MemoryBudget().reserve(behavior(), settings(100_000, 8192))
    MemoryBudget().reserve(behavior(), settings(100_000), cuda)
    with pytest.raises(SettingsError, match=r"2\.0 GiB of memory on cuda:0.*batch_size"):
        MemoryBudget().reserve(behavior(), settings(100_000, 8192), cuda)
    budget, vectors = MemoryBudget(), behavior((1000,), np.float32)
    budget.reserve(vectors, settings(150_000), cuda)
    assert budget.host_bytes > 150_000 * 4000
    budget.reserve(vectors, settings(150_000), cuda)
