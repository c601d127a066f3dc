"""What must hold of a .pt file before torch loads it, and of its content before it is used.

Each check raises a `ValueError` that says what is wrong.
"""

from __future__ import annotations

import math
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simherd.guarded_read import MIB

_LARGEST_INDEX = 64 * MIB
_MOST_VALUES = 2_000_000
_LONGEST_TEXT = 65_536
_TENSORS_AND_DICTS = re.compile(
    r"collections OrderedDict|torch (\w+Storage|Size)|torch\._utils _rebuild_(tensor_v2|parameter)"
)
_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.randn)
_LEAST_ALLOCATION = 1024

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Model = TypeVar("_Model", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, arbitrary_types_allowed=True, defer_build=True)


class _Sensor(_Strict):
    name: str
    shape: list[_Count]
    dimension_property: list[int]
    observation_type: int


class _Spec(_Strict):
    sensors: list[_Sensor]
    continuous_size: _Count
    discrete_branches: list[_Count]


class _Optimizer(_Strict):
    steps: _Count
    mean: dict[str, Tensor]
    square: dict[str, Tensor]


class _Snapshot(_Strict):
    model_config = ConfigDict(extra="forbid")

    weights: dict[str, Tensor]
    rating: FiniteFloat


class _SelfPlay(_Strict):
    learning_team: int | None = None
    elo: FiniteFloat = 0.0
    imbalance: FiniteFloat = 0.0
    scored_by_reward: bool = False
    snapshots: list[_Snapshot] = Field(default_factory=list)
    steps_since: dict[str, _Count] = Field(default_factory=dict)


class StoredCheckpoint(_Strict):
    """The keys of a simherd checkpoint, with their types."""

    behavior: str
    step: _Count
    updates: _Count
    spec: _Spec
    trainer_type: str
    network_settings: dict[str, Any]
    weights: dict[str, Tensor]
    optimizers: dict[str, _Optimizer]
    lessons: dict[str, _Count]
    self_play: _SelfPlay
    saved_at: FiniteFloat
    score: FiniteFloat | None
    scored_episodes: _Count
    package: str | None = None


def validated(model: type[_Model], content: object) -> _Model:
    try:
        return model.model_validate(content)
    except ValidationError as failure:
        error = failure.errors(include_url=False, include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def check_index(archive: zipfile.ZipFile) -> None:
    """The pickle may build only tensors and dicts. `weights_only` allows more, some of it huge."""
    indexes = [each for each in archive.infolist() if each.filename.lower().endswith("data.pkl")]
    if len(indexes) != 1 or indexes[0].file_size > _LARGEST_INDEX:
        raise ValueError("it is an archive, but no checkpoint")
    for operation, name, _ in pickletools.genops(archive.read(indexes[0])):
        if operation.name == "GLOBAL" and not _TENSORS_AND_DICTS.fullmatch(str(name)):
            raise ValueError(f"it holds a {str(name).replace(' ', '.')}, which is no tensor")


def check_extent(content: object, file_size: int) -> None:
    """A pickle can repeat one value, or stretch one number into a tensor, at no cost in bytes."""
    tensor_bytes = text_bytes = 0
    for count, value in enumerate(_all_values(content)):
        if isinstance(value, Tensor):
            tensor_bytes += value.numel() * value.element_size()
        text_bytes += len(value) if isinstance(value, str) else 0
        # Networks may share their layers, which are then stored once.
        if (
            count > min(_MOST_VALUES, file_size)
            or tensor_bytes > 8 * file_size
            or text_bytes > _LARGEST_INDEX
        ):
            raise ValueError(f"its {file_size:,} bytes claim to hold far more")
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise ValueError(f"it holds a name of {len(value):,} characters")


def check_finite(content: object) -> None:
    for value in _all_values(content):
        if isinstance(value, Tensor) and not value.isfinite().all():
            raise ValueError("some of its numbers are NaN or infinite")


def check_same_shapes(stored: Mapping[str, Tensor], needed: Mapping[str, Tensor]) -> None:
    for key in sorted(stored.keys() | needed.keys()):
        shapes = [list(side[key].shape) if key in side else "absent" for side in (stored, needed)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{key} is {shapes[0]}, but by its settings it is {shapes[1]}")


class AllocationLimit(TorchFunctionMode):
    """Refuses to build a network that is far larger than the weights that are to fill it."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._left = MIB + 4 * sum(each.numel() + _LEAST_ALLOCATION for each in weights.values())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _ALLOCATORS and args:
            size = args[0] if isinstance(args[0], Sequence) else args
            self._left -= max(math.prod(size), _LEAST_ALLOCATION)
            if self._left < 0:
                raise ValueError("its settings describe a larger network than its weights")
        return func(*args, **(kwargs or {}))


def _all_values(content: object) -> Iterator[object]:
    """Without recursion, and lazily, since a container may hold itself."""
    stack, end = [iter([content])], object()
    while stack:
        if (value := next(stack[-1], end)) is end:
            stack.pop()
            continue
        yield value
        if isinstance(value, dict):
            stack += [iter(value), iter(value.values())]
        elif isinstance(value, list | tuple | set):
            stack.append(iter(value))
