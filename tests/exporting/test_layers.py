"""Torch's layers are written in forms that Unity's engines run, or are refused by name."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from simherd import ExportError, export_onnx
from tests.exporting.models import behavior, checked, operators, run

VECTOR, ROWS, IMAGE = (6,), (4, 6), (4, 9, 9)


class Net(nn.Module):
    """Some layers and a function that uses them, followed by a dense layer."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers, self.out = function, nn.ModuleList(layers), nn.LazyLinear(2)

    def forward(self, x):
        return 0.1 * self.out(self.function(x, *self.layers).flatten(1))


def layer(module):
    return Net(lambda x, own: own(x), module)


def built(make, shape):
    """Nothing stays at its first value, where a mistake could multiply by 0 or 1."""
    net = make()
    net(torch.rand(3, *shape))
    with torch.no_grad():
        for parameter in net.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return net


def attend(x, query, key, value):
    return (query(x) @ key(x).transpose(1, 2) / 2).softmax(2) @ value(x)


REWRITTEN = {
    "GRU": (ROWS, lambda: Net(lambda x, gru: gru(x)[0], nn.GRU(6, 5, batch_first=True))),
    "two GRUs both ways": (
        ROWS,
        lambda: Net(lambda x, gru: gru(x)[1][-1], nn.GRU(6, 5, 2, False, True, bidirectional=True)),
    ),
    "LSTM, time first": (VECTOR, lambda: Net(lambda x, lstm: lstm(x[None])[0][0], nn.LSTM(6, 5))),
    "RNN": (ROWS, lambda: Net(lambda x, rnn: rnn(x)[0], nn.RNN(6, 5, batch_first=True))),
    "GRUCell": (VECTOR, lambda: layer(nn.GRUCell(6, 5))),
    "Mish": (VECTOR, lambda: Net(lambda x, mish: mish(100 * x) / 100, nn.Mish())),
    "Softplus of large inputs": (VECTOR, lambda: Net(lambda x: functional.softplus(99 * x) / 99)),
    "GELU": (VECTOR, lambda: layer(nn.GELU())),
    "GELU with tanh": (VECTOR, lambda: layer(nn.GELU("tanh"))),
    "Hardswish": (VECTOR, lambda: layer(nn.Hardswish())),
    "PReLU for each feature": (VECTOR, lambda: layer(nn.PReLU(6))),
    "LayerNorm with no bias": (VECTOR, lambda: layer(nn.LayerNorm(6, bias=False))),
    "LayerNorm over two axes": (ROWS, lambda: layer(nn.LayerNorm(ROWS))),
    "RMSNorm": (VECTOR, lambda: layer(nn.RMSNorm(6))),
    "GroupNorm": (IMAGE, lambda: layer(nn.GroupNorm(2, 4))),
    "BatchNorm": (VECTOR, lambda: layer(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout()))),
    "normalize": (VECTOR, lambda: Net(functional.normalize)),
    "Flatten after Conv": (IMAGE, lambda: layer(nn.Sequential(nn.Conv2d(4, 2, 3), nn.Flatten()))),
    "Conv1d": (ROWS, lambda: layer(nn.Conv1d(4, 2, 3))),
    "AvgPool with padding": (IMAGE, lambda: layer(nn.AvgPool2d(3, padding=1))),
    "MaxPool with ceil_mode": (IMAGE, lambda: layer(nn.MaxPool2d(2, ceil_mode=True))),
    "global pooling": (IMAGE, lambda: Net(lambda x: x.mean((2, 3)) + x.amax((2, 3)))),
    "Linear with no bias": (VECTOR, lambda: layer(nn.Linear(6, 3, bias=False))),
    "scaled addmm": (
        VECTOR,
        lambda: Net(
            lambda x, a: torch.addmm(a.bias, x, a.weight, alpha=2, beta=3), nn.Linear(6, 6)
        ),
    ),
    "Embedding": (
        VECTOR,
        lambda: Net(lambda x, e: e((x.sigmoid() * 3).long()), nn.Embedding(4, 2)),
    ),
    "cast to int": (VECTOR, lambda: Net(lambda x: (3 * x).long().float())),
    "cast to bool": (VECTOR, lambda: Net(lambda x: torch.where(x.relu().bool(), x, -2 * x))),
    "equality": (ROWS, lambda: Net(lambda x: x * (x.relu().sum(2, keepdim=True) != 0))),
    "clamp with a maximum": (VECTOR, lambda: Net(lambda x: x.clamp(max=0.2))),
    "clamp by tensors": (VECTOR, lambda: Net(lambda x: x[:, :3].clamp(max=x[:, 3:]))),
    "inner softmax": (ROWS, lambda: Net(lambda x: x.softmax(1))),
    "split": (VECTOR, lambda: Net(lambda x: torch.mul(*x.chunk(2, 1)))),
    "gather": (VECTOR, lambda: Net(lambda x: x.gather(1, x.argmax(1, keepdim=True)))),
    "view by size": (ROWS, lambda: Net(lambda x: x.view(x.size(0), 2, -1).sum(1))),
    "view by len": (ROWS, lambda: Net(lambda x: x.view(len(x), -1))),
    "rows of ones": (VECTOR, lambda: Net(lambda x: torch.cat([x, x.new_ones(x.shape[0], 2)], 1))),
    "expand": (VECTOR, lambda: Net(lambda x: x[:, None].expand(-1, 3, -1))),
    "transposed entities": (ROWS, lambda: Net(lambda x: x.transpose(1, 2).reshape(-1, 4, 6))),
    "attention": (ROWS, lambda: Net(attend, *(nn.Linear(6, 4) for _ in range(3)))),
}


