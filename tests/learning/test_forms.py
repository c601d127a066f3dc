"""A module's `forward` is its definition: each faster form, and the export, must agree with it."""

import numpy as np
import onnx
import pytest
from torch import nn

from simherd.networks.export import serialize_actor
from simherd.networks.layers import BUILT_IN_TYPES, is_built_in
from simherd.registries import VISUAL_ENCODERS
from tests.learning.builders import (
    ACTIONS,
    algorithm_for,
    inputs_for,
    random_inputs,
    spec_of,
)
from tests.learning.forms import NETWORKS, assert_acts_by_forward, assert_exports_forward, built
from tests.learning.network_cases import case, sensor
from tests.learning.onnx_models import KNOWN_GOOD_OPERATORS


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
