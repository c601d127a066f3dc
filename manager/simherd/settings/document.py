"""Turns a config file into ruamel's nodes, within limits on its size and depth.

Scalars stay text, because only a key's type says what they mean. The nodes differ from ruamel's
usual ones in three ways:

- `start_mark` is a `Place`, which has the key as well as the line.
- The `value` of a mapping is a dict by key, with merge keys applied.
- `anchor` is set only if an alias refers to the node.
"""

from __future__ import annotations

import copy
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from simherd.settings.repairs import repair_lines
from simherd.settings.report import ConfigReport, Place, nearest, shorten

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_NODES = 50_000
MAX_CHARACTERS = 4 << 20

_STANDARD_TAGS = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge)")
_CURLY_QUOTED = re.compile("[\u201c\u201d\u201e\u2018\u2019](.*)[\u201c\u201d\u2018\u2019]")


_OTHER_FORMATS = {
    r"version https://git-lfs": "is a Git LFS pointer, not the config. Fetch it: git lfs pull",
    r"(?i)<(!doctype|html|head|\?xml)": "is a web page or XML, not YAML. Download the raw file",
    r"\{\\rtf": "is rich text. Save it as plain text (in TextEdit: Format > Make Plain Text)",
    r"%YAML 1\.1\s+%TAG !u!|fileFormatVersion:": "is a Unity asset, not a trainer config",
    r"PK\x03\x04|%PDF|[^\0]*+\0": "is not a text file. Give the trainer's YAML file",
}


def read_text(path: Path, report: ConfigReport) -> str:
    """The file's text, repaired and without comments. Every line keeps its number."""
    data = _read_bytes(path, report)
    # YAML and JSON share their rules for telling UTF-8, -16 and -32 apart. Bytes of any other
    # encoding become U+FFFD: harmless in a comment, refused in a key or value.
    text = data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")
    for pattern, what_it_is in _OTHER_FORMATS.items():
        if re.match(pattern, text.lstrip()):
            report.stop(Place(report.source, 1), what_it_is)
    return repair_lines(text, report)


def _read_bytes(path: Path, report: ConfigReport) -> bytes:
    whole_file = Place(report.source)
    try:
        if path.is_dir():
            inside = ", ".join(sorted(file.name for file in path.glob("*.y*ml"))[:5])
            report.stop(whole_file, f"is a folder. Name a YAML file ({inside or 'it has none'})")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        siblings = [file.name for file in path.parent.glob("*")]
        near = nearest(path.name, siblings)
        hint = f" Did you mean {path.with_name(near)}?" if near else ""
        report.stop(whole_file, f"no such file (looked for {path.absolute()}).{hint}")
    except OSError as error:
        report.stop(whole_file, f"cannot be read: {error.strerror}")
    if len(data) > MAX_BYTES:
        report.stop(whole_file, "is over the limit of 1 MiB for a config. Is it the right file?")
    return data


def is_null(node: Node) -> bool:
    return not getattr(node, "style", None) and node.value in ("", "~", "null", "Null", "NULL")


def entries_of(node: Node | None) -> dict[str, Node]:
    """A mapping's values by key. Any other node has none."""
    return node.value if isinstance(node, MappingNode) else {}


def node_of(value: Any, place: Place) -> Node:
    """The node for dicts, lists and strings. Nodes inside them stay as they are."""
    if isinstance(value, dict):
        return MappingNode(None, {key: node_of(each, place) for key, each in value.items()}, place)
    if isinstance(value, list):
        return SequenceNode(None, [node_of(each, place) for each in value], place)
    return value if isinstance(value, Node) else ScalarNode(None, value, place, style='"')


