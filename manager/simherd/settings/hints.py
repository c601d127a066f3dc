"""Advice for the author of a config: what an unknown key meant, and which values will surprise."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from simherd.registries import HYPERPARAMETERS, REWARD_SIGNAL_SETTINGS, SettingsModels
from simherd.settings.behavior import (
    BehavioralCloningSettings,
    BehaviorSettings,
    LearnedRewardSettings,
    MemorySettings,
    NetworkSettings,
    RewardSignalSettings,
    SelfPlaySettings,
)
from simherd.settings.hyperparameters import OnPolicyHyperparameters
from simherd.settings.parameters import (
    SAMPLERS,
    TEAM_SUFFIX,
    CompletionCriteria,
    EnvironmentParameter,
    Lesson,
    Sampler,
)
from simherd.settings.report import nearest
from simherd.settings.run import (
    CheckpointSettings,
    EngineSettings,
    EnvSettings,
    RunSettings,
    SimherdSettings,
    TorchSettings,
)
from simherd.settings.section import KeyPath, Section

Advice = Iterator[tuple[KeyPath, str]]

# Names from earlier releases, from other libraries and from the flags.
_CALLED_HERE = {
    "trainer": "trainer_type",
    "lambda": "lambd",
    "gae_lambda": "lambd",
    "lr": "learning_rate",
    "epochs": "num_epoch",
    "clip_range": "epsilon",
    "ent_coef": "beta",
    "entropy_coef": "beta",
    "discount": "gamma",
    "encoding_size": "hidden_units",
    "hidden_size": "hidden_units",
    "use_recurrent": "memory",
    "save_freq": "checkpoint_interval",
    "pretraining": "behavioral_cloning",
    "train_interval": "steps_per_update",
    "num_update": "steps_per_update",
    "reward_signal_num_update": "reward_signal_steps_per_update",
    "play_against_current_self_ratio": "play_against_latest_model_ratio",
    "parameter_randomization": "environment_parameters",
    "env": "env_path",
    "torch_device": "device",
}


class KeyHints:
    """Knows where every key belongs, and so what an unknown or misplaced key most likely meant.

    Looking up the settings of a registry's entry may import torch. Given a config's text, the
    hints cover only the entries that load without that, and those that the text names. Without
    a text they cover all entries, which is worth its time once the config is refused anyway.
    """

    def __init__(self, config_text: str | None = None) -> None:
        self._config_text = config_text

    @functools.cached_property
    def homes(self) -> dict[str, str]:
        """Where each key belongs, in words. A key that fits several blocks gets the first."""
        signals = self._models(REWARD_SIGNAL_SETTINGS)
        default_signal = next(iter(BehaviorSettings.default_of("reward_signals")))
        # For a key that several signals share, the example is the signal with the most keys.
        by_size = sorted(signals, key=lambda name: -len(signals[name].model_fields))
        blocks: dict[str, Iterable[type[Section]]] = {
            "at the top level, not indented": [RunSettings],
            "directly under a behavior's name": [BehaviorSettings],
            "under a behavior's `hyperparameters`": self._models(HYPERPARAMETERS).values(),
            "under a behavior's `network_settings`": [NetworkSettings],
            "under `network_settings.memory`": [MemorySettings],
            f"under a signal of `reward_signals`, such as `{default_signal}`": [
                RewardSignalSettings
            ],
            **{f"under `reward_signals.{name}`": [signals[name]] for name in by_size},
            "under `self_play`": [SelfPlaySettings],
            "under `behavioral_cloning`": [BehavioralCloningSettings],
            "under `env_settings`": [EnvSettings],
            "under `engine_settings`": [EngineSettings],
            "under `checkpoint_settings`": [CheckpointSettings],
            "under `torch_settings`": [TorchSettings],
            "under `simherd`": [SimherdSettings],
            "under a name in `environment_parameters`": [EnvironmentParameter, Sampler],
            "in a lesson of a `curriculum`": [Lesson],
            "under a lesson's `completion_criteria`": [CompletionCriteria],
            "under the `sampler_parameters` of its own sampler_type": SAMPLERS.values(),
        }
        homes = dict.fromkeys(REWARD_SIGNAL_SETTINGS, "under a behavior's `reward_signals`")
        for home, models in blocks.items():
            homes = {key: home for model in models for key in model.model_fields} | homes
        return homes

    def is_stray_setting(self, name: str, keys_inside: Collection[str]) -> bool:
        """Whether an entry of `behaviors` is really a setting with the wrong indentation."""
        return BehaviorSettings.model_fields.keys().isdisjoint(keys_inside) and name in self.homes

    def likely_fix(self, key: str, allowed: Collection[str]) -> str:
        """The fix for a key that is not among those `allowed` where it stands."""
        algorithms = self._models(HYPERPARAMETERS)
        trainers = [name for name, model in algorithms.items() if key in model.model_fields]
        if trainers and "buffer_size" in allowed:
            return (
                f"It is a hyperparameter of {' and '.join(trainers)} only: remove it, or change "
                "trainer_type"
            )
        if _CALLED_HERE.get(key) in allowed:
            return f"Did you mean `{_CALLED_HERE[key]}`?"
        if key in self.homes:
            return f"It belongs {self.homes[key]}"
        if key not in _CALLED_HERE and (near := nearest(key, allowed)):
            return f"Did you mean `{near}`?"
        if near := _CALLED_HERE.get(key) or nearest(key, self.homes, cutoff=0.8):
            return f"Did you mean `{near}`, which belongs {self.homes[near]}?"
        return f"The keys here are {', '.join(allowed)}"

    def top_level_fix(self, key: str, keys_inside: Collection[str]) -> str:
        """The fix for an unknown top-level key, whose content may show an older format."""
        inside = set(keys_inside)
        if inside & {"thresholds", "measure", "sampler-type"} or key in (
            "curriculum",
            "resampling-interval",
        ):
            return (
                "This is a curriculum or sampler in the format from before ML-Agents 0.18. "
                "Rewrite it under `environment_parameters`: each parameter has a `curriculum`, a "
                "list of lessons with `name`, `value` and `completion_criteria`"
            )
        if key not in self.homes and inside & {"trainer_type", "hyperparameters"}:
            if key.casefold().startswith("default"):
                return "Did you mean `default_settings`?"
            return "It looks like a behavior: indent it under `behaviors:`"
        if key not in self.homes and inside & {
            "trainer",
            "batch_size",
            "hidden_units",
            "max_steps",
        }:
            return (
                "This is the format from before ML-Agents 0.17. Put each behavior under "
                "`behaviors:` (`default` becomes `default_settings`), rename `trainer` to "
                "`trainer_type`, and group its keys under `hyperparameters` and `network_settings`"
            )
        return self.likely_fix(key, RunSettings.model_fields)

    def _models(self, registry: SettingsModels) -> dict[str, type[Section]]:
        text = self._config_text
        return {
            name: registry[name]
            for name in registry
            if text is None
            or name in registry.shortcuts
            or re.search(rf"\b{re.escape(name)}\b", text)
        }


def advise(settings: RunSettings, given: Mapping[str, Any]) -> Advice:
    """Warnings about settings that are valid, but will not do what their author expects.

    `given` holds the values that `settings` was validated from.
    """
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
    if isinstance(sizes, OnPolicyHyperparameters):
        for key, message in _without_effect(sizes, has_self_play=behavior.self_play is not None):
            yield (*path, "hyperparameters", key), message
    for block, network in behavior.networks.items():
        own = functools.reduce(lambda values, key: values.get(str(key), {}), block, given)
        if own.get("num_layers", network.num_layers) != network.num_layers:
            yield (
                (*path, *block, "num_layers"),
                f"is ignored, since hidden_units lists {network.num_layers} layers",
            )
        if network.encoder and network.vis_encode_type != network.default_of("vis_encode_type"):
            yield (*path, *block, "vis_encode_type"), "has no effect: the encoder gets the images"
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


def _without_effect(
    hyper: OnPolicyHyperparameters, has_self_play: bool
) -> Iterator[tuple[str, str]]:
    if (hyper.initial_buffer_size or 0) > hyper.buffer_size:
        yield "initial_buffer_size", f"is cut to buffer_size, which is {hyper.buffer_size}"
    if hyper.recover and has_self_play:
        yield "recover", "has no effect in self-play, where rewards depend on the opponent"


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
