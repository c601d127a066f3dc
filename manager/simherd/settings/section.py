"""The base model of every block of settings, and the types that the blocks share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from simherd.defaults import HIGHEST_PORT
from simherd.registries import Registry

KeyPath = tuple[str | int, ...]

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38

Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Port = Annotated[int, Field(ge=1, le=HIGHEST_PORT)]
Text = Annotated[str, Field(min_length=1)]
# These travel to Unity in four bytes.
Int32 = Annotated[int, Field(ge=-1, le=INT32_MAX)]
Float32 = Annotated[float, Field(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]
# Workers, restarts and samplers each add to the seed, and the sum must still fit.
HIGHEST_SEED = 2_000_000_000
Seed = Annotated[int, Field(ge=-1, le=HIGHEST_SEED)]


class Section(BaseModel):
    """A block of the YAML. Attribute names are its keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # True for blocks in which mlagents-learn ignores unknown keys. Files in use contain some.
    tolerates_unknown_keys: ClassVar[bool] = False
    variant: ClassVar[Variant | None] = None
    # These are listed first, where mlagents-learn's order differs from that of inheritance.
    leading_keys: ClassVar[tuple[str, ...]] = ()

    simherd_keys: ClassVar[tuple[str, ...]] = ()
    """mlagents-learn does not know these keys, so they are written out only if they were given."""

    @model_serializer(mode="wrap")
    def _serialize_in_key_order(self, serialize: SerializerFunctionWrapHandler) -> Any:
        unset = set(self.simherd_keys) - self.model_fields_set
        values = {key: value for key, value in serialize(self).items() if key not in unset}
        return {key: values[key] for key in self.ordered_keys() if key in values} | values

    @classmethod
    def ordered_keys(cls) -> list[str]:
        return list(dict.fromkeys([*cls.leading_keys, *cls.model_fields]))

    @classmethod
    def default_of(cls, key: str) -> Any:
        return cls.model_fields[key].default


@dataclass(frozen=True, eq=False)
class NameIn:
    """A rule for `Annotated[str, ...]`: the text must be a name in this registry."""

    names: Registry

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, name: str) -> str:
        if name not in self.names:
            raise Conflict(f"is {name!r}, but must be one of {', '.join(self.names)}")
        return name


class Variant(NamedTuple):
    """Says that the value at `selector` picks, from `models`, the model of the block at `key`."""

    key: str
    selector: str
    models: Mapping[str, type[Section]]


class Conflict(ValueError):
    """A validator's refusal of a value. `path` leads from its section to the key to change."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path: KeyPath = path


def with_fallback(given: Any, key: str, source: str) -> Any:
    """A section's input, with a missing `key` copied from `source`."""
    if isinstance(given, Mapping) and source in given:
        return {key: given[source], **given}
    return given
