"""Chooses how a policy is exported, by the Unity package, and refuses what that cannot run."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection

import onnx
import torch

from simherd.errors import ExportError
from simherd.exporting.comparison import Reference, difference
from simherd.exporting.tracing import Route, RouteFailure, add_traced
from simherd.networks.custom_encoder import attention_as_in_training
from simherd.networks.export import Graph
from simherd.unity_models.contract import Breach, output_breaches
from simherd.unity_models.engine_rules import Objection, form_objections, operator_objections
from simherd.unity_models.engines import BARRACUDA, FROM_S2, Engine, describe_engines, engine_of
from simherd.unity_models.probe import Probe

_ROUTES = (Route(9, uses_dynamo=False), Route(18, uses_dynamo=True), Route(15, uses_dynamo=False))
"""All engines run opset 9, so such a model outlasts an upgrade. Barracuda gets nothing later."""
_log = logging.getLogger(__name__)


def checked_model(
    build: Callable[[Graph], object], reference: Reference, package: str | None
) -> onnx.ModelProto:
    """Returns the first model that the package's engine runs rightly, or raises `ExportError`.

    With no package it must run in 3.0.0 and later, and there is a warning if not in all.
    """
    engine, failures = engine_of(package), []
    needed = [engine] if engine else FROM_S2
    for route in _ROUTES[:1] if engine in BARRACUDA else _ROUTES:
        try:
            with torch.random.fork_rng(devices=[]), attention_as_in_training():
                graph = Graph(route.opset, functools.partial(add_traced, route))
                build(graph)
                model = graph.to_model()
                objections, breaches = _check(model, reference, needed)
        except RouteFailure as failure:
            failures.append(failure)
            continue
        if objections and not engine:
            left_out = {each for objection in objections for each in objection.engines}
            reason = f"{objections[0].where} has {objections[0].form}"
            _warn_once(f"The model is not fit for {describe_engines(left_out)}. {reason}.")
        for breach in breaches:
            _warn_once(f"The model may fail in the game. {breach.what} {breach.instead}")
        return model
    # Of equally telling failures, the latest is about the engines that take the most.
    most_telling = max(failures[::-1], key=lambda failure: failure.tells)
    raise ExportError(str(most_telling)) from most_telling.__cause__


def _check(
    model: onnx.ModelProto, reference: Reference, needed: Collection[Engine]
) -> tuple[list[Objection], list[Breach]]:
    """Returns the objections that hold only for engines not `needed`, and the minor breaches."""
    probe = Probe(model)
    objections = [*form_objections(probe), *operator_objections(model)]
    for objection in objections:
        if affected := {*objection.engines} & {*needed}:
            text = objection.describe(describe_engines(affected))
            raise RouteFailure(f"{text} {objection.instead}", tells=3)
    breaches = [*output_breaches(model, probe)]
    for breach in (each for each in breaches if each.is_fatal):
        raise RouteFailure(f"The model would not work in Unity. {breach.what}", tells=2)
    if found := difference(model, reference):
        raise RouteFailure(
            f"The model would not act as the policy does: {found}. Look for something that the "
            "policy keeps between calls, draws at random, or computes outside its layers.",
            tells=2,
        )
    return objections, breaches


@functools.cache
def _warn_once(text: str) -> None:
    _log.warning("%s", text)
