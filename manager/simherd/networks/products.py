"""A dense layer's matrix products, through the library that is fastest on this processor.

torch multiplies with Intel's MKL, which leaves out AVX-512 on AMD processors. oneDNN comes with
torch too, and is twice as fast there, with the same precision. The choice follows from the
processor and the shapes alone, never from a timing, so that a seed still repeats a run.
"""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_PRODUCTS = 1 << 21
"""In multiplications. A call of oneDNN costs 15 µs more."""
_FEWEST_ROWS, _NARROWEST = 32, 32
_SIZES_IN_A_DOUBLING, _SMALLEST_STEP = 8, 16


def pays_in_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Whether to use `product` for a layer's forward and backward pass over these rows."""
    return (
        inputs.numel() * weight.shape[0] >= _LEAST_PRODUCTS
        and inputs.numel() >= _FEWEST_ROWS * weight.shape[1]
        and min(weight.shape) >= _NARROWEST
        and inputs.device.type == "cpu"
        and inputs.dtype == torch.float32
        and is_onednn_faster()
    )


@functools.cache
def is_onednn_faster() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _is_amd() and has_avx512 and _computes_products(torch.float32)


@functools.cache
def has_bfloat16() -> bool:
    """Without instructions for it, bfloat16 is ten times slower than float32."""
    # Older versions of torch cannot tell.
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    is_native = features.get("amx_bf16") or (features.get("avx512_bf16") and _is_amd())
    return bool(is_native) and _computes_products(torch.bfloat16)


def _computes_products(dtype: torch.dtype) -> bool:
    values = torch.arange(6, dtype=dtype).view(2, 3)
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
    padded = _padded(left)
    result = _multiply(padded, right, bias)
    # Not a slice, since autograd forbids changing a view that a `Function` has returned.
    return result if padded is left else result.resize_(left.shape[0], right.shape[0])


def weight_gradient(inputs: Tensor, grad: Tensor) -> Tensor:
    return _multiply(_padded(grad).t(), _padded(inputs).t())


def _padded(values: Tensor) -> Tensor:
    """Adds rows of zeros up to one of a few sizes.

    oneDNN builds code for each new shape, and keeps a megabyte for each of a thousand of them.
    """
    rows = values.shape[0]
    step = max(_SMALLEST_STEP, (1 << rows.bit_length()) // (2 * _SIZES_IN_A_DOUBLING))
    missing = -rows % step
    return torch.cat([values, values.new_zeros(missing, values.shape[1])]) if missing else values


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
    return result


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
