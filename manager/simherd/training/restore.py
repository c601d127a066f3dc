"""Where a behavior's first weights come from, and whether they fit."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mlagents_envs.base_env import BehaviorSpec
from torch import nn

from simherd.diagnosis.evidence import Finding
from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings, RunSettings
from simherd.specs import action_difference, observation_difference
from simherd.training.checkpoint_format import Checkpoint, DamagedCheckpoint, read_checkpoint
from simherd.training.checkpoints import CheckpointFolder
from simherd.training.results import RunFolder, behaviors_with_checkpoints, file_name

_SHAPING_KEYS = ("normalize", "hidden_units", "num_layers")
_log = logging.getLogger(__name__)


def require_fit(
    checkpoint: Checkpoint, path: Path, spec: BehaviorSpec, settings: BehaviorSettings
) -> None:
    if changes := list(_changes(checkpoint, spec, settings)):
        raise Finding(
            "resume-mismatch",
            f"Behavior {checkpoint.behavior} no longer fits {path}: {'; '.join(changes)}.",
        )


def _changes(
    checkpoint: Checkpoint, spec: BehaviorSpec, settings: BehaviorSettings
) -> Iterator[str]:
    for difference in (observation_difference, action_difference):
        if change := difference(checkpoint.spec, spec):
            yield f"the build now has {change}"
    if settings.trainer_type != checkpoint.trainer_type:
        yield f"trainer_type is now {settings.trainer_type}, not {checkpoint.trainer_type}"
    for key in _SHAPING_KEYS:
        before, now = checkpoint.network_settings[key], getattr(settings.network_settings, key)
        if before != now:
            yield f"network_settings.{key} is now {now}, not {before}"


def find_initial_weights(
    name: str, folder: RunFolder, settings: RunSettings
) -> tuple[Checkpoint, Path] | None:
    """From `init_path` or `--initialize-from`, for a behavior with no checkpoint of its own."""
    source = folder.initialize_from and CheckpointFolder(folder.initialize_from, name)
    if init_path := settings.for_behavior(name).init_path:
        path = Path(init_path).expanduser()
        if source and len(path.parts) == 1:
            path = source.path / path
        try:
            return read_checkpoint(path), path
        except (OSError, DamagedCheckpoint) as error:
            reason = error.strerror if isinstance(error, OSError) else f"damaged: {error}"
            raise SettingsError(
                f"init_path of behavior {name}: cannot read {path} ({reason}). Give the path of a "
                ".pt checkpoint."
            ) from error
    if not source:
        return None
    if found := source.load():
        return found
    others = behaviors_with_checkpoints(source.path.parent)
    if not {file_name(listed) for listed in settings.behaviors} & set(others):
        raise SettingsError(
            f"--initialize-from: {source.path.parent} has no checkpoint of behavior {name}, only "
            f"of {', '.join(others)}. To take one of those, set this behavior's init_path."
        )
    _log.warning("%s has no checkpoint of %s, which starts afresh.", source.path.parent, name)
    return None


def load_what_fits(networks: nn.Module, checkpoint: Checkpoint, path: Path, name: str) -> None:
    """Layer by layer: a bias without its weights, or a count without its mean, would mislead."""
    own, saved = networks.state_dict(), checkpoint.weights
    keys_by_layer = defaultdict(list)
    for key in own:
        keys_by_layer[key.rpartition(".")[0]].append(key)
    fitting, left_out = {}, []
    for layer, keys in keys_by_layer.items():
        misfit = next((k for k in keys if k not in saved or saved[k].shape != own[k].shape), None)
        if misfit is None:
            fitting.update({key: saved[key] for key in keys})
        elif misfit in saved:
            shapes = list(saved[misfit].shape), list(own[misfit].shape)
            left_out.append(f"{layer} (saved {shapes[0]}, needed {shapes[1]})")
        else:
            left_out.append(f"{layer} (not saved)")
    if not any(key.startswith("actor.") and key.endswith(".weight") for key in fitting):
        raise Finding(
            "resume-mismatch",
            f"No layer in {path} fits the policy of behavior {name}: {', '.join(left_out)}.",
            "Use the network_settings of that run, or start without its weights.",
        )
    networks.load_state_dict(fitting, strict=False)
    _log.info("%s starts from the weights in %s.", name, path)
    if left_out:
        _log.warning("These parts of %s start afresh: %s.", name, ", ".join(left_out))
    if unused := sorted({key.rpartition(".")[0] for key in saved} - keys_by_layer.keys()):
        _log.warning("These saved parts have no place in %s: %s.", name, ", ".join(unused))
