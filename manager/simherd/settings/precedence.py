"""Decides which value wins where a setting is given in several places.

The order is: a flag, `--set`, the recipe, a behavior's entry, and `default_settings`.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from simherd.registries import HYPERPARAMETERS
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.document import entries_of, node_of, parse
from simherd.settings.flag_table import DETERMINISTIC, FLAG_FOR_PATH
from simherd.settings.hyperparameters import SCHEDULE_FOLLOWERS
from simherd.settings.report import ConfigReport, Place, nearest
from simherd.settings.run import RunSettings, is_replaced_by_recipe

Values = dict[str, Any]

_FLAG = "--set"
_EXAMPLE = "behaviors.Name.hyperparameters.beta=0.01"


def apply_assignments(document: Node, assignments: Sequence[str], report: ConfigReport) -> Node:
    """Puts each `--set KEY=VALUE` into the document, where it is checked like any other key."""
    for assignment in assignments:
        key, has_value, text = assignment.partition("=")
        place = Place(_FLAG, None, key.strip())
        keys = re.sub(r"\[(\d+)\]", r".\1", place.key).split(".")
        if not (has_value and all(keys)):
            report.stop(Place(_FLAG), f"takes KEY=VALUE, such as {_EXAMPLE}, not {assignment!r}")
        value = parse(text, ConfigReport(f"{_FLAG} {key}")) or ScalarNode(None, "")
        _check_behavior(document, keys, place, report)
        document = _with_value(document, keys, _relocated(value, place), report)
    return document


def _check_behavior(document: Node, keys: list[str], place: Place, report: ConfigReport) -> None:
    """Refuses a key that reaches no behavior, with which a whole sweep would train one thing."""
    names = entries_of(document.value.get("behaviors"))
    if keys[0] not in RunSettings.model_fields:
        if _first_key(names, keys)[0] in names:
            report.stop(place, f"is no whole path. Did you mean behaviors.{place.key}?")
        if keys[0] in BehaviorSettings.model_fields:
            name = next(iter(names), "Name")
            report.stop(place, f"is no whole path. Did you mean behaviors.{name}.{place.key}?")
    own = [name for name, entry in names.items() if _has_path(entry, keys[1:])]
    if keys[0] == "default_settings" and own:
        report.warn(place, f"does not reach {', '.join(own)}, where that key is set too")
    if keys[0] != "behaviors" or len(keys) < 2 or _first_key(names, keys[1:])[0] in names:
        return
    near = nearest(keys[1], names)
    if names and (near or "default_settings" not in document.value):
        hint = f"Did you mean {near!r}?" if near else f"It lists {', '.join(names)}."
        report.stop(place, f"the config has no behavior {keys[1]!r}. {hint}")


def _has_path(node: Node, keys: list[str]) -> bool:
    if not isinstance(node, MappingNode):
        return not keys
    return bool(keys) and keys[0] in node.value and _has_path(node.value[keys[0]], keys[1:])


def _first_key(entries: dict[str, Node], keys: list[str]) -> tuple[str, list[str]]:
    """The first key of a path, and the rest. A name with dots in it spans several `keys`."""
    for count in range(len(keys), 1, -1):
        if (name := ".".join(keys[:count])) in entries:
            return name, keys[count:]
    return keys[0], keys[1:]


def _with_value(node: Node | None, keys: list[str], value: Node, report: ConfigReport) -> Node:
    """A copy of `node` with `value` at `keys`. The original may be shared through an alias."""
    if not keys:
        return value
    if isinstance(node, SequenceNode):
        items = list(node.value)
        if not keys[0].isdecimal() or int(keys[0]) >= len(items):
            report.stop(value.start_mark, f"{keys[0]!r} is no index from 0 to {len(items) - 1}")
        items[int(keys[0])] = _with_value(items[int(keys[0])], keys[1:], value, report)
        return node_of(items, node.start_mark)
    block = copy.copy(node) if isinstance(node, MappingNode) else node_of({}, value.start_mark)
    key, rest = _first_key(block.value, keys)
    block.value = block.value | {key: _with_value(block.value.get(key), rest, value, report)}
    return block


def _relocated(node: Node, place: Place) -> Node:
    """A copy of `node` whose messages name `place`, and not a line of the text it came from."""
    if isinstance(node, ScalarNode):
        return ScalarNode(None, node.value, place, style=node.style)
    if isinstance(node, SequenceNode):
        return node_of([_relocated(item, place) for item in node.value], place)
    entries = {key: _relocated(each, place.child(key, None)) for key, each in node.value.items()}
    return node_of(entries, place)


def merge_layers(from_file: Values, overrides: Mapping[str, Any], report: ConfigReport) -> Values:
    """Puts the flags over the file's values, and each behavior over `default_settings`."""
    values = from_file
    for path, value in overrides.items():
        keys = tuple(path.split("."))
        flag = FLAG_FOR_PATH.get(path)
        report.places[keys] = Place(flag.option if flag else path)
        if path != DETERMINISTIC:
            nested = _as_text(value)
            for key in reversed(keys):
                nested = {key: nested}
            values = _merge(values, nested)

    on_top = {}
    if DETERMINISTIC in overrides:
        on_top = {"network_settings": {"deterministic": overrides[DETERMINISTIC]}}
    defaults = values.get("default_settings")
    behaviors = {
        name: _merge(_inherit(own, defaults, name, report), on_top)
        for name, own in values.get("behaviors", {}).items()
    }
    if defaults is not None:
        defaults = _merge(defaults, on_top)
    return values | {"default_settings": defaults, "behaviors": behaviors}


