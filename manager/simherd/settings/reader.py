"""Reads a config's nodes as plain values, each of the type that its key has.

This comes before pydantic's validation, because the values are first merged with flags and
`default_settings`, and the merge depends on each key's type: an empty `max_steps:` inherits its
value, while an empty `init_path:` sets it to null.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from simherd.registries import (
    ENCODERS,
    REWARD_SIGNAL_SETTINGS,
    REWARD_SIGNALS,
    VISUAL_ENCODERS,
    Registry,
)
from simherd.settings.behavior import BehaviorSettings, LearnedRewardSettings, RewardSignalSettings
from simherd.settings.document import entries_of, is_null, node_of
from simherd.settings.hints import KeyHints
from simherd.settings.parameters import EnvironmentParameter, Sampler
from simherd.settings.plugins import UnusablePlugin, load_plugin, names_a_plugin
from simherd.settings.repairs import (
    BOOLEANS,
    NULL_WORDS,
    SCALAR_READERS,
    UnreadableValue,
    Warn,
    read_choice,
    read_string,
    read_untyped,
    split_arguments,
)
from simherd.settings.report import ConfigReport, shorten
from simherd.settings.run import RunSettings
from simherd.settings.section import KeyPath, NameIn, Section

_LEFT_OUT: Any = object()


class _NameOf(NamedTuple):
    """Stands for the type of a key whose value is a name in a registry."""

    registry: Registry
    is_optional: bool


def read_values(
    document: Node, hints: KeyHints, report: ConfigReport, stored_in: Path | None
) -> dict[str, Any]:
    """The values that the config itself sets. One that cannot be read is reported and left out.

    This imports the plug-ins that it names. `stored_in` is the run that holds it, if any.
    """
    if not isinstance(document, MappingNode):
        report.stop(
            document.start_mark,
            f"is not a trainer config: it holds {_describe(document)}, where keys such as "
            "`behaviors:` belong",
        )
    return _Reader(hints, report, stored_in).section(document.value, RunSettings, ())


class _Reader:
    """Reads each node as the type that its key has in the models."""

    def __init__(self, hints: KeyHints, report: ConfigReport, stored_in: Path | None) -> None:
        self._stored_in = stored_in
        self._report = report
        self._hints = hints
        self._error_hints = KeyHints()
        self._inherited = {"trainer_type": BehaviorSettings.default_of("trainer_type")}

    def section(
        self, entries: dict[str, Node], model: type[Section], path: KeyPath
    ) -> dict[str, Any]:
        for key, node in entries.items():
            if key not in model.model_fields:
                self._report_unknown_key(key, node, model)
        values: dict[str, Any] = {}
        # In the model's order, where a type such as trainer_type precedes the block it selects.
        for key, field in model.model_fields.items():
            if key not in entries:
                continue
            rules = (rule.names if isinstance(rule, NameIn) else rule for rule in field.metadata)
            registries = [rule for rule in rules if isinstance(rule, Registry)]
            kind: Any = field.annotation
            if registries:
                kind = _NameOf(registries[0], is_optional=_unwrap(kind)[1])
            if model.variant and key == model.variant.key:
                _, selector, models = model.variant
                chosen = (self._inherited | values).get(selector)
                if chosen is None or self._report.was_refused((*path, selector)):
                    self._report.refused.add((*path, key))
                    continue
                kind = models[chosen]
            self._put(values, entries[key], kind, (*path, key))
        if path == ("default_settings",):
            self._inherited |= values
        return values

    def _report_unknown_key(self, key: str, node: Node, model: type[Section]) -> None:
        if model is BehaviorSettings and key == "framework":
            self._report.warn(node.start_mark, "is ignored, as training always uses PyTorch")
        elif model.tolerates_unknown_keys:
            fix = self._hints.likely_fix(key, model.ordered_keys())
            self._report.warn(node.start_mark, f"unknown key, ignored. {fix}")
        elif model is not RunSettings:
            fix = self._error_hints.likely_fix(key, model.ordered_keys())
            self._report.error(node.start_mark, f"unknown key here. {fix}")
        elif not (isinstance(node, MappingNode) and node.anchor):  # Else a template for aliases.
            fix = self._error_hints.top_level_fix(key, entries_of(node))
            self._report.error(node.start_mark, f"unknown key here. {fix}")

    def _put(self, values: dict[Any, Any], node: Node, annotation: Any, path: KeyPath) -> None:
        self._report.places[path] = node.start_mark
        try:
            if (value := self._value(node, annotation, path)) is not _LEFT_OUT:
                values[path[-1]] = value
        except UnreadableValue as error:
            self._report.error(node.start_mark, str(error))
            self._report.refused.add(path)

    def _value(self, node: Node, annotation: Any, path: KeyPath) -> Any:
        kind, is_optional = _unwrap(annotation, node)
        warn = partial(self._report.warn, node.start_mark)
        if kind is Any:
            return self._free_value(node, path)
        if is_optional and (is_null(node) or _reads_as_null(node, kind, warn)):
            return None
        if is_null(node):
            return _read_empty(kind, path, warn)
        if kind is EnvironmentParameter:
            node = _as_curriculum(node, name=str(path[-1]))
        if kind is Sampler:
            node = _as_sampler(node)

        if _is_subclass(kind, Section):
            return self.section(_expect_mapping(node), kind, path)
        if get_origin(kind) is dict:
            return self._named_entries(_expect_mapping(node), get_args(kind)[1], path)
        if get_origin(kind) in (tuple, list):
            items = {*get_args(kind)} - {...}
            return self._items(node, items.pop() if len(items) == 1 else Any, path)
        if not isinstance(node, ScalarNode) and _may_be_a_container(kind):
            return self._free_value(node, path)
        if not isinstance(node, ScalarNode):
            raise UnreadableValue(f"takes a single value, but holds {_describe(node)}")
        if isinstance(kind, _NameOf):
            return self._name(kind.registry, node.value, warn)
        if get_origin(kind) is Literal:
            return read_choice(node.value, get_args(kind), warn)
        # Any other type, such as a path or an enum, is read from the text by pydantic.
        return SCALAR_READERS.get(kind, read_string)(node.value, bool(node.style), warn)

    def _name(self, registry: Registry, name: str, warn: Warn) -> object:
        if names_a_plugin(registry, name):
            self._load(registry, name)
            return name
        if registry is ENCODERS and name in VISUAL_ENCODERS:
            raise UnreadableValue(f"takes your own class. Write `vis_encode_type: {name}`")
        if registry.kind and not registry.paths:
            self._load(registry, name)  # Says how to name one.
        return read_choice(name, [*registry.paths], warn)

    def _load(self, registry: Registry, name: str) -> None:
        try:
            load_plugin(registry, name, self._stored_in)
        except UnusablePlugin as error:
            raise UnreadableValue(str(error)) from None

    def _free_value(self, node: Node, path: KeyPath) -> Any:
        """Reads a value that has no declared type, as those of `encoder_args`."""
        if isinstance(node, MappingNode):
            return self._named_entries(node.value, Any, path)
        if isinstance(node, SequenceNode):
            return self._items(node, Any, path)
        assert isinstance(node, ScalarNode)
        return None if is_null(node) else read_untyped(node.value, bool(node.style))

    def _named_entries(self, entries: dict[str, Node], annotation: Any, path: KeyPath) -> Any:
        """Reads a block whose keys are names: behaviors, reward signals or parameters."""
        kind, _ = _unwrap(annotation)
        values: dict[str, Any] = {}
        for name, node in entries.items():
            if kind is RewardSignalSettings and (problem := self._problem_with_signal(name)):
                self._report.error(node.start_mark, problem)
                self._report.refused.add(path)
            elif kind is BehaviorSettings and self._hints.is_stray_setting(name, entries_of(node)):
                fix = self._error_hints.likely_fix(name, ())
                self._report.error(
                    node.start_mark, f"stands where a behavior's name belongs. {fix}"
                )
            else:
                model = REWARD_SIGNAL_SETTINGS[name] if kind is RewardSignalSettings else annotation
                self._put(values, node, model, (*path, name))
        return values

    def _problem_with_signal(self, name: str) -> str | None:
        if names_a_plugin(REWARD_SIGNALS, name):
            try:
                self._load(REWARD_SIGNALS, name)
            except UnreadableValue as error:
                return str(error)
        elif name not in REWARD_SIGNALS.paths:
            fix = self._error_hints.likely_fix(name, REWARD_SIGNALS.paths)
            return f"is not a reward signal. {fix}"
        return None

    def _items(self, node: Node, annotation: Any, path: KeyPath) -> list[Any]:
        if isinstance(node, ScalarNode) and annotation is str:
            words = split_arguments(node.value)
            self._report.warn(node.start_mark, f"takes a list; read as {words}")
            return words
        if not isinstance(node, SequenceNode):
            raise UnreadableValue(
                f"takes a list, but holds {_describe(node)}. Start each item with `- `"
            )
        values: dict[int, Any] = {}
        for index, item in enumerate(node.value):
            self._put(values, item, annotation, (*path, index))
        if len(values) < len(node.value):
            self._report.refused.add(path)
        return list(values.values())


def _unwrap(annotation: Any, node: Node | None = None) -> tuple[Any, bool]:
    """The bare type, and whether None is allowed too. Of a union, the member that fits `node`."""
    if isinstance(annotation, _NameOf):
        return annotation, annotation.is_optional
    if get_origin(annotation) is Annotated:
        return _unwrap(get_args(annotation)[0], node)
    if get_origin(annotation) in (Union, UnionType):
        members = [_unwrap(each)[0] for each in get_args(annotation) if each is not NoneType]
        if len(members) == 2 and members[0] is int and get_origin(members[1]) is Literal:
            text = node.value.casefold() if isinstance(node, ScalarNode) else ""
            (word,) = get_args(members[1])
            # A misspelling goes on as text, to the field's own error, which names both choices.
            other = str if text.startswith(word[0]) else int
            return members[1] if text == word else other, NoneType in get_args(annotation)
        is_list = isinstance(node, SequenceNode)
        fitting = [each for each in members if (get_origin(each) in (tuple, list)) == is_list]
        chosen = fitting or members
        return chosen[0] if len(chosen) == 1 else Any, NoneType in get_args(annotation)
    return annotation, False


def _may_be_a_container(kind: Any) -> bool:
    """Whether it is one that only a plug-in's settings have, such as a bare `list` or a set."""
    kind = get_origin(kind) or kind
    is_class = isinstance(kind, type) and not issubclass(kind, str)
    return is_class and issubclass(kind, Collection | BaseModel)


