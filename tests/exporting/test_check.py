"""`simherd check MODEL.onnx`, on graphs that hold each form that an engine gets wrong."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from simherd import export_onnx
from simherd.cli.main import main
from simherd.networks.export import Graph, serialize_actor
from tests.exporting.models import PACKAGES, behavior, checked
from tests.learning.builders import ACTIONS, algorithm_for
from tests.learning.network_cases import CASES

B2, B3, S1, S2, IE = PACKAGES


def ints(graph, *values):
    return graph.array(np.array(values, np.int64))


def ones(graph, *shape):
    return graph.constant(np.ones(shape))


def rank_3(graph, x):
    return graph.reshape(x, 2, 8)


def image(graph, x):
    return graph.reshape(graph.op("Concat", x, x, x, x, axis=1), 4, 4, 4)


def cast(graph, x, to):
    return graph.as_float(graph.op("Cast", graph.op("Tanh", x), to=to))


def batch_size(graph, x):
    return graph.op("Slice", graph.op("Shape", x), axes=[0], starts=[0], ends=[1])


def own_transpose(graph, x):
    rows = rank_3(graph, x)
    return graph.op("MatMul", rows, graph.op("Transpose", rows, perm=[0, 2, 1]))


def attention_with_time_first(graph, x):
    by_time = graph.op("Tanh", graph.op("Transpose", rank_3(graph, x), perm=[1, 0, 2]))
    queries, keys = (graph.op("Transpose", by_time, perm=each) for each in ([1, 0, 2], [1, 2, 0]))
    return graph.op("MatMul", queries, keys)


def gather(graph, x):
    return graph.op("GatherElements", x, graph.op("ArgMax", x, axis=1), axis=1)


def noise_like_zeros(graph, x):
    zeros = graph.op("ConstantOfShape", graph.op("Shape", x))
    return graph.op("Add", x, graph.op("Mul", graph.normal_like(zeros), graph.constant(0.0)))


def lstm(graph, x):
    steps = graph.op("Unsqueeze", x, axes=[0])
    inputs = [steps, ones(graph, 1, 8, 16), ones(graph, 1, 8, 2)]
    return graph.ops("LSTM", 1, inputs, hidden_size=2)[0]


# The opset, the packages that it is wrong or fails for, words of the message, and the graph.
# fmt: off
FORMS = [
    (9, PACKAGES, "cast to bool", lambda g, x: cast(g, x, onnx.TensorProto.BOOL)),
    (9, PACKAGES, "softmax over an inner axis", lambda g, x: g.op("Softmax", rank_3(g, x), axis=1)),
    (9, PACKAGES, "counts its padding", lambda g, x: g.op(
        "AveragePool", image(g, x), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)),
    (20, [S1, S2], "tanh form", lambda g, x: g.op("Gelu", x, approximate="tanh")),
    (11, [S1], "only a maximum", lambda g, x: g.op("Clip", x, "", g.constant(0.5))),
    (15, [S1], "fewer indices", gather),
    (9, [B2, B3, S1], "alpha or beta",
     lambda g, x: g.op("Gemm", x, ones(g, 16, 2), ones(g, 2), alpha=0.5)),
    (13, [B2], "axes are an input", lambda g, x: g.op("ReduceSum", x, axes=[1])),
    (18, [B2], "axes are an input", lambda g, x: g.op("ReduceMean", x, axes=[1])),
    (9, [B2], "Flatten",
     lambda g, x: g.op("Flatten", g.op("Conv", image(g, x), ones(g, 1, 4, 2, 2)))),
    (9, [B2], "its own transpose", own_transpose),
    (15, [B2, B3], "noise that is drawn like a constant", noise_like_zeros),
    (18, [B2, B3], "attention with the batch", attention_with_time_first),
    (9, [B2, B3], "fractions to integers", lambda g, x: cast(g, x, onnx.TensorProto.INT64)),
    (11, [B2, B3], "computed bound", lambda g, x: g.op(
        "Clip", x, g.op("ReduceMin", g.op("Neg", g.op("Exp", x)), keepdims=0), g.constant(9.0))),
    (9, [B2, B3], "slope for each feature", lambda g, x: g.op("PRelu", x, ones(g, 16))),
    (9, [B2, B3], "Softplus", lambda g, x: g.op("Softplus", x)),
    (13, [B2, B3], "no stated axis", lambda g, x: g.op("Softmax", rank_3(g, x))),
    (9, [B2], "transposes its first input", lambda g, x: g.op(
        "Gemm", g.op("Transpose", x), ones(g, 16, 2), ones(g, 2), transA=1)),
    (11, [B3], "without a bias", lambda g, x: g.op("Gemm", x, ones(g, 16, 2))),
    (13, [B2], "axes that are an input", lambda g, x: g.op("Unsqueeze", x, axes=[1])),
    (13, [B2, B3], "without a list of sizes", lambda g, x: g.ops("Split", 2, [x], axis=1)[0]),
    (9, [B2, B3], "after a Split", lambda g, x: g.as_float(
        g.op("ArgMax", g.ops("Split", 2, [x], axis=1, split=[8, 8])[0], axis=1))),
    (15, [B2, B3], "a start or an end",
     lambda g, x: g.op("Add", x, g.as_float(g.op("Shape", x, start=1)))),
    (9, [B2, B3], "read at run time", lambda g, x: g.op(
        "Reshape", x, g.op("Concat", batch_size(g, x), ints(g, -1), axis=0))),
    (13, PACKAGES, "plain numbers", lambda g, x: g.op("Add", x, g.op("Constant", value_float=1.0))),
    (15, PACKAGES, "ceil_mode",
     lambda g, x: g.op("MaxPool", image(g, x), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)),
    (9, [B2, B3], "in groups",
     lambda g, x: g.op("Conv", image(g, x), ones(g, 2, 2, 1, 1), group=2)),
    (15, [B2, B3, S1], "no fill value", lambda g, x: g.op("Pad", x, pads=[0, 0, 0, 1])),
    (9, [B2], "an LSTM", lstm),
    (17, PACKAGES, "LayerNorm with no bias",
     lambda g, x: g.op("LayerNormalization", x, ones(g, 16))),
    (18, [B2, B3, S1, S2], "operator Mish", lambda g, x: g.op("Mish", x)),
    (9, PACKAGES, "operator GRU", lambda g, x: g.ops(
        "GRU", 1, [g.op("Unsqueeze", x, axes=[0]), ones(g, 1, 6, 16), ones(g, 1, 6, 2)],
        hidden_size=2)[0]),
]
# fmt: on


def model_with(form, opset=9):
    """A model that keeps the contract, and has one more output with this form in it."""
    graph = Graph(opset)
    graph.format_outputs(0)
    x = graph.input("obs_0", 16)
    actions = graph.op("Slice", x, axes=[1], starts=[0], ends=[2])
    graph.continuous_outputs(actions, actions, 2)
    graph.output("extra", graph.reshape(form(graph, x), 1), 1)
    return graph.to_model()


@pytest.mark.parametrize(("opset", "packages", "words", "form"), FORMS, ids=[f[2] for f in FORMS])
def test_a_wrong_form_is_a_problem_for_just_its_engines(
    opset, packages, words, form, tmp_path, capsys
):
    onnx.save(model_with(form, opset), path := tmp_path / "model.onnx")
    for package in PACKAGES:
        code, remarks = checked(capsys, path, "--package", package)
        assert {each["name"] for each in remarks} <= {"engines"}
        found = [each["status"] for each in remarks if words in each["detail"]]
        assert (found, code) == (["problem"], 1) if package in packages else "problem" not in found


def test_with_no_package_a_model_for_some_engines_gets_a_warning(tmp_path, capsys):
    onnx.save(model_with(lambda g, x: g.op("Softplus", x)), path := tmp_path / "model.onnx")
    code, (remark,) = checked(capsys, path)
    assert (code, remark["status"]) == (0, "warning")
    assert remark["data"]["engines"] == ["Barracuda 2", "Barracuda 3"]


def test_weights_in_a_second_file_are_not_for_barracuda(tmp_path, capsys):
    model = model_with(lambda g, x: g.op("Gemm", x, ones(g, 16, 99), ones(g, 99)))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="w")
    assert [checked(capsys, path, "--package", each)[0] for each in (B3, S1)] == [1, 0]


@pytest.mark.parametrize("name", CASES)
def test_the_built_in_networks_pass_for_every_engine(name, tmp_path, capsys):
    actor = algorithm_for(CASES[name], ACTIONS["hybrid"], "sac").actor
    (path := tmp_path / "model.onnx").write_bytes(serialize_actor(actor))
    assert [each for each in checked(capsys, path)[1] if each["name"] != "sensors"] == []


def test_the_models_of_ml_agents_pass(corpus, capsys):
    models = sorted((corpus / "models").glob("*.onnx"))
    assert models
    for path in models:
        code, remarks = checked(capsys, path)
        assert (code, [each for each in remarks if each["name"] == "engines"]) == (0, [])


def rename(model, old, new):
    for each in (*model.graph.input, *model.graph.output):
        each.name = new if each.name == old else each.name
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def set_constant(model, output, values):
    (node,) = (each for each in model.graph.node if each.output[0] == output)
    (tensor,) = (each for each in model.graph.initializer if each.name == node.input[0])
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    next(each for each in model.graph.output if each.name == output).ClearField("type")


def ignore_masks(model):
    (node,) = (each for each in model.graph.node if each.op_type == "Softmax")
    node.input[0] = next(each for each in model.graph.node if each.op_type == "Gemm").output[0]


def fix_batch_size(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model: rename(model, "obs_0", "input"), "no input named input"),
        (lambda model: rename(model, "version_number", "v"), "lacks the output version_number"),
        (lambda model: rename(model, "memory_size", "my_discrete_actions"), "for an action"),
        (lambda model: set_constant(model, "memory_size", np.array([0])), "not float32"),
        (lambda model: set_constant(model, "memory_size", np.float32([8])), "no recurrent_in"),
        (lambda model: set_constant(model, "version_number", np.float32([2])), "and not 3"),
        (fix_batch_size, "fixed batch size"),
        (ignore_masks, "ignore action_masks"),
    ],
)
def test_a_breach_of_the_contract_is_named(spoil, words, path, capsys):
    model = onnx.load(
        export_onnx(nn.Linear(4, 3), path, behavior((4,), continuous=0, branches=(3,)))
    )
    spoil(model)
    onnx.save(model, path)
    code, remarks = checked(capsys, path)
    assert code == 1
    assert any(words in each["detail"] for each in remarks)


def test_a_model_that_masks_with_minus_infinity_passes(tmp_path, capsys):
    graph = Graph()
    graph.format_outputs(0)
    values = graph.op(
        "Add", graph.input("obs_0", 3), graph.op("Log", graph.input("action_masks", 3))
    )
    best = graph.concat([graph.op("ArgMax", values, axis=1, keepdims=1)])
    graph.discrete_outputs(best, best, [3])
    onnx.save(graph.to_model(), path := tmp_path / "model.onnx")
    assert checked(capsys, path) == (0, [])


@pytest.mark.parametrize("content", [b"", b"behaviors: {}", b"version https://git-lfs.github.com/"])
def test_a_file_that_is_no_model_is_refused(content, tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert main(["check", str(path)]) == 2
    assert "Cannot read the model" in capsys.readouterr().err


def test_a_model_is_held_against_the_build_and_its_package(path, free_port, capsys):
    build = ["--env", "stub:balance", "--base-port", free_port]
    export_onnx(nn.Linear(8, 2), path, behavior((8,)))
    assert checked(capsys, path, *build) == (0, [])
    export_onnx(nn.Linear(9, 2), path, behavior((9,)))
    code, (remark,) = checked(capsys, path, *build)
    assert code == 1
    assert "behavior 3DBall: obs_0 is [9] in the model, and [8] in the build" in remark["detail"]


def test_a_buffer_sensor_for_the_other_package_is_a_problem(path, capsys):
    policy = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    export_onnx(policy, path, behavior((4, 3)), package=B2)
    assert checked(capsys, path) == (0, [])
    assert "plays at chance" in checked(capsys, path, "--package", IE)[1][0]["detail"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_eval_points_a_plain_torch_export_to_export_onnx(tmp_path, capsys):
    torch.onnx.export(
        nn.Linear(8, 2), (torch.ones(1, 8),), path := tmp_path / "a.onnx", dynamo=False
    )
    assert main(["eval", str(path), "--env", "stub:balance"]) == 2
    assert "simherd.export_onnx(policy, path)" in capsys.readouterr().err
