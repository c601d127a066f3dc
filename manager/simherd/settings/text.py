"""A config file as clean text: undoes what editors, web pages and chats do to YAML.

Every repair keeps the line numbers.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from simherd.settings.findings import Findings, Place, shorten
from simherd.settings.hints import KNOWN_KEYS
from simherd.settings.spelling import nearest

MAX_BYTES = 1024 * 1024

_ZERO_WIDTH = "\u200b\u200c\u200d\u200e\u200f\u202a\u202c\u2060\ufeff"
_WIDE_SPACES = "\u00a0\u2002\u2003\u2007\u2009\u202f\u3000"
BLANKS = " \t" + _ZERO_WIDTH + _WIDE_SPACES
_TO_PLAIN_SPACES = str.maketrans(_WIDE_SPACES, " " * len(_WIDE_SPACES), _ZERO_WIDTH)

# The start of a line, up to its value. Repairs stay in here, so values remain as typed.
_LEAD = re.compile(
    rf"(?P<indent>[{BLANKS}]*+)(?P<dash>(?:-[{BLANKS}]++)*+)"
    rf"(?:(?P<key>[^:\uff1a#'\"\[{{]++)(?P<colon>[:\uff1a])(?P<gap>[{BLANKS}]*+))?"
)
_UP_TO_COMMENT = re.compile(rf"""(?:[^'"#]++|"(?:\\.|[^"\\])*+"|'[^']*+'|(?<=[^{BLANKS}])#)*+""")
_INDENT_WITH_SPACE = re.compile(rf"\t*+[ {_WIDE_SPACES}]")
_FENCE = re.compile(r"(```+|~~~+) *\w*")

_OTHER_FORMATS = {
    r"version https://git-lfs": "is a Git LFS pointer, not the config. Fetch it: git lfs pull",
    r"(?i)<(!doctype|html|head|\?xml)": "is a web page or XML, not YAML. Download the raw file",
    r"\{\\rtf": "is rich text. Save it as plain text (in TextEdit: Format > Make Plain Text)",
    r"%YAML 1\.1\s+%TAG !u!|fileFormatVersion:": "is a Unity asset, not a trainer config",
    r"PK\x03\x04|%PDF|[^\0]*+\0": "is not a text file. Give the trainer's YAML file",
}


def read_text(path: Path, findings: Findings) -> str:
    data = _read_bytes(path, findings)
    # YAML and JSON share their rules for telling UTF-8, -16 and -32 apart. Bytes of any other
    # encoding become U+FFFD: harmless in a comment, refused in a key or value.
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
    for pattern, what_it_is in _OTHER_FORMATS.items():
        if re.match(pattern, text.lstrip()):
            findings.stop(Place(findings.source, 1), what_it_is)
    lines = [_without_comment(line) for line in re.split(r"\r\n|\r|\n", text)]
    repair = _Repair(findings, lines)
    repaired = [repair.line(number, line) for number, line in enumerate(lines, start=1)]
    findings.raise_errors()
    return "\n".join(repaired)


def _read_bytes(path: Path, findings: Findings) -> bytes:
    whole_file = Place(findings.source)
    try:
        if path.is_dir():
            inside = ", ".join(sorted(file.name for file in path.glob("*.y*ml"))[:5])
            findings.stop(whole_file, f"is a folder. Name a YAML file ({inside or 'it has none'})")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        siblings = [file.name for file in path.parent.glob("*")]
        near = nearest(path.name, siblings)
        hint = f" Did you mean {path.with_name(near)}?" if near else ""
        findings.stop(whole_file, f"no such file (looked for {path.absolute()}).{hint}")
    except OSError as error:
        findings.stop(whole_file, f"cannot be read: {error.strerror}")
    if len(data) > MAX_BYTES:
        findings.stop(whole_file, "is over the limit of 1 MiB for a config. Is it the right file?")
    return data


def _without_comment(line: str) -> str:
    """Comments go first, since they may hold characters that the parser refuses."""
    content = _UP_TO_COMMENT.match(line)
    if content and line.startswith("#", content.end()):
        line = content[0]
    return line.rstrip(BLANKS)


class _Repair:
    def __init__(self, findings: Findings, lines: list[str]) -> None:
        self._findings = findings
        self._indents_with_spaces = any(_INDENT_WITH_SPACE.match(line) for line in lines)
        self._told: set[str] = set()

    def line(self, number: int, line: str) -> str:
        if not line:
            return line
        lead = _LEAD.match(line)
        assert lead  # Every part is optional.
        indent, dash, key, colon, gap = lead.groups("")
        value = line[lead.end() :]
        bare_key = key.strip(BLANKS)
        place = Place(self._findings.source, number, shorten(bare_key))

        if _FENCE.fullmatch(line.lstrip(BLANKS)):
            self._tell_once(place, "skipped a Markdown code fence. Remove the ``` lines")
            return ""
        if "\t" in indent and self._indents_with_spaces:
            self._findings.error(
                place, "is indented with a tab, and other lines with spaces. Use spaces only"
            )
        elif "\t" in indent:
            self._tell_once(place, "YAML forbids tabs as indentation; read each as two spaces")
        if colon and (colon != ":" or (value and not gap)):
            # Elsewhere a colon can be part of a value: cuda:0, C:\Builds, host:5005.
            if bare_key in KNOWN_KEYS and (not dash or bare_key in ("name", "value")):
                self._findings.warn(place, f"read as `{bare_key}: {shorten(value)}`. Write it so")
                colon, gap = ":", " "
            else:
                key, colon, gap, value = "", "", "", key + colon + gap + value

        layout = indent + dash + key.replace(bare_key, "", 1) + gap
        if layout != layout.translate(_TO_PLAIN_SPACES):
            self._tell_once(
                place, "read non-breaking or zero-width spaces, here and below, as plain layout"
            )
        indent = indent.translate(_TO_PLAIN_SPACES).replace("\t", "  ")
        dash = dash.translate(_TO_PLAIN_SPACES).replace("\t", " ")
        return indent + dash + (f"{bare_key}: " if colon else "") + value

    def _tell_once(self, place: Place, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._findings.warn(place, message)
