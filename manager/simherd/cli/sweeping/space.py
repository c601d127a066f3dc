"""The settings that a sweep may try: reading `--try`, and checking it before anything starts."""

from __future__ import annotations

import argparse
import copy
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from simherd.errors import SettingsError
from simherd.settings import LoadedSettings, RunSettings
from simherd.settings.flags import settings_from_flags

MOST_TRIALS = 1000
_NUMBER = r"[-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})")
_LOG_SCALE_FROM = 10
_SET_BY_THE_SWEEP = (
    "checkpoint_settings",
    "env_settings.seed",
    "env_settings.base_port",
    "simherd.resume_",
    "simherd.ray",
)
_EXAMPLES = "such as behaviors.Name.hyperparameters.beta=0.001,0.01 or ...beta=1e-4..1e-2"

Values = Mapping[str, str]
"""One trial's value for each key, as YAML text."""


@dataclass(frozen=True)
class Choices:
    """A key with a list of values."""

    key: str
    values: tuple[str, ...]

    @property
    def text(self) -> str:
        return ",".join(self.values)

    def allows(self, value: str) -> bool:
        return value in self.values


@dataclass(frozen=True)
class Range:
    """A key with any number from `low` to `high`."""

    key: str
    low: float
    high: float
    is_whole: bool = False

    @property
    def values(self) -> tuple[str, ...]:
        """Its two ends."""
        return self.text_of(self.low), self.text_of(self.high)

    @property
    def text(self) -> str:
        return "..".join(self.values)

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= _LOG_SCALE_FROM * self.low

    def text_of(self, number: float) -> str:
        """Rounds it to about a thousandth of the range, or on a logarithmic scale, of itself."""
        if self.low < number < self.high:
            size = number if self.is_logarithmic else self.high - self.low
            number = round(number, 2 - math.floor(math.log10(size)))
        number = min(max(number, self.low), self.high)
        return str(int(number)) if float(number).is_integer() else repr(number)

    def allows(self, value: str) -> bool:
        return bool(re.fullmatch(_NUMBER, value)) and self.low <= float(value) <= self.high


Dimension = Choices | Range


class Space:
    """Turns a trial's values into the settings of its runs."""

    def __init__(self, args: argparse.Namespace, tried: Sequence[str]) -> None:
        """Raises a `SettingsError` unless every key and value can be used."""
        self.args = copy.copy(args)
        self.warnings: dict[str, None] = {}
        self.dimensions = [_parse(each) for each in tried]
        taken = [each.partition("=")[0].strip() for each in args.assignments or ()]
        for key in (each.key for each in self.dimensions):
            if key in taken:
                raise SettingsError(f"--try {key}: another --try or --set has that key. Keep one.")
            taken.append(key)
        self.dimensions = [self._checked(each) for each in self.dimensions]
        self.first = self.settings_for(self._first_values)
        """The settings with each key at its first value."""

    @property
    def size(self) -> float:
        """How many different trials there are."""
        return math.prod(_size(each) for each in self.dimensions)

    @property
    def has_ranges(self) -> bool:
        return any(isinstance(each, Range) for each in self.dimensions)

    def grid(self) -> Iterator[Values]:
        """Yields every combination of the listed values, and of the ends of the ranges."""
        keys = [each.key for each in self.dimensions]
        for values in itertools.product(*(each.values for each in self.dimensions)):
            yield dict(zip(keys, values, strict=True))

    def allows(self, values: Values) -> bool:
        has_keys = list(values) == [each.key for each in self.dimensions]
        return has_keys and all(each.allows(values[each.key]) for each in self.dimensions)

    def require_trained(self, behaviors: Sequence[str]) -> None:
        """Refuses a key of a behavior that the build lacks, which only a run can reveal."""
        entries = {self.first.entry_for(name) for name in behaviors}
        owners = tuple(f"behaviors.{entry}." for entry in entries)
        for key in (each.key for each in self.dimensions):
            if key.startswith("behaviors.") and not f"{key}.".startswith(owners):
                raise SettingsError(
                    f"--try {key} reaches no behavior, so all trials would train the same thing. "
                    f"The build has only {', '.join(behaviors)}. Fix the name, and add --force."
                )

    def settings_for(self, values: Values) -> RunSettings:
        loaded = self._load(values)
        self.warnings |= dict.fromkeys(_about_try(each, values) for each in loaded.warnings)
        return loaded.settings

    @property
    def _first_values(self) -> dict[str, str]:
        return dict(next(self.grid()))

    def _load(self, values: Values) -> LoadedSettings:
        args = copy.copy(self.args)
        args.assignments = [*(args.assignments or ()), *map("=".join, values.items())]
        try:
            return settings_from_flags(args)
        except SettingsError as error:
            raise SettingsError(_about_try(str(error), values)) from None

    def _checked(self, dimension: Dimension) -> Dimension:
        """Refuses values that train the same thing, and finds out if a range is of integers."""
        key, seen = dimension.key, list[dict[str, Any]]()
        for value in dimension.values:
            flat = dict(leaves(_in_effect(self.settings_for(self._first_values | {key: value}))))
            if flat in seen:
                why = next((each for each in self.warnings if key in each), None)
                raise SettingsError(
                    f"--try {key}: {dimension.values[seen.index(flat)]} and {value} would train "
                    "the same thing. "
                    + (why or "Remove the repeated value, or the flag that overrides this key.")
                )
            seen.append(flat)
        if isinstance(dimension, Choices):
            return dimension
        low, high = seen
        kinds = {type(value) for path, value in high.items() if low.get(path) != value}
        if not kinds <= {int, float}:
            raise SettingsError(f"--try {key}: this is no number, so list its values with commas.")
        if kinds == {int} and not (dimension.low.is_integer() and dimension.high.is_integer()):
            raise SettingsError(f"--try {key}: this is a whole number, so both ends must be too.")
        return replace(dimension, is_whole=kinds == {int})


