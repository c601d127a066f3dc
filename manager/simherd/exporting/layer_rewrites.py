"""Writes out, in basic operations, the torch functions that Unity's engines cannot import."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

TRACED_ROWS = 11
"""The batch size of a trace. It is one that few layers have as a size of their own."""
_TORCH_ATTENTION, _MASKED = functional.scaled_dot_product_attention, -1e30
_State: TypeAlias = tuple[Tensor, ...]
_Step: TypeAlias = Callable[[Tensor, Tensor, _State], _State]
"""From the products of the input's and the state's weights, and the state, to the next state."""


class WrittenOutLayers(TorchFunctionMode):
    """While it is active, the functions of `_REWRITES` compute the same in another way."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        rewrite = _REWRITES.get(func)
        result = rewrite(*args, **(kwargs or {})) if rewrite else None
        return func(*args, **(kwargs or {})) if result is None else result


def _parts(values: Tensor, count: int) -> list[Tensor]:
    size = int(values.shape[1]) // count
    return [values[:, start : start + size] for start in range(0, count * size, size)]


def _gru_step(of_input: Tensor, of_state: Tensor, state: _State) -> _State:
    (reset, update, new), (own_reset, own_update, own_new) = (
        _parts(of_input, 3),
        _parts(of_state, 3),
    )
    new = (new + (reset + own_reset).sigmoid() * own_new).tanh()
    return (new + (update + own_update).sigmoid() * (state[0] - new),)


def _lstm_step(of_input: Tensor, of_state: Tensor, state: _State) -> _State:
    admit, keep, new, emit = _parts(of_input + of_state, 4)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _tanh_step(of_input: Tensor, of_state: Tensor, state: _State) -> _State:
    return ((of_input + of_state).tanh(),)


def _relu_step(of_input: Tensor, of_state: Tensor, state: _State) -> _State:
    return ((of_input + of_state).relu(),)


def _advance(step: _Step, inputs: Tensor, state: _State, weights: Sequence[Any]) -> _State:
    of_input, of_state, *biases = weights
    input_bias, state_bias = biases or (None, None)
    return step(
        functional.linear(inputs, of_input, input_bias),
        functional.linear(state[0], of_state, state_bias),
        state,
    )


def _cell(step: _Step, inputs: Tensor, state: Any, *weights: Tensor | None) -> Any:
    if isinstance(state, Tensor):
        return _advance(step, inputs, (state,), weights)[0]
    return _advance(step, inputs, tuple(state), weights)


