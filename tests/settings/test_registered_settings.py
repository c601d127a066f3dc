"""The settings of an algorithm or reward signal that is only a file and a line in a registry."""

import sys

import pytest

from simherd.registries import ALGORITHMS, REWARD_SIGNALS, VISUAL_ENCODERS

MODULE = "added_entries"
SOURCE = """\
from pathlib import Path
from typing import Literal

from simherd.settings.behavior import RewardSignalSettings
from simherd.settings.hyperparameters import Hyperparameters
from simherd.settings.section import Fraction


class DQN:
    class settings_model(Hyperparameters):
        batch_size: int = 32
        buffer_size: int = 1000
        exploration: Fraction = 0.1
        heads: Literal[1, 2] = 1


class Visits:
    class settings_model(RewardSignalSettings):
        bins: list[int] = [8]
        table: Path | None = None
"""
DQN = "behaviors:\n  A:\n    trainer_type: dqn\n"


@pytest.fixture(autouse=True)
def added_entries(tmp_path, monkeypatch):
    (tmp_path / f"{MODULE}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(ALGORITHMS.paths, "dqn", f"{MODULE}:DQN")
    monkeypatch.setitem(REWARD_SIGNALS.paths, "visits", f"{MODULE}:Visits")
    monkeypatch.setitem(VISUAL_ENCODERS.paths, "tiny", f"{MODULE}:Tiny")
    yield
    sys.modules.pop(MODULE, None)


def test_their_keys_are_read_like_the_built_in_ones(load):
    loaded = load(
        "default_settings: {hyperparameters: {buffer_size: 5e3, beta: 0.1}}\n"
        f"{DQN}"
        "    hyperparameters:\n"
        "      exploration:0,5\n"
        "      heads: 2\n"
        "      learning_rate_schedule: constant\n"
        "    network_settings: {vis_encode_type: tiny}\n"
        "    reward_signals: {visits: {bins: [1e2, 4], table: a/b.csv}}\n"
    )
    behavior = loaded.settings.for_behavior("A")
    own, visits = behavior.hyperparameters, behavior.reward_signals["visits"]
    assert (own.buffer_size, own.exploration, own.heads) == (5000, 0.5, 2)
    assert (visits.bins, visits.table.name) == ([100, 4], "b.csv")
    assert behavior.network_settings.vis_encode_type == "tiny"
    assert [":6: " in warning for warning in loaded.warnings] == [True, True]
    assert loaded.settings.to_dict()["behaviors"]["A"]["hyperparameters"]["exploration"] == 0.5


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("hyperparameters: {exploration: 2}", "exploration: is 2.0, but must be at most 1"),
        ("hyperparameters: {exploraton: 1}", "Did you mean `exploration`?"),
        ("exploration: 1", "It belongs under a behavior's `hyperparameters`"),
        ("bins: [1]", "It belongs under `reward_signals.visits`"),
        ("reward_signals: {visit: {}}", "Did you mean `visits`?"),
        ("reward_signals: {visits: {bins: [many]}}", "bins[0]: 'many' is not a number"),
    ],
)
def test_a_mistake_in_their_keys_gets_a_line_and_a_hint(refusal, entry, message):
    (error,) = refusal(f"{DQN}    {entry}\n").splitlines()
    assert "config.yaml:4: " in error
    assert message in error


def test_a_key_of_another_algorithm_names_that_algorithm(refusal):
    assert "of dqn only" in refusal("behaviors: {A: {hyperparameters: {exploration: 1}}}")


def test_an_accepted_config_imports_no_entry_that_it_does_not_name(load):
    loaded = load("behaviors:\n  A: {}\n  B:\n    max_steps:5\n    network_settings: {layers: 3}\n")
    assert len(loaded.warnings) == 2
    assert MODULE not in sys.modules
