"""Seeds the generators that a process has only one of: `random`'s, NumPy's and torch's."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

_NUMPY_SEEDS = 1 << 32


class WorkerRngs:
    """Seeds the global generators of a worker. Make it before any environment is built."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._as_seeded: dict[str, Any] = {}
        self._used_by_factory: set[str] = set()
        self.reseed(seed)
        sys.meta_path.insert(0, self)

    def note_used_generators(self) -> None:
        """Notes which generators building the environments has used, and never reseeds those.

        The user's function may have seeded them itself.
        """
        seeded = self._as_seeded
        self._used_by_factory = {name for name in seeded if _fingerprint(name) != seeded[name]}

    def reseed(self, seed: int) -> None:
        self._seed = seed
        for name in _loaded() - self._used_by_factory:
            self._seed_one(name)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Seeds torch as soon as an environment has imported it, before it can draw a number."""
        if name != "torch":
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_seed(module: ModuleType) -> None:
                load(module)
                if module.__name__ == "torch":  # A loader may serve other modules too.
                    self._seed_one("torch")

            spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec

    def _seed_one(self, name: str) -> None:
        _seed(name, self._seed)
        if name == "torch":
            sys.modules["torch"].manual_seed(self._seed % _NUMPY_SEEDS)  # The GPUs' too.
        self._as_seeded[name] = _fingerprint(name)


class InProcessRngs:
    """Gives environments in the caller's process the streams that a worker would give them."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Afterwards, the caller's generators are as they were."""
        callers = {name: _state(name) for name in _loaded()}
        try:
            for name in callers:
                if name in self._states:
                    _restore(name, self._states[name])
                else:
                    _seed(name, self._seed)
            yield
        finally:
            for name, state in callers.items():
                self._states[name] = _state(name)
                _restore(name, state)


def _loaded() -> set[str]:
    return {"random", "numpy", "torch"} if sys.modules.get("torch") else {"random", "numpy"}


def _seed(name: str, seed: int) -> None:
    if name == "random":
        random.seed(seed)
    elif name == "numpy":
        np.random.seed(seed % _NUMPY_SEEDS)
    else:
        sys.modules["torch"].default_generator.manual_seed(seed % _NUMPY_SEEDS)


def _state(name: str) -> Any:
    if name == "random":
        return random.getstate()
    if name == "torch":
        return sys.modules["torch"].get_rng_state()
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":  # NumPy restores a list many times faster.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def _restore(name: str, state: Any) -> None:
    if name == "random":
        random.setstate(state)
    elif name == "numpy":
        np.random.set_state(state)
    else:
        sys.modules["torch"].set_rng_state(state)


def _fingerprint(name: str) -> Any:
    """A state that can be compared."""
    return _state(name).numpy().tobytes() if name == "torch" else _state(name)
