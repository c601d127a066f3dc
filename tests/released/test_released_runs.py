"""Runs that earlier releases stored must resume, export and report as they are."""

import json
import logging
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import simherd
from simherd.cli.main import main
from tests.support import free_ports

ARCHIVES = sorted(Path(__file__).parent.glob("*/*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.name.split('.')[0]}")
def run(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for attribute in ("handlers", "propagate", "level"):  # The command line sets these.
        logger = logging.getLogger("simherd")
        monkeypatch.setattr(logger, attribute, getattr(logger, attribute))
    (folder,) = Path("results").iterdir()
    return folder


def stored(run):
    (latest,) = run.glob("*/checkpoint.pt")
    return torch.load(latest, weights_only=True)


def resume(run, max_steps):
    return simherd.train(
        run / "configuration.yaml",
        overrides={"default_settings.max_steps": max_steps},
        resume=True,
        base_port=free_ports(1),
    )


def same(old, new):
    """Whether `new` holds all that `old` does."""
    if isinstance(old, dict):
        return all(key in new and same(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(same, old, new))
    return torch.equal(old, new) if isinstance(old, torch.Tensor) else old == new


def deterministic_outputs(model):
    session = onnxruntime.InferenceSession(model)
    chance = np.random.default_rng(0)
    feed = {each.name: chance.random((50, *each.shape[1:]), "f") for each in session.get_inputs()}
    if "action_masks" in feed:
        feed["action_masks"][:] = 1
    names = [each.name for each in session.get_outputs()]
    names = [name for name in names if name not in ("continuous_actions", "discrete_actions")]
    return dict(zip(names, session.run(names, feed), strict=True))


def test_there_is_a_run_of_each_kind():
    assert len(ARCHIVES) >= 5


def test_a_resume_takes_over_all_that_was_stored_and_trains_on(run, said):
    before = stored(run)
    resume(run, max_steps=before["step"] - 1)  # It loads and saves, and learns nothing.
    kept = ("step", "updates", "spec", "weights", "optimizers")
    after = stored(run)
    assert [key for key in kept if not same(before[key], after[key])] == []
    for newest in before["self_play"].get("snapshots", [])[-1:]:  # The oldest may have made room.
        assert any(same(newest, each) for each in after["self_play"]["snapshots"])

    said.clear()
    result = resume(run, max_steps=before["step"] + 1000)
    after = stored(run)
    assert result.steps[before["behavior"]] == after["step"] > before["step"] + 1000
    assert after["updates"] > before["updates"]
    assert all(after["lessons"][name] >= number for name, number in before["lessons"].items())
    warnings = [each.getMessage() for each in said.records if each.levelno >= logging.WARNING]
    assert [text for text in warnings if str(run) in text or "afresh" in text] == []
    if before["trainer_type"] == "sac":
        assert "The replay buffer continues" in said.text
    status = json.loads((run / "run_logs" / "training_status.json").read_text())
    assert before["step"] in [each["steps"] for each in status[before["behavior"]]["checkpoints"]]


@pytest.mark.parametrize(("flags", "suffix"), [([], ""), (["--best"], "-best")])
def test_an_export_acts_as_the_stored_model(run, flags, suffix):
    assert main(["export", str(run), "--out", "new.onnx", *flags]) == 0
    old = deterministic_outputs(run / f"{stored(run)['behavior']}{suffix}.onnx")
    new = deterministic_outputs("new.onnx")
    assert old.keys() == new.keys()
    for name in old:
        np.testing.assert_allclose(new[name], old[name], atol=1e-6, err_msg=name)


def test_the_status_has_the_stored_step(run, capsys):
    assert main(["status", str(run), "--json"]) == 0
    state = json.loads(capsys.readouterr().out)
    assert not state["running"]
    assert state["behaviors"][stored(run)["behavior"]]["step"] == stored(run)["step"]


def test_a_report_shows_the_stored_curves(run):
    assert main(["report", str(run)]) == 0
    assert f"<h2>{stored(run)['behavior']}</h2>" in (run / "report.html").read_text("utf-8")
