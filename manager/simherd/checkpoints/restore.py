"""Finds the checkpoint that a behavior starts from, checks that it fits, and loads it."""

from __future__ import annotations

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from simherd.algorithms.base import Algorithm
from simherd.checkpoints.behavior_files import (
    BehaviorFiles,
    SavedCheckpoint,
    find_behavior,
    is_named_for,
)
from simherd.checkpoints.format import Checkpoint, read_checkpoint
from simherd.checkpoints.results import RunFolder, behaviors_with_checkpoints
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.files import LATEST, LOG_FOLDER, STATUS_FILE
from simherd.guarded_read import UnreadableFile, read_json_object
from simherd.networks.activations import ACTIVATIONS
from simherd.settings import BehaviorSettings, NetworkSettings, RunSettings
from simherd.specs import action_difference, observation_difference

Weights = Mapping[str, Tensor]
_HIGHEST_RATING = 100_000
_log = logging.getLogger("simherd.training.restore")


def resume(
    algorithm: Algorithm, source: SavedCheckpoint, settings: BehaviorSettings, *, only_acts: bool
) -> None:
    """Loads a behavior's own checkpoint. The actor must fit; other networks may come and go."""
    saved, path = source
    own = algorithm.networks.state_dict()
    changes = list(_changes(algorithm, saved, settings))
    if changes and saved.outdated_layer:
        raise KnownFailure(
            "resume-mismatch",
            _too_old(saved, path),
            "Its .onnx may still play in Unity. To train on, start a new run id with "
            "--initialize-from, which keeps the layers that fit.",
        )
    if changes:
        raise KnownFailure(
            "resume-mismatch",
            f"Behavior {saved.behavior} no longer fits {path}: {'; '.join(changes)}.",
        )
    _warn_of_another_encoder(saved, settings.network_settings)
    fitting, left_out = _what_fits(own, saved.weights, whole_signals=True)
    kept = {key.split(".")[1] for key in fitting if key.startswith("signals.")}
    kept |= {"main", "cloning"}
    algorithm.load(fitting, {name: each for name, each in saved.optimizers.items() if name in kept})
    if left_out and not only_acts:
        _log.warning("These parts of %s start afresh: %s.", saved.behavior, ", ".join(left_out))


def _warn_of_another_encoder(saved: Checkpoint, network: NetworkSettings) -> None:
    """A renamed class or another dropout does no harm, but only the user can tell which it is."""
    was, now = map(_plain_values, (NetworkSettings.model_validate(saved.network_settings), network))
    for key in ("encoder", "encoder_args"):
        if was[key] != now[key]:
            _log.warning(
                "%s: network_settings.%s is now %s, not %s. The saved weights still fit, but "
                "they may act differently.",
                saved.behavior,
                key,
                now[key],
                was[key],
            )


def _too_old(saved: Checkpoint, path: Path) -> str:
    return (
        f"{path} is from a release of ML-Agents that is too old, or from a modified one: its "
        f"policy has the layer {saved.outdated_layer}, which mlagents 1.1.0 does not."
    )


def _changes(algorithm: Algorithm, saved: Checkpoint, settings: BehaviorSettings) -> Iterator[str]:
    spec = algorithm.actor.spec
    sensors = None if saved.is_imported else observation_difference(saved.spec, spec)
    if in_build := list(filter(None, (sensors, action_difference(saved.spec, spec)))):
        yield from (f"the build now has {change}" for change in in_build)
    if settings.trainer_type != saved.trainer_type:
        yield f"trainer_type is now {settings.trainer_type}, not {saved.trainer_type}"
        return
    before, now = (
        {key: list(value.shape) for key, value in weights.items() if key.startswith("actor.")}
        for weights in (saved.weights, algorithm.networks.state_dict())
    )
    stored = NetworkSettings.model_validate(saved.network_settings)
    keys = (
        []
        if saved.is_imported
        else [key for key in stored.ordered_keys() if key != "deterministic"]
    )
    if before == now:  # Only this one gives the same weights another meaning.
        forms = {ACTIVATIONS[each.activation] for each in (stored, settings.network_settings)}
        keys = ["activation"] * (len(forms) > 1)
    was, network = (_plain_values(each) for each in (stored, settings.network_settings))
    changed = [key for key in keys if was[key] != network[key]]
    for key in changed:
        yield f"network_settings.{key} is now {network[key]}, not {was[key]}"
    if before != now and not changed and not in_build:
        what = "sensors or network_settings" + " or the code of its encoder" * bool(stored.encoder)
        key = next(key for key in (*now, *before) if now.get(key) != before.get(key))
        yield (
            f"its {what} have changed, since {key} is now "
            f"{now.get(key, 'absent')}, and was {before.get(key, 'absent')}"
        )


