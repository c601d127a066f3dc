"""Networks of every kind, and checks that their faster forms agree with `forward`."""

import math
from typing import get_args

import numpy as np
import torch
from torch.nn import functional

from simherd.networks.export import serialize_actor
from simherd.networks.layers import DenseStack
from simherd.networks.sampling import ActionNoise
from simherd.rollouts.batches import Batch
from simherd.rollouts.policy import Policy
from simherd.settings.behavior import ActivationName
from tests.learning.builders import (
    ACTIONS,
    algorithm_for,
    inputs_for,
    random_inputs,
)
from tests.learning.network_cases import CASES, case, sensor
from tests.learning.onnx_models import run_model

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


class ReLUStack(DenseStack):
    def forward(self, values):
        for layer in self.layers:
            values = functional.relu(layer(values))
        return values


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
