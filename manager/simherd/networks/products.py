"""A dense layer's matrix products, through the library that is fastest on this processor.

torch multiplies with Intel's MKL, which leaves out AVX-512 on AMD processors. oneDNN comes with
torch too, and is twice as fast there, with the same precision. The choice follows from the
processor and the shapes alone, never from a timing, so that a seed still repeats a run.
"""

from __future__ import annotations

import contextlib
import functools
import platform
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_PRODUCTS, _PRODUCTS_WORTH_A_KERNEL = 1 << 21, 1 << 28
"""In multiplications. A call of oneDNN costs 15 µs more, and each new shape has its code built."""
_USUAL_ROWS, _NARROWEST = 32, 32


def pays_in_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether to use `product` for a layer's forward and backward pass over these rows."""
    if inputs.shape[0] * weight.numel() < _LEAST_PRODUCTS and inputs.ndim == 2:
        return False
    rows = inputs.numel() // weight.shape[1]
    products = rows * weight.numel()
    return (
        products >= (_PRODUCTS_WORTH_A_KERNEL if rows % _USUAL_ROWS else _LEAST_PRODUCTS)
        and min(weight.shape) >= _NARROWEST
        and inputs.device.type == "cpu"
        and inputs.dtype == torch.float32
        and is_onednn_faster()
    )


@functools.cache
def is_onednn_faster() -> bool:
    if not (_is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return False
    values = torch.arange(6.0).view(2, 3)
    try:  # The operator is not public, so a build of torch may lack it, or change it.
        return torch.equal(product(values.t(), values.t()), values.t() @ values)
    except (AttributeError, RuntimeError):
        return False


def _is_amd() -> bool:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii") as description:
        return "AuthenticAMD" in description.read(200)
    return "AuthenticAMD" in platform.processor()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `left @ right.T + bias`, with no gradient."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return result


def weight_gradient(inputs: Tensor, grad: Tensor) -> Tensor:
    return product(grad.t(), inputs.t())


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Computes what `functional.linear` does."""
    if not pays_in_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    outputs: Tensor = _Linear.apply(inputs.flatten(0, -2), weight, bias)  # type: ignore[no-untyped-call]
    return outputs.unflatten(0, inputs.shape[:-1]) if inputs.ndim > 2 else outputs


class _Linear(torch.autograd.Function):
    """A dense layer on oneDNN, for autograd."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        if torch.is_grad_enabled():  # GAIL's penalty takes the gradient of this gradient.
            return grad @ weight, grad.t() @ inputs, grad.sum(0)
        to_inputs, to_weight, to_bias = context.needs_input_grad
        return (
            product(grad, weight.t()) if to_inputs else None,
            weight_gradient(inputs, grad) if to_weight else None,
            grad.sum(0) if to_bias else None,
        )
