"""Dense layers, initialised as ML-Agents' are so that its hyperparameters carry over.

All randomness comes from a generator that is passed in, so two runs in a process share none.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.networks import products
from simherd.networks.activations import ACTIVATIONS
from simherd.settings.behavior import NetworkSettings
from simherd.specs import Array

if TYPE_CHECKING:
    from simherd.networks.export import Graph

NumPyForm = Callable[[Array], Array]


class Backward(Protocol):
    """Takes the gradient at a network's outputs, and overwrites its parameters' `.grad`.

    With `to_inputs`, it leaves those alone, and returns the gradient at its inputs.
    """

    def __call__(self, grad: Tensor, to_inputs: bool = False) -> Tensor: ...


WithBackward = tuple[Tensor, Backward]
_Module = TypeVar("_Module", bound=type[nn.Module])

BUILT_IN_TYPES: set[type[nn.Module]] = {
    nn.Conv2d,
    nn.Identity,
    nn.LeakyReLU,
    nn.LSTM,
    nn.MaxPool2d,
    nn.ModuleDict,
    nn.ModuleList,
    nn.Sequential,
    nn.SiLU,
}
_LAYER_NORM_EPSILON = 1e-5
_MOST_NUMPY_PRODUCTS = 1 << 18
"""In a larger matrix product OpenBLAS starts threads, which then spin beside the simulators."""
_FEWEST_ROWS_AT_ONCE = 8


def built_in(module_type: _Module) -> _Module:
    """Marks a class, but none of its subclasses, as one that the fast forms are tested against."""
    BUILT_IN_TYPES.add(module_type)
    return module_type


def is_built_in(module: nn.Module) -> bool:
    """Whether it and every module in it is exactly a built-in type, so fast forms may stand in."""
    return all(type(each) in BUILT_IN_TYPES for each in module.modules())


@built_in
class Dense(nn.Module):
    """`nn.Linear` without its draw from the global generator."""

    learns_in_bfloat16 = False
    """Only its form with written-out gradients does."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(len(weight)))

    def forward(self, inputs: Tensor) -> Tensor:
        return products.linear(inputs, self.weight, self.bias)

    def to_backprop(self) -> BackpropDense:
        return (BFloat16Dense if self.learns_in_bfloat16 else BackpropDense)(self)

    def to_numpy(self) -> NumPyDense:
        return NumPyDense(as_array(self.weight), as_array(self.bias))

    def to_onnx(
        self, graph: Graph, inputs: str, outputs: slice = slice(None), on_entities: bool = False
    ) -> str:
        """`on_entities` is for inputs of [batch, entities, size], which Gemm does not take."""
        if on_entities:
            product = graph.op("MatMul", inputs, graph.constant(self.weight[outputs].t()))
            return graph.op("Add", graph.constant(self.bias[outputs]), product)
        weight, bias = graph.constant(self.weight[outputs]), graph.constant(self.bias[outputs])
        return graph.op("Gemm", inputs, weight, bias, alpha=1.0, beta=1.0, transB=1)


class BackpropDense:
    """The form of a `Dense` layer with written-out gradients."""

    def __init__(self, layer: Dense) -> None:
        self._weight, self._weight_grad = with_grad(layer.weight)
        self._bias, self._bias_grad = with_grad(layer.bias)
        self._transposed = self._weight.t()
        self._uses_onednn = False

    def forward(self, inputs: Tensor) -> Tensor:
        self._uses_onednn = products.pays_in_onednn(inputs, self._weight)
        if self._uses_onednn:
            return products.product(inputs, self._weight, self._bias)
        return torch.addmm(self._bias, inputs, self._transposed)

    def backward(self, inputs: Tensor, grad: Tensor) -> Tensor:
        """Overwrites the parameters' `.grad`, and returns the gradient at the inputs."""
        self.write_parameter_grads(inputs, grad)
        return self.to_inputs(grad)

    def to_inputs(self, grad: Tensor) -> Tensor:
        if self._uses_onednn:
            return products.product(grad, self._transposed)
        return torch.mm(grad, self._weight)

    def write_parameter_grads(self, inputs: Tensor, grad: Tensor) -> None:
        if self._uses_onednn:
            self._weight_grad.copy_(products.weight_gradient(inputs, grad))
        else:
            torch.mm(grad.t(), inputs, out=self._weight_grad)
        torch.sum(grad, 0, out=self._bias_grad)


class BFloat16Dense(BackpropDense):
    """The same, with the factors of its products rounded to bfloat16."""

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs, self._rounded = inputs.bfloat16(), self._weight.bfloat16()
        return products.product(self._inputs, self._rounded).float().add_(self._bias)

    def to_inputs(self, grad: Tensor) -> Tensor:
        return products.product(grad.bfloat16(), self._rounded.t()).float()

    def write_parameter_grads(self, inputs: Tensor, grad: Tensor) -> None:
        self._weight_grad.copy_(products.weight_gradient(self._inputs, grad.bfloat16()))
        torch.sum(grad, 0, out=self._bias_grad)


