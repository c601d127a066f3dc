"""Runs a module once in plain torch, to see which layer calls what, and what no trace can keep."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from simherd.errors import ExportError

_LEAVE_TORCH = (
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__array__",
    "item",
    "tolist",
    "numpy",
)
_TORCH = Path(torch.__file__).parent


class DryRun(TorchFunctionMode):
    """Raises an `ExportError` if the module reads its inputs' numbers in Python.

    A trace would keep whatever it saw there, and the model would be wrong for other inputs.
    """

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        require_plain_layers(module)
        self.layers = dict(module.named_modules())
        self.callers: dict[str, str] = {}
        """The first layer that called each torch function, by the function's name."""
        self._running = [""]
        self._from_inputs = {id(each): each for each in inputs}
        with contextlib.ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(self._entering(name)))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                self.outputs: Sequence[Tensor] = module(*inputs)

    def describe(self, name: str | None) -> str:
        return _describe(name, self.layers[name]) if name else "The policy"

    def _entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self._running.append(name)

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        self.callers.setdefault(name.strip("_"), self._running[-1])
        if any(id(each) in self._from_inputs for each in _tensors([args, kwargs])):
            if name in _LEAVE_TORCH:
                self._refuse()
            changed = args[0] if name == "__setitem__" else result
            self._from_inputs |= {id(each): each for each in _tensors(changed)}
        return result

    def _refuse(self) -> None:
        frames = (each for each in traceback.extract_stack()[::-1] if each.filename != __file__)
        place = next(each for each in frames if not Path(each.filename).is_relative_to(_TORCH))
        raise ExportError(
            f"{self.describe(self._running[-1])} reads its input's numbers in Python, at "
            f"{place.filename}, line {place.lineno}: {place.line}\nA model has no such step. Use "
            "torch.where in place of `if`, and torch's functions in place of NumPy and .item()."
        )


def require_plain_layers(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        is_compiled = hasattr(layer, "_orig_mod") or getattr(layer, "_compiled_call_impl", None)
        is_from_export = isinstance(layer, torch.fx.GraphModule) and "train" in vars(layer)
        if isinstance(layer, torch.jit.ScriptModule) or is_compiled or is_from_export:
            raise ExportError(
                f"{_describe(name, layer)} is scripted, traced or compiled, so its layers cannot "
                "be rewritten. Load its weights into the plain module, and export that."
            )


def _describe(name: str, layer: nn.Module) -> str:
    """The first part of a name is that of our wrapper's attribute."""
    own, kind = name.partition(".")[2], type(layer).__name__
    return f"Layer {own} ({kind})" if own else f"Layer {kind}"


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
