"""`save_replay_buffer`: writes and reads the replay buffer beside a behavior's checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from simherd.algorithms.base import Algorithm
from simherd.files import writing_atomically
from simherd.guarded_read import UnreadableFile, checked_archive, reading
from simherd.herd.system.limits import memory_limit
from simherd.networks.actor_critic import Actor
from simherd.specs import Array

REPLAY_FILE = "last_replay_buffer.npz"
_THEIR_SUFFIX = ".hdf5"
_FORMAT_VERSION = 1
# From the name of a column in the source to its name in the file, where the two differ.
_STORED_NAMES = {
    "action_mask": "forbidden",
    "valid": "real",
    "observation_row": "now",
    "next_observation_row": "following",
}
_SOURCE_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}

_log = logging.getLogger("simherd.training.replay_file")


def save_replay(algorithm: Algorithm, folder: Path) -> None:
    assert algorithm.replay is not None
    columns = _renamed(algorithm.replay.state(), _STORED_NAMES)
    with writing_atomically(folder / REPLAY_FILE) as file:
        np.savez(file, format_version=_FORMAT_VERSION, **columns)  # type: ignore[arg-type]


def load_replay(algorithm: Algorithm, folder: Path) -> bool:
    """Loads the buffer, and returns whether it could. A lost one refills, so that only warns."""
    assert algorithm.replay is not None
    path = folder / REPLAY_FILE
    try:
        with reading(path, memory_limit()) as file:
            checked_archive(file)
            state = dict(np.load(file, allow_pickle=False))
            if (version := state.pop("format_version")) != _FORMAT_VERSION:
                raise UnreadableFile(f"it has format version {version}")
            _check_columns(state, algorithm.actor)
            algorithm.load_replay(_renamed(state, _SOURCE_NAMES))
    except FileNotFoundError:
        reason = f"there is no {path}"
        if (theirs := path.with_suffix(_THEIR_SUFFIX)).exists():
            reason = f"mlagents-learn's {theirs.name} is not read"
    except UnreadableFile as error:
        reason = f"{path} cannot be used ({error})"
    else:
        _log.info("The replay buffer continues with %d steps from %s.", len(algorithm.replay), path)
        return True
    _log.warning("The replay buffer starts empty, as %s.", reason)
    return False


def _renamed(columns: Mapping[str, Array], names: Mapping[str, str]) -> dict[str, Array]:
    return {names.get(name, name): values for name, values in columns.items()}


def _check_columns(state: Mapping[str, Array], actor: Actor) -> None:
    """Refuses stored columns that would later fail in an update, as an IndexError or as NaN."""
    actions, steps = actor.spec.action_spec, state["real"].shape[:2]
    observations = len(state["sensor 0"])
    expected = dict.fromkeys(("real", "ended", "terminated", "is_last"), (steps, "?"))
    expected |= dict.fromkeys(("now", "following"), (steps, "i"))
    expected |= {
        "oldest": ((), "i"),
        "reward": (steps, "f"),
        "forbidden": ((*steps, sum(actions.discrete_branches)), "?"),
        "continuous": ((*steps, actions.continuous_size), "f"),
        "discrete": ((*steps, actions.discrete_size), "i"),
    }
    for index, sensor in enumerate(actor.spec.observation_specs):
        types = "fB" if len(sensor.shape) == 3 else "f"
        expected[f"sensor {index}"] = (observations, *sensor.shape), types
    if actor.body.memory_size:  # The actor's and the critic's.
        expected["memory"] = (steps[0], 2 * actor.body.memory_size), "f"

    for name in sorted(expected.keys() | state.keys()):
        if name not in expected or name not in state or state[name].shape != expected[name][0]:
            raise UnreadableFile(f"it is for other sensors, actions or memory, by its {name!r}")
        values = state[name]
        if ("i" if values.dtype.kind == "i" else values.dtype.char) not in expected[name][1]:
            raise UnreadableFile(f"its {name!r} has the type {values.dtype}")
        if not np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
            raise UnreadableFile(f"its {name!r} holds NaN or infinity")
    ends = {"now": observations, "following": observations, "discrete": actions.discrete_branches}
    for name, end in ends.items():
        if ((state[name] < 0) | (state[name] >= end)).any():
            raise UnreadableFile(f"its {name!r} is out of range")
