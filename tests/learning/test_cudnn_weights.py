"""An LSTM's weights stay in the buffer that cuDNN has put them in.

No GPU is needed: `flatten_parameters` is replaced by one that does on the CPU what it does on CUDA.
"""

import pytest
import torch

from simherd.learning.policy import Policy
from simherd.training.checkpoint_format import detached
from tests.learning.builders import ACTIONS, Scene, new_learner, spec_of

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
        for weight in lstm._flat_weights:
            assert weight.data_ptr() == address
            address += weight.nbytes


def new(trainer_type):
    network = {"hidden_units": 8, "memory": {"sequence_length": 4, "memory_size": 4}}
    spec = spec_of(ACTIONS["hybrid"])
    hyper = HYPER | ({"steps_per_update": 8} if trainer_type == "sac" else {})
    return new_learner(
        spec, trainer_type=trainer_type, network_settings=network, hyperparameters=hyper
    )


def train(learner):
    learner.add(Scene(learner).episodes(10, reward=1))
    learner.update(0, lambda: False)
    return detached(learner.networks.state_dict()), detached(learner.optimizer.state())


@pytest.mark.parametrize("trainer_type", ["ppo", "poca", "sac"])
def test_weights_stay_in_place_and_learn_the_same(trainer_type, monkeypatch):
    weights, state = train(new(trainer_type))
    resumed = new(trainer_type)
    resumed.load(weights, {"main": state})
    expected = train(resumed)

    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", flatten_as_cudnn_does)
    learner = new(trainer_type)
    learner.load(weights, {"main": state})
    torch.testing.assert_close(train(learner), expected)
    assert_cudnn_finds_the_weights(learner.networks)  # SAC's target is among them.
    policy = Policy("B", learner.actor, 0, deterministic=False)
    policy.load(resumed.actor.state_dict(), 1)
    assert_cudnn_finds_the_weights(policy._actor)
    torch.testing.assert_close(policy._actor.state_dict(), resumed.actor.state_dict())


def test_soundness_follows_weights_that_stay_in_place(monkeypatch):
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", flatten_as_cudnn_does)
    ppo = new("ppo")
    sound = detached(ppo.networks.state_dict())
    ppo.critic.body.memory.lstm.bias_hh_l0.data[0] = torch.nan
    assert not ppo.is_sound()
    ppo.load(sound, {})
    assert ppo.is_sound()
