"""A module's `forward` is its definition: each faster form, and the export, must agree with it."""

import math
from typing import get_args

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from simherd.algorithms.on_policy import Losses
from simherd.algorithms.ppo import PPO
from simherd.networks import products
from simherd.networks.action_heads import ActionNoise, Gaussian, MultiCategorical
from simherd.networks.body import Body
from simherd.networks.export import serialize_actor
from simherd.networks.layers import BUILT_IN_TYPES, Dense, DenseStack, is_built_in
from simherd.networks.normalizer import RunningMoments
from simherd.registries import VISUAL_ENCODERS
from simherd.rollouts.batches import Batch
from simherd.rollouts.policy import Policy
from simherd.settings.behavior import ActivationName
from tests.learning.builders import (
    ACTIONS,
    Scene,
    algorithm_for,
    inputs_for,
    random_inputs,
    spec_of,
    trained_looking,
)
from tests.learning.network_cases import CASES, case, sensor
from tests.learning.onnx_models import KNOWN_GOOD_OPERATORS, run_model

DENSE = case(sensor(4), sensor(0), sensor(3))
NETWORKS = {
    **{name: (each, ACTIONS["hybrid"], "ppo") for name, each in CASES.items()},
    **{name: (DENSE, each, "ppo") for name, each in ACTIONS.items()},
    "not normalized": (case(sensor(4), normalize=False), ACTIONS["hybrid"], "ppo"),
    **{
        name: (case(sensor(4), activation=name, hidden_units=[7, 5, 6]), ACTIONS["hybrid"], "ppo")
        for name in get_args(ActivationName)
    },
    "layer_norm": (
        case(sensor(4), sensor(2, goal=True), activation="relu", layer_norm=True),
        ACTIONS["hybrid"],
        "ppo",
    ),
    "poca": (DENSE, ACTIONS["hybrid"], "poca"),
    "sac": (DENSE, ACTIONS["hybrid"], "sac"),
    "sac with everything": (CASES["everything"], ACTIONS["hybrid"], "sac"),
}


def built(name):
    """Nothing is left at its initial value, where a mistake could multiply by 0 or 1."""
    algorithm = algorithm_for(*NETWORKS[name])
    weights = algorithm.optimizer.weights
    size = 0.2 if algorithm.actor.body.is_dense else 0.03
    weights += size * torch.randn(len(weights), generator=torch.Generator().manual_seed(1))
    observations, _ = inputs_for(algorithm, seed=9)
    algorithm.actor.normalizer.update([torch.from_numpy(0.1 * each + 1) for each in observations])
    return algorithm


@torch.no_grad()
def by_forward(actor, observations, action_mask, memory, noise):
    """Returns what the definition gives, under the names of `Actions`."""
    inputs = [torch.from_numpy(values) for values in observations]
    before = None if memory is None else torch.from_numpy(memory)
    (continuous, discrete), after = actor(inputs, torch.from_numpy(action_mask), before, noise)
    parts = [each for each in (continuous, discrete) if each]
    expected = {
        "continuous": continuous and continuous.actions,
        "scaled": continuous and continuous.scaled,
        "discrete": discrete and discrete.actions,
        "log_probs": torch.cat([each.log_probs for each in parts], 1),
        "entropy": sum(each.entropy for each in parts),
        "next_memory": after,
    }
    return {name: values.numpy() for name, values in expected.items() if values is not None}


def assert_acts_by_forward(actor, observations, action_mask, memory=None):
    expected = by_forward(actor, observations, action_mask, memory, ActionNoise(seed=3))
    as_sent = [np.rint(o * 255).astype(np.uint8) if o.ndim == 4 else o for o in observations]
    chosen = Policy("B", actor, seed=3, deterministic=False).choose(as_sent, action_mask, memory)
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(chosen, name), values, atol=1e-4, err_msg=name)
    return chosen


