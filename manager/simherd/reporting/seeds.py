"""Finds the runs that differ only in their seed, which a report draws as one."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from simherd.reporting.history import RunHistory

_NO_EFFECT_ON_LEARNING = (
    "env_settings.seed",
    "env_settings.base_port",
    "checkpoint_settings.run_id",
    "checkpoint_settings.results_dir",
    "checkpoint_settings.force",
    "checkpoint_settings.resume",
)


class SeedGroup(NamedTuple):
    """One or more runs with the same settings."""

    name: str
    runs: list[RunHistory]
    settings: dict[str, str]
    """Where the runs differ, all their values are listed."""

    @classmethod
    def of(cls, name: str, runs: list[RunHistory]) -> SeedGroup:
        settings = {
            key: ", ".join(dict.fromkeys(run.settings.get(key, "") for run in runs))
            for key in runs[0].settings
        }
        return cls(name, runs, settings)


def group_by_settings(runs: Sequence[RunHistory], may_join: Container[str]) -> list[SeedGroup]:
    """Only runs whose names are in `may_join` are joined, since the game itself may differ too."""
    alike: defaultdict[object, list[RunHistory]] = defaultdict(list)
    for run in runs:
        shared = {k: v for k, v in run.settings.items() if k not in _NO_EFFECT_ON_LEARNING}
        alike[frozenset(shared.items()) if shared and run.name in may_join else run.name].append(
            run
        )
    in_folder = Counter(os.path.dirname(run.name) for run in runs)
    return [SeedGroup.of(_name_of(own, in_folder), own) for own in alike.values()]


def _name_of(runs: Sequence[RunHistory], in_folder: Mapping[str, int]) -> str:
    first, folder = runs[0].name, os.path.dirname(runs[0].name)
    if len(runs) == 1:
        return first
    is_whole_folder = [os.path.dirname(run.name) for run in runs] == [folder] * in_folder[folder]
    if folder and is_whole_folder:
        return f"{folder} ({len(runs)} seeds)"
    return f"{first} and {len(runs) - 1} more seed{'s' * (len(runs) > 2)}"
