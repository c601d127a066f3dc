"""One typed value from the text of a scalar. The key's type decides what the text means."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal

from simherd.settings.findings import shorten
from simherd.settings.spelling import nearest

Warn = Callable[[str], None]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LOOSE_BOOLEANS = {"1": True, "y": True, "t": True, "0": False, "n": False, "f": False}
_NONE_WORDS = ("none", "null", "nil")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "b": 10**9}
_MAX_NUMBER_LENGTH = 100

_DECIMAL = r"[-+]?(\d+\.?\d*|\.\d+)"


class Unreadable(Exception):
    """The text is not a value of the key's type. The message says what would be."""


def means_none(text: str) -> bool:
    """Other languages' words for YAML's null."""
    return text.casefold() in _NONE_WORDS


def is_safe_unquoted(text: str) -> bool:
    """Whether every reader takes `text` for text, when it is written without quotes."""
    is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII) is not None
    return is_word and text.casefold() not in _BOOLEANS and not means_none(text)


def read_text(text: str, quoted: bool, warn: Warn) -> str:
    if not quoted and re.fullmatch(r"0[0-7]+|[1-9]\d*_[\d_]+|\d+\.\d+0", text):
        warn(f"kept {shorten(text)} as typed; mlagents-learn makes it a number first. Quote it")
    if any(unicodedata.category(char) in ("Cc", "Cs") for char in text):
        warn(
            f"'{shorten(text)}' holds a control character. In double quotes a backslash starts "
            "an escape, so write paths in single quotes or with forward slashes"
        )
    return text


def read_choice(text: str, choices: Sequence[str], warn: Warn) -> str:
    if text in choices:
        return text
    for choice in choices:
        if re.sub(r"[\W_]", "", _simplify(text)) == choice.replace("_", ""):
            warn(f"read '{shorten(text)}' as {choice}. Write it so")
            return choice
    near = nearest(text, choices)
    hint = f". Did you mean {near}?" if near else ""
    raise Unreadable(f"'{shorten(text)}' is not one of {', '.join(choices)}{hint}")


def read_bool(text: str, quoted: bool, warn: Warn) -> bool:
    word = _simplify(text)
    value = (_BOOLEANS | _LOOSE_BOOLEANS).get(word)
    if value is None:
        raise Unreadable(f"'{shorten(text)}' is neither true nor false")
    if not value and (quoted or word in ("n", "f")):
        warn(f"read '{shorten(text)}' as false; mlagents-learn takes it for true. Write false")
    return value


def read_float(text: str, quoted: bool, warn: Warn) -> float:
    return float(_read_number(text, quoted, warn, whole=False))


def read_int(text: str, quoted: bool, warn: Warn) -> int:
    number = _read_number(text, quoted, warn, whole=True)
    whole = int(number)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        warn(f"read {text} as {whole}. If the dot separates thousands, remove it")
    elif whole != number:
        warn(f"takes a whole number, so {shorten(text)} is cut to {whole}")
    return whole


READERS: dict[type, Callable[[str, bool, Warn], object]] = {
    str: read_text,
    bool: read_bool,
    int: read_int,
    float: read_float,
}


def _simplify(text: str) -> str:
    """Lower case, with full-width forms, typographic dashes and invisible characters undone."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text))
    return "".join(char for char in text if unicodedata.category(char) != "Cf").strip().casefold()


def _read_number(text: str, quoted: bool, warn: Warn, *, whole: bool) -> Decimal:
    shown = shorten(text)
    if len(text) > _MAX_NUMBER_LENGTH:
        raise Unreadable(f"'{shown}' is too long to be a number")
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
        raise Unreadable(_why_not_a_number(shown, typed))
    if not math.isfinite(number):
        raise Unreadable(f"{shown} is too large")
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
    """Numbers as people write them outside YAML, where only one reading makes sense."""
    if typed in _BOOLEANS:
        return Decimal(_BOOLEANS[typed])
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
