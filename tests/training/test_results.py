import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simherd.api import run_training
from simherd.checkpoints.behavior_files import file_name
from simherd.checkpoints.results import open_run_folder
from simherd.errors import RunError, SettingsError
from simherd.reporting.stats import StatsAccumulator, Summary
from simherd.reporting.tensorboard import TensorBoardWriter
from simherd.training.stop import Stop
from simherd.training.watchers import Watchers
from tests.support import free_ports, stub_reports
from tests.training.runs import same_weights, settings_of, snapshot


def test_results_folder_has_ml_agents_layout(first_run):
    run, status = first_run.run, first_run.status()
    records = status["3DBall"]["checkpoints"]
    steps = [record["steps"] for record in records]
    assert [step // 300 for step in steps] == [2, 3, 3]
    assert 1000 < steps[-1] == status["3DBall"]["final_checkpoint"]["steps"]
    assert set(records[0]) == {
        "steps",
        "file_path",
        "reward",
        "creation_time",
        "auxillary_file_paths",
    }
    numbered = {path.name for path in (run / "3DBall").glob("3DBall-*")}
    assert numbered == {f"3DBall-{step}.{end}" for step in steps for end in ("pt", "onnx")}
    assert (run / "3DBall.onnx").read_bytes() == Path(records[-1]["file_path"]).read_bytes()
    assert (run / "run_logs" / "Player-0.log").stat().st_size
    assert json.loads((run / "run_logs" / "timers.json").read_text())["children"]["learning"]
    assert status["metadata"]["ended"]["reason"] == "max_steps"
    assert first_run.checkpoint()["format_version"] == 1


def test_tensorboard_has_ml_agents_tags_and_the_diagnostics(first_run):
    events = EventAccumulator(str(first_run.run / "3DBall")).Reload()
    assert set(events.Tags()["scalars"]) == {
        "Environment/Cumulative Reward",
        "Environment/Episode Length",
        "Policy/Entropy",
        "Policy/Learning Rate",
        "Policy/Extrinsic Reward",
        "Policy/Extrinsic Value Estimate",
        "Policy/Epsilon",
        "Policy/Beta",
        "Losses/Policy Loss",
        "Losses/Value Loss",
        "Balance/Fall Speed",
        "Policy/Approximate KL",
        "Policy/Clip Fraction",
        "Policy/Explained Variance",
        "Speed/Steps per Second",
    }
    assert events.Tags()["histograms"] == ["Environment/Cumulative Reward_hist"]
    assert events.Tags()["tensors"] == ["Hyperparameters/text_summary"]
    assert [point.step for point in events.Scalars("Policy/Entropy")] == [250, 500, 750, 1000]


def test_configuration_yaml_repeats_the_run_exactly(first_run, project, said):
    config = str(first_run.run / "configuration.yaml")
    moved = ["--results-dir", str(project.results), "--base-port", str(free_ports(1))]
    run_training(settings_of([config, *moved]), Stop(), Watchers())
    assert same_weights(project.checkpoint()["weights"], first_run.checkpoint()["weights"])
    line = (
        r"3DBall\. Step: 500\. Time Elapsed: \d+\.\d{3} s\. "
        r"Mean Reward: -?\d+\.\d{3}\. Std of Reward: \d+\.\d{3}\. Training\.$"
    )
    assert any(re.match(line, message) for message in said.messages)


def test_a_used_run_id_is_refused_untouched(trained):
    before = snapshot(trained.results)
    with pytest.raises(SettingsError, match=r"--resume.*--force"):
        trained.train()
    assert snapshot(trained.results) == before


def test_force_keeps_the_old_run_and_may_start_from_it(trained, said):
    before = snapshot(trained.run)
    trained.configure(max_steps=50)
    trained.train("--force", "--initialize-from", "ppo")
    assert snapshot(trained.results / "ppo.old-1") == before
    assert "ppo.old-1/3DBall/checkpoint.pt" in said.text
    recorded = settings_of([str(trained.run / "configuration.yaml")])
    assert not recorded.checkpoint_settings.force
    assert recorded.env_settings.seed == stub_reports(trained.reports, "handshake")[0]["seed"]


def test_force_with_a_wrong_build_path_moves_nothing(trained):
    with pytest.raises(RunError) as raised:
        trained.train("--force", "--env", trained.folder / "Nowhere", scene=None)
    assert raised.value.cause.code == "exe-not-found"
    assert [path.name for path in trained.results.iterdir()] == ["ppo"]


def test_a_failed_start_does_not_use_up_the_run_id(project):
    with pytest.raises(RunError, match="exited with code 3"):
        project.train(stub=["--fault", "exit:3@launch"])
    assert project.status()["metadata"]["ended"]["cause"]["exit_code"] == 3
    assert project.train().steps["3DBall"] > 1000


def test_inference_plays_the_saved_network_and_writes_nothing(trained, said):
    trained.configure(network_settings={"hidden_units": 99})
    before = snapshot(trained.results)
    trained.train("--inference", "--force", until=lambda: "Not Training" in said.text)
    assert f"continues from step {trained.checkpoint()['step']}" in said.text
    assert snapshot(trained.results) == before


@pytest.mark.parametrize("flag", ["--resume", "--inference", "--initialize-from=typo"])
def test_a_missing_run_is_refused_with_those_that_exist(trained, flag):
    with pytest.raises(SettingsError, match=r"no checkpoint in .*Runs in .*: ppo"):
        trained.train("--run-id", "other", flag)
    assert not (trained.results / "other").exists()


@pytest.mark.parametrize("flag", ["--resume", "--force", "--resume-if-exists"])
def test_a_live_run_keeps_others_out(trained, flag):
    with open_run_folder(settings_of(trained.arguments("--resume")), seed=1):
        before = snapshot(trained.results)
        with pytest.raises(RunError) as raised:
            trained.train(flag)
        assert raised.value.cause.code == "run-in-use"
        assert snapshot(trained.results) == before


def test_several_behaviors_with_hybrid_actions_each_get_a_model(project):
    project.configure(name=None)
    assert set(project.train("--num-envs", 2, scene="harbor").steps) == {"Tug", "Crane"}
    session = onnxruntime.InferenceSession(project.run / "Tug.onnx")
    feed = {each.name: np.ones((5, each.shape[1]), np.float32) for each in session.get_inputs()}
    shapes = [out.shape for out in session.run(["continuous_actions", "discrete_actions"], feed)]
    assert shapes == [(5, 2), (5, 1)]
    assert project.checkpoint("Crane")["updates"] > 0


@pytest.mark.parametrize("name", ["../up", "..", "/etc", "a/b", "run_logs", ""])
def test_no_behavior_name_leaves_its_own_folder(tmp_path, name):
    folder = (tmp_path / file_name(name)).resolve()
    assert folder.parent == tmp_path
    assert folder.name != "run_logs"


def test_a_run_whose_behavior_name_starts_with_a_dot_is_in_use(project):
    (project.run / ".agent").mkdir(parents=True)
    (project.run / ".agent" / "checkpoint.pt").touch()
    with pytest.raises(SettingsError, match="is in use"):
        project.train()


@pytest.mark.parametrize("flags", [[], ["--resume"], ["--inference"]])
def test_a_folder_that_cannot_exist_is_bad_settings(project, flags):
    project.results.mkdir()
    with pytest.raises(SettingsError, match="--results-dir"):
        project.train("--run-id", "a" * 300, *flags)


def test_a_huge_stat_does_not_end_the_run(tmp_path):
    book, writer = StatsAccumulator(), TensorBoardWriter(tmp_path, 0, "")
    book.add("Distance", np.finfo(np.float32).max, "histogram")
    writer.write(Summary("Agent", 10, 1.0, True, book.take()))
    writer.close()
    assert EventAccumulator(str(tmp_path)).Reload().Tags()["histograms"] == ["Distance_hist"]


def test_stats_under_ever_new_names_are_bounded_and_crowd_out_no_reward(said):
    book = StatsAccumulator()
    for number in range(6000):
        book.add(f"Enemy {number}", 1.0)
    book.add("Environment/Cumulative Reward", 2.0)
    stats = book.take()
    assert (len(stats), stats["Environment/Cumulative Reward"].value) == (5001, 2)
    assert said.text.count("such as 'Enemy 5000'") == 1