def _as_text(value: Any) -> Any:
    """Turns paths, and numbers in a list, into text. Flags given from Python may hold them."""
    if isinstance(value, list | tuple):
        return [str(word) if isinstance(word, int | float) else _as_text(word) for word in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _merge(under: Values, over: Values) -> Values:
    merged = under | over
    for key in under.keys() & over.keys():
        if isinstance(under[key], dict) and isinstance(over[key], dict):
            merged[key] = _merge(under[key], over[key])
    return merged


def _inherit(own: Values, defaults: Values | None, name: str, report: ConfigReport) -> Values:
    """A behavior's own values over `default_settings`."""
    default_trainer = BehaviorSettings.default_of("trainer_type")
    if defaults is None:
        if own.get("hyperparameters") and "trainer_type" not in own:
            place = report.place_of(("behaviors", name))
            report.warn(place, f"has no trainer_type, so it is {default_trainer}")
        return own

    default_signals: Values = {key: {} for key in BehaviorSettings.default_of("reward_signals")}
    inherited = {"reward_signals": default_signals} | defaults
    hyperparameters = defaults.get("hyperparameters", {})
    model = HYPERPARAMETERS[(defaults | own).get("trainer_type", default_trainer)]
    if "trainer_type" in own:
        # The defaults may be written for another trainer type.
        inherited["hyperparameters"] = {
            key: value for key, value in hyperparameters.items() if key in model.model_fields
        }
    merged = _merge(inherited, own)

    leader = "learning_rate_schedule"
    if schedule := own.get("hyperparameters", {}).get(leader):
        default_schedule = hyperparameters.get(leader, model.default_of(leader))
        unset = model.model_fields.keys() - merged["hyperparameters"].keys()
        followers = [key for key in SCHEDULE_FOLLOWERS if key in unset]
        if followers and schedule != default_schedule:
            report.warn(
                report.place_of(("behaviors", name, "hyperparameters", leader)),
                f"also makes {' and '.join(followers)} {schedule}, where mlagents-learn keeps "
                f"default_settings' {default_schedule}. Set each one to choose",
            )
    return merged


def keep_from_recipe(settings: RunSettings, assignments: Sequence[str]) -> RunSettings:
    """Adds the keys of `--set` to `recipe_keeps`, where a run's configuration.yaml records them."""
    paths = list(settings.simherd.recipe_keeps)
    for key, _, text in (each.partition("=") for each in assignments):
        paths += filter(is_replaced_by_recipe, _leaves(key.strip(), parse(text, ConfigReport(key))))
    return settings.with_own_options(recipe_keeps=tuple(dict.fromkeys(paths)))


def _leaves(path: str, node: Node | None) -> list[str]:
    if not isinstance(node, MappingNode):
        return [path]
    return [leaf for key, each in node.value.items() for leaf in _leaves(f"{path}.{key}", each)]


def settle_start(
    settings: RunSettings, overridden: Collection[str], report: ConfigReport
) -> RunSettings:
    """Settles the options that say how a run starts: `resume`, `force` and `initialize_from`.

    Of two that conflict, a flag beats the file, and otherwise resuming wins.
    """
    run = settings.checkpoint_settings
    resume, force, initialize_from = run.resume, run.force, run.initialize_from
    if_exists = settings.simherd.resume_if_exists

    def is_flag(key: str) -> bool:
        return f"checkpoint_settings.{key}" in overridden

    def warn(key: str, message: str) -> None:
        report.warn(report.place_of(("checkpoint_settings", key)), message)

    if run.train_model:
        warn("train_model", "has no effect: training is the default, and --inference turns it off")
    loads = run.load_model and is_flag("load_model")
    if loads:
        warn("load_model", "is the old name of --resume; resuming")
    elif run.load_model:
        warn("load_model", "has no effect in a file. To continue a run, use `resume: true`")
    resume = resume or loads
    resume_is_flag = loads or is_flag("resume")

    if resume and if_exists:
        if_exists = "simherd.resume_if_exists" in overridden or not resume_is_flag
        resume = not if_exists

    if resume and initialize_from is not None:
        if is_flag("initialize_from") and not resume_is_flag:
            warn("resume", f"is ignored: --initialize-from starts anew from {initialize_from!r}")
            resume = False
        else:
            warn("initialize_from", "is ignored, because the run is resumed")
            initialize_from = None

    if is_flag("inference") and initialize_from is not None and not is_flag("initialize_from"):
        warn("initialize_from", "is ignored: --inference plays this run's own weights")
        initialize_from = None

    if force and (resume or if_exists):
        warn("force", "is ignored: an existing run is resumed, and nothing is replaced")
        # A saved file with both reads as in mlagents-learn, where resume wins too.
        force = not (if_exists or resume_is_flag or is_flag("force"))

    settled = {"resume": resume, "force": force, "initialize_from": initialize_from}
    return settings.model_copy(
        update={
            "checkpoint_settings": run.model_copy(update=settled),
            "simherd": settings.simherd.model_copy(update={"resume_if_exists": if_exists}),
        }
    )
