"""Learning and acting keep to CUDA's rules about where tensors are, on a device that is pretended.

This finds a tensor that was left on the CPU. It says nothing of CUDA's kernels or of cuDNN.
"""

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationSpec, ObservationType
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from simherd.algorithms import footprint
from simherd.checkpoints.format import detached
from simherd.networks.export import serialize_actor
from simherd.registries import ALGORITHMS
from simherd.rollouts import policy
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.settings import BehaviorSettings
from simherd.training import devices
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_away(tensor):
    return getattr(tensor.untyped_storage(), "is_away", False)


def placed(result, away):
    for each in tree_leaves(result):
        if isinstance(each, torch.Tensor):
            each.untyped_storage().is_away = away
    return result


class PretendedCuda(TorchFunctionMode):
    """Computes on the CPU, and marks the storages that would be on the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            is_device = function.__self__.__name__ == "device"
            return CUDA if is_device and is_away(args[0]) else function(*args)
        if name == "cpu" or (name == "to" and isinstance(args[1], (torch.device, str))):
            away = name == "to" and torch.device(args[1]).type == "cuda"
            return args[0] if away == is_away(args[0]) else placed(args[0].clone(), away)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if kwargs.get("device") == CUDA:
            assert "generator" not in kwargs, "a CPU generator cannot draw on the device"
            return placed(function(*args, **kwargs | {"device": CPU}), away=True)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        away = any(map(is_away, inputs))
        if name in MAY_MIX or not away:
            return function(*args, **kwargs)
        assert name not in ("numpy", "__array__"), "NumPy cannot read the device's memory"
        if name in ("__getitem__", "__setitem__"):  # Indices may be on the CPU.
            inputs = [each for each in (args[0], *args[2:]) if isinstance(each, torch.Tensor)]
        assert all(is_away(each) or not each.ndim for each in inputs), f"{name} mixes devices"
        return placed(function(*args, **kwargs), away=True)


def test_the_pretended_device_refuses_what_cuda_does():
    with PretendedCuda():
        away = torch.ones(2).to(CUDA)
        assert (away[torch.tensor([0])] + torch.tensor(1)).device == CUDA
        for mistake in (away.numpy, lambda: away + torch.ones(2), lambda: torch.ones(2)[away > 0]):
            with pytest.raises(AssertionError):
                mistake()


SMALL = {"hidden_units": 8, "num_layers": 2, "vis_encode_type": "fully_connected"}
VECTORS = spec_of(ACTIONS["hybrid"])
EVERY_SENSOR = BehaviorSpec(
    [
        ObservationSpec((1, 16, 16), (1, 2, 2), ObservationType.DEFAULT, "camera"),
        ObservationSpec((3, 2), (4, 1), ObservationType.DEFAULT, "entities"),
        ObservationSpec((2,), (1,), ObservationType.GOAL_SIGNAL, "goal"),
    ],
    ACTIONS["hybrid"],
)
EVERYTHING = {
    "network_settings": SMALL
    | {"normalize": True, "memory": {"sequence_length": 2, "memory_size": 4}},
    "reward_signals": {
        "extrinsic": {},
        "curiosity": {"network_settings": SMALL},
        "rnd": {"network_settings": SMALL},
        "gail": {
            "network_settings": SMALL,
            "demo_path": "demo",
            "use_actions": True,
            "use_vail": True,
        },
    },
    "behavioral_cloning": {"demo_path": "demo", "num_epoch": 1},
}


WITH_THE_RECIPE = {"target_kl": 0.1, "normalize_values": True, "join_trajectories": True}


@pytest.mark.parametrize(
    ("trainer_type", "spec", "others", "is_large"),
    [
        ("ppo", VECTORS, {}, False),
        ("sac", spec_of(ACTIONS["continuous"]), {}, False),
        *((each, EVERY_SENSOR, EVERYTHING, False) for each in ("ppo", "poca", "sac")),
        *((each, EVERY_SENSOR, EVERYTHING, True) for each in ("ppo", "poca")),
    ],
    ids=["dense ppo", "dense sac", "ppo", "poca", "sac", "large ppo", "large poca"],
)
def test_acting_learning_saving_and_export(trainer_type, spec, others, is_large, monkeypatch):
    """A large one acts on the device, and keeps its buffer in main memory."""
    if is_large:
        monkeypatch.setattr(footprint, "_MOST_BUFFER_ON_DEVICE", 0)
        monkeypatch.setattr(policy, "_MOST_WORK_ON_CPU", 0)
    expert = Scene(new_algorithm(spec, network_settings=SMALL)).episodes(3)
    demos = {"demo": Demonstrations(Transitions.of(expert, CPU, False), expert.lengths)}
    hyper = {"batch_size": 16} | (
        {"steps_per_update": 16} if trainer_type == "sac" else {"num_epoch": 1}
    )
    hyper |= WITH_THE_RECIPE if is_large else {}
    settings = {"trainer_type": trainer_type, "hyperparameters": hyper} | others
    with PretendedCuda():
        algorithm = ALGORITHMS[trainer_type](spec, BehaviorSettings(**settings), 0, CUDA, demos)
        rollout = Scene(algorithm, agents=4, time_horizon=3, group=1).episodes(5, reward=1e9)
        rollout.observations[-1][:] *= 1e9
        algorithm.add(rollout)
        acting = policy.Policy("B", algorithm.actor, 0, False).actor
        assert next(acting.parameters()).device == (CUDA if is_large else CPU)
        if algorithm.is_on_policy:
            assert algorithm.buffer._batches[0].returns.device == (CPU if is_large else CUDA)
        assert np.isfinite(list(algorithm.update(0, lambda: False).means().values())).all()
        assert algorithm.optimizer.weights.device == CUDA
        assert all(optimizer.steps for optimizer in algorithm.optimizers.values())
        weights = detached(algorithm.networks.state_dict())
        assert {each.device for each in weights.values()} == {CPU}
        algorithm.load(weights, detached({"main": algorithm.optimizer.state()}))
        assert algorithm.is_finite()
        assert serialize_actor(algorithm.actor)


@pytest.mark.parametrize(
    ("named", "units", "device", "words"),
    [
        (None, 128, CPU, "stays on the CPU: its network and its batches of 256 are too small"),
        ("cuda:0", 128, CUDA, "is on cuda:0. It acts on the CPU"),
        (None, 512, CUDA, "is on cuda:0. It acts on the CPU"),
        (None, 2048, CUDA, "is on cuda:0. It acts there too"),
    ],
)
def test_a_small_network_stays_on_the_cpu_unless_a_device_is_named(
    named, units, device, words, said, monkeypatch
):
    monkeypatch.setattr(devices, "choose_device", lambda name: CUDA)
    settings = BehaviorSettings(
        hyperparameters={"batch_size": 256}, network_settings={"hidden_units": units}
    )
    assert devices.DevicePicker(named).for_behavior("Ball", VECTORS, settings) == device
    assert words in said.text
