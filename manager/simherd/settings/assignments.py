"""`--set KEY=VALUE`, applied to the file's tree so that it is read and checked like any key."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from simherd.settings.behavior import BehaviorSettings
from simherd.settings.findings import Findings, Place
from simherd.settings.run import RunSettings
from simherd.settings.spelling import nearest
from simherd.settings.tree import Block, Items, Node, Scalar, parse

_FLAG = "--set"
_EXAMPLE = "behaviors.Name.hyperparameters.beta=0.01"


def assign(document: Block, assignments: Sequence[str], findings: Findings) -> Block:
    for assignment in assignments:
        key, has_value, text = assignment.partition("=")
        place = Place(_FLAG, None, key.strip())
        keys = re.sub(r"\[(\d+)\]", r".\1", place.key).split(".")
        if not (has_value and all(keys)):
            findings.stop(Place(_FLAG), f"takes KEY=VALUE, such as {_EXAMPLE}, not {assignment!r}")
        value = parse(text, Findings(f"{_FLAG} {key}")) or Scalar(place, "")
        _check_behavior(document, keys, place, findings)
        changed = _with(document, keys, _placed(value, place), findings)
        assert isinstance(changed, Block)
        document = changed
    return document


def _check_behavior(document: Block, keys: list[str], place: Place, findings: Findings) -> None:
    """With a key that reaches no behavior, a whole sweep would train the same thing."""
    listed = document.entries.get("behaviors")
    names = listed.entries if isinstance(listed, Block) else {}
    if keys[0] not in RunSettings.model_fields:
        if _first_key(names, keys)[0] in names:
            findings.stop(place, f"is no whole path. Did you mean behaviors.{place.key}?")
        if keys[0] in BehaviorSettings.model_fields:
            name = next(iter(names), "Name")
            findings.stop(place, f"is no whole path. Did you mean behaviors.{name}.{place.key}?")
    own = [name for name, entry in names.items() if _sets(entry, keys[1:])]
    if keys[0] == "default_settings" and own:
        findings.warn(place, f"does not reach {', '.join(own)}, where that key is set too")
    if keys[0] != "behaviors" or len(keys) < 2 or _first_key(names, keys[1:])[0] in names:
        return
    near = nearest(keys[1], names)
    if names and (near or "default_settings" not in document.entries):
        hint = f"Did you mean {near!r}?" if near else f"It lists {', '.join(names)}."
        findings.stop(place, f"the config has no behavior {keys[1]!r}. {hint}")


def _sets(node: Node, keys: list[str]) -> bool:
    if not isinstance(node, Block):
        return not keys
    return bool(keys) and keys[0] in node.entries and _sets(node.entries[keys[0]], keys[1:])


def _first_key(entries: dict[str, Node], keys: list[str]) -> tuple[str, list[str]]:
    """A name may have dots in it."""
    for count in range(len(keys), 1, -1):
        if (name := ".".join(keys[:count])) in entries:
            return name, keys[count:]
    return keys[0], keys[1:]


def _with(node: Node | None, keys: list[str], value: Node, findings: Findings) -> Node:
    """Copies what lies on the way, since an alias may share it with another behavior."""
    if not keys:
        return value
    if isinstance(node, Items):
        if not keys[0].isdecimal() or int(keys[0]) >= len(node.items):
            findings.stop(value.place, f"{keys[0]!r} is no index from 0 to {len(node.items) - 1}")
        items, index = list(node.items), int(keys[0])
        items[index] = _with(items[index], keys[1:], value, findings)
        return replace(node, items=items)
    block = node if isinstance(node, Block) else Block(value.place)
    key, rest = _first_key(block.entries, keys)
    inner = _with(block.entries.get(key), rest, value, findings)
    return replace(block, entries=block.entries | {key: inner})


def _placed(node: Node, place: Place) -> Node:
    if isinstance(node, Block):
        entries = {key: _placed(each, place.child(key, None)) for key, each in node.entries.items()}
        return Block(place, entries)
    if isinstance(node, Items):
        return Items(place, [_placed(each, place) for each in node.items])
    return replace(node, place=place)