def assert_exports_forward(actor, observations, action_mask, memory=None):
    expected = by_forward(actor, observations, action_mask, memory, ActionNoise(seed=None))
    outputs = run_model(serialize_actor(actor), observations, action_mask, memory)
    assert outputs["memory_size"].tolist() == [actor.body.memory_size]
    for name, output in (
        ("scaled", "deterministic_continuous_actions"),
        ("discrete", "deterministic_discrete_actions"),
        ("next_memory", "recurrent_out"),
    ):
        if name in expected:
            actual = outputs[output].reshape(expected[name].shape)
            np.testing.assert_allclose(actual, expected[name], atol=1e-5, err_msg=name)


def batch_for(ppo, rows=40):
    """About half of its ratios lie outside the clipping range."""
    observations, action_mask = random_inputs(ppo.actor.spec, rows)
    action_mask[0] = True  # Only debug builds of Unity refuse a branch with nothing allowed.
    chosen = Policy("B", ppo.actor, 3, deterministic=False).choose(observations, action_mask)
    generator = torch.Generator().manual_seed(4)
    change = 0.3 * torch.randn(chosen.log_probs.shape, generator=generator)
    return Batch(
        observations=ppo.actor.normalizer([torch.from_numpy(each) for each in observations]),
        action_mask=torch.from_numpy(action_mask),
        continuous=torch.from_numpy(chosen.continuous),
        discrete=torch.from_numpy(chosen.discrete),
        log_probs=torch.from_numpy(chosen.log_probs) + change,
        advantages=torch.randn(rows, 1, generator=generator),
        returns=torch.randn(rows, len(ppo.signals.by_name), generator=generator),
    )


def assert_learns_by_autograd_on_its_losses(ppo, batch=None):
    batch = batch or batch_for(ppo)
    losses = ppo.losses(batch, epsilon=0.2, beta=0.05)
    assert losses.total != ppo.losses(batch, epsilon=100.0, beta=0.05).total, "nothing is clipped"
    ppo.optimizer.backward(losses.total)
    expected = ppo.optimizer.gradient.clone()

    ppo.optimizer.gradient.fill_(math.nan)
    parts = ppo.compute_gradients(batch, epsilon=0.2, beta=0.05)
    torch.testing.assert_close(ppo.optimizer.gradient, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(parts, {tag: value.abs() for tag, value in losses.parts.items()})
    return parts


def test_these_networks_hold_every_built_in_layer_and_encoder():
    networks = [built(name).networks for name in NETWORKS]
    assert all(is_built_in(each["actor"]) for each in networks)
    assert {type(module) for each in networks for module in each.modules()} >= BUILT_IN_TYPES


@pytest.mark.parametrize("name", NETWORKS)
def test_acting_and_the_export_agree_with_forward_over_several_steps(name):
    algorithm = built(name)
    actor, memory = algorithm.actor, None
    model = onnx.load_from_string(serialize_actor(actor))
    assert {node.op_type for node in model.graph.node} <= KNOWN_GOOD_OPERATORS | {
        "Elu",
        "Selu",
        "Softplus",
    }
    for step in range(3 if actor.body.memory else 1):
        observations, action_mask = inputs_for(algorithm, step)
        if actor.body.memory and memory is None:
            memory = np.zeros((len(action_mask), actor.body.memory_size), np.float32)
        assert_exports_forward(actor, observations, action_mask, memory)
        memory = assert_acts_by_forward(actor, observations, action_mask, memory).next_memory


@pytest.mark.parametrize("encoder", VISUAL_ENCODERS)
def test_every_registered_encoder_takes_its_smallest_image_and_is_exported(encoder):
    side = VISUAL_ENCODERS[encoder].smallest_side
    ppo = algorithm_for(case(sensor(2, side, side), vis_encode_type=encoder))
    assert_exports_forward(ppo.actor, *inputs_for(ppo))


@pytest.mark.parametrize(("rows", "width"), [(48, 128), (47, 128), (10, 512), (300, 128)])
def test_acting_agrees_with_forward_however_a_large_product_is_computed(rows, width):
    spec = spec_of(ACTIONS["hybrid"])
    ppo = algorithm_for(case(sensor(4), sensor(0), sensor(3), hidden_units=width), spec.action_spec)
    assert_acts_by_forward(ppo.actor, *random_inputs(spec, rows))


@pytest.mark.parametrize("signals", [["extrinsic"], ["rnd", "extrinsic", "curiosity"]])
@pytest.mark.parametrize("actions", ACTIONS)
def test_written_out_gradients_equal_autograds(actions, signals):
    ppo = trained_looking(spec_of(ACTIONS[actions]), reward_signals={name: {} for name in signals})
    parts = assert_learns_by_autograd_on_its_losses(ppo)
    assert not any(each.requires_grad for each in parts.values()), "autograd was used"


@pytest.mark.parametrize(("signals", "unit"), [(["extrinsic"], 1), (["extrinsic", "curiosity"], 4)])
def test_sacs_written_out_gradients_equal_autograds(signals, unit):
    signals = {name: {} for name in signals}
    sac = trained_looking(
        spec_of(ACTIONS["continuous"]), trainer_type="sac", reward_signals=signals
    )
    sac.add(Scene(sac, agents=3).episodes(10, reward=0.1))
    sac.large_values.reward_unit = unit
    sac.actor.head.continuous.log_std.bias.data[0] = 2  # About half of these are cut off.
    batch = sac.replay.sample(40, sac.generator, torch.device("cpu"))
    state = sac.generator.get_state()
    expected = sac.losses(batch)
    sac.optimizer.backward(sum(expected[1:]))
    expected.policy.backward(inputs=list(sac.actor.parameters()))
    gradient = sac.optimizer.gradient.clone()

    sac.generator.set_state(state)
    sac.optimizer.gradient.fill_(math.nan)
    losses = sac.backward(batch)
    assert not any(each.requires_grad for each in losses), "autograd was used"
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(sac.optimizer.gradient, gradient, rtol=1e-4, atol=1e-5)


@pytest.fixture
def on_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "pays_in_onednn", lambda inputs, weight: True)


