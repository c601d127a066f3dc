"""An LSTM's weights stay in the buffer that cuDNN has put them in.

No GPU is needed: `flatten_parameters` is replaced by one that does on the CPU what it does on CUDA.
"""

import pytest
import torch

from simherd.checkpoints.format import detached
from simherd.rollouts.policy import Policy
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

HYPER = {"batch_size": 8, "buffer_size": 16}


@torch.no_grad()
def flatten_as_cudnn_does(lstm):
    weights = list(lstm.parameters())
    buffer = torch.cat([each.flatten() for each in weights])
    for each, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
        each.set_(part.view_as(each))


def assert_cudnn_finds_the_weights(network):
    """As `try_get_weight_buf` in torch's cudnn/RNN.cpp: from the start of the first's storage."""
    layers = [each for each in network.modules() if isinstance(each, torch.nn.LSTM)]
    assert layers
    for lstm in layers:
        address = lstm.weight_ih_l0.untyped_storage().data_ptr()
        for weight in lstm.parameters():
            assert weight.data_ptr() == address
            address += weight.nbytes


def new(trainer_type):
    network = {"hidden_units": 8, "memory": {"sequence_length": 4, "memory_size": 4}}
    spec = spec_of(ACTIONS["hybrid"])
    hyper = HYPER | ({"steps_per_update": 8} if trainer_type == "sac" else {})
    return new_algorithm(
        spec, trainer_type=trainer_type, network_settings=network, hyperparameters=hyper
    )


def train(algorithm):
    algorithm.add(Scene(algorithm).episodes(10, reward=1))
    algorithm.update(0, lambda: False)
    return detached(algorithm.networks.state_dict()), detached(algorithm.optimizer.state())


@pytest.mark.parametrize("trainer_type", ["ppo", "poca", "sac"])
def test_weights_stay_in_place_and_learn_the_same(trainer_type, monkeypatch):
    weights, state = train(new(trainer_type))
    resumed = new(trainer_type)
    resumed.load(weights, {"main": state})
    expected = train(resumed)

    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", flatten_as_cudnn_does)
    algorithm = new(trainer_type)
    algorithm.load(weights, {"main": state})
    torch.testing.assert_close(train(algorithm), expected)
    assert_cudnn_finds_the_weights(algorithm.networks)  # SAC's target is among them.
    policy = Policy("B", algorithm.actor, 0, deterministic=False)
    policy.load(resumed.actor.state_dict(), 1)
    assert_cudnn_finds_the_weights(policy.actor)
    torch.testing.assert_close(policy.actor.state_dict(), resumed.actor.state_dict())


def test_the_check_for_nan_follows_weights_that_stay_in_place(monkeypatch):
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", flatten_as_cudnn_does)
    ppo = new("ppo")
    sound = detached(ppo.networks.state_dict())
    ppo.critic.body.memory.lstm.bias_hh_l0.data[0] = torch.nan
    assert not ppo.is_finite()
    ppo.load(sound, {})
    assert ppo.is_finite()
