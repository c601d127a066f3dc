"""What the author of an unknown key most likely meant."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from simherd.settings import behavior, parameters, run
from simherd.settings.hyperparameters import HYPERPARAMETERS
from simherd.settings.section import Section
from simherd.settings.spelling import nearest

_HOMES: dict[str, Iterable[type[Section]]] = {
    "at the top level, not indented": [run.RunSettings],
    "directly under a behavior's name": [behavior.BehaviorSettings],
    "under a behavior's `hyperparameters`": HYPERPARAMETERS.values(),
    "under a behavior's `network_settings`": [behavior.NetworkSettings],
    "under `network_settings.memory`": [behavior.MemorySettings],
    "under a signal of `reward_signals`, such as `extrinsic`": [behavior.RewardSignalSettings],
    "under `reward_signals.gail`": [behavior.GAILSettings],
    "under `self_play`": [behavior.SelfPlaySettings],
    "under `behavioral_cloning`": [behavior.BehavioralCloningSettings],
    "under `env_settings`": [run.EnvSettings],
    "under `engine_settings`": [run.EngineSettings],
    "under `checkpoint_settings`": [run.CheckpointSettings],
    "under `torch_settings`": [run.TorchSettings],
    "under `simherd`": [run.SimherdSettings],
    "under a name in `environment_parameters`": [
        parameters.EnvironmentParameter,
        parameters.Sampler,
    ],
    "in a lesson of a `curriculum`": [parameters.Lesson],
    "under a lesson's `completion_criteria`": [parameters.CompletionCriteria],
    "under the `sampler_parameters` of its own sampler_type": parameters.SAMPLERS.values(),
}
# Reversed, so that a key with several homes gets the first.
_HOME_OF = {
    key: home
    for home, models in reversed(_HOMES.items())
    for model in models
    for key in model.model_fields
} | dict.fromkeys(behavior.REWARD_SIGNALS, "under a behavior's `reward_signals`")

KNOWN_KEYS = frozenset(_HOME_OF)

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


def likely_fix(key: str, allowed: Collection[str]) -> str:
    """For a key that is not among those `allowed` where it stands."""
    trainers = [name for name, model in HYPERPARAMETERS.items() if key in model.model_fields]
    if trainers and "buffer_size" in allowed:
        return (
            f"It is a hyperparameter of {' and '.join(trainers)} only: remove it, or change "
            "trainer_type"
        )
    if _CALLED_HERE.get(key) in allowed:
        return f"Did you mean `{_CALLED_HERE[key]}`?"
    if key in _HOME_OF:
        return f"It belongs {_HOME_OF[key]}"
    if key not in _CALLED_HERE and (near := nearest(key, allowed)):
        return f"Did you mean `{near}`?"
    if near := _CALLED_HERE.get(key) or nearest(key, _HOME_OF, cutoff=0.8):
        return f"Did you mean `{near}`, which belongs {_HOME_OF[near]}?"
    return f"The keys here are {', '.join(allowed)}"


def top_level_fix(key: str, keys_inside: Collection[str]) -> str:
    """For an unknown top-level key, whose content may give away an older format."""
    inside = set(keys_inside)
    if inside & {"thresholds", "measure", "sampler-type"} or key in (
        "curriculum",
        "resampling-interval",
    ):
        return (
            "This is a curriculum or sampler in the format from before ML-Agents 0.18. Rewrite it "
            "under `environment_parameters`: each parameter has a `curriculum`, a list of lessons "
            "with `name`, `value` and `completion_criteria`"
        )
    if key not in KNOWN_KEYS and inside & {"trainer_type", "hyperparameters"}:
        if key.casefold().startswith("default"):
            return "Did you mean `default_settings`?"
        return "It looks like a behavior: indent it under `behaviors:`"
    if key not in KNOWN_KEYS and inside & {"trainer", "batch_size", "hidden_units", "max_steps"}:
        return (
            "This is the format from before ML-Agents 0.17. Put each behavior under `behaviors:` "
            "(`default` becomes `default_settings`), rename `trainer` to `trainer_type`, and group "
            "its keys under `hyperparameters` and `network_settings`"
        )
    return likely_fix(key, run.RunSettings.model_fields)
