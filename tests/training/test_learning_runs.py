import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.diagnosis.evidence import Finding
from simherd.errors import RunError, SettingsError
from simherd.learning.ppo import PPO
from simherd.settings import BehaviorSettings
from simherd.training.first_contact import check_behavior
from tests.learning.builders import spec_of
from tests.support import stub_reports
from tests.training.runs import FOREVER
from unity_stub.baselines import measure

CONFIGS = Path(__file__).parents[2] / "config" / "ppo"


@pytest.mark.slow
def test_ppo_solves_the_masked_scene_through_a_crash(project, said):
    project.config = CONFIGS / "corridor.yaml"
    fault = ["--fault", "signal:SIGSEGV@400", "--fault-once", project.folder / "once"]
    project.train("--seed", 1, scene="corridor", stub=["--report-episodes", *fault])
    rewards = [episode["reward"] for episode in stub_reports(project.reports, "episode")]
    assert np.mean(rewards[-100:]) > measure("corridor")["Corridor"].solved
    assert {
        record["forbidden_actions"] for record in stub_reports(project.reports, "progress")
    } == {0}
    assert [event["cause"]["signal"] for event in project.exits()] == ["SIGSEGV"]
    assert "Next: Restarting it." in said.text


def test_settings_reach_the_simulators(project):
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 1, "max_value": 2}}
    project.configure({"environment_parameters": {"gravity": 5, "mass": sampler}})
    flags = ["--num-envs", 2, "--num-areas", 2, "--seed", 40, "--time-scale", 3]
    project.train(*flags, "--threads-per-worker", 2)
    reported = {kind: stub_reports(project.reports, kind) for kind in ("start", "handshake")}
    assert {(r["seed"], r["num_areas"]) for r in reported["handshake"]} == {(40, 2), (41, 2)}
    assert {r["environment"]["OMP_NUM_THREADS"] for r in reported["start"]} == {"2"}
    assert all("-nographics" in record["argv"] for record in reported["start"])
    engine = {r["setting"]: r["value"] for r in stub_reports(project.reports, "engine")}
    assert (engine["time_scale"], engine["resolution"]) == (3, [84, 84])
    parameters = {r["key"]: r for r in stub_reports(project.reports, "parameter")}
    assert parameters["gravity"]["value"] == 5
    assert parameters["mass"]["sampler"]["values"] == [1, 2]


def test_when_no_worker_is_left_the_run_saves_and_says_how_to_resume(project):
    project.configure(max_steps=FOREVER)
    with pytest.raises(RunError, match=r"To resume: simherd learn \S+configuration.yaml --resume"):
        project.train("--max-lifetime-restarts", 1, stub=["--fault", "nan-obs@60"])
    assert [event["outcome"] for event in project.exits()] == ["restarting", "fatal"]
    assert all(tensor.isfinite().all() for tensor in project.checkpoint()["weights"].values())
    assert (project.run / "3DBall.onnx").exists()


def test_a_diverged_policy_never_replaces_good_weights(project, monkeypatch):
    update = PPO.update

    def diverge_in_time(self, *arguments):
        if self.optimizer.steps > 20:
            self.optimizer.weights[3] = torch.inf
        return update(self, *arguments)

    monkeypatch.setattr(PPO, "update", diverge_in_time)
    project.configure(max_steps=FOREVER, checkpoint_interval=100, keep_checkpoints=-1)
    with pytest.raises(RunError, match="policy of behavior 3DBall became NaN") as raised:
        project.train()
    assert (raised.value.cause.code, raised.value.cause.process) == ("nan-action", "trainer")
    for path in (project.run / "3DBall").glob("*.pt"):
        weights = project.checkpoint(file=path.name)["weights"]
        assert all(tensor.isfinite().all() for tensor in weights.values())
    assert project.checkpoint()["updates"] >= 2
    assert (project.run / "3DBall.onnx").exists()


def test_a_broken_exporter_is_found_before_the_first_step(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "simherd.learning.export", None)
    with pytest.raises(RunError) as raised:
        project.train()
    assert raised.value.cause.code == "onnx-export"
    assert not (project.run / "3DBall").exists()


def test_an_export_that_fails_later_costs_no_weights(project, monkeypatch):
    models = iter([b"trial"])
    monkeypatch.setattr("simherd.learning.export.export_onnx", lambda actor: next(models))
    with pytest.raises(RunError, match="cannot be exported"):
        project.train()
    assert project.checkpoint()["step"] > 1000


def test_a_behavior_that_the_config_lacks_is_refused_with_both_names(project):
    with pytest.raises(SettingsError, match=r"'My Behavior', but the config lists '3DBall'"):
        project.train(stub=["--behavior-name", "My Behavior"])
    assert project.train().ended == "max_steps"


@pytest.mark.parametrize(
    ("actions", "sizes", "message"),
    [
        (ActionSpec(2, (3, 0)), (4,), "branch 1 of behavior B has size 0"),
        (ActionSpec(0, ()), (4,), "has no actions"),
        (ActionSpec(1, ()), (0,), "has no observations"),
    ],
)
def test_unusable_behaviors_are_refused_at_first_contact(actions, sizes, message):
    with pytest.raises(Finding, match=message) as raised:
        check_behavior("B", spec_of(actions, sizes), BehaviorSettings())
    assert raised.value.code == "bad-behavior"


def test_sensors_that_cannot_be_trained_yet_are_refused_by_name(project):
    project.configure(name=None)
    with pytest.raises(SettingsError, match=r"Probe: sensor \d \(\w+\).* visual observation"):
        project.train(scene="probe")


@pytest.mark.parametrize(
    ("behavior", "key"),
    [
        ({"trainer_type": "sac"}, "trainer_type: sac"),
        ({"trainer_type": "poca"}, "trainer_type: poca"),
        ({"self_play": {"window": 3}}, "self_play"),
        ({"reward_signals": {"curiosity": {}}}, "reward_signals.curiosity"),
        ({"behavioral_cloning": {"demo_path": "a.demo"}}, "behavioral_cloning"),
        ({"network_settings": {"memory": {"memory_size": 4}}}, "network_settings.memory"),
        ({"hyperparameters": {"shared_critic": True}}, "hyperparameters.shared_critic"),
    ],
)
def test_settings_that_cannot_be_trained_yet_are_refused_by_name(project, behavior, key):
    project.configure(**behavior)
    with pytest.raises(SettingsError, match=f"behaviors.3DBall.{key}"):
        project.train()
    assert not project.results.exists()


def test_an_unusable_device_is_refused_by_name(project):
    with pytest.raises(SettingsError, match="--torch-device cuda:99"):
        project.train("--torch-device", "cuda:99")
