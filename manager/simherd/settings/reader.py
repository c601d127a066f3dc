"""A YAML tree as plain, typed values: the models say which keys exist and what each takes."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from simherd.settings import scalars
from simherd.settings.behavior import (
    REWARD_SIGNALS,
    BehaviorSettings,
    LearnedRewardSettings,
    RewardSignalSettings,
)
from simherd.settings.findings import Findings, shorten
from simherd.settings.hints import KNOWN_KEYS, likely_fix, top_level_fix
from simherd.settings.parameters import EnvironmentParameter, Sampler
from simherd.settings.run import RunSettings
from simherd.settings.scalars import Unreadable
from simherd.settings.section import KeyPath, Section, Variant
from simherd.settings.tree import Block, Items, Node, Scalar

_LEFT_OUT: Any = object()


def read_values(document: Node, findings: Findings) -> dict[str, Any]:
    """Only what the file itself sets. Whatever cannot be read is reported and left out."""
    if not isinstance(document, Block):
        findings.stop(
            document.place,
            f"is not a trainer config: it holds {_describe(document)}, where keys such as "
            "`behaviors:` belong",
        )
    return _Reader(findings).section(document, RunSettings, ())


class _Reader:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._inherited_trainer = "ppo"

    def section(self, block: Block, model: type[Section], path: KeyPath) -> dict[str, Any]:
        for key, node in block.entries.items():
            if key not in model.model_fields:
                self._unknown_key(key, node, model)
        values: dict[str, Any] = {}
        # In the model's order, where a type comes before the block that it selects.
        for key, field in model.model_fields.items():
            if key not in block.entries:
                continue
            annotation: Any = field.annotation
            if model.variant and key == model.variant.key:
                annotation = self._select(model.variant, values, path)
            if annotation is not None:
                self._put(values, key, block.entries[key], annotation, path)
            if path == ("default_settings",) and "trainer_type" in values:
                self._inherited_trainer = values["trainer_type"]
        return values

    def _select(
        self, variant: Variant, values: dict[str, Any], path: KeyPath
    ) -> type[Section] | None:
        key, selector, models = variant
        chosen = values.get(selector, self._inherited_trainer)
        if chosen in models and not self._findings.was_refused((*path, selector)):
            return models[chosen]
        self._findings.refused.add((*path, key))
        return None

    def _unknown_key(self, key: str, node: Node, model: type[Section]) -> None:
        if model is BehaviorSettings and key == "framework":
            self._findings.warn(node.place, "is ignored, as training always uses PyTorch")
        elif model is not RunSettings:
            fix = likely_fix(key, model.model_fields)
            if model.tolerates_unknown_keys:
                self._findings.warn(node.place, f"unknown key, ignored. {fix}")
            else:
                self._findings.error(node.place, f"unknown key here. {fix}")
        elif not (isinstance(node, Block) and node.is_reused):  # Else a template for aliases.
            inside: Collection[str] = node.entries if isinstance(node, Block) else ()
            self._findings.error(node.place, f"unknown key here. {top_level_fix(key, inside)}")

    def _put(
        self, values: dict[Any, Any], key: str | int, node: Node, annotation: Any, parent: KeyPath
    ) -> None:
        path = (*parent, key)
        self._findings.places[path] = node.place
        try:
            value = self._value(node, annotation, path)
        except Unreadable as error:
            self._findings.error(node.place, str(error))
            self._findings.refused.add(path)
        else:
            if value is not _LEFT_OUT:
                values[key] = value

    def _value(self, node: Node, annotation: Any, path: KeyPath) -> Any:
        kind, optional = _unwrap(annotation)
        if isinstance(node, Scalar) and self._is_empty(node, kind, optional):
            return None if optional else self._empty_value(node, kind, path)
        if kind is EnvironmentParameter:
            node = _as_curriculum(node, name=str(path[-1]))
        if kind is Sampler:
            node = _as_sampler(node)

        if _is_section(kind):
            return self.section(_expect_block(node), kind, path)
        if get_origin(kind) is dict:
            return self._named_entries(_expect_block(node), get_args(kind)[1], path)
        if get_origin(kind) is tuple:
            return self._items(node, get_args(kind)[0], path)
        if not isinstance(node, Scalar):
            raise Unreadable(f"takes a single value, but holds {_describe(node)}")
        return self._scalar(node, kind)

    def _is_empty(self, node: Scalar, kind: Any, optional: bool) -> bool:
        if node.is_null:
            return True
        if not optional:
            return False
        switched_off = _is_section(kind) and node.text.casefold() in ("false", "no", "off")
        if node.text == "" or switched_off or (scalars.means_none(node.text) and not node.quoted):
            self._findings.warn(node.place, f"read '{node.text}' as null. Write null")
            return True
        return False

    def _empty_value(self, node: Scalar, kind: Any, path: KeyPath) -> Any:
        if kind in (EnvironmentParameter, Sampler) or isinstance(path[-1], int):
            raise Unreadable("has no value. Give one, or remove the line")
        if _is_section(kind) and issubclass(kind, LearnedRewardSettings):
            raise Unreadable("is empty. Remove it to go without, or write {} for its defaults")
        self._findings.warn(node.place, "is empty, so the defaults apply")
        return {} if _is_section(kind) else _LEFT_OUT

    def _named_entries(self, block: Block, annotation: Any, path: KeyPath) -> dict[str, Any]:
        """Behaviors, reward signals or environment parameters."""
        kind, _ = _unwrap(annotation)
        values: dict[str, Any] = {}
        for name, node in block.entries.items():
            if kind is RewardSignalSettings and name not in REWARD_SIGNALS:
                fix = likely_fix(name, REWARD_SIGNALS)
                self._findings.error(node.place, f"is not a reward signal. {fix}")
                self._findings.refused.add(path)
            elif kind is BehaviorSettings and _is_stray_setting(name, node):
                fix = likely_fix(name, ())
                self._findings.error(node.place, f"stands where a behavior's name belongs. {fix}")
            else:
                model = REWARD_SIGNALS[name] if kind is RewardSignalSettings else kind
                self._put(values, name, node, model, path)
        return values

    def _items(self, node: Node, annotation: Any, path: KeyPath) -> list[Any]:
        if isinstance(node, Scalar) and annotation is str:
            words = _split_arguments(node.text)
            self._findings.warn(node.place, f"takes a list; read as {words}")
            return words
        if not isinstance(node, Items):
            raise Unreadable(
                f"takes a list, but holds {_describe(node)}. Start each item with `- `"
            )
        values: dict[int, Any] = {}
        for index, item in enumerate(node.items):
            self._put(values, index, item, annotation, path)
        if len(values) < len(node.items):
            self._findings.refused.add(path)
        return list(values.values())

    def _scalar(self, node: Scalar, kind: Any) -> Any:
        warn = partial(self._findings.warn, node.place)
        if get_origin(kind) is Literal:
            return scalars.read_choice(node.text, get_args(kind), warn)
        return scalars.READERS[kind](node.text, node.quoted, warn)


def _unwrap(annotation: Any) -> tuple[Any, bool]:
    """The bare type, and whether None is allowed too."""
    if get_origin(annotation) is Annotated:
        return _unwrap(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        (other,) = (member for member in get_args(annotation) if member is not NoneType)
        return _unwrap(other)[0], True
    return annotation, False


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and issubclass(kind, Section)


def _is_stray_setting(name: str, node: Node) -> bool:
    """A setting that lost or gained indentation, as against a behavior of that name."""
    inside = node.entries if isinstance(node, Block) else {}
    return name in KNOWN_KEYS and not any(key in BehaviorSettings.model_fields for key in inside)


def _expect_block(node: Node) -> Block:
    if isinstance(node, Block):
        return node
    if isinstance(node, Items):
        fix = "Remove the dashes"
    elif ":" in node.text or "=" in node.text:
        fix = "Write each as `key: value`, with a colon and then a space"
    else:
        fix = "Put them on indented lines below it, or write {} for the defaults"
    raise Unreadable(f"takes keys with values, but holds {_describe(node)}. {fix}")


def _describe(node: Node) -> str:
    if isinstance(node, Scalar):
        return f"'{shorten(node.text)}'"
    if isinstance(node, Items):
        return "a list"
    return f"a block of keys ({shorten(', '.join(node.entries))})"


def _as_curriculum(node: Node, name: str) -> Node:
    """Spells out the short form of a parameter: a number or a sampler is its only lesson."""
    if isinstance(node, Block) and not node.entries.keys() & Sampler.model_fields.keys():
        return node
    if isinstance(node, Block) and "curriculum" in node.entries:
        return node
    if isinstance(node, Items):
        raise Unreadable("holds a list. Give a number or a sampler, or lessons under `curriculum:`")
    lesson = Block(node.place, {"name": Scalar(node.place, name, quoted=True), "value": node})
    return Block(node.place, {"curriculum": Items(node.place, [lesson])})


def _as_sampler(node: Node) -> Node:
    """Spells out the short form of a sampler: a number is a constant."""
    if isinstance(node, Items):
        raise Unreadable("holds a list. Give a number, or sampler_type and sampler_parameters")
    if isinstance(node, Block):
        return node
    constant: dict[str, Node] = {
        "sampler_type": Scalar(node.place, "constant"),
        "sampler_parameters": Block(node.place, {"value": node}),
    }
    return Block(node.place, constant)


def _split_arguments(text: str) -> list[str]:
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.escape = words.commenters = ""  # Backslashes belong to Windows paths.
    try:
        return list(words)
    except ValueError:
        raise Unreadable("takes a list, such as [--level, '3']") from None
