"""The repairs for what editors, web pages and other languages' habits do to a config.

Stored configs rely on each of them, so none may go. Add no more: refuse anything else with a
message that names the fix. `repair_lines` runs before parsing, and the rest reads single values.
"""

from __future__ import annotations

import math
import re
import shlex
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from simherd.settings.hints import KeyHints
from simherd.settings.report import ConfigReport, Place, nearest, shorten

Warn = Callable[[str], None]

_ZERO_WIDTH = "\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u2060\ufeff"
_WIDE_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
_BLANKS = " \t" + _ZERO_WIDTH + _WIDE_SPACES
_TO_PLAIN_SPACES = str.maketrans(_WIDE_SPACES, " " * len(_WIDE_SPACES), _ZERO_WIDTH)

# The start of a line, up to its value. Repairs stay in here, so values remain as typed.
_LINE_START = re.compile(
    rf"(?P<indent>[{_BLANKS}]*+)(?P<dash>(?:-[{_BLANKS}]++)*+)"
    rf"(?:(?P<key>[^:\uff1a#'\"\[{{]++)(?P<colon>[:\uff1a])(?P<gap>[{_BLANKS}]*+))?"
)
_UP_TO_COMMENT = re.compile(rf"""(?:[^'"#]++|"(?:\\.|[^"\\])*+"|'[^']*+'|(?<=[^{_BLANKS}])#)*+""")
_INDENT_WITH_SPACE = re.compile(rf"\t*+[ {_WIDE_SPACES}]")
_CLASS_AS_KEY = re.compile(r"[A-Za-z_][\w.]+:( |$)")
"""As in `curiosity:MyClass:`, a reward signal in the module curiosity."""
_FENCE = re.compile(r"(```+|~~~+) *\w*")

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LOOSE_BOOLEANS = {"1": True, "y": True, "t": True, "0": False, "n": False, "f": False}
NULL_WORDS = ("none", "null", "nil")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "b": 10**9}
_MAX_NUMBER_LENGTH = 100
_DECIMAL = r"[-+]?(\d+\.?\d*|\.\d+)"


class UnreadableValue(Exception):
    """The text is not a value of its key's type. The message says what would be."""


def repair_lines(text: str, report: ConfigReport) -> str:
    """Returns the text with its layout repaired and without comments. Lines keep their numbers."""
    lines = [_without_comment(line) for line in re.split(r"\r\n|\r|\n", text)]
    repair = _LineRepair(lines, report)
    repaired = [repair.apply(number, line) for number, line in enumerate(lines, start=1)]
    report.raise_errors()
    return "\n".join(repaired)


def _without_comment(line: str) -> str:
    """Comments are removed before parsing, as they may hold characters that ruamel refuses."""
    content = _UP_TO_COMMENT.match(line)
    if content and line.startswith("#", content.end()):
        line = content[0]
    return line.rstrip(_BLANKS)