def parse(text: str, report: ConfigReport) -> Node | None:
    """The one document in `text`, or None if it holds nothing."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = partial(_ConfigComposer, report)  # type: ignore[assignment]
    document = None
    try:
        for node in yaml.compose_all(text):
            if is_null(node):
                continue
            if document is not None:
                report.stop(
                    node.start_mark,
                    "starts a second YAML document. Remove the `---`, or split the file",
                )
            document = node
    except ReaderError as error:
        report.stop(
            Place(report.source, text.count("\n", 0, error.position) + 1),
            f"holds the control character U+{ord(text[error.position]):04X}. Delete it",
        )
    except MarkedYAMLError as error:
        report.stop(*_explain(error, text.split("\n"), report.source))
    except (AssertionError, OverflowError, ValueError) as error:
        # The parser raises these for an unknown %YAML version and for escapes beyond Unicode.
        report.stop(Place(report.source, yaml.composer.line), f"is not valid YAML here: {error}")
    return document


class _ConfigComposer(Composer):
    """Gives each node its `Place`, and applies the limits before anything large is built."""

    def __init__(self, report: ConfigReport, loader: YAML) -> None:
        super().__init__(loader)
        self.line = 1
        self._report = report
        self._enclosing: list[Place] = []
        self._nodes = self._characters = 0
        # Each anchor's node, with the number of nodes and characters that it expands to.
        self._anchored: dict[str, tuple[Node, int, int]] = {}

    def compose_document(self) -> Any:
        self._enclosing = [Place(self._report.source, self.parser.peek_event().start_mark.line + 1)]
        return super().compose_document()

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        event = self.parser.peek_event()
        self.line = event.start_mark.line + 1
        place = self._enclosing[-1] if parent is None else self._place_in_parent(index)
        if isinstance(event, AliasEvent):
            return self._alias(self.parser.get_event().anchor, place)

        self._check_depth_and_tag(event.tag, place)
        # An anchor counts only once its node is complete, so that no node can contain itself.
        anchor, event.anchor = event.anchor, None
        nodes, characters = self._nodes, self._characters
        self._count(place, 1, len(event.value) if isinstance(event, ScalarEvent) else 0)
        self._enclosing.append(place)
        node: Node = super().compose_node(parent, index)
        node.start_mark = self._enclosing.pop()
        if isinstance(node, ScalarNode):
            self._repair_scalar(node)
        elif isinstance(node, MappingNode):
            node.value = self._merged_entries(node.value)
        if anchor:
            self._anchored[anchor] = node, self._nodes - nodes, self._characters - characters
        return node

    def _alias(self, anchor: str, place: Place) -> Node:
        if anchor not in self._anchored:
            name = shorten(anchor)
            self._report.stop(place, f"*{name} needs a block or value marked &{name} before it")
        original, nodes, characters = self._anchored[anchor]
        self._count(place, nodes, characters)
        original.anchor = anchor
        node = copy.copy(original)
        node.start_mark = place
        return node

    def _place_in_parent(self, index: Node | int | None) -> Place:
        """ruamel's `index` is None for a key, a number for a list item, and for a value its key."""
        if index is None:
            return replace(self._enclosing[-1], line=self.line)
        if isinstance(index, int):
            return self._enclosing[-1].child(index, self.line)
        if not isinstance(index, ScalarNode):
            self._report.stop(
                index.start_mark, "has brackets where a key belongs. Is a {{template}} unfilled?"
            )
        return self._enclosing[-1].child(index.value, index.start_mark.line)

    def _check_depth_and_tag(self, tag: str | None, place: Place) -> None:
        if len(self._enclosing) - 1 > MAX_DEPTH:
            self._report.stop(
                replace(place, key=shorten(place.key)),
                f"is nested deeper than the limit of {MAX_DEPTH} levels",
            )
        if tag and not _STANDARD_TAGS.fullmatch(tag):
            self._report.stop(
                place, f"the tag {shorten(tag)} is not supported. Write out the plain value"
            )

    def _count(self, place: Place, nodes: int, characters: int) -> None:
        self._nodes += nodes
        self._characters += characters
        too_large = "passes the limit of {:,} {}, aliases expanded"
        if self._characters > MAX_CHARACTERS:
            self._report.stop(place, too_large.format(MAX_CHARACTERS, "characters"))
        if self._nodes > MAX_NODES:
            self._report.stop(place, too_large.format(MAX_NODES, "keys and values"))

    def _repair_scalar(self, node: ScalarNode) -> None:
        if "\ufffd" in node.value:
            shown = shorten(node.value)
            self._report.error(
                node.start_mark, f"'{shown}' has letters that are not UTF-8. Save the file as UTF-8"
            )
        if not node.style and (curly := _CURLY_QUOTED.fullmatch(node.value)):
            self._report.warn(node.start_mark, "read curly quotes as straight ones. Replace them")
            node.value, node.style = curly[1], '"'

    def _merged_entries(self, pairs: list[tuple[ScalarNode, Node]]) -> dict[str, Node]:
        """The last of two equal keys wins, as in mlagents-learn; ruamel would keep the first."""
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, node in pairs:
            if key.value == "<<" and not key.style:
                for source in reversed(node.value) if isinstance(node, SequenceNode) else [node]:
                    if not isinstance(source, MappingNode):
                        self._report.stop(
                            node.start_mark, "can only merge blocks, as in `<<: *name`"
                        )
                    merged |= source.value
                continue
            if earlier := own.get(key.value):
                self._report.warn(
                    node.start_mark,
                    f"is a duplicate key: it replaces the one on line {earlier.start_mark.line}, "
                    "which is ignored. Keep one",
                )
            own[key.value] = node
        return merged | own


def _explain(error: MarkedYAMLError, lines: list[str], source: str) -> tuple[Place, str]:
    """The line to look at, and the likely fix. The parser often fails a line after the mistake."""
    problem, context = error.problem or "", error.context or ""
    opened_earlier = re.search("simple key|quoted scalar|flow (sequence|mapping)", context)
    mark = error.context_mark if opened_earlier and error.context_mark else error.problem_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    previous = next((n for n in range(number - 1, 0, -1) if lines[n - 1].strip()), number)
    if "mapping values" in problem and not re.search(r":( |$)|^\s*-", lines[previous - 1]):
        number, context = previous, "simple key"
    line = lines[number - 1].strip()

    if re.match("<{7}|={7}|>{7}", line):
        fix = "Resolve the merge conflict"
    elif "escape" in problem:
        fix = "In double quotes a backslash starts an escape: use single quotes or forward slashes"
    elif "\\t" in problem:
        fix = "Replace the tab with spaces"
    elif "simple key" in context:
        fix = "Write `key: value`, with a colon and then a space; comments start with #"
    elif "quoted scalar" in context:
        fix = "Close the quotes"
    elif "flow" in context:
        fix = "Close the brackets, and put commas between their items"
    elif "cannot start any token" in problem:
        fix = "Put the value in quotes"
    elif line.count(": ") > 1:
        fix = "Give each key its own line, and quote a value that contains a colon"
    else:
        fix = f"Check the indentation, here and on line {previous}: keys of a block must line up"
    return Place(source, number), f"`{shorten(line)}` is not valid YAML ({problem}). {fix}"
