"""Torch's layers are written in forms that Unity's engines run, or are refused by name."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

from simherd import ExportError, export_onnx
from simherd.exporting import routes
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


def mish_in_place(x):
    functional.mish(hidden := 3 * x, inplace=True)
    return hidden


def clamp_integers(x):
    counts = (x * 3).long()
    (changed := counts + 1).clamp_(-1, 2)
    return 0.2 * (counts.clamp(0, 2) + counts.clamp_min(1) + counts.clamp_max(1) + changed)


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
    "Mish in place": (VECTOR, lambda: Net(mish_in_place)),
    "spectral norm": (VECTOR, lambda: layer(parametrizations.spectral_norm(nn.Linear(6, 3)))),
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
    "clamp of integers": (VECTOR, lambda: Net(clamp_integers)),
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


def assert_same_actions_with_absent_entities(net, path):
    entities = torch.randn(3, *ROWS)
    entities[0], entities[1, 2:] = 0, 0
    expected = net.eval()(entities).detach().clamp(-1, 1)
    assert expected.isfinite().all()
    actions = run(path, entities)["deterministic_continuous_actions"]
    np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("bias", [None, -torch.inf, torch.finfo(torch.float32).min, -1e9])
def test_attention_is_as_in_torch_with_all_entities_absent(bias, path):
    def masked(x, query, value):
        mask = x.abs().sum(2)[:, None] > 0
        mask = mask if bias is None else torch.where(mask, 0.0, bias)
        return functional.scaled_dot_product_attention(query(x), x, value(x), mask)

    net = built(lambda: Net(masked, nn.Linear(6, 6), nn.Linear(6, 6)), ROWS)
    export_onnx(net, path, behavior(ROWS), package="3.0.0")
    assert_same_actions_with_absent_entities(net, path)


@pytest.mark.slow
def test_a_transformer_layer_is_as_in_training_with_all_entities_absent(path):
    own = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    net = Net(lambda x, own: own(x, src_key_padding_mask=x.abs().sum(2) == 0), own)
    export_onnx(built(lambda: net, ROWS), path, behavior(ROWS), package="3.0.0")
    assert_same_actions_with_absent_entities(net, path)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_difference_that_only_absent_entities_show_is_refused(path):
    def differing(x):
        return x + (x.abs().sum(2, keepdim=True) == 0) if torch.jit.is_tracing() else x

    with pytest.raises(ExportError, match="differ by up to"):
        export_onnx(built(lambda: Net(differing), ROWS), path, behavior(ROWS), package="2.0.1")


def test_nan_for_blank_observations_gets_a_warning(path, said, capsys):
    routes._warn_once.cache_clear()
    net = built(lambda: Net(lambda x: x / x.abs().sum(1, keepdim=True)), VECTOR)
    export_onnx(net, path, behavior(VECTOR))
    assert "NaN or infinity if all observations are 0" in said.text
    code, (remark,) = checked(capsys, path)
    assert (code, remark["status"], "divides by" in remark["fix"]) == (0, "warning", True)


def marked_as_compiled(**marks):
    """Marks it as `torch.compile` does, which takes seconds to import."""
    vars(module := nn.Linear(6, 2)).update(marks)
    return module


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Linear(6, 2)),
        lambda: marked_as_compiled(_orig_mod=nn.Identity()),
        lambda: marked_as_compiled(_compiled_call_impl=print),
        pytest.param(lambda: torch.compile(nn.Linear(6, 2)), marks=pytest.mark.slow),
        pytest.param(
            lambda: torch.export.export(nn.Linear(6, 2), (torch.ones(3, 6),)).module(),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_scripted_or_compiled_layer_is_refused(make, path):
    with pytest.raises(ExportError, match=r"Layer 1 \(.*compiled.*plain module"):
        export_onnx(nn.Sequential(nn.Tanh(), make()), path, behavior(VECTOR))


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