def _plain_values(network: NetworkSettings) -> dict[str, Any]:
    return dict(network) | network.model_dump(mode="json")


def find_initial_weights(
    name: str, folder: RunFolder, settings: RunSettings
) -> SavedCheckpoint | None:
    """Finds the weights that `init_path` or `--initialize-from` gives a behavior, if any."""
    source = folder.initialize_from and find_behavior(folder.initialize_from, name)
    if init_path := settings.for_behavior(name).init_path:
        path = Path(init_path).expanduser()
        if source and len(path.parts) == 1:
            path = source.path / path
        try:
            return SavedCheckpoint(read_checkpoint(path), path)
        except (FileNotFoundError, UnreadableFile) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise SettingsError(
                f"init_path of behavior {name}: cannot read {path} ({reason}). Give the path of a "
                ".pt checkpoint."
            ) from error
    if not source:
        return None
    if found := source.load():
        return found
    others = behaviors_with_checkpoints(source.path.parent)
    if not any(is_named_for(other, listed) for listed in settings.behaviors for other in others):
        raise SettingsError(
            f"--initialize-from: {source.path.parent} has no checkpoint of behavior {name}, only "
            f"of {', '.join(others)}. To take one of those, set this behavior's init_path."
        )
    _log.warning("%s has no checkpoint of %s, which starts afresh.", source.path.parent, name)
    return None


def initialize(
    algorithm: Algorithm, source: SavedCheckpoint, name: str, *, only_acts: bool
) -> None:
    """Loads those layers of another run's checkpoint that fit, and warns of the others."""
    saved, path = source
    own, weights = algorithm.networks.state_dict(), dict(saved.weights)
    if saved.outdated_layer and only_acts:
        raise KnownFailure(
            "resume-mismatch", _too_old(saved, path), "Play its .onnx with simherd eval."
        )
    if saved.outdated_layer:
        _log.warning("%s Only some of its layers can be used.", _too_old(saved, path))
    if (
        saved.spec.action_spec.discrete_branches
        != algorithm.actor.spec.action_spec.discrete_branches
    ):
        weights.pop("actor.head.discrete.logits.weight", None)  # Its rows mean other actions.
    fitting, left_out = _what_fits(own, weights, whole_signals=False)
    unused = _layers(saved.weights).keys() - _layers(own).keys()
    if only_acts:
        left_out = [part for part in left_out if part.startswith("actor.")]
        unused = {part for part in unused if part.startswith("actor.")}
    if not any(key.startswith("actor.") and key.endswith(".weight") for key in fitting):
        raise KnownFailure(
            "resume-mismatch",
            f"No layer in {path} fits the policy of behavior {name}: {', '.join(left_out)}.",
            "Use the network_settings of that run, or start without its weights.",
        )
    algorithm.load(fitting, {})
    _log.info("%s starts from the weights in %s.", name, path)
    if left_out:
        _log.warning("These parts of %s start afresh: %s.", name, ", ".join(left_out))
    if unused:
        _log.warning("These saved parts have no place in %s: %s.", name, ", ".join(sorted(unused)))