def assert_same_actions(net, shape, path):
    observations = torch.randn(7, *shape)
    with torch.no_grad():
        expected = net.eval()(observations).clamp(-1, 1)
    assert expected.std(0).min() > 0.001 and expected.abs().min() < 1  # noqa: PT018
    actions = run(path, observations)["deterministic_continuous_actions"]
    np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_layer_is_rewritten_so_that_every_engine_runs_it(name, path, capsys):
    shape, make = REWRITTEN[name]
    net = built(make, shape)
    export_onnx(net, path, behavior(shape))
    assert net.training
    assert_same_actions(net, shape, path)
    code, remarks = checked(capsys, path)
    assert (code, [each for each in remarks if each["name"] != "sensors"]) == (0, [])
    assert not {"Shape", "Flatten", "Split", "Expand"} & {*operators(path)}


def multihead():
    own = nn.MultiheadAttention(6, 2, batch_first=True)
    return Net(lambda x, own: own(x, x, x, key_padding_mask=x[:, :, 0] > 3)[0], own)


@pytest.mark.parametrize(
    ("shape", "make", "words"),
    [
        (ROWS, multihead, r"Layer layers.0 \(MultiheadAttention\).*Write the attention out"),
        (ROWS, lambda: Net(lambda x: x @ x.transpose(1, 2)), "times its own transpose"),
        (IMAGE, lambda: layer(nn.Conv2d(4, 4, 3, groups=2)), r"layers.0 \(Conv2d\).*groups=1"),
        (IMAGE, lambda: layer(nn.InstanceNorm2d(4, affine=True)), r"\(InstanceNorm2d\).*GroupNorm"),
        (IMAGE, lambda: layer(nn.ConvTranspose2d(4, 1, 2)), r"\(ConvTranspose2d\).*not been seen"),
        (VECTOR, lambda: Net(lambda x: torch.fft.rfft(x).real), "Net uses fft_rfft"),
        (VECTOR, lambda: Net(lambda x: x if x.sum() > 0 else -x), r"test_layers.py.*\n.*where"),
        (VECTOR, lambda: Net(lambda x: torch.tensor(x.detach().numpy())), "numbers in Python"),
        (VECTOR, lambda: Net(lambda x: x - x.mean(0)), "other agents in the batch"),
        (VECTOR, lambda: Net(lambda x: x / x.shape[0]), "with the number of agents"),
        (VECTOR, lambda: Net(lambda x: x + torch.ones(len(x), 6)), r"x.shape\[0\]"),
        (VECTOR, lambda: Net(lambda x: x + torch.rand_like(x)), "other outputs each time"),
        (VECTOR, lambda: Net(lambda x: x * 2 if torch.jit.is_tracing() else x), "differ by up to"),
        (VECTOR, lambda: Net(lambda x: x.double().sin().float()), "float32"),
    ],
)
def test_what_barracuda_would_get_wrong_is_refused(shape, make, words, path):
    with pytest.raises(ExportError, match=words):
        export_onnx(built(make, shape), path, behavior(shape), package="2.0.1")
    assert not path.exists()


def test_a_form_that_only_barracuda_2_gets_wrong_is_written_with_a_warning(path, said):
    export_onnx(built(lambda: Net(lambda x: x @ x.transpose(1, 2)), ROWS), path, behavior(ROWS))
    assert "not fit for Barracuda 2 (package 2.0 to 2.2). Layer Net has a tensor" in said.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [multihead, lambda: layer(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))]
)
def test_later_packages_get_torchs_attention_at_opset_18(make, path, capsys):
    net = built(make, ROWS)
    export_onnx(net, path, behavior(ROWS), package="3.0.0")
    assert_same_actions(net, ROWS, path)
    assert onnx.load(path).opset_import[0].version == 18
    assert checked(capsys, path) == (0, [])
    code, remarks = checked(capsys, path, "--package", "2.3.0")
    assert code == 1
    assert any("attention with the batch on another axis" in each["detail"] for each in remarks)


@pytest.mark.slow
def test_a_refusal_for_a_later_package_names_the_layer(path):
    net = built(lambda: layer(nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(4, 1, 2))), IMAGE)
    with pytest.raises(ExportError, match=r"layers.0.1 \(ConvTranspose2d\).*Inference Engine"):
        export_onnx(net, path, behavior(IMAGE), package="4.0.0")
