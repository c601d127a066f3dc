"""Runs that lack most of their files, or whose files ask for too much."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from simherd.cause import Cause
from simherd.errors import SettingsError
from simherd.files import run_holding
from simherd.reporting.charts import behavior_chart
from simherd.reporting.history import RecordedFailure, RunHistory, SummaryPoint
from simherd.reporting.seeds import SeedGroup
from simherd.reporting.stats import REWARD
from simherd.settings.run import EnvSettings
from simherd.training.settings_checks import check_stored_program


@pytest.fixture
def run(troubled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(troubled.run, Path("received"))


@pytest.mark.parametrize(
    ("file", "is_run"),
    [("A/A-500.pt", True), ("A/checkpoint.previous.pt", True), ("models/mine.pt", False)],
)
def test_any_checkpoint_makes_a_folder_a_run(tmp_path, file, is_run):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).touch()
    assert run_holding(tmp_path / "configuration.yaml") == (tmp_path if is_run else None)


@pytest.mark.parametrize(
    "arguments",
    [["received"], ["-m", "received.notes"], ["-c", "cd received && ./notes"]],
    ids=" ".join,
)
def test_an_interpreter_is_given_nothing_from_inside_the_run(run, arguments):
    for name in ("__main__.py", "notes.py"):
        (run / name).touch()
    env = EnvSettings(env_path=sys.executable, env_args=arguments)
    with pytest.raises(SettingsError, match="from inside that folder"):
        check_stored_program(run, env, is_named=False)


def test_a_player_may_keep_its_log_inside_the_run(run, said):
    arguments = ["-logFile", "received/run_logs/Player-0.log"]
    check_stored_program(run, EnvSettings(env_path="Game", env_args=arguments), is_named=False)
    assert "start this program: Game -logFile" in said.text


def test_from_inside_a_run_no_module_of_it_stands_in_for_a_library(run, monkeypatch):
    monkeypatch.chdir(run)
    env = EnvSettings(env_path="gym:CartPole-v1")
    check_stored_program(Path(), env, is_named=False)
    Path("pygame.py").touch()
    with pytest.raises(SettingsError, match="from inside that folder"):
        check_stored_program(Path(), env, is_named=False)


def test_a_small_model_that_computes_a_huge_tensor_is_refused(simherd, run):
    model = onnx.load(run / "3DBall.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1 << 42]), "size"))
    model.graph.node.append(onnx.helper.make_node("ConstantOfShape", ["size"], ["huge"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("huge", 1, None))
    onnx.save(model, "huge.onnx")
    code, _, errors = simherd("eval", "huge.onnx", "--env", "stub:balance")
    assert (code, "more than half of this machine's memory" in errors) == (2, True)


def test_a_run_with_only_its_models_says_how_to_play_one(simherd, run):
    shutil.rmtree(run / "3DBall")
    code, _, errors = simherd("export", run)
    assert (code, "their checkpoints are gone" in errors) == (2, True)


def test_a_configuration_with_no_settings_is_named(simherd, run):
    (config := run / "configuration.yaml").write_text("Not Found")
    code, _, errors = simherd("report", run)
    assert (code, f"{config} is left out" in errors) == (0, True)
    config.unlink()
    config.mkdir()
    code, _, errors = simherd("eval", run)
    assert (code, f"{config} is a folder" in errors) == (2, True)


def test_a_chart_has_no_more_marks_than_can_be_seen(troubled):
    cause = Cause.from_dict(troubled.exits()[0]["cause"])
    points = [SummaryPoint(step, float(step), {REWARD: 1.0}, 1.0) for step in (0, 20_000)]
    failures = [RecordedFailure(float(second), 0, "restarted", cause) for second in range(20_000)]
    chart = behavior_chart(
        "A", [SeedGroup.of("run", [RunHistory("run", {"A": points}, failures, {}, {}, None, [])])]
    )
    assert 1000 <= len(re.findall("<use ", chart)) < 1100