class _LineRepair:
    """Repairs the indentation, key and colon of a file's lines, with a warning for each kind."""

    def __init__(self, lines: list[str], report: ConfigReport) -> None:
        self._report = report
        self._hints = KeyHints("\n".join(lines))
        self._indents_with_spaces = any(_INDENT_WITH_SPACE.match(line) for line in lines)
        self._warned: set[str] = set()

    def apply(self, number: int, line: str) -> str:
        if not line:
            return line
        start = _LINE_START.match(line)
        assert start  # Every part is optional.
        indent, dash, key, colon, gap = start.groups("")
        value = line[start.end() :]
        bare_key = key.strip(_BLANKS)
        place = Place(self._report.source, number, shorten(bare_key))

        if _FENCE.fullmatch(line.lstrip(_BLANKS)):
            self._warn_once(place, "skipped a Markdown code fence. Remove the ``` lines")
            return ""
        if "\t" in indent and self._indents_with_spaces:
            self._report.error(
                place, "is indented with a tab, and other lines with spaces. Use spaces only"
            )
        elif "\t" in indent:
            self._warn_once(place, "YAML forbids tabs as indentation; read each as two spaces")
        if colon and (colon != ":" or (value and not gap)):
            # Elsewhere a colon can be part of a value: cuda:0, C:\Builds, host:5005.
            is_key = bare_key in (("name", "value") if dash else self._hints.homes)
            if is_key and not _CLASS_AS_KEY.match(value):
                self._report.warn(place, f"read as `{bare_key}: {shorten(value)}`. Write it so")
                colon, gap = ":", " "
            else:
                key, colon, gap, value = "", "", "", key + colon + gap + value

        layout = indent + dash + key.replace(bare_key, "", 1) + gap
        if layout != layout.translate(_TO_PLAIN_SPACES):
            self._warn_once(
                place, "read non-breaking or zero-width spaces, here and below, as plain layout"
            )
        indent = indent.translate(_TO_PLAIN_SPACES).replace("\t", "  ")
        dash = dash.translate(_TO_PLAIN_SPACES).replace("\t", " ")
        return indent + dash + (f"{bare_key}: " if colon else "") + value

    def _warn_once(self, place: Place, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._report.warn(place, message)


def split_arguments(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.escape = words.commenters = ""  # Backslashes belong to Windows paths.
    try:
        return list(words)
    except ValueError:
        raise UnreadableValue("takes a list, such as [--level, '3']") from None


def is_safe_unquoted(text: str) -> bool:
    """Whether every reader takes `text` for text, when it is written without quotes."""
    is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) is not None
    return is_word and text.casefold() not in BOOLEANS and text.casefold() not in NULL_WORDS


def read_string(text: str, quoted: bool, warn: Warn) -> str:
    if not quoted and re.fullmatch(r"0[0-7]+|[1-9]\d*_[\d_]+|\d+\.\d+0", text):
        warn(f"kept {shorten(text)} as typed; mlagents-learn makes it a number first. Quote it")
    if any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        warn(
            f"'{shorten(text)}' holds a control character. In double quotes a backslash starts "
            "an escape, so write paths in single quotes or with forward slashes"
        )
    return text


def read_untyped(text: str, quoted: bool) -> object:
    """Reads a value as YAML does, and also takes 1e-3 for a number."""
    if quoted:
        return text
    if text.casefold() in BOOLEANS:
        return BOOLEANS[text.casefold()]
    if len(text) > _MAX_NUMBER_LENGTH or not re.fullmatch(
        rf"{_DECIMAL}([eE][-+]?\d{{1,2}})?", text
    ):
        return text
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def read_choice(text: str, values: Sequence[object], warn: Warn) -> object:
    choices = {str(value): value for value in values}
    if text in choices:
        return choices[text]
    for choice in choices:
        if re.sub(r"[\W_]", "", _simplify(text)) == choice.replace("_", ""):
            warn(f"read '{shorten(text)}' as {choice}. Write it so")
            return choices[choice]
    near = nearest(text, choices)
    hint = f". Did you mean {near}?" if near else ""
    raise UnreadableValue(f"'{shorten(text)}' is not one of {', '.join(choices)}{hint}")


def _read_bool(text: str, quoted: bool, warn: Warn) -> bool:
    word = _simplify(text)
    value = (BOOLEANS | _LOOSE_BOOLEANS).get(word)
    if value is None:
        raise UnreadableValue(f"'{shorten(text)}' is neither true nor false")
    if not value and (quoted or word in ("n", "f")):
        warn(f"read '{shorten(text)}' as false; mlagents-learn takes it for true. Write false")
    return value


def _read_float(text: str, quoted: bool, warn: Warn) -> float:
    return float(_read_number(text, quoted, warn, whole=False))


def _read_int(text: str, quoted: bool, warn: Warn) -> int:
    number = _read_number(text, quoted, warn, whole=True)
    whole = int(number)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        warn(f"read {text} as {whole}. If the dot separates thousands, remove it")
    elif whole != number:
        warn(f"takes a whole number, so {shorten(text)} is cut to {whole}")
    return whole


SCALAR_READERS: dict[Any, Callable[[str, bool, Warn], object]] = {
    str: read_string,
    bool: _read_bool,
    int: _read_int,
    float: _read_float,
}


def _simplify(text: str) -> str:
    """Lower case, with full-width forms, typographic dashes and invisible characters undone."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text))
    return "".join(char for char in text if unicodedata.category(char) != "Cf").strip().casefold()


def _read_number(text: str, quoted: bool, warn: Warn, *, whole: bool) -> Decimal:
    shown = shorten(text)
    if len(text) > _MAX_NUMBER_LENGTH:
        raise UnreadableValue(f"'{shown}' is too long to be a number")
    typed = _simplify(text).replace("_", "")

    if not quoted and (other_base := _read_other_base(typed)) is not None:
        warn(f"YAML reads {shown} as {other_base}, not as a decimal. Write the plain number")
        return Decimal(other_base)
    if re.fullmatch(rf"{_DECIMAL}(e[-+]?\d{{1,4}})?", typed):
        number = Decimal(typed)
    elif (guess := _guess_number(typed, whole=whole)) is not None:
        number = guess
        warn(f"read '{shown}' as {number:f}. Write it so")
    else:
        raise UnreadableValue(_why_not_a_number(shown, typed))
    if not math.isfinite(number):
        raise UnreadableValue(f"{shown} is too large")
    return number


def _read_other_base(typed: str) -> int | None:
    """YAML 1.1's octal, hexadecimal, binary and base-60 integers, which mlagents-learn reads."""
    if re.fullmatch(r"[-+]?0[0-7]+", typed):
        return int(typed, 8) if int(typed, 8) != int(typed) else None
    if re.fullmatch(r"[-+]?0(x[0-9a-f]+|b[01]+)", typed):
        return int(typed, 0)
    if re.fullmatch(r"[1-9]\d*(:[0-5]?\d)+", typed):
        return sum(int(part) * 60**power for power, part in enumerate(typed.split(":")[::-1]))
    return None


def _guess_number(typed: str, *, whole: bool) -> Decimal | None:
    """Reads a number as people write it outside YAML, if only one reading makes sense."""
    if typed in BOOLEANS:
        return Decimal(BOOLEANS[typed])
    if grouped := re.fullmatch(r"[-+]?[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*", typed):
        could_be_decimal_comma = not whole and typed.count(",") == 1
        return None if could_be_decimal_comma else Decimal(typed.replace(grouped[1], ""))
    if not whole and re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d{1,3})?", typed):
        return Decimal(typed.replace(",", "."))
    if not whole and re.fullmatch(rf"{_DECIMAL}f", typed):  # C#'s 0.99f
        return Decimal(typed[:-1])
    if whole and re.fullmatch(rf"{_DECIMAL} ?[kmb]", typed):
        return Decimal(typed[:-1]) * _MULTIPLIERS[typed[-1]]
    return None


def _why_not_a_number(shown: str, typed: str) -> str:
    if re.fullmatch(r"[-+]?\.?(inf|infinity|nan)", typed):
        return f"is {shown}, but must be finite. For no limit, use a large number such as 1e12"
    if "#" in typed:
        return f"'{shown}' is not a number. Put a space before the # of a comment"
    if "," in typed:
        return f"'{shown}' is not clear as a number. Use a dot for decimals, and no commas"
    return f"'{shown}' is not a number. Write one such as 1000, 0.99 or 3e-4"