def _is_subclass(kind: Any, model: type[Section]) -> bool:
    return isinstance(kind, type) and issubclass(kind, model)


def _describe(node: Node) -> str:
    if isinstance(node, MappingNode):
        return f"a block of keys ({shorten(', '.join(node.value))})"
    return "a list" if isinstance(node, SequenceNode) else f"'{shorten(node.value)}'"


def _expect_mapping(node: Node) -> dict[str, Node]:
    if isinstance(node, MappingNode):
        return entries_of(node)
    if isinstance(node, SequenceNode):
        fix = "Remove the dashes"
    elif ":" in node.value or "=" in node.value:
        fix = "Write each as `key: value`, with a colon and then a space"
    else:
        fix = "Put them on indented lines below it, or write {} for the defaults"
    raise UnreadableValue(f"takes keys with values, but holds {_describe(node)}. {fix}")


def _as_curriculum(node: Node, name: str) -> Node:
    """Spells out the short form of a parameter: a number or a sampler is its only lesson."""
    if isinstance(node, SequenceNode):
        raise UnreadableValue(
            "holds a list. Give a number or a sampler, or lessons under `curriculum:`"
        )
    if isinstance(node, MappingNode) and (
        "curriculum" in node.value or node.value.keys().isdisjoint(Sampler.model_fields)
    ):
        return node
    return node_of({"curriculum": [{"name": name, "value": node}]}, node.start_mark)


