"""Adds a torch module to a graph, through one of torch's exporters."""

from __future__ import annotations

import ast
import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from simherd.exporting.dry_run import DryRun
from simherd.exporting.graph_rewrites import GraphCopy, UsesBatchSize
from simherd.exporting.layer_rewrites import TRACED_ROWS, WrittenOutLayers, attention
from simherd.networks.export import BATCH, Graph
from simherd.unity_models.engine_rules import OWN_ATTENTION, USUAL_LAYERS
from simherd.unity_models.model import open_session
from simherd.unity_models.probe import Probe, input_shapes, random_inputs

_ATTENTION = "multi_head_attention_forward"
_FIXED_BATCH = "Use x.shape[0] and not len(x), reshape with -1, and give squeeze an axis."


class Route(NamedTuple):
    """One way to export: an opset, and whether by torch's current exporter or by TorchScript."""

    opset: int
    uses_dynamo: bool


class RouteFailure(Exception):
    """One route gives no usable model. Of several, the user hears of the one that `tells` most."""

    def __init__(self, text: str, tells: int) -> None:
        super().__init__(text)
        self.tells = tells


class _Rewritten(nn.Module):
    """The module, with the layers of `WrittenOutLayers` written out."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        # The mode does not see into MultiheadAttention, which looks this name up.
        with (
            WrittenOutLayers(),
            mock.patch.object(functional, "scaled_dot_product_attention", attention),
        ):
            return self.module(*inputs)


@torch.no_grad()
def add_traced(
    route: Route, graph: Graph, module: nn.Module, shapes: Mapping[str, Sequence[int]]
) -> list[str]:
    """`module` takes a tensor for each of the graph's values in `shapes`, and returns a tuple."""
    inputs = tuple(torch.rand(TRACED_ROWS, *shape) for shape in shapes.values())
    dry_run = DryRun(module.eval(), [each.clone() for each in inputs])
    names = [f"traced_input_{index}" for index in range(len(inputs))]
    try:
        with _quietly():
            traced = _traced(route, _Rewritten(module).eval(), inputs, names)
    except Exception as error:
        raise RouteFailure(_why_not_traced(error, route, dry_run), tells=0) from error
    try:
        probe = Probe(traced)
    except Exception as error:  # onnxruntime's errors have no common base.
        text = f"The traced policy does not run: {error!s:.300}"
        with contextlib.suppress(Exception):
            feed = random_inputs(input_shapes(traced), TRACED_ROWS, spread=False)
            open_session(traced.SerializeToString()).run(None, feed)
            text = f"The traced policy does not run with another number of agents. {_FIXED_BATCH}"
        raise RouteFailure(text, tells=1) from error
    # Behind an Identity, the module's own Transpose is not taken for that of `entity_layout`.
    ours = [graph.op("Identity", name) if len(shapes[name]) == 2 else name for name in shapes]
    copy = GraphCopy(graph, probe, dict(zip(names, ours, strict=True)))
    try:
        for node in probe.nodes:
            graph.layer = dry_run.describe(_layer_of(node, dry_run.layers))
            copy.add(node)
        return [copy.value(each.name) for each in traced.graph.output]
    except UsesBatchSize:
        raise RouteFailure(
            f"{graph.layer} computes with the number of agents, which varies in Unity. Treat each "
            "row of the batch by itself.",
            tells=2,
        ) from None
    finally:
        graph.layer = ""


def _traced(
    route: Route, module: nn.Module, inputs: tuple[Tensor, ...], names: list[str]
) -> onnx.ModelProto:
    options: dict[str, Any] = {"input_names": names, "opset_version": route.opset}
    if route.uses_dynamo:
        batch = torch.export.Dim(BATCH)
        dynamic = (tuple({0: batch} for _ in inputs),)
        program = torch.onnx.export(
            module, inputs, dynamic_shapes=dynamic, verbose=False, **options
        )
        assert program
        return program.model_proto
    file: Any = io.BytesIO()
    axes = {name: {0: BATCH} for name in names}
    torch.onnx.export(module, inputs, file, dynamo=False, dynamic_axes=axes, **options)
    return onnx.load_model_from_string(file.getvalue())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of much that the checks settle, and print a graph that they fail on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            mock.patch.object(torch._C, "_jit_onnx_log", create=True),
        ):
            yield
    finally:
        logging.disable(before)


def _why_not_traced(error: BaseException, route: Route, dry_run: DryRun) -> str:
    while error.__cause__:
        error = error.__cause__
    if route.opset == 9 and _ATTENTION in dry_run.callers:
        layer = dry_run.describe(dry_run.callers[_ATTENTION])
        return f"{layer} uses torch's attention, which Barracuda cannot run. {OWN_ATTENTION}"
    if "setitem" in dry_run.callers:
        layer = dry_run.describe(dry_run.callers["setitem"])
        return f"{layer} assigns to a part of a tensor. Join the parts with torch.cat instead."
    if operator := re.search(r"(?:aten::|aten\.|export of operator )_*(\w+)", str(error)):
        callers = (layer for name, layer in dry_run.callers.items() if name in operator[1])
        layer = dry_run.describe(dry_run.callers.get(operator[1]) or max(callers, default=None))
        return f"{layer} uses {operator[1]}, which has no form that Unity runs. {USUAL_LAYERS}"
    reason = re.split(r"\n|\[Caused by", str(error).strip())[0]
    return f"torch cannot trace the policy: {type(error).__name__}: {reason:.300} {USUAL_LAYERS}"


def _layer_of(node: onnx.NodeProto, layers: Mapping[str, nn.Module]) -> str | None:
    """Reads which module made a node, as either exporter records that."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            names = [each.removeprefix("module.") for each in ast.literal_eval(entry.value)]
            return next((name for name in names[::-1] if name in layers), None)
    # As in /module/encoder/layers/layers.0_1/Gemm, where _1 counts the calls.
    scopes = node.name.split("/")[2:-1]
    for parts in (scopes, [re.sub(r"_\d+$", "", each) for each in scopes]):
        for name in layers if parts else ():
            if f".{name}".endswith(f".{parts[-1]}") and all(part in name for part in parts):
                return name
    return None
