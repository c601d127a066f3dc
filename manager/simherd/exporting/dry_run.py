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
        self.layers = dict(module.named_modules())
        self.callers: dict[str, str] = {}
        """The first layer that called each torch function, by the function's name."""
        self._running = [""]
        self._from_inputs = {id(each): each for each in inputs}
        with contextlib.ExitStack() as hooks:
            for name, layer in self.layers.items():
                if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
                    raise ExportError(
                        f"{self.describe(name)} is scripted, traced or compiled, so its layers "
                        "cannot be rewritten. Use the plain module that it was made from."
                    )
                hooks.enter_context(layer.register_forward_pre_hook(self._entering(name)))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                self.outputs: Sequence[Tensor] = module(*inputs)

    def describe(self, name: str | None) -> str:
        """The first part of a name is that of our wrapper's attribute."""
        own = (name or "").partition(".")[2]
        if name is None or not own:
            return f"Layer {type(self.layers[name]).__name__}" if name else "The policy"
        return f"Layer {own} ({type(self.layers[name]).__name__})"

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


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