def _parse(text: str) -> Dimension:
    key, _, given = (part.strip() for part in text.partition("="))
    if not key or not given:
        raise SettingsError(f"--try takes KEY=a,b,c or KEY=LOW..HIGH, {_EXAMPLES}, not {text!r}.")
    if key.startswith(_SET_BY_THE_SWEEP):
        fix = "Use --seeds N." if key.endswith(".seed") else "Give it once, as a flag."
        raise SettingsError(f"--try {key}: that cannot differ between the trials. {fix}")
    if ends := _RANGE.fullmatch(given):
        low, high = (float(end.replace("_", "")) for end in ends.groups())
        if not -math.inf < low < high < math.inf:
            raise SettingsError(f"--try {key}: in LOW..HIGH, LOW must be less than HIGH: {given}")
        return Range(key, low, high)
    values = _split(key, given)
    if any(re.fullmatch(r"0\d\d", value) for value in values):
        raise SettingsError(f"--try {key}: commas separate values, so write 1000 and not 1,000.")
    if any(re.match(rf"{_NUMBER}\w?\.\.|\.\.{_NUMBER}", value) for value in values):
        raise SettingsError(f"--try {key}: a range is two plain numbers, LOW..HIGH, not {given}.")
    if len(values) > MOST_TRIALS:
        raise SettingsError(f"--try {key}: give at most {MOST_TRIALS} values, or a range.")
    return Choices(key, values)


def _split(key: str, text: str) -> tuple[str, ...]:
    """Splits at the commas that are outside quotes and brackets."""
    listed = f"[{text}]"
    try:
        items = YAML(typ="safe", pure=True).compose(listed).value
    except (YAMLError, RecursionError):
        raise SettingsError(
            f"--try {key}: cannot read {text!r} as values with commas between them."
        ) from None
    if not items:
        raise SettingsError(f"--try {key}: there is no value.")
    return tuple(listed[item.start_mark.index : item.end_mark.index] for item in items)


def _size(dimension: Dimension) -> float:
    if isinstance(dimension, Choices):
        return len(dimension.values)
    return dimension.high - dimension.low + 1 if dimension.is_whole else math.inf


def _in_effect(settings: RunSettings) -> dict[str, Any]:
    """If behaviors are listed, `default_settings` counts only through them."""
    return settings.to_dict() | ({"default_settings": None} if settings.behaviors else {})


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each plain value with its dotted path."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def _about_try(message: str, values: Values) -> str:
    """A tried value is read as `--set`, and messages name that flag."""
    for key in values:
        for separator in (" ", ": "):
            message = message.replace(f"--set{separator}{key}", f"--try{separator}{key}")
    return message
