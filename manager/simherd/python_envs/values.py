"""Reads the numbers that an environment returns, and names what is wrong with them."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from simherd.diagnosis.evidence import KnownFailure
from simherd.specs import Array

Warn: TypeAlias = Callable[[str], None]
"""Tells the user something, once for each text. So a text must not hold a value that varies."""

FIX_THE_SPACE = "Make observation_space describe what reset() and step() return."


def as_numbers(value: Any) -> Array | None:
    """A number, list, array or tensor as an array. None if it holds anything but real numbers."""
    if hasattr(value, "detach"):  # A torch tensor, perhaps on a GPU or with a gradient.
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type.
            value = value.float()
    try:
        values: Array = np.asarray(value)
        if values.dtype.kind not in "biuf":
            values = np.reshape([float(each) for each in values.ravel().tolist()], values.shape)
    except (TypeError, ValueError, OverflowError):
        return None
    return values


def fits_shape(values: Array, shape: tuple[int, ...]) -> bool:
    """Whether the shapes are equal, apart from axes of length 1."""
    return values.squeeze().shape == tuple(length for length in shape if length != 1)


def observed_array(observation: Any, shape: tuple[int, ...], name: str) -> Array:
    """One array of an observation, in the shape of its space, but with its own dtype."""
    values = observation
    if type(values) is not np.ndarray or values.dtype.kind not in "biuf":
        values = as_numbers(observation)
    if values is None:
        raise KnownFailure(
            "obs-size",
            f"The environment returned {describe(observation)} as {name}, but its "
            f"observation_space declares numbers of shape {shape}.",
            FIX_THE_SPACE,
        )
    if values.shape != shape:
        if not fits_shape(values, shape):
            raise KnownFailure(
                "obs-size",
                f"The environment returned {name} of shape {values.shape}, but its "
                f"observation_space declares {shape}.",
                FIX_THE_SPACE,
            )
        values = values.reshape(shape)
    array: Array = values
    return array


def observed_parts(observation: Any, keys: list[Any] | range, name: str, warn: Warn) -> list[Any]:
    """The parts of an observation whose space is a Dict with `keys`, or a Tuple with that range."""
    try:
        parts = [observation[key] for key in keys]
    except (LookupError, TypeError, ValueError):
        if isinstance(keys, range):
            wrong = f"{describe(observation)} as {name}, but its space is a Tuple of {len(keys)}"
        elif isinstance(observation, Mapping):
            missing = [key for key in keys if key not in observation]
            wrong = (
                f"{name} without the keys {missing}, which its space declares; it has "
                f"{reprlib.repr(list(observation))}"
            )
        else:
            wrong = f"{describe(observation)} as {name}, but its space is a Dict of {keys}"
        raise KnownFailure(
            "obs-size", f"The environment returned {wrong}.", FIX_THE_SPACE
        ) from None
    if isinstance(observation, dict | tuple | list) and len(observation) > len(keys):
        extra = f"more than {len(keys)} parts"
        if isinstance(observation, dict):
            extra = f"the keys {reprlib.repr([key for key in observation if key not in keys])}"
        warn(
            f"The environment returned {name} with {extra}. What its observation_space does not "
            f"declare is left out. {FIX_THE_SPACE}"
        )
    return parts


@np.errstate(over="raise", invalid="ignore", under="ignore")
def exact_cast(values: Array, dtype: np.dtype[Any]) -> Array | None:
    """Casts to `dtype`. Returns None if that changes a value by more than float rounding."""
    try:
        cast = values.astype(dtype)
    except FloatingPointError:
        return None
    return cast if dtype.kind == "f" or (cast == values).all() else None


def not_finite(values: Array, as_float32: Array, where: str) -> KnownFailure:
    """Names the first value that is not finite as a float32. `where` follows its index."""
    index = np.argwhere(~np.isfinite(as_float32))[0].tolist()
    value = values[tuple(index)]
    why = ", which is too large for float32" if np.isfinite(value) else ""
    return KnownFailure(
        "nan-data",
        f"The environment returned {value} at index {', '.join(map(str, index))} of {where}{why}.",
    )


def describe(value: Any) -> str:
    if value is None:
        return "None"
    if shape := getattr(value, "shape", None):
        return f"an array of shape {tuple(shape)}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"
