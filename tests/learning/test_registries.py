"""A class in a new file, and one line in a registry, is all that an addition takes."""

import onnx
import pytest
import torch

import simherd
from simherd import registries

ADDITIONS = "tests.learning.additions"


@pytest.fixture
def added(monkeypatch, tmp_path):
    monkeypatch.setitem(registries.ALGORITHMS.paths, "bandit", f"{ADDITIONS}:Bandit")
    monkeypatch.setitem(registries.REWARD_SIGNALS.paths, "alive", f"{ADDITIONS}:Alive")
    monkeypatch.setitem(registries.VISUAL_ENCODERS.paths, "pooling", f"{ADDITIONS}:PoolingEncoder")
    monkeypatch.chdir(tmp_path)


def test_each_entrys_settings_are_the_model_that_its_class_names():
    for classes, models in (
        (registries.ALGORITHMS, registries.HYPERPARAMETERS),
        (registries.REWARD_SIGNALS, registries.REWARD_SIGNAL_SETTINGS),
    ):
        assert {name: each.settings_model for name, each in classes.items()} == dict(models)


def test_additions_are_trained_reported_saved_exported_and_resumed(added, free_port):
    behavior = {
        "trainer_type": "bandit",
        "hyperparameters": {"baseline": 0.5},
        "network_settings": {"vis_encode_type": "pooling", "hidden_units": 8},
        "reward_signals": {"alive": {"bonus": 7, "strength": 0.5}},
        "summary_freq": 200,
    }
    summaries = []

    def train(max_steps, **flags):
        config = {"default_settings": behavior | {"max_steps": max_steps}}
        result = simherd.train(
            config, env="stub:picture", base_port=free_port, on_stats=summaries.append, **flags
        )
        (checkpoint,) = result.path.glob("*/checkpoint.pt")
        return result, torch.load(checkpoint, weights_only=True)

    train(max_steps=200)
    result, saved = train(max_steps=400, resume=True)
    assert saved["weights"]["signals.alive.steps"] == saved["step"] > 400
    assert saved["optimizers"]["main"]["steps"] == saved["updates"] >= 2
    means = {tag: stat.value for tag, stat in summaries[-1].stats.items()}
    assert means["Policy/Baseline"] == 0.5
    assert means["Policy/Alive Reward"] == pytest.approx(3.5 * 4)  # Each episode has four steps.
    (model,) = result.models.values()
    assert "MaxPool" in {node.op_type for node in onnx.load(model).graph.node}


def test_an_additions_own_keys_are_checked_with_their_line(added, tmp_path):
    (tmp_path / "config.yaml").write_text(
        "default_settings:\n"
        "  trainer_type: bandit\n"
        "  hyperparameters:\n"
        "    baselin: 1\n"
        "  reward_signals:\n"
        "    alive:\n"
        "      bonus: much\n"
    )
    with pytest.raises(simherd.SettingsError) as refused:
        simherd.train("config.yaml")
    unknown, wrong = str(refused.value).splitlines()
    assert "config.yaml:4" in unknown
    assert "Did you mean `baseline`?" in unknown
    assert "config.yaml:7" in wrong
