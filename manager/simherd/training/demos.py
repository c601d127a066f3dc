"""Reads the recordings that a `demo_path` names, and checks that they fit the behavior."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mlagents_envs.base_env import BehaviorSpec

from simherd.errors import SettingsError
from simherd.networks.visual_encoders import as_floats
from simherd.rollouts.batches import Demonstrations, Transitions, tensors
from simherd.settings import BehaviorSettings
from simherd.specs import Array, describe_actions, observation_difference
from simherd.training.collector import NewBehavior
from simherd.training.settings_checks import demo_files, demo_paths
from simherd.unity.demo import Demo, DemoError, EmptyDemoError, read_demo
from simherd.unity.images import FloatOrder, ImageLayout

_NAMED_FILES = 5
_log = logging.getLogger(__name__)


def load_demos(
    behavior: NewBehavior, settings: BehaviorSettings, order: FloatOrder
) -> dict[str, Demonstrations]:
    """Returns the demonstrations that the settings name, by `demo_path`.

    A file names no package version, so it is taken to be the simulator's.
    """
    channels_first = ImageLayout.of_package(behavior.package or "", order).floats_are_channels_first
    loaded = {}
    for key, demo_path in demo_paths(settings):
        if demo_path not in loaded:
            where = f"behaviors.{behavior.behavior}.{key}"
            files = demo_files(where, demo_path)
            loaded[demo_path] = _joined(_usable(where, files, behavior.spec, channels_first))
    return loaded


def _usable(
    where: str, files: list[Path], spec: BehaviorSpec, floats_are_channels_first: bool
) -> Iterator[Demo]:
    """Yields the recordings with steps. Unity leaves a file for every Play with Record ticked."""
    empty = []
    for file in files:
        demo = _read(where, file, spec, floats_are_channels_first)
        if demo and len(_rows_with_action(demo)):
            yield demo
        else:
            empty.append(file)
    if len(empty) == len(files):
        more = f" and {len(files) - _NAMED_FILES} more" if len(files) > _NAMED_FILES else ""
        names = ", ".join(map(str, files[:_NAMED_FILES])) + more
        subject = f"{names} is an empty recording"
        if len(files) > 1:
            subject = f"all {len(files)} recordings are empty ({names})"
        raise SettingsError(
            f"{where}: {subject}, with no steps to learn from. Record again, and let the agent "
            "make decisions before you stop Play."
        )
    for file in empty:
        _log.warning("%s: %s is an empty recording, with no steps, and is skipped.", where, file)


def _read(
    where: str, file: Path, spec: BehaviorSpec, floats_are_channels_first: bool
) -> Demo | None:
    try:
        demo = read_demo(file, floats_are_channels_first)
    except EmptyDemoError:
        return None
    except DemoError as error:
        raise SettingsError(f"{where}: {error}") from error
    # Old recorders wrote an empty vector sensor, which today's Unity leaves out.
    if len(demo.observations) > len(spec.observation_specs):
        for index in reversed(range(len(demo.observations))):
            if not demo.observations[index].size:
                del demo.observations[index], demo.spec.observation_specs[index]
    if difference := observation_difference(spec, demo.spec) or _action_difference(demo, spec):
        raise SettingsError(
            f"{where}: {file} does not fit the behavior: it has {difference}. Record it again "
            "with the agent's present sensors and actions."
        )
    return demo


def _action_difference(demo: Demo, spec: BehaviorSpec) -> str | None:
    """Compares by the records, since a demo's header leaves out actuator components."""
    wanted, declared = spec.action_spec, demo.spec.action_spec
    recorded = demo.continuous.shape[1], demo.discrete.shape[1]
    instead = f"instead of {describe_actions(wanted)}"
    if not demo.has_action.any():
        return None
    if recorded == (declared.continuous_size, declared.discrete_size):
        is_same = describe_actions(declared) == describe_actions(wanted)
        if not is_same:
            return f"{describe_actions(declared)} {instead}"
    if recorded != (wanted.continuous_size, wanted.discrete_size):
        return f"{recorded[0]} continuous actions and {recorded[1]} discrete branches {instead}"
    for index, size in enumerate(wanted.discrete_branches):
        if outside := [a for a in np.unique(demo.discrete[:, index]) if not 0 <= a < size]:
            return f"action {outside[0]} in branch {index}, whose size is {size}"
    return None


def _rows_with_action(demo: Demo) -> Array:
    """A record holds the action that led to it, so what was done at row i is in row i + 1."""
    return np.flatnonzero(~demo.done[:-1] & demo.has_action[1:])


def _joined(demos: Iterator[Demo]) -> Demonstrations:
    cpu, parts, lengths = torch.device("cpu"), [], []
    for demo in demos:
        rows = _rows_with_action(demo)
        continuous, discrete = demo.continuous[rows + 1], demo.discrete[rows + 1].astype(np.int64)
        reward, ended = demo.reward[rows + 1], demo.done[rows + 1]
        observations = tensors([_compact(values)[rows] for values in demo.observations], cpu)
        no_masks = np.zeros((len(rows), 0), np.bool_)
        parts.append(
            Transitions(
                observations,
                [],
                *tensors([no_masks, continuous, discrete, reward, ended, ended], cpu),
            )
        )
        lengths.append(np.diff(np.flatnonzero(np.diff(rows, prepend=-2, append=-2) != 1)))
    _share_types(parts)
    return Demonstrations(Transitions.join(parts), np.concatenate(lengths))


def _compact(values: Array) -> Array:
    """Returns images as bytes, where that loses nothing."""
    if values.ndim != 4:
        return values
    as_bytes = np.empty(values.shape, np.uint8)
    for index, image in enumerate(values):  # One by one, as a recording may be gigabytes.
        as_bytes[index] = np.rint(image.clip(0, 1) * 255)
        if np.abs(as_bytes[index] / np.float32(255) - image).max(initial=0) > 1e-6:
            return values
    return as_bytes


def _share_types(parts: list[Transitions]) -> None:
    for sensor in range(len(parts[0].observations)):
        if len({part.observations[sensor].dtype for part in parts}) > 1:
            for part in parts:
                part.observations[sensor] = as_floats(part.observations[sensor])