def test_a_layer_on_onednn_has_torchs_values_and_first_and_second_gradients(on_onednn):
    generator = torch.Generator().manual_seed(0)
    given = [
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in ((2, 5, 7), (3, 7), (3,))
    ]
    results = []
    for linear in (products.linear, functional.linear):
        first = torch.autograd.grad((outputs := linear(*given)).sin().sum(), given)
        (slope,) = torch.autograd.grad(linear(*given).sin().sum(), given[0], create_graph=True)
        results.append((outputs, first, torch.autograd.grad(slope.square().sum(), given)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_layers_output_can_be_changed_in_place_though_its_rows_were_padded(on_onednn):
    layer = Dense(torch.ones(3, 2))
    functional.relu_(layer(torch.ones(21, 2))).sum().backward()
    assert layer.weight.grad.eq(21).all()


def test_onednn_gets_few_shapes_however_the_rows_vary(monkeypatch):
    shapes = set()

    def multiply(left, right, bias=None):
        shapes.add(left.shape)
        return functional.linear(left, right, bias)

    monkeypatch.setattr(products, "_multiply", multiply)
    for rows in range(1024, 2049, 7):
        values = torch.ones(rows, 2)
        assert products.product(values, torch.eye(2)).equal(values)
        assert products.weight_gradient(values, values).eq(rows).all()
    assert len(shapes) <= 2 * 9


def test_written_out_gradients_on_onednn_equal_autograds(on_onednn):
    assert_learns_by_autograd_on_its_losses(trained_looking(spec_of(ACTIONS["hybrid"])))


def poca_with_a_batch(agents=3, **settings):
    """A member leaves early, and about half of the ratios and the baselines are clipped."""
    poca = trained_looking(spec_of(ACTIONS["hybrid"]), trainer_type="poca", **settings)
    scene = Scene(poca, agents=agents, group=1)
    for _ in range(4):
        scene.step(0.1)
    scene.step(0.1, ended=[0], absent=[0])
    scene.keys, scene.groups = scene.keys[1:], scene.groups[1:]
    poca.add(scene.episodes(6, reward=0.1) if agents > 1 else scene.assembler.take())
    batch = poca.take_buffer()
    for values in (batch.log_probs, batch.baselines):
        values += 0.3 * torch.randn(values.shape, generator=poca.generator)
    return poca, batch


@pytest.mark.parametrize(
    ("agents", "unit", "settings"),
    [
        (3, 1, {}),
        (1, 1, {}),
        (8, 1, {"network_settings": {"hidden_units": 8, "num_layers": 1}}),
        (3, 4, {"reward_signals": {"extrinsic": {}, "rnd": {}}}),
        (3, 2, {"hyperparameters": {"normalize_values": True}}),
    ],
)
def test_pocas_written_out_gradients_equal_autograds(agents, unit, settings):
    poca, batch = poca_with_a_batch(agents, **settings)
    poca.large_values.reward_unit = unit
    parts = assert_learns_by_autograd_on_its_losses(poca, batch)
    assert not any(each.requires_grad for each in parts.values()), "autograd was used"


def test_pocas_micro_batches_add_up_to_the_gradient_of_the_whole(monkeypatch):
    monkeypatch.setattr("simherd.algorithms.poca._UNITS_IN_A_MICRO_BATCH", 7 * 3 * 16)
    assert_learns_by_autograd_on_its_losses(*poca_with_a_batch())


@pytest.mark.parametrize(
    ("agents", "path"), [(9, None), (3, "actor.body.stack"), (3, "critic.body.stack")]
)
def test_poca_takes_autograd_for_a_large_group_or_a_subclass(agents, path):
    poca, batch = poca_with_a_batch(agents)
    if path:
        poca.networks.get_submodule(path).__class__ = ReLUStack
    parts = assert_learns_by_autograd_on_its_losses(poca, batch)
    assert parts["Losses/Baseline Loss"].requires_grad


@pytest.mark.parametrize("trainer", ["ppo", "poca"])
def test_gradients_in_bfloat16_are_close_to_autograds(trainer, monkeypatch):
    # torch's own product stands in where the processor lacks the instructions.
    if not products.has_bfloat16():
        monkeypatch.setattr(products, "has_bfloat16", lambda: True)
        monkeypatch.setattr(products, "_multiply", functional.linear)
    settings = {"hyperparameters": {"bfloat16": True}}
    if trainer == "poca":
        algorithm, batch = poca_with_a_batch(**settings)
    else:
        batch = batch_for(algorithm := trained_looking(spec_of(ACTIONS["hybrid"]), **settings))
    algorithm.optimizer.backward(algorithm.losses(batch, epsilon=100.0, beta=0.05).total)
    expected = algorithm.optimizer.gradient.clone()
    algorithm.compute_gradients(batch, epsilon=100.0, beta=0.05)
    assert 1e-4 < (algorithm.optimizer.gradient - expected).norm() / expected.norm() < 0.02


@pytest.mark.parametrize(
    ("has_instructions", "shared_critic", "layers", "reason"),
    [
        (False, False, 2, "no fast bfloat16"),
        (True, True, 2, "a critic of its own"),
        (True, False, 1, "two or more layers"),
    ],
)
def test_bfloat16_that_cannot_be_used_is_warned_of(
    has_instructions, shared_critic, layers, reason, monkeypatch, said
):
    monkeypatch.setattr(products, "has_bfloat16", lambda: has_instructions)
    ppo = trained_looking(
        spec_of(ACTIONS["hybrid"]),
        hyperparameters={"bfloat16": True, "shared_critic": shared_critic},
        network_settings={"hidden_units": 16, "num_layers": layers},
    )
    assert "hyperparameters.bfloat16 has no effect" in said.text
    assert reason in said.text
    assert_learns_by_autograd_on_its_losses(ppo)


class ReLUStack(DenseStack):
    def forward(self, values):
        for layer in self.layers:
            values = functional.relu(layer(values))
        return values


class ExportedReLUStack(ReLUStack):
    def to_onnx(self, graph, values):
        for layer in self.layers:
            values = graph.op("Relu", graph.add(layer, values))
        return values


class HalvedDense(Dense):
    def forward(self, inputs):
        return super().forward(inputs) / 2


class NarrowGaussian(Gaussian):
    def forward(self, hidden):
        mean, log_std = super().forward(hidden)
        return mean, log_std - 1


class SharpCategorical(MultiCategorical):
    def forward(self, hidden, action_mask=None):
        return super().forward(3 * hidden, action_mask)


class BoundedBody(Body):
    def before_memory(self, inputs, extra=None):
        return super().before_memory(inputs, extra).tanh()


class BoundedMoments(RunningMoments):
    def forward(self, values):
        return super().forward(values).tanh()


def with_subclass(path, subclass):
    ppo = trained_looking(spec_of(ACTIONS["hybrid"]))
    ppo.networks.get_submodule(path).__class__ = subclass
    return ppo


@pytest.mark.parametrize(
    ("path", "subclass"),
    [
        ("actor.body.stack", ReLUStack),
        ("actor.body.stack.layers.1", HalvedDense),
        ("actor.body", BoundedBody),
        ("actor.head.continuous", NarrowGaussian),
        ("actor.head.discrete", SharpCategorical),
        ("actor.head.discrete.logits", HalvedDense),
        ("actor.normalizer.sensors.0", BoundedMoments),
    ],
)
def test_a_subclass_acts_and_learns_by_its_own_forward_and_is_not_exported_as_its_base(
    path, subclass
):
    ppo, plain = with_subclass(path, subclass), trained_looking(spec_of(ACTIONS["hybrid"]))
    inputs = random_inputs(ppo.actor.spec, 20)
    chosen, usual = (assert_acts_by_forward(each.actor, *inputs) for each in (ppo, plain))
    assert not np.allclose(chosen.log_probs, usual.log_probs, atol=1e-3)
    assert_learns_by_autograd_on_its_losses(ppo)
    with pytest.raises(NotImplementedError, match=f"{subclass.__name__} overrides .* to_onnx"):
        serialize_actor(ppo.actor)


@pytest.mark.parametrize(
    ("path", "subclass"),
    [("critic.body.stack", ReLUStack), ("critic.heads.extrinsic", HalvedDense)],
)
def test_a_subclass_in_the_critic_learns_by_its_own_forward(path, subclass):
    assert_learns_by_autograd_on_its_losses(with_subclass(path, subclass))


def test_a_subclass_with_an_onnx_form_of_its_own_is_exported():
    actor = with_subclass("actor.body.stack", ExportedReLUStack).actor
    assert_exports_forward(actor, *random_inputs(actor.spec, 20))


@pytest.mark.parametrize("name", ["hybrid", "simple"])
def test_a_subclass_of_ppo_learns_from_its_own_losses(name):
    class DoubledPPO(PPO):
        def losses(self, batch, epsilon, beta):
            total, parts = super().losses(batch, epsilon, beta)
            return Losses(2 * total, parts)

    plain = built(name)
    assert_learns_by_autograd_on_its_losses(
        DoubledPPO(plain.actor.spec, plain.settings, seed=0, device=plain.device)
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(2, 4, (3, 2), stride=(1, 2), padding=(2, 1), dilation=2, groups=2, bias=False),
        nn.MaxPool2d((3, 2), padding=1),
        nn.ReLU(),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_an_encoders_torch_layers_are_exported_with_their_options(layer, monkeypatch):
    monkeypatch.setattr(VISUAL_ENCODERS["simple"], "build_layers", lambda *_: [layer])
    ppo = algorithm_for(case(sensor(2, 9, 8)))
    assert_exports_forward(ppo.actor, *inputs_for(ppo))


@pytest.mark.parametrize(
    "layer",
    [nn.GELU(), nn.Conv2d(2, 2, 3, padding="same"), nn.MaxPool2d(2, ceil_mode=True)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_torch_layer_with_no_onnx_form_is_refused_by_name(layer, monkeypatch):
    monkeypatch.setattr(VISUAL_ENCODERS["simple"], "build_layers", lambda *_: [layer])
    with pytest.raises(NotImplementedError, match=f"{type(layer).__name__}.* has no ONNX form"):
        serialize_actor(algorithm_for(case(sensor(2, 9, 8))).actor)