def _as_sampler(node: Node) -> Node:
    """Spells out the short form of a sampler: a number is a constant."""
    if isinstance(node, SequenceNode):
        raise UnreadableValue("holds a list. Give a number, or sampler_type and sampler_parameters")
    if isinstance(node, MappingNode):
        return node
    constant = {"sampler_type": "constant", "sampler_parameters": {"value": node}}
    return node_of(constant, node.start_mark)


def _reads_as_null(node: Node, kind: Any, warn: Warn) -> bool:
    """Whether it is empty quotes, another language's null, or `false` for a whole block."""
    if not isinstance(node, ScalarNode):
        return False
    word = node.value.casefold()
    is_switched_off = _is_subclass(kind, Section) and BOOLEANS.get(word) is False
    if not word or is_switched_off or (word in NULL_WORDS and not node.style):
        warn(f"read '{node.value}' as null. Write null")
        return True
    return False


def _read_empty(kind: Any, path: KeyPath, warn: Warn) -> Any:
    if kind in (EnvironmentParameter, Sampler) or isinstance(path[-1], int):
        raise UnreadableValue("has no value. Give one, or remove the line")
    if _is_subclass(kind, LearnedRewardSettings):
        raise UnreadableValue("is empty. Remove it to go without, or write {} for its defaults")
    warn("is empty, so the defaults apply")
    return {} if _is_subclass(kind, Section) else _LEFT_OUT
