"""Warnings about settings that are valid, but will not do what their author expects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from simherd.settings.behavior import BehaviorSettings, LearnedRewardSettings
from simherd.settings.parameters import TEAM_SUFFIX
from simherd.settings.run import RunSettings
from simherd.settings.section import KeyPath
from simherd.settings.spelling import nearest

Advice = Iterator[tuple[KeyPath, str]]


def advise(settings: RunSettings, given: Mapping[str, Any]) -> Advice:
    """`given` holds the values that `settings` was validated from."""
    if settings.default_settings is not None:
        yield from _on_behavior(
            settings.default_settings, given["default_settings"], ("default_settings",)
        )
    elif not settings.behaviors:
        yield ("behaviors",), "none is listed and there is no default_settings, so none can train"
    for name, behavior in settings.behaviors.items():
        yield from _on_name(name, settings)
        yield from _on_behavior(behavior, given["behaviors"][name], ("behaviors", name))
    yield from _on_curricula(settings)


def _on_name(name: str, settings: RunSettings) -> Advice:
    if TEAM_SUFFIX in name:
        used = settings.entry_for(name)
        effect = "it applies to every team" if used == name else f"{used!r} is used instead"
        yield ("behaviors", name), f"teams share their settings, so {effect}. Remove {TEAM_SUFFIX}"
    elif name in ("default", "default_settings"):
        yield (
            ("behaviors", name),
            "applies only to a behavior of that name. Defaults go in a top-level default_settings",
        )
    elif not name.isprintable():
        yield ("behaviors", name), "has an invisible character that Unity's name may lack"


def _on_behavior(behavior: BehaviorSettings, given: Mapping[str, Any], path: KeyPath) -> Advice:
    interval = behavior.checkpoint_interval
    if given.get("checkpoint_interval", interval) != interval:
        yield (*path, "checkpoint_interval"), f"is replaced by {interval}, for even_checkpoints"
    sizes = behavior.hyperparameters
    if sizes.batch_size > sizes.buffer_size:
        yield (
            (*path, "hyperparameters", "batch_size"),
            f"{sizes.batch_size} is more than buffer_size {sizes.buffer_size}, so a batch will "
            "seldom fill and little will be learned. Make buffer_size a multiple of batch_size",
        )
    for name, signal in behavior.reward_signals.items():
        if isinstance(signal, LearnedRewardSettings) and signal.network_settings.memory:
            yield (
                (*path, "reward_signals", name, "network_settings", "memory"),
                "has no effect: a reward signal sees one step at a time",
            )
        units = signal.network_settings.hidden_units
        if isinstance(signal, LearnedRewardSettings) and signal.encoding_size not in (None, units):
            yield (
                (*path, "reward_signals", name, "encoding_size"),
                f"is ignored beside network_settings, whose hidden_units is {units}",
            )


def _on_curricula(settings: RunSettings) -> Advice:
    for name, parameter in (settings.environment_parameters or {}).items():
        for index, lesson in enumerate(parameter.curriculum):
            criteria = lesson.completion_criteria
            path = ("environment_parameters", name, "curriculum", index, "completion_criteria")
            if criteria is None:
                continue
            if index == len(parameter.curriculum) - 1:
                yield path, "is ignored, because the last lesson never ends"
            elif settings.default_settings is None and not settings.entry_for(criteria.behavior):
                near = nearest(criteria.behavior, settings.behaviors)
                yield (
                    (*path, "behavior"),
                    f"{criteria.behavior!r} is not under `behaviors`, so the lesson would never "
                    "end" + (f". Did you mean {near!r}?" if near else ""),
                )