def _what_fits(own: Weights, saved: Weights, whole_signals: bool) -> tuple[Weights, list[str]]:
    """Returns the saved weights that fit, and the layers that are left out.

    A layer is taken whole: a bias without its weights, or a count without its mean, would mislead.
    """
    fitting, left_out = {}, []
    for layer, keys in _layers(own, whole_signals).items():
        misfit = next((k for k in keys if k not in saved or saved[k].shape != own[k].shape), None)
        if misfit is None:
            fitting.update({key: saved[key] for key in keys})
        elif misfit in saved:
            shapes = list(saved[misfit].shape), list(own[misfit].shape)
            left_out.append(f"{layer} (saved {shapes[0]}, needed {shapes[1]})")
        else:
            left_out.append(f"{layer} (not saved)")
    return fitting, left_out


def _layers(keys: Iterable[str], whole_signals: bool = False) -> dict[str, list[str]]:
    by_layer = defaultdict(list)
    for key in keys:
        path = key.split(".")
        is_whole = whole_signals and path[0] == "signals"
        by_layer[".".join(path[:2] if is_whole else path[:-1])].append(key)
    return by_layer


def read_saved(folder: RunFolder, at_or_before: int | None) -> dict[str, SavedCheckpoint]:
    """Reads the checkpoints of a run that is resumed or played, by behavior."""
    found = {}
    for name in behaviors_with_checkpoints(folder.path) if folder.resumes else []:
        if saved := BehaviorFiles(folder.path, name).load(at_or_before):
            found[saved.checkpoint.behavior] = saved
        else:
            _log.warning(
                "%s has .pt files, but none under a checkpoint's name. To continue from one, copy "
                "it to %s.",
                folder.path / name,
                LATEST,
            )
    return with_mlagents_status(folder.path, found)


def with_mlagents_status(
    run: Path, saved: dict[str, SavedCheckpoint]
) -> dict[str, SavedCheckpoint]:
    """Adds lessons and ratings to the checkpoints of mlagents-learn, which keeps those apart."""
    imported = {name: each for name, each in saved.items() if each.checkpoint.is_imported}
    status = _mlagents_status(run / LOG_FOLDER / STATUS_FILE, list(imported)) if imported else {}
    return saved | {
        name: SavedCheckpoint(_completed(checkpoint, status), path)
        for name, (checkpoint, path) in imported.items()
    }


def newest(saved: dict[str, SavedCheckpoint]) -> Checkpoint | None:
    """Returns the checkpoint saved last, whose lessons and learning team hold for the run."""
    return max((each for each, _ in saved.values()), key=lambda c: c.saved_at, default=None)


def _mlagents_status(path: Path, behaviors: list[str]) -> dict[str, dict[str, Any]]:
    try:
        status = {key: own for key, own in read_json_object(path).items() if isinstance(own, dict)}
    except FileNotFoundError:
        status = {}
    except UnreadableFile as error:
        _log.warning("%s is damaged (%s), so no lesson or ELO carries over.", path, error)
        return {}
    if not any(behavior in status for behavior in behaviors):
        _log.warning(
            "mlagents-learn's %s is missing, as it writes that only on a clean exit. Weights and "
            "step carry over, but no lesson or ELO does. --lesson NAME=N sets a lesson.",
            path,
        )
    return status


def _completed(checkpoint: Checkpoint, status: dict[str, dict[str, Any]]) -> Checkpoint:
    own = status.get(checkpoint.behavior, {})
    final = own.get("final_checkpoint")
    recorded = final.get("steps") if isinstance(final, dict) else None
    numbers = {name: section.get("lesson_num") for name, section in status.items()}
    lessons = {name: n for name, n in numbers.items() if type(n) is int and n >= 0}
    if lessons and recorded not in (None, checkpoint.step):
        _log.warning(
            "The lessons on record are those of step %s, but %s continues from step %d. "
            "--lesson NAME=N sets a lesson.",
            recorded,
            checkpoint.behavior,
            checkpoint.step,
        )
    elo = own.get("elo")
    is_rating = isinstance(elo, int | float) and abs(elo) < _HIGHEST_RATING
    self_play = {"elo": elo} if is_rating else {}
    return dataclasses.replace(checkpoint, lessons=lessons, self_play=self_play)
