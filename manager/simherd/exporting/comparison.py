"""Holds a model's deterministic outputs against those of the torch policy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from simherd.errors import ExportError
from simherd.specs import Array
from simherd.unity_models.contract import allow_one_in_each_branch
from simherd.unity_models.model import open_session
from simherd.unity_models.probabilities import rounding_from_logits, with_probabilities
from simherd.unity_models.probe import input_shapes, random_inputs

Feed: TypeAlias = dict[str, Array]
"""A model's inputs, by name."""
TOLERANCE = 1e-4
_BATCH_SIZES = (1, 16)
_KINDS_OF_INPUT = ((True, True), (True, False), (False, False))
_NUDGE, _NUDGES_TOLERATED = 1 + 2**-22, 10


class Reference(NamedTuple):
    """The torch policy that a model must agree with."""

    outputs: Callable[[Feed], Mapping[str, Array]]
    """Returns what the model's deterministic outputs must be, by their names."""
    branches: list[int]
    make_plausible: Callable[[Feed], None] | None = None
    """Changes random inputs in place into some that the policy may meet."""


def difference(model: onnx.ModelProto, reference: Reference) -> str | None:
    """Describes how the model's outputs differ from the policy's, if they do."""
    session = open_session(with_probabilities(model))
    for rows in _BATCH_SIZES:
        # Rounding may decide a tie between two actions either way, but not twice in a row.
        found = (
            _difference(session, input_shapes(model), reference, rows, seed) for seed in (0, 1)
        )
        if (first := next(found)) and next(found):
            return first
    return None


def _difference(
    session: Any, shapes: Mapping[str, tuple[int, ...]], reference: Reference, rows: int, seed: int
) -> str | None:
    feed, expected = _usable_inputs(shapes, reference, rows, seed)
    nudged = reference.outputs(
        {n: v * np.float32(_NUDGE) if "obs" in n else v for n, v in feed.items()}
    )
    names = [each.name for each in session.get_outputs()]
    outputs = dict(zip(names, session.run(names, feed), strict=True))
    for name in expected:
        values = outputs[name]
        wanted = expected[name].reshape(values.shape)
        # A network that magnifies the rounding of its inputs magnifies that of its sums too.
        noise = np.abs(nudged[name] - expected[name]).max() * (values.dtype.kind == "f")
        rounding = _NUDGES_TOLERATED * min(noise, TOLERANCE) + rounding_from_logits(name, outputs)
        limits = TOLERANCE * np.maximum(np.abs(wanted), 1) + rounding
        if not (np.abs(values - wanted) <= limits).all():
            gap = np.abs(values - wanted).max()
            return f"with {rows} agent{'s' * (rows > 1)}, its {name} differ by up to {gap:.3g}"
    return None


def _usable_inputs(
    shapes: Mapping[str, tuple[int, ...]], reference: Reference, rows: int, seed: int
) -> tuple[Feed, Mapping[str, Array]]:
    """Prefers inputs of either sign, with entities that are absent, if the policy takes those."""

    def feeds() -> Iterator[Feed]:
        for spread, is_padded in _KINDS_OF_INPUT:
            feed = random_inputs(shapes, rows, spread, seed)
            for name, values in feed.items():
                if is_padded and name.startswith("obs_") and values.ndim == 3:
                    present = np.arange(rows)[::-1, None] % (values.shape[1] + 1) + (rows == 1)
                    values[np.arange(values.shape[1]) >= present] = 0
            if reference.branches:
                allow_one_in_each_branch(feed["action_masks"], reference.branches)
            if reference.make_plausible:
                reference.make_plausible(feed)
            yield feed

    for number, feed in enumerate(feeds(), 1):
        is_last = number == len(_KINDS_OF_INPUT)
        with contextlib.nullcontext() if is_last else contextlib.suppress(Exception):
            outputs = reference.outputs({name: values.copy() for name, values in feed.items()})
            if all(np.isfinite(values).all() for values in outputs.values()):
                return feed, outputs
    raise ExportError("The policy gives NaN or infinite actions, even for inputs from 0 to 1.")
