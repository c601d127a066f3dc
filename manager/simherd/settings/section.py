"""What every block of settings shares: the base model and the common ranges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

KeyPath = tuple[str | int, ...]

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38

Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Text = Annotated[str, Field(min_length=1)]
# These travel to Unity in four bytes.
Int32 = Annotated[int, Field(ge=-1, le=INT32_MAX)]
Float32 = Annotated[float, Field(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]
# Workers, restarts and samplers each add to the seed, and the sum must still fit.
Seed = Annotated[int, Field(ge=-1, le=2_000_000_000)]


class Section(BaseModel):
    """A block of the YAML. Attribute names are its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # True where mlagents-learn skips unknown keys, so that files in use contain some.
    tolerates_unknown_keys: ClassVar[bool] = False
    variant: ClassVar[Variant | None] = None


class Variant(NamedTuple):
    """The model of the block at `key` depends on the value at `selector`."""

    key: str
    selector: str
    models: Mapping[str, type[Section]]


class Conflict(ValueError):
    """Values that do not go together. `path` leads from the section to the one to change."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path: KeyPath = path


def with_fallback(given: Any, key: str, source: str) -> Any:
    """A section's input, with a missing `key` copied from `source`."""
    if isinstance(given, Mapping) and source in given:
        return {key: given[source], **given}
    return given
