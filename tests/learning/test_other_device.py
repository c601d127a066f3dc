"""Learning and acting keep to CUDA's rules about where tensors are, on a device that is pretended.

This finds a tensor that was left on the CPU. It says nothing of CUDA's kernels or of cuDNN.
"""

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import BehaviorSpec, ObservationSpec, ObservationType
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from simherd.algorithms import footprint
from simherd.checkpoints.format import detached
from simherd.networks.export import serialize_actor
from simherd.networks.work import multiplications_per_step
from simherd.registries import ALGORITHMS
from simherd.rollouts import policy
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.settings import BehaviorSettings
from simherd.training import placement
from simherd.training.devices import DeviceTest
from tests.learning.builders import ACTIONS, Scene, new_algorithm, random_inputs, spec_of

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
        monkeypatch.setattr(policy, "fewest_agents_for_a_gpu", lambda work: 1)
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
        (None, 512, CUDA, "is on cuda:0. It acts there for 8 or more agents"),
        (None, 2048, CUDA, "is on cuda:0. It acts there too"),
    ],
)
def test_a_small_network_stays_on_the_cpu_unless_a_device_is_named(
    named, units, device, words, said, monkeypatch
):
    monkeypatch.setattr(placement, "choose_device", lambda name, test: CUDA)
    settings = BehaviorSettings(
        hyperparameters={"batch_size": 256}, network_settings={"hidden_units": units}
    )
    assert placement.DevicePicker(named).for_behavior("Ball", VECTORS, settings) == device
    assert words in said.text


def test_a_card_is_only_tested_for_what_a_behavior_needs(monkeypatch):
    tests = []
    monkeypatch.setattr(placement, "choose_device", lambda name, test: tests.append(test) or CUDA)
    picker, wide = placement.DevicePicker(None), {"hidden_units": 512}
    small = {"hyperparameters": {"batch_size": 64}}
    dense = [DeviceTest.NONE, DeviceTest.DENSE]
    for settings, expected in (
        (small, [DeviceTest.NONE]),
        (small | {"trainer_type": "poca", "network_settings": {"hidden_units": 256}}, dense),
        ({"network_settings": wide}, dense),
        ({"network_settings": wide | {"memory": {}}}, list(DeviceTest)),
        ({"network_settings": wide}, list(DeviceTest)),
    ):
        picker.for_behavior("Ball", VECTORS, BehaviorSettings(**settings))
        assert tests == expected


@pytest.mark.parametrize("is_wanted", [True, False])
def test_only_a_run_that_is_to_repeat_gets_deterministic_kernels(is_wanted, monkeypatch):
    monkeypatch.setattr(placement, "choose_device", lambda name, test: CUDA)
    with placement.DevicePicker(None).repeatably(is_wanted):
        assert torch.are_deterministic_algorithms_enabled() == is_wanted
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("shape", "properties", "repeated"),
    [
        ((3, 84, 84), (1, 2, 2), (20 * 20 - 1) * 16 * 3 * 8 * 8 + (9 * 9 - 1) * 32 * 16 * 4 * 4),
        ((20, 8), (4, 1), (20 - 1) * (8 * 128 + 4 * 128 * 128)),
        ((30,), (1,), 0),
    ],
    ids=["camera", "entities", "vector"],
)
def test_a_layer_counts_for_each_pixel_and_entity(shape, properties, repeated):
    sensor = ObservationSpec(shape, properties, ObservationType.DEFAULT, "")
    actor = new_algorithm(BehaviorSpec([sensor], ACTIONS["continuous"])).actor
    assert multiplications_per_step(actor) == repeated + sum(map(torch.numel, actor.parameters()))


@pytest.mark.parametrize(
    "network", [{}, {"memory": {"memory_size": 4}}, {"activation": "tanh"}], ids=str
)
def test_a_crowd_acts_on_the_card_and_both_copies_get_new_weights(network, monkeypatch):
    monkeypatch.setattr(policy, "fewest_agents_for_a_gpu", lambda work: 4)
    settings = BehaviorSettings(network_settings=SMALL | network)
    newer = ALGORITHMS["ppo"](VECTORS, settings, 1, CPU).actor
    expected, devices = policy.Policy("B", newer, 0, True), []
    with PretendedCuda():
        acting = policy.Policy("B", ALGORITHMS["ppo"](VECTORS, settings, 0, CUDA).actor, 0, True)
        acting.load(newer.state_dict(), 1)
        acting._gpu_actor.body.register_forward_hook(
            lambda _, __, outputs: devices.append((len(outputs[0]), outputs[0].device))
        )
        for agents in (3, 4):
            memory = np.ones((agents, 4), np.float32) if acting.memory_size else None
            given = (*random_inputs(VECTORS, agents), memory)
            found, wanted = acting.choose(*given), expected.choose(*given)
            np.testing.assert_allclose(found.continuous, wanted.continuous, atol=1e-6)
    assert devices == [(4, CUDA)]


@pytest.mark.parametrize(("acting_agents", "device"), [(7, CPU), (8, CUDA)])
def test_a_behavior_that_only_acts_is_placed_by_its_agents(acting_agents, device, monkeypatch):
    monkeypatch.setattr(placement, "choose_device", lambda name, test: CUDA)
    settings = BehaviorSettings(
        hyperparameters={"batch_size": 1}, network_settings={"hidden_units": 512}
    )
    assert (
        placement.DevicePicker(None).for_behavior("Ball", VECTORS, settings, acting_agents)
        == device
    )


@pytest.mark.parametrize(
    ("layer", "run", "expected"),
    [
        (nn.GRU(4, 8, batch_first=True), lambda f, x: f(x), 10 * 3 * 8 * (4 + 8 + 2)),
        (nn.MultiheadAttention(4, 2, batch_first=True), lambda f, x: f(x, x, x), 10 * 4 * 4 * 5),
        (nn.Embedding(5000, 4), lambda f, x: f(x.long()), 0),
        (nn.LayerNorm(4), lambda f, x: f(x), 8),
    ],
    ids=["GRU", "attention", "embedding", "norm"],
)
def test_the_layers_of_a_plug_in_count_too(layer, run, expected):
    actor = new_algorithm(VECTORS).actor
    without = multiplications_per_step(actor)
    actor.body.extra = layer

    def run_on_ten_tokens(*_):
        run(layer, torch.ones(1, 10, 4))

    actor.body.stack.register_forward_pre_hook(run_on_ten_tokens)
    assert multiplications_per_step(actor) - without == expected