class NumPyDense:
    """The NumPy form of a `Dense` layer, with a copy of the weights that the layer had."""

    def __init__(self, weight: Array, bias: Array) -> None:
        self._weight, self._bias = weight.T.copy(), bias.copy()
        self._rows_at_once = _MOST_NUMPY_PRODUCTS // max(1, weight.size)

    def __call__(self, inputs: Array) -> Array:
        rows = len(inputs)
        if rows <= self._rows_at_once:
            outputs: Array = inputs @ self._weight
        elif (size := _largest_divisor(rows, self._rows_at_once)) >= _FEWEST_ROWS_AT_ONCE:
            chunks = inputs.reshape(-1, size, inputs.shape[1])
            outputs = (chunks @ self._weight).reshape(rows, -1)
        else:
            rows_in, weight = torch.from_numpy(inputs), torch.from_numpy(self._weight)
            is_large = products.pays_in_onednn(rows_in, weight.t())
            outputs = (
                products.product(rows_in, weight.t()) if is_large else rows_in @ weight
            ).numpy()
        outputs += self._bias
        return outputs


@built_in
class DenseStack(nn.Module):
    """Dense layers of these widths, each followed by Swish."""

    def __init__(
        self, inputs: int, widths: Sequence[int], generator: torch.Generator, gain: float = 1.0
    ) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.size = sizes[-1]
        self.layers = nn.ModuleList(
            normal_dense(*pair, generator, gain) for pair in itertools.pairwise(sizes)
        )

    @property
    def dense(self) -> list[Dense]:
        """Its `layers`, under the type that they have."""
        return list(self.layers)  # type: ignore[arg-type]

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.layers:
            values = functional.silu(layer.forward(values))  # `layer(...)` would slow SAC by 2%.
        return values

    def to_backprop(self, is_first: bool = True) -> Callable[[Tensor], WithBackward]:
        """Unless it `is_first` in its network, `backward` always goes on to its inputs."""
        layers = [layer.to_backprop() for layer in self.dense]

        def forward(values: Tensor) -> WithBackward:
            steps = []
            for layer in layers:
                outputs, slope = swish_with_slope(layer.forward(values))
                steps.append((layer, values, slope))
                values = outputs

            def backward(grad: Tensor, to_inputs: bool = False) -> Tensor:
                while steps:
                    layer, inputs, slope = steps.pop()
                    grad.mul_(slope)
                    if not to_inputs:
                        layer.write_parameter_grads(inputs, grad)
                    if steps or to_inputs or not is_first:
                        grad = layer.to_inputs(grad)
                return grad

            return values, backward

        return forward

    def to_numpy(self) -> NumPyForm:
        layers = [layer.to_numpy() for layer in self.dense]

        def forward(values: Array) -> Array:
            for layer in layers:
                # swish(x) = h (1 + tanh h), with h = x / 2. The form with exp could overflow.
                values = layer(values)
                values *= 0.5
                values += values * np.tanh(values)
            return values

        return forward

    def to_onnx(self, graph: Graph, values: str) -> str:
        for layer in self.layers:
            values = graph.swish(graph.add(layer, values))
        return values


@built_in
class Activation(nn.Module):
    """The `activation` of a hidden layer, after a layer normalization if `layer_norm` is set."""

    def __init__(self, size: int, settings: NetworkSettings) -> None:
        super().__init__()
        self.name = settings.activation
        self.weight = nn.Parameter(torch.ones(size)) if settings.layer_norm else None
        self.bias = nn.Parameter(torch.zeros(size)) if settings.layer_norm else None

    def forward(self, values: Tensor) -> Tensor:
        if self.weight is not None and self.bias is not None:
            values = torch.addcmul(self.bias, layer_norm(values), self.weight)
        return ACTIVATIONS[self.name].forward(values)

    def to_onnx(self, graph: Graph, values: str) -> str:
        if self.weight is not None and self.bias is not None:
            values = graph.op("Mul", layer_norm_to_onnx(graph, values), graph.constant(self.weight))
            values = graph.op("Add", values, graph.constant(self.bias))
        return ACTIVATIONS[self.name].to_onnx(graph, values)


@built_in
class ConfiguredStack(DenseStack):
    """Dense layers with another `Activation` than plain Swish. It has no fast forms."""

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        generator: torch.Generator,
        gain: float,
        settings: NetworkSettings,
    ) -> None:
        super().__init__(inputs, widths, generator, gain)
        self.activations = nn.ModuleList(Activation(width, settings) for width in widths)

    def forward(self, values: Tensor) -> Tensor:
        for layer, activation in zip(self.layers, self.activations, strict=True):
            values = activation.forward(layer.forward(values))
        return values

    def to_onnx(self, graph: Graph, values: str) -> str:
        for layer, activation in zip(self.layers, self.activations, strict=True):
            values = graph.add(activation, graph.add(layer, values))
        return values


