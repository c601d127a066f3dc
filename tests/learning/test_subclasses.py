"""A subclass of a built-in module is never replaced by the faster forms of its base."""

import numpy as np
import pytest

from simherd.algorithms.on_policy import Losses
from simherd.algorithms.ppo import PPO
from simherd.networks.body import Body
from simherd.networks.categoricals import MultiCategorical
from simherd.networks.export import serialize_actor
from simherd.networks.gaussians import Gaussian
from simherd.networks.layers import Dense
from simherd.networks.normalizer import RunningMoments
from tests.learning.builders import (
    ACTIONS,
    random_inputs,
    spec_of,
    trained_looking,
)
from tests.learning.forms import (
    ReLUStack,
    assert_acts_by_forward,
    assert_exports_forward,
    assert_learns_by_autograd_on_its_losses,
    built,
)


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
