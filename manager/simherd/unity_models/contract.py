"""Checks a model's inputs and outputs against what ML-Agents' model runner needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from simherd.specs import Array
from simherd.unity_models.model import MODEL_FORMAT, is_known_input, open_session
from simherd.unity_models.probabilities import (
    LOGITS,
    PROBABILITIES,
    rounding_from_logits,
    with_probabilities,
)
from simherd.unity_models.probe import PROBED_ROWS, Probe, random_inputs, real_inputs

_KINDS = ("continuous", "discrete")
_ACTION_OUTPUTS = [f"{each}{kind}_actions" for kind in _KINDS for each in ("", "deterministic_")]
_TRIED_ROWS, _ROWS_TRIED_ALONE = 32, 4
_MIXED_UP = 1e-4


class Breach(NamedTuple):
    """One way in which a model departs from the contract."""

    what: str
    is_fatal: bool = True
    instead: str = ""
    """What to change, if an export by simherd would not mend it."""


def interface_breaches(model: onnx.ModelProto) -> Iterator[Breach]:
    """Those that show without running the model."""
    outputs = {each.name for each in model.graph.output}
    if lacking := sorted({"version_number", "memory_size"} - outputs):
        yield Breach(f"It lacks the output {' and '.join(lacking)}.")
    if outputs.isdisjoint(_ACTION_OUTPUTS):
        yield Breach("It has neither the output continuous_actions nor discrete_actions.")
    for name in outputs.difference(_ACTION_OUTPUTS):
        if any(each in name for each in _ACTION_OUTPUTS):
            yield Breach(f"Package 3.0 would take its output {name[:60]} for an action.")
    for each in real_inputs(model):
        name, kind = each.name[:60], each.type.tensor_type
        sizes = [size.HasField("dim_value") for size in kind.shape.dim]
        if not is_known_input(name):
            yield Breach(f"Unity feeds no input named {name}. Sensors are obs_0, obs_1, ...")
        if kind.elem_type != TensorProto.FLOAT:
            yield Breach(f"Its input {name} is not float32, which is all that Unity feeds.")
        if not sizes or sizes[0]:
            yield Breach(f"Its input {name} has a fixed batch size, but the agents vary.")
        if not all(sizes[1:]):
            yield Breach(f"Its input {name} has an axis other than the batch with no fixed size.")


def output_breaches(model: onnx.ModelProto, probe: Probe) -> Iterator[Breach]:
    """For a model without `interface_breaches`."""
    outputs = {each.name for each in model.graph.output}
    sizes = [f"{kind}_action_output_shape" for kind in _KINDS if f"{kind}_actions" in outputs]
    breaches = [*_constant_breaches(["version_number", "memory_size", *sizes], outputs, probe)]
    yield from breaches
    if breaches:
        return
    if (version := probe.first("version_number").ravel()[0]) != MODEL_FORMAT:
        yield Breach(f"Its version_number is {version:g}, and not {MODEL_FORMAT}.")
    memory = int(probe.first("memory_size").ravel()[0])
    if math.prod(probe.inputs.get("recurrent_in", [0])) != memory:
        yield Breach(f"Its memory_size is {memory}, but it has no recurrent_in of that size.")
    if memory and (
        "recurrent_out" not in outputs or probe.first("recurrent_out")[0].size != memory
    ):
        yield Breach(f"Its memory_size is {memory}, but it has no recurrent_out of that size.")
    branches: list[int] = []
    for kind in (each for each in _KINDS if f"{each}_actions" in outputs):
        declared = probe.first(f"{kind}_action_output_shape").ravel().astype(int).tolist()
        branches = declared if kind == "discrete" else branches
        breaches += _action_breaches(kind, declared, outputs, probe)
    if branches and probe.inputs.get("action_masks") != (sum(branches),):
        breaches.append(Breach(f"It has no input action_masks of size {sum(branches)}."))
    yield from breaches
    if not any(each.is_fatal for each in breaches):
        yield from _behavior_breaches(model, probe, branches)


def _constant_breaches(names: list[str], outputs: set[str], probe: Probe) -> Iterator[Breach]:
    for name in names:
        if name not in outputs:
            yield Breach(f"It lacks the output {name}.")
        elif not probe.is_constant(name) or not probe.first(name).size:
            yield Breach(f"Its output {name} is no constant.")
        elif probe.first(name).dtype != np.float32:
            yield Breach(f"Its constant {name} is not float32, on which Sentis throws.")


def _action_breaches(
    kind: str, declared: list[int], outputs: set[str], probe: Probe
) -> Iterator[Breach]:
    width, numbers = (len(declared), "iu") if kind == "discrete" else (declared[0], "f")
    for name in (f"{kind}_actions", f"deterministic_{kind}_actions"):
        if name not in outputs:
            yield Breach(f"It lacks {name}, which Deterministic Inference needs.", is_fatal=False)
        elif probe.shapes(name) != [(rows, width) for rows in PROBED_ROWS]:
            found = f"{list(probe.shapes(name)[-1])} for {PROBED_ROWS[-1]} agents"
            yield Breach(f"Its output {name} is {found}, and not [agents, {width}].")
        elif probe.first(name).dtype.kind not in numbers:
            needed = "integers" if kind == "discrete" else "floats"
            yield Breach(f"Its output {name} is {probe.first(name).dtype}, and not {needed}.")


def _behavior_breaches(
    model: onnx.ModelProto, probe: Probe, branches: list[int]
) -> Iterator[Breach]:
    session = open_session(with_probabilities(model))
    names = [each.name for each in session.get_outputs()]

    def run(feed: Mapping[str, Array]) -> dict[str, Array]:
        return dict(zip(names, session.run(names, feed), strict=True))

    blank = {name: np.zeros((1, *shape), np.float32) for name, shape in probe.inputs.items()}
    try:
        run(blank)
        # Unlike Unity's trial, a game always allows some action.
        unseeing = run({name: each + (name == "action_masks") for name, each in blank.items()})
    except Exception as error:  # onnxruntime's errors have no common base.
        yield Breach(f"It fails on one agent with blank inputs, as Unity tries: {error!s:.200}")
        return
    if not all(np.isfinite(values).all() for n, values in unseeing.items() if LOGITS not in n):
        yield Breach(
            "It gives NaN or infinity if all observations are 0, as with no entity in sight.",
            is_fatal=False,
            instead="Add a small number to what it divides by, mask with -1e9 and not with -inf, "
            "and call MultiheadAttention with need_weights=False.",
        )
    feed = random_inputs(probe.inputs, _TRIED_ROWS, spread=False)
    starts = np.array([*itertools.accumulate(branches, initial=0)][:-1], int)
    if branches:
        allow_one_in_each_branch(feed["action_masks"], branches)
    together = run(feed)
    for name in (each for each in _ACTION_OUTPUTS if each in together):
        actions = together[name]
        if not np.isfinite(actions).all():
            yield Breach(f"Its {name} are NaN or infinite for inputs from 0 to 1.")
        elif "discrete" in name and not ((actions >= 0) & (actions < branches)).all():
            yield Breach(f"Its {name} are not indices of the branches {branches}.")
        elif (
            "discrete" in name
            and not np.take_along_axis(feed["action_masks"], starts + actions, 1).all()
        ):
            yield Breach(f"Its {name} ignore action_masks, in which 1 allows an action.")
    rows = range(-_ROWS_TRIED_ALONE, 0)
    singly = {row: run({name: each[row, None] for name, each in feed.items()}) for row in rows}
    for name in (each for each in names if each.startswith(("deterministic_", PROBABILITIES))):
        # Another file may choose straight from large action values, or from masked ones at -inf.
        if not all(
            np.allclose(
                together[name][row, None],
                alone[name],
                rtol=_MIXED_UP,
                atol=_MIXED_UP + float(np.max(rounding_from_logits(name, alone))),
                equal_nan=True,
            )
            for row, alone in singly.items()
        ):
            yield Breach("Its actions depend on the other agents in the batch, or on chance.")
            break


def allow_one_in_each_branch(masks: Array, branches: list[int]) -> None:
    """Changes random `masks` in place into those that a game may send."""
    rows = np.arange(len(masks))
    for start, size in zip(itertools.accumulate(branches, initial=0), branches, strict=False):
        masks[rows, start + rows % max(size, 1)] = 1