def is_plain_swish(settings: NetworkSettings) -> bool:
    return ACTIVATIONS[settings.activation] is ACTIVATIONS["swish"] and not settings.layer_norm


def stack_for(
    settings: NetworkSettings,
    inputs: int,
    widths: Sequence[int],
    generator: torch.Generator,
    gain: float = 1.0,
) -> DenseStack:
    if is_plain_swish(settings):
        return DenseStack(inputs, widths, generator, gain)
    return ConfiguredStack(inputs, widths, generator, gain, settings)


@built_in
class HyperLayer(nn.Module):
    """The last dense layer, with weights that a hypernetwork makes from the agent's goal."""

    def __init__(
        self, inputs: int, goal_size: int, settings: NetworkSettings, generator: torch.Generator
    ) -> None:
        super().__init__()
        size = settings.widths[-1]
        self.shape = (inputs, size)
        self.stack = DenseStack(goal_size, [size] * 2, generator)
        self.activation = Activation(size, settings)
        bound = 1 / math.sqrt(size * inputs)
        weight = torch.empty(inputs * size, size).uniform_(-bound, bound, generator=generator)
        self.out = Dense(weight)
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, values: Tensor, goal: Tensor) -> Tensor:
        weights = self.out(layer_norm(self.stack(goal))).view(-1, *self.shape)
        return self.activation.forward(
            torch.bmm(values.unsqueeze(1), weights).squeeze(1) + self.bias
        )

    def to_onnx(self, graph: Graph, values: str, goal: str) -> str:
        flat = graph.add(self.out, layer_norm_to_onnx(graph, graph.add(self.stack, goal)))
        row = graph.op("Unsqueeze", values, axes=[1])
        product = graph.op("MatMul", row, graph.reshape(flat, *self.shape))
        product = graph.op("Squeeze", product, axes=[1])
        return graph.add(self.activation, graph.op("Add", product, graph.constant(self.bias)))


def layer_norm(values: Tensor) -> Tensor:
    return functional.layer_norm(values, values.shape[-1:], eps=_LAYER_NORM_EPSILON)


def layer_norm_with_backward(values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    shape = values.shape[-1:]
    outputs, mean, scale = torch.native_layer_norm(values, shape, None, None, _LAYER_NORM_EPSILON)
    backward, wanted = torch.ops.aten.native_layer_norm_backward.default, (True, False, False)
    return outputs, lambda grad: backward(grad, values, shape, mean, scale, None, None, wanted)[0]


def swish_with_slope(values: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `values`. With y = x s(x), dy/dx = y + s (1 - y)."""
    gate = values.sigmoid()
    return values, torch.lerp(values.mul_(gate), _one_on(values.device), gate, out=gate)


@functools.cache
def _one_on(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def layer_norm_to_onnx(graph: Graph, values: str) -> str:
    centred = graph.op("Sub", values, graph.op("ReduceMean", values, axes=[-1], keepdims=1))
    squares = graph.op("Pow", centred, graph.constant(2.0))
    variance = graph.op("ReduceMean", squares, axes=[-1], keepdims=1)
    deviation = graph.op("Sqrt", graph.op("Add", variance, graph.constant(_LAYER_NORM_EPSILON)))
    return graph.op("Div", centred, deviation)


def normal_dense(inputs: int, outputs: int, generator: torch.Generator, gain: float = 1.0) -> Dense:
    return Dense(torch.randn(outputs, inputs, generator=generator) * gain / math.sqrt(inputs))


def xavier_dense(inputs: int, outputs: int, generator: torch.Generator, gain: float = 1.0) -> Dense:
    return Dense(nn.init.xavier_uniform_(torch.empty(outputs, inputs), gain, generator))


@contextlib.contextmanager
def seeded(generator: torch.Generator, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's own layers, which draw from the global generator of the device they are on."""
    seed = int(torch.randint(1 << 62, (), generator=generator))
    cards = [device] if device and device.type != "cpu" else []
    with torch.random.fork_rng(devices=cards, device_type=cards[0].type if cards else "cuda"):
        torch.default_generator.manual_seed(seed)
        for card in cards:
            state = torch.Generator(card).manual_seed(seed).get_state()
            torch.get_device_module(card).set_rng_state(state, card)
        yield


def noise_like(values: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(values.shape, generator=generator).to(values.device)


def concat(parts: Sequence[Tensor]) -> Tensor:
    """Joins them side by side, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


def with_grad(parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Returns plain views of a parameter and its `.grad`, which are quicker to use."""
    assert parameter.grad is not None
    return parameter.detach(), parameter.grad


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()


def clip(values: Array, limit: float) -> Array:
    clipped: Array = np.minimum(np.maximum(values, -limit), limit)  # np.clip is slower.
    return clipped


@functools.cache
def _largest_divisor(number: int, most: int) -> int:
    return next((each for each in range(min(number, most), 0, -1) if number % each == 0), 1)
