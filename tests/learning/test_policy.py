import numpy as np
import onnx
import pytest
import torch

from simherd.diagnosis.evidence import KnownFailure
from simherd.networks.export import serialize_actor
from simherd.rollouts.policy import Policy
from tests.learning.builders import ACTIONS, new_algorithm, random_inputs, spec_of, trained_looking
from tests.learning.onnx_models import KNOWN_GOOD_OPERATORS, interface, run_model


def test_policy_and_model_sample_from_the_distribution_that_is_learned():
    actor = trained_looking(spec_of(ACTIONS["hybrid"])).actor
    one, _ = random_inputs(actor.spec, 1)
    observations = [values.repeat(20_000, 0) for values in one]
    action_mask = np.tile(np.array([0, 0, 0, 1, 0, 1, 0, 0], bool), (20_000, 1))
    chosen = Policy("B", actor, 1, deterministic=False).choose(observations, action_mask)
    outputs = run_model(serialize_actor(actor), observations, action_mask)

    with torch.no_grad():
        hidden, _ = actor.body(actor.normalizer([torch.from_numpy(values) for values in one]))
        log_probs = actor.head.discrete(hidden, torch.from_numpy(action_mask[:1]))
        spread = actor.head.continuous.log_std.exp()
    for discrete in (chosen.discrete, outputs["discrete_actions"]):
        counts = np.bincount(discrete[:, 1], minlength=5)
        assert counts[1] == counts[3] == 0
        np.testing.assert_allclose(counts / 20_000, log_probs.exp()[0, 1], atol=0.015)
    np.testing.assert_allclose(chosen.continuous.std(0), spread, rtol=0.03)
    for moment in (np.mean, np.std):
        expected = moment(chosen.scaled, 0)
        np.testing.assert_allclose(moment(outputs["continuous_actions"], 0), expected, atol=0.015)


def test_model_keeps_unitys_contract():
    actor = trained_looking(spec_of(ACTIONS["hybrid"])).actor
    data = serialize_actor(actor)
    model = onnx.load_from_string(data)
    assert (model.ir_version, [opset.version for opset in model.opset_import]) == (4, [9])
    assert {node.op_type for node in model.graph.node} <= KNOWN_GOOD_OPERATORS

    # Unity's trial run on import: one row, and all inputs blank, the masks too.
    blank = [np.zeros((1, *sensor.shape), np.float32) for sensor in actor.spec.observation_specs]
    outputs = run_model(data, blank, np.ones((1, 8), bool))
    constants = {
        "version_number": [3],
        "memory_size": [0],
        "continuous_action_output_shape": [2],
        "discrete_action_output_shape": [[2, 5, 1]],
    }
    stored = {tensor.name for tensor in model.graph.initializer}
    for name, value in constants.items():
        assert (outputs[name].dtype, outputs[name].tolist()) == (np.float32, value)
        (node,) = (node for node in model.graph.node if name in node.output)
        assert (node.op_type, node.input[0] in stored) == ("Identity", True)


@pytest.mark.parametrize(
    ("file", "sizes", "actions"),
    [
        ("3dball-continuous", (8,), (2, ())),
        ("basic-discrete", (20,), (0, (3,))),
        ("asteroids-multi-discrete", (244, 6), (0, (2, 3, 2))),
    ],
)
def test_interface_equals_that_of_real_exports(corpus, file, sizes, actions):
    spec = spec_of(ACTIONS["continuous"]._make(actions), sizes)
    ours = onnx.load_from_string(serialize_actor(new_algorithm(spec).actor))
    assert interface(ours) == interface(onnx.load(corpus / "models" / f"{file}.onnx"))


@pytest.mark.parametrize("actions", ["continuous", "one branch"])
def test_a_policy_gone_nan_is_blamed_before_anything_is_sent(actions):
    ppo = new_algorithm(spec_of(ACTIONS[actions]))
    assert ppo.is_finite()
    ppo.optimizer.weights[0] = float("nan")
    assert not ppo.is_finite()
    with pytest.raises(KnownFailure, match="policy of behavior Walker") as raised:
        Policy("Walker", ppo.actor, 0, False).choose(*random_inputs(ppo.actor.spec, 2))
    assert raised.value.code == "nan-action"
