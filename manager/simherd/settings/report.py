"""The errors and warnings about a config, each tied to the place that the user can edit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NoReturn

from simherd.errors import SettingsError
from simherd.settings.section import KeyPath

MAX_ERRORS = 30
MAX_WARNINGS_WITH_ERRORS = 10


@dataclass(frozen=True)
class Place:
    """Where a value was given: a file with its line and key, or a flag."""

    source: str
    line: int | None = None
    key: str = ""

    def child(self, key: str | int, line: int | None) -> Place:
        step = f"[{key}]" if isinstance(key, int) else f".{shorten(key)}"
        return Place(self.source, line, (self.key + step).removeprefix("."))

    def __str__(self) -> str:
        where = self.source if self.line is None else f"{self.source}:{self.line}"
        return ": ".join(part for part in (where, self.key) if part)


class ConfigReport:
    """Collects a config's errors and warnings, so that one attempt shows them all."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.places: dict[KeyPath, Place] = {}
        # Values that were refused and left out. Their absence is not a second error.
        self.refused: set[KeyPath] = set()
        # Keyed by text, so that a default that many behaviors inherit is reported once.
        self._errors: dict[str, int] = {}
        self._warnings: dict[str, int] = {}

    @property
    def warnings(self) -> list[str]:
        return _in_line_order(self._warnings)

    def warn(self, place: Place, message: str) -> None:
        self._warnings[_sentence(place, message)] = place.line or 0

    def error(self, place: Place, message: str) -> None:
        self._errors[_sentence(place, message)] = place.line or 0
        if len(self._errors) >= MAX_ERRORS:
            raise self._failure(f"Stopped after {MAX_ERRORS} problems.")

    def stop(self, place: Place, message: str) -> NoReturn:
        """Reports an error after which nothing more can be read, and raises."""
        self.error(place, message)
        raise self._failure() from None

    def raise_errors(self) -> None:
        if self._errors:
            raise self._failure() from None

    def place_of(self, path: KeyPath) -> Place:
        """Where the value at `path` was written, or else the nearest block around it."""
        for length in range(len(path), 0, -1):
            for candidate in _own_then_inherited(path[:length]):
                if place := self.places.get(candidate):
                    for key in path[length:]:
                        place = place.child(key, place.line)
                    return place
        return Place(self.source, key=".".join(map(str, path)))

    def was_refused(self, path: KeyPath) -> bool:
        return any(
            candidate in self.refused
            for length in range(1, len(path) + 1)
            for candidate in _own_then_inherited(path[:length])
        )

    def _failure(self, *closing: str) -> SettingsError:
        # A warning often explains an error: a duplicate key, a block left empty.
        warnings = [f"warning: {warning}" for warning in self.warnings[:MAX_WARNINGS_WITH_ERRORS]]
        return SettingsError("\n".join([*_in_line_order(self._errors), *closing, *warnings]))


def shorten(text: str) -> str:
    """The user's text, fit to print: short, and with invisible characters spelt out."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:60])
    return shown + "..." * (len(text) > 60)


def _own_then_inherited(path: KeyPath) -> tuple[KeyPath, ...]:
    if path[0] == "behaviors" and len(path) > 2:
        return path, ("default_settings", *path[2:])
    return (path,)


def _sentence(place: Place, message: str) -> str:
    return f"{place}: {message}" + "." * (not message.endswith((".", "?")))


def _in_line_order(lines_by_text: dict[str, int]) -> list[str]:
    return sorted(lines_by_text, key=lines_by_text.__getitem__)


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The candidate that `word` is most likely a misspelling of, if any."""
    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    near = get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[near[0]] if near else None
