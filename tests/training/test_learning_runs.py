import sys

import numpy as np
import onnxruntime
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

from simherd.algorithms.ppo import PPO
from simherd.checkpoints.format import read_checkpoint
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import RunError, SettingsError
from simherd.exporting.actor import export_actor
from simherd.settings import BehaviorSettings
from simherd.training.behavior_checks import check_behavior
from tests.learning.builders import new_algorithm, spec_of
from tests.support import stub_reports
from tests.training.runs import CONFIGS, FOREVER
from unity_stub.baselines import measure
from unity_stub.record import record_demo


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
    monkeypatch.setitem(sys.modules, "simherd.exporting.actor", None)
    with pytest.raises(RunError) as raised:
        project.train()
    assert raised.value.cause.code == "onnx-export"
    assert not (project.run / "3DBall").exists()


def test_an_export_that_fails_later_costs_no_weights(project, monkeypatch):
    models = iter([export_actor(new_algorithm(spec_of(ActionSpec(2, ()), (8,))).actor, None)])
    monkeypatch.setattr("simherd.exporting.actor.export_actor", lambda *_: next(models))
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
    with pytest.raises(KnownFailure, match=message) as raised:
        check_behavior("B", spec_of(actions, sizes), BehaviorSettings())
    assert raised.value.code == "bad-behavior"


def test_sensors_that_do_not_fit_their_encoder_are_refused_by_name(project):
    project.configure(
        name=None, network_settings={"vis_encode_type": "match3"}, reward_signals={"rnd": {}}
    )
    wanted = r"Probe: sensor 0 \(Camera\).* reward_signals.rnd.* needs 20 x 20.* use match3 or"
    with pytest.raises(SettingsError, match=wanted):
        project.train(scene="probe")


@pytest.mark.parametrize(
    "trainer_type",
    ["ppo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("poca", "sac"))],
)
def test_every_feature_composes_with_every_trainer(project, trainer_type, said):
    demo = str(record_demo("probe", project.folder / "expert.demo", episodes=4))
    small = {"hidden_units": 4, "vis_encode_type": "fully_connected", "normalize": True}
    own = {"network_settings": small}
    sac = {"steps_per_update": 30, "save_replay_buffer": True} if trainer_type == "sac" else {}
    settings = {
        "name": None,
        "trainer_type": trainer_type,
        "summary_freq": 50,
        "time_horizon": 3,
        "hyperparameters": {"buffer_size": 40, "batch_size": 16, **sac},
        "network_settings": small | {"memory": {"sequence_length": 2, "memory_size": 4}},
        "reward_signals": {
            "extrinsic": {},
            "curiosity": own,
            "rnd": own,
            "gail": own | {"demo_path": demo, "use_actions": True, "use_vail": True},
        },
        "behavioral_cloning": {"demo_path": demo, "num_epoch": 1},
        "self_play": {"save_steps": 20, "swap_steps": 20, "team_change": 60},
    }
    if not sac:
        settings["hyperparameters"]["num_epoch"] = 1
    for max_steps in (600 if sac else 100, 630 if sac else 130):
        project.configure(max_steps=max_steps, **settings)
        project.train("--resume-if-exists", scene="probe")
    optimizers = project.checkpoint("Probe")["optimizers"]
    assert {name for name, state in optimizers.items() if state["steps"]} == {
        "main",
        "curiosity",
        "rnd",
        "gail",
        "cloning",
    }
    assert "afresh" not in said.text
    # The runs in tests/released have all other names that differ between a file and the source.
    stored = project.checkpoint("Probe")["weights"]
    read = read_checkpoint(project.run / "Probe" / "checkpoint.pt").weights
    for in_file, in_source in (
        ("signals.gail.verdict.weight", "signals.gail.discriminator.weight"),
        ("signals.curiosity.continuous.weight", "signals.curiosity.continuous_head.weight"),
    ):
        assert torch.equal(stored[in_file], read[in_source])
    assert "verdict.weight" in optimizers["gail"]["mean"]
    assert ("The replay buffer continues with 40 steps" in said.text) == bool(sac)
    onnxruntime.InferenceSession(project.run / "Probe.onnx")

    said.clear()
    project.configure(name=None)  # Playing needs neither those settings nor the demo.
    project.train("--inference", scene="probe", until=lambda: "Not Training" in said.text)


def test_a_replay_buffer_that_cannot_fit_is_refused_with_its_size(project):
    project.configure(name=None, trainer_type="sac", hyperparameters={"buffer_size": 10**9})
    with pytest.raises(SettingsError, match=r"1,000,000,000 steps needs 19744\.\d GiB"):
        project.train(scene="load", stub=["--observations", 0, "--camera", "84x84"])
    assert not (project.run / "Load").exists()


def test_an_unusable_device_is_refused_by_name(project):
    with pytest.raises(SettingsError, match="--torch-device cuda:99"):
        project.train("--torch-device", "cuda:99")
