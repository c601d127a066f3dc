"""Written-out gradients equal autograd's, however the products are computed."""

import math

import pytest
import torch
from torch.nn import functional

from simherd.networks import products
from simherd.networks.layers import Dense
from tests.learning.builders import (
    ACTIONS,
    Scene,
    spec_of,
    trained_looking,
)
from tests.learning.forms import (
    ReLUStack,
    assert_learns_by_autograd_on_its_losses,
    batch_for,
)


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
