"""YAML text as a tree that remembers its lines and leaves scalars as they were typed.

It is built from the parser's events, so limits apply before anything large exists.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from simherd.settings.findings import Findings, Place, shorten

MAX_DEPTH = 32
MAX_NODES = 50_000
MAX_CHARACTERS = 4 << 20

_STANDARD_TAGS = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge)")
_CURLY_QUOTED = re.compile("[\u201c\u201d\u201e\u2018\u2019](.*)[\u201c\u201d\u2018\u2019]")


@dataclass
class Scalar:
    place: Place
    text: str
    quoted: bool = False

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.text in ("", "~", "null", "Null", "NULL")


@dataclass
class Items:
    place: Place
    items: list[Node] = field(default_factory=list)


@dataclass
class Block:
    place: Place
    entries: dict[str, Node] = field(default_factory=dict)
    is_reused: bool = False  # An alias refers to it.


Node = Scalar | Items | Block


def parse(text: str, findings: Findings) -> Node | None:
    """The file's one document, or None if it holds nothing."""
    builder = _Builder(YAML(typ="safe", pure=True).parse(text), findings)
    try:
        return builder.only_document()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        findings.stop(
            Place(findings.source, line),
            f"holds the control character U+{ord(text[error.position]):04X}. Delete it",
        )
    except MarkedYAMLError as error:
        findings.stop(*_explain(error, text.split("\n"), findings.source))
    except (AssertionError, OverflowError, ValueError) as error:
        # The parser raises these for an unknown %YAML version and for escapes beyond Unicode.
        findings.stop(Place(findings.source, builder.line), f"is not valid YAML here: {error}")


class _Builder:
    def __init__(self, stream: Iterator[Any], findings: Findings) -> None:
        self._stream = stream
        self._findings = findings
        # With the nodes and the characters that each expands to.
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._nodes = self._characters = 0
        self.line = 1

    def only_document(self) -> Node | None:
        document = None
        for event in self._stream:
            if not isinstance(event, events.DocumentStartEvent):
                continue
            start = Place(self._findings.source, event.start_mark.line + 1)
            node = self._node(self._next(), start, depth=0)
            if isinstance(node, Scalar) and node.is_null:
                continue
            if document is not None:
                self._findings.stop(
                    start, "starts a second YAML document. Remove the `---`, or split the file"
                )
            document = node
        return document

    def _next(self) -> Any:
        event = next(self._stream)
        self.line = event.start_mark.line + 1
        return event

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), events.CollectionEndEvent):
            yield event

    def _count(self, nodes: int, characters: int, place: Place) -> None:
        self._nodes += nodes
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            self._findings.stop(
                place, f"passes the limit of {MAX_CHARACTERS:,} characters, aliases expanded"
            )
        if self._nodes > MAX_NODES:
            self._findings.stop(
                place, f"passes the limit of {MAX_NODES:,} keys and values, aliases expanded"
            )

    def _node(self, event: Any, place: Place, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, place)
        if depth > MAX_DEPTH:
            self._findings.stop(
                replace(place, key=shorten(place.key)),
                f"is nested deeper than the limit of {MAX_DEPTH} levels",
            )
        if event.tag and not _STANDARD_TAGS.fullmatch(event.tag):
            self._findings.stop(
                place, f"the tag {shorten(event.tag)} is not supported. Write out the plain value"
            )
        nodes_before, characters_before = self._nodes, self._characters
        self._count(1, len(event.value) if isinstance(event, events.ScalarEvent) else 0, place)
        node: Node
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event, place)
        elif isinstance(event, events.SequenceStartEvent):
            node = Items(place)
            for index, item in enumerate(self._until_end()):
                node.items.append(self._node(item, place.child(index, self.line), depth + 1))
        else:
            node = self._block(place, depth)
        if event.anchor:
            nodes, characters = self._nodes - nodes_before, self._characters - characters_before
            self._anchors[event.anchor] = node, nodes, characters
        return node

    def _alias(self, anchor: str, place: Place) -> Node:
        if anchor not in self._anchors:
            name = shorten(anchor)
            self._findings.stop(place, f"*{name} needs a block or value marked &{name} before it")
        node, nodes, characters = self._anchors[anchor]
        self._count(nodes, characters, place)
        if isinstance(node, Block):
            node.is_reused = True
        return replace(node, place=place)

    def _scalar(self, event: Any, place: Place) -> Scalar:
        text: str = event.value
        if "\ufffd" in text:
            self._findings.error(
                place, f"'{shorten(text)}' has letters that are not UTF-8. Save the file as UTF-8"
            )
        if not event.style and (curly := _CURLY_QUOTED.fullmatch(text)):
            self._findings.warn(place, "read curly quotes as straight ones. Replace them")
            return Scalar(place, curly[1], quoted=True)
        return Scalar(place, text, quoted=bool(event.style))

    def _block(self, place: Place, depth: int) -> Block:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._until_end():
            key = self._node(event, replace(place, line=self.line), depth + 1)
            if not isinstance(key, Scalar):
                self._findings.stop(
                    key.place, "has brackets where a key belongs. Is a {{template}} unfilled?"
                )
            value = self._node(self._next(), place.child(key.text, key.place.line), depth + 1)
            if key.text == "<<" and not key.quoted:
                merged |= self._entries_to_merge(value)
                continue
            if key.text in own:
                self._findings.warn(
                    value.place,
                    f"is a duplicate key: it replaces the one on line {own[key.text].place.line}, "
                    "which is ignored. Keep one",
                )
            own[key.text] = value
        return Block(place, merged | own)

    def _entries_to_merge(self, value: Node) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for source in reversed(value.items) if isinstance(value, Items) else [value]:
            if not isinstance(source, Block):
                self._findings.stop(value.place, "can only merge blocks, as in `<<: *name`")
            entries |= source.entries
        return entries


def _explain(error: MarkedYAMLError, lines: list[str], source: str) -> tuple[Place, str]:
    """The line to look at and the likely fix; the parser often stumbles a line later."""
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
