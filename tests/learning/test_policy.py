import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from simherd.diagnosis.evidence import Finding
from simherd.learning.export import export_onnx
from simherd.learning.policy import Policy
from tests.learning.builders import ACTIONS, new_learner, random_inputs, spec_of, trained_looking

KNOWN_GOOD_OPERATORS = {
    *("Add", "ArgMax", "Cast", "Clip", "Concat", "Constant", "Conv", "Div", "Exp", "Gemm"),
    *("Identity", "LeakyRelu", "Less", "Log", "LSTM", "MatMul", "MaxPool", "Mul", "Multinomial"),
    *("Pow", "RandomNormalLike", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Sigmoid", "Slice"),
    *("Softmax", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
}


def run_model(model, observations, forbidden):
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(model)
    feed = {f"obs_{index}": values for index, values in enumerate(observations)}
    if forbidden.size:
        feed["action_masks"] = (~forbidden).astype(np.float32)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def interface(model):
    def described(values):
        tensors = {value.name: value.type.tensor_type for value in values}
        return {
            name: (tensor.elem_type, [dim.dim_value or "batch" for dim in tensor.shape.dim])
            for name, tensor in tensors.items()
        }

    return described(model.graph.input), described(model.graph.output)


@pytest.mark.parametrize("actions", ACTIONS)
def test_acting_and_learning_agree_on_probabilities(actions):
    actor = trained_looking(spec_of(ACTIONS[actions])).actor
    observations, forbidden = random_inputs(actor.spec, 30)
    choices = Policy("B", actor, 1, deterministic=False).choose(observations, forbidden)
    with torch.no_grad():
        hidden = actor.body(actor.normalizer([torch.from_numpy(o) for o in observations]))
        taken = map(torch.from_numpy, (forbidden, choices.continuous, choices.discrete))
        judged = actor.head.judge(hidden, *taken)
    np.testing.assert_allclose(choices.log_probs, judged.log_probs, atol=1e-4)
    np.testing.assert_allclose(choices.entropy, judged.entropy, atol=1e-5)


@pytest.mark.parametrize("actions", ACTIONS)
def test_exported_model_takes_the_policys_deterministic_actions(actions):
    actor = trained_looking(spec_of(ACTIONS[actions])).actor
    observations, forbidden = random_inputs(actor.spec, 200)
    choices = Policy("B", actor, 1, deterministic=True).choose(observations, forbidden)
    outputs = run_model(export_onnx(actor), observations, forbidden)
    continuous = outputs.get("deterministic_continuous_actions", np.zeros((200, 0)))
    discrete = outputs.get("deterministic_discrete_actions", np.zeros((200, 0)))
    np.testing.assert_allclose(continuous, choices.scaled, atol=1e-5)
    np.testing.assert_array_equal(discrete, choices.discrete)


def test_policy_and_model_sample_from_the_learners_distribution():
    actor = trained_looking(spec_of(ACTIONS["hybrid"])).actor
    one, _ = random_inputs(actor.spec, 1)
    observations = [values.repeat(20_000, 0) for values in one]
    forbidden = np.tile(np.array([0, 0, 0, 1, 0, 1, 0, 0], bool), (20_000, 1))
    choices = Policy("B", actor, 1, deterministic=False).choose(observations, forbidden)
    outputs = run_model(export_onnx(actor), observations, forbidden)

    with torch.no_grad():
        hidden = actor.body(actor.normalizer([torch.from_numpy(values) for values in one]))
        branches = actor.head.discrete
        chances = branches.log_softmax(branches.logits(hidden), torch.from_numpy(forbidden[:1]))
        spread = actor.head.continuous.log_std.exp()
    for discrete in (choices.discrete, outputs["discrete_actions"]):
        counts = np.bincount(discrete[:, 1], minlength=5)
        assert counts[1] == counts[3] == 0
        np.testing.assert_allclose(counts / 20_000, chances.exp()[0, 1], atol=0.015)
    np.testing.assert_allclose(choices.continuous.std(0), spread, rtol=0.03)
    for moment in (np.mean, np.std):
        expected = moment(choices.scaled, 0)
        np.testing.assert_allclose(moment(outputs["continuous_actions"], 0), expected, atol=0.015)


def test_model_keeps_unitys_contract():
    actor = trained_looking(spec_of(ACTIONS["hybrid"])).actor
    data = export_onnx(actor)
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
    ours = onnx.load_from_string(export_onnx(new_learner(spec).actor))
    assert interface(ours) == interface(onnx.load(corpus / "models" / f"{file}.onnx"))


@pytest.mark.parametrize("actions", ["continuous", "one branch"])
def test_a_policy_gone_nan_is_blamed_before_anything_is_sent(actions):
    ppo = new_learner(spec_of(ACTIONS[actions]))
    assert ppo.is_sound()
    ppo.optimizer.weights[0] = float("nan")
    assert not ppo.is_sound()
    with pytest.raises(Finding, match="policy of behavior Walker") as raised:
        Policy("Walker", ppo.actor, 0, False).choose(*random_inputs(ppo.actor.spec, 2))
    assert raised.value.code == "nan-action"