def _unrolled(step: _Step, inputs: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    """Takes the arguments of `torch.gru` and its like. A sequence has a fixed length in a model."""
    if not isinstance(options[0], bool):  # A packed sequence.
        return None
    has_biases, layers, _, _, is_bidirectional, batch_first = options
    directions, each, time_axis = 1 + is_bidirectional, 2 + 2 * has_biases, int(batch_first)
    if len(weights) != layers * directions * each:  # An LSTM with projections.
        return None
    firsts = (state,) if isinstance(state, Tensor) else tuple(state)
    sequence = [inputs.select(time_axis, time) for time in range(int(inputs.shape[time_axis]))]
    lasts = []
    for layer in range(layers):
        by_direction = []
        for place in range(layer * directions, (layer + 1) * directions):
            order, outputs = 1 if place % directions == 0 else -1, []
            now = tuple(first[place] for first in firsts)
            for values in sequence[::order]:
                now = _advance(step, values, now, weights[place * each : (place + 1) * each])
                outputs.append(now[0])
            by_direction.append(outputs[::order])
            lasts.append(now)
        sequence = [torch.cat(both, 1) for both in zip(*by_direction, strict=True)]
    return torch.stack(sequence, time_axis), *map(torch.stack, zip(*lasts, strict=True))


def _scaled(values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    values = values if weight is None else values * weight
    return values if bias is None else values + bias


def _with_unit_power(values: Tensor, epsilon: float) -> Tensor:
    return values / (values.pow(2).mean(-1, keepdim=True) + epsilon).sqrt()


def _standardized(values: Tensor, epsilon: float) -> Tensor:
    return _with_unit_power(values - values.mean(-1, keepdim=True), epsilon)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    rows = input.flatten(input.ndim - len(normalized_shape))
    return _scaled(_standardized(rows, eps).reshape(input.shape), weight, bias)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    rows = input.flatten(input.ndim - len(normalized_shape))
    epsilon = torch.finfo(input.dtype).eps if eps is None else eps
    return _scaled(_with_unit_power(rows, epsilon).reshape(input.shape), weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = _standardized(input.reshape(input.shape[0], num_groups, -1), eps)
    by_channel = (1, -1, *[1] * (input.ndim - 2))
    weight, bias = (None if each is None else each.reshape(by_channel) for each in (weight, bias))
    return _scaled(groups.reshape(input.shape), weight, bias)


def _mish(input: Tensor, inplace: bool = False) -> Tensor:
    gate = functional.softplus(input).tanh()
    return input.mul_(gate) if inplace else input * gate


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor | None:
    """Opset 9 clips only floats."""
    if input.is_floating_point() or not input.ndim:
        return None
    is_whole = not any(isinstance(bound, float) for bound in (min, max))
    clamped = input.float().clamp(min, max)
    return clamped.to(input.dtype) if is_whole else clamped


def _clamp_max(input: Tensor, max: Any) -> Tensor | None:
    return _clamp(input, max=max)


def _in_place(rewrite: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    def changing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        result = rewrite(input, *args, **kwargs)
        return None if result is None else input.mul_(0).add_(result)

    return changing


def _vdot(input: Tensor, other: Tensor) -> Tensor:
    """Spectral normalization uses it, and torch's exporters lack it."""
    return (input * other).sum()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Gives zeros where every key is masked, as torch does. Its exporters would give NaN."""
    if dropout_p or is_causal or enable_gqa:
        return _TORCH_ATTENTION(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scores = query @ key.transpose(-1, -2) * (scale or int(query.shape[-1]) ** -0.5)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        bias = (attn_mask.float() - 1) * -_MASKED
        has_keys = attn_mask.float().amax(-1, keepdim=True)
    else:  # Only -inf takes a key away. If all have the same finite bias, they count alike.
        bias = attn_mask.clamp(_MASKED, -_MASKED)
        has_keys = (~(attn_mask.amax(-1, keepdim=True) < torch.finfo(torch.float32).min)).float()
    return ((scores + bias).softmax(-1) * has_keys) @ value


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not isinstance(dim, int):
        return None
    largest = input.amax(dim, keepdim=True)
    total = largest + (input - largest).exp().sum(dim, keepdim=True).log()
    return total if keepdim else total.squeeze(dim)


def _differs(input: Tensor, other: Any) -> Tensor | None:
    """Opset 9 cannot compare floats for equality. A size in a trace is a tensor with no axis."""
    is_number = isinstance(other, Tensor | int | float) and input.dtype != torch.bool
    return (input < other) | (input > other) if is_number and input.ndim else None


def _equals(input: Tensor, other: Any) -> Tensor | None:
    differs = _differs(input, other)
    return None if differs is None else ~differs


def _reshape(input: Tensor, *sizes: Any, **options: Any) -> Tensor | None:
    """In `x.view(len(x), -1)`, the batch size is a plain number that a trace would keep."""
    shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if shape and type(shape[0]) is int and shape[0] == TRACED_ROWS == int(input.shape[0]):
        return input.reshape(input.shape[0], *shape[1:])
    return None


def _unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim %= input.ndim
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.gru: functools.partial(_unrolled, _gru_step),
    torch.lstm: functools.partial(_unrolled, _lstm_step),
    torch.rnn_tanh: functools.partial(_unrolled, _tanh_step),
    torch.rnn_relu: functools.partial(_unrolled, _relu_step),
    torch.gru_cell: functools.partial(_cell, _gru_step),
    torch.lstm_cell: functools.partial(_cell, _lstm_step),
    torch.rnn_tanh_cell: functools.partial(_cell, _tanh_step),
    torch.rnn_relu_cell: functools.partial(_cell, _relu_step),
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.mish: _mish,
    _TORCH_ATTENTION: attention,
    **dict.fromkeys((torch.clamp, Tensor.clamp, torch.clip, Tensor.clip), _clamp),
    **dict.fromkeys((torch.clamp_min, Tensor.clamp_min), _clamp),
    **dict.fromkeys((torch.clamp_max, Tensor.clamp_max), _clamp_max),
    **dict.fromkeys((Tensor.clamp_, Tensor.clip_, Tensor.clamp_min_), _in_place(_clamp)),
    Tensor.clamp_max_: _in_place(_clamp_max),
    torch.vdot: _vdot,
    **dict.fromkeys((torch.logsumexp, Tensor.logsumexp), _logsumexp),
    **dict.fromkeys((torch.ne, Tensor.ne, Tensor.__ne__), _differs),
    **dict.fromkeys((torch.eq, Tensor.eq, Tensor.__eq__), _equals),
    **dict.fromkeys((torch.reshape, Tensor.reshape, Tensor.view), _reshape),
    **dict.fromkeys((torch.unflatten, Tensor.unflatten), _unflatten),
}


def lstm_step(lstm: torch.nn.LSTM, layer: int, inputs: Tensor, state: _State) -> _State:
    """One step of one layer, with no time axis."""
    return _advance(_lstm_step, inputs, state, lstm.all_weights[layer])
