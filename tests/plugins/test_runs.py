"""Plug-ins in real runs: trained, saved, resumed, exported, and blamed for their own faults."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mlagents_envs.base_env import ActionSpec

import simherd
from simherd import RunError, SettingsError, registries
from simherd.checkpoints.format import read_checkpoint
from simherd.cli.main import main
from simherd.rollouts.batches import Transitions
from simherd.rollouts.replay import ReplayBuffer
from tests.learning.builders import Scene, new_algorithm, spec_of
from tests.training.runs import same_weights

ENCODER = {"encoder": "mine:Encoder"}
MEMORY = {"memory": {"sequence_length": 4, "memory_size": 8}}
SAC = {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 20}}
WEIGHT = "actor.body.custom.module.dense.weight"


def forget_plug_ins():
    for registry in (registries.ALGORITHMS, registries.REWARD_SIGNALS, registries.ENCODERS):
        registry.plugins.clear()
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("scene", "settings"),
    [
        ("picture", {"network_settings": ENCODER | {"num_layers": 0}}),
        ("balance", SAC | {"network_settings": ENCODER | MEMORY | {"num_layers": 0}}),
        pytest.param(
            "rescue",
            {"trainer_type": "poca", "network_settings": ENCODER | MEMORY},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "duel",
            {"network_settings": ENCODER, "self_play": {"save_steps": 100}},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "errand", {"network_settings": ENCODER, "threaded": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            "crowd",
            {"network_settings": ENCODER | {"hidden_units": [8, 4]}},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_encoder_learns_resumes_and_is_in_the_model(scene, settings, project):
    def train(max_steps, *flags):
        project.configure(name=None, max_steps=max_steps, **settings)
        ((name, model),) = project.train(*flags, scene=scene).models.items()
        return project.checkpoint(name), model

    before, _ = train(500)
    forget_plug_ins()
    after, model = train(1500, "--resume")
    assert after["updates"] > before["updates"] > 0
    assert not torch.equal(before["weights"][WEIGHT], after["weights"][WEIGHT])
    stored = [onnx.numpy_helper.to_array(each) for each in onnx.load(model).graph.initializer]
    assert any(np.array_equal(each, after["weights"][WEIGHT]) for each in stored)


def test_an_encoder_gets_normalized_inputs_and_trains_only_in_updates(project):
    project.configure(network_settings={"encoder": "mine:Watching"})
    project.train()
    calls = [
        each for each in sys.modules["mine"].seen if each and isinstance(each[2], torch.Tensor)
    ]
    assert {learns for learns, _, values in calls if len(values) in (12, 64)} == {False, True}
    assert not any(learns for learns, _, values in calls if len(values) == 12), "when it acts"
    learned_from = torch.cat(
        [values for learns, _, values in calls if learns and len(values) == 64]
    )
    assert 0.7 < learned_from.std(0).min() < learned_from.std(0).max() < 1.3


def test_a_seed_repeats_a_run_whose_encoder_has_dropout(project):
    project.configure(network_settings=ENCODER, max_steps=500)
    weights = []
    for _ in range(2):
        project.train("--seed", 1, "--force")
        weights.append(project.checkpoint()["weights"])
    assert same_weights(*weights)


def test_a_run_with_all_three_kinds_is_exported_played_and_resumed(project, free_port, capsys):
    Path("pack").mkdir()
    shutil.copy("count_reward.py", "pack")
    project.configure(
        trainer_type="mine:OwnPPO",
        hyperparameters={"sizes": [1]},
        network_settings=ENCODER,
        reward_signals={
            "extrinsic": {},
            "pack.count_reward:CountReward": {"bits": 4},
            "mine:Learned": {"network_settings": ENCODER},
        },
    )
    summaries = []
    flags = {"env": "stub:balance", "base_port": free_port}
    simherd.train(project.config, on_stats=summaries.append, **flags)
    assert {"Policy/CountReward Reward", "Losses/Mine"} <= summaries[-1].stats.keys()
    saved = project.checkpoint()
    assert saved["weights"]["signals.pack/count_reward:CountReward.visits"].sum() == saved["step"]
    for command in (["export", "ppo"], ["eval", "ppo", "--episodes", "2"], ["report", "ppo"]):
        forget_plug_ins()
        assert main(command) == 0, capsys.readouterr().err
    forget_plug_ins()
    assert simherd.train(inference=True, stop_after_minutes=0.01, **flags).ended == "time_limit"
    overrides = {"behaviors.3DBall.max_steps": 1500}
    simherd.train(project.run / "configuration.yaml", overrides=overrides, resume=True)
    saved = project.checkpoint()
    assert saved["weights"]["signals.pack/count_reward:CountReward.visits"].sum() == saved["step"]


def test_a_checkpoint_never_imports_its_plug_in(project, capsys):
    project.configure(network_settings=ENCODER, max_steps=100)
    project.train()
    forget_plug_ins()
    assert read_checkpoint(project.run / "3DBall" / "checkpoint.pt").step > 100
    (project.run / "configuration.yaml").unlink()
    assert main(["export", "ppo"]) == 2
    assert "needs the plug-in mine:Encoder" in capsys.readouterr().err
    assert "mine" not in sys.modules


def test_a_class_can_be_given_from_python(project, free_port):
    sys.path.insert(0, "")
    from mine import Encoder

    config = {"default_settings": {"max_steps": 50, "network_settings": {"encoder": Encoder}}}
    assert simherd.train(config, env="stub:balance", base_port=free_port).models


@pytest.mark.parametrize(
    ("settings", "code", "words", "is_early"),
    [
        ({"encoder": "mine:TooWide"}, "plugin-error", r"shape \[3, 16\], where .* \[3, 8\]", True),
        ({"encoder": "mine:Raising"}, "plugin-error", r"(?s)IndexError.*observations\[5\]", True),
        ({"encoder": "mine:InPlace"}, "plugin-error", "changes its inputs in place", True),
        ({"encoder": "mine:SpoilsItsGradient"}, "plugin-error", "inplace operation", True),
        ({"encoder": "mine:RaisingLater"}, "plugin-error", "only in a minibatch", False),
        ({"reward_signals": {"mine:Column": {}}}, "plugin-error", r"shape \[\d+, 1\]", True),
        ({"reward_signals": {"mine:Dividing": {}}}, "plugin-error", r"(?s)Zero.*1 // 0", True),
        ({"trainer_type": "mine:Forgetful"}, "plugin-error", "returned a NoneType", False),
        ({"trainer_type": "mine:Failing"}, "plugin-error", r"(?s)KeyError.*mine\.py", False),
        ({"encoder": "mine:InAList"}, "plugin-error", "that are not saved", True),
        ({"encoder": "mine:Logarithm"}, "plugin-error", "returned NaN", True),
        ({"reward_signals": {"mine:WithADict": {}}}, "plugin-error", "saves _extra_state", True),
        ({"reward_signals": {"mine:BareLoss": {}}}, "plugin-error", "Return a pair", False),
        ({"trainer_type": "mine:Unbuilt"}, "plugin-error", "does not build its base", True),
        ({"trainer_type": "mine:NoProperty"}, "plugin-error", "Make it a @property", True),
        ({"trainer_type": "mine:FailingCheck"}, "plugin-error", "ZeroDivisionError", True),
        ({"trainer_type": "mine:OneEstimate"}, "plugin-error", r"`Mine` with shape \[\]", True),
        ({"encoder": "mine:Spectral"}, "onnx-export", "Layer Spectral uses fft_rfft", True),
    ],
)
def test_a_faulty_plug_in_is_reported_as_the_users(settings, code, words, is_early, project):
    project.configure(**({"network_settings": settings} if "encoder" in settings else settings))
    with pytest.raises(RunError, match=words) as raised:
        project.train(stub=["--package-version", "2.0.1"])
    assert raised.value.cause.code == code
    assert "our " in raised.value.cause.summary
    assert "mine:" in raised.value.cause.summary
    assert (project.run / "3DBall" / "checkpoint.pt").exists() != is_early


def test_a_late_cuda_error_is_not_blamed_on_the_plug_in_that_meets_it(project):
    project.configure(network_settings={"encoder": "mine:AfterACudaFault"})
    with pytest.raises(RunError, match="CUDA_LAUNCH_BLOCKING=1") as raised:
        project.train()
    assert raised.value.cause.code == "trainer-error"


@pytest.mark.slow
def test_doctor_tries_an_encoder(project, capsys):
    project.configure(network_settings={"encoder": "mine:Raising"})
    assert main(["doctor", *project.arguments()]) == 1
    assert "Your encoder mine:Raising raised IndexError" in capsys.readouterr().out


def test_an_algorithm_refuses_a_behavior_that_it_cannot_train(project):
    project.configure(trainer_type="dqn:DQN")
    with pytest.raises(SettingsError, match="3DBall: DQN takes only discrete actions"):
        project.train()


def test_another_activation_does_not_resume_with_the_same_weights(project):
    project.configure(max_steps=100)
    project.train()
    project.configure(network_settings={"activation": "relu"})
    with pytest.raises(RunError, match="activation is now relu, not swish"):
        project.train("--resume")


def test_ordinary_torch_habits_do_not_change_what_is_learned(project):
    weights = []
    for algorithm, signal in (("Careful", "Doubled"), ("Careless", "DoubledInPlace")):
        signals = {f"mine:{signal}": {}, "extrinsic": {}}
        project.configure(trainer_type=f"mine:{algorithm}", reward_signals=signals, max_steps=500)
        project.train("--seed", 1, "--force")
        saved = project.checkpoint()["weights"]
        weights.append({key: each for key, each in saved.items() if key.startswith("actor.")})
    assert same_weights(*weights)


@pytest.mark.parametrize(("algorithm", "warnings"), [("Unmeasured", 1), ("Careless", 0)])
def test_a_loss_that_target_kl_cannot_go_by_is_warned_of_once(algorithm, warnings, project, caplog):
    hyper = {"target_kl": 0.02}
    project.configure(trainer_type=f"mine:{algorithm}", hyperparameters=hyper, max_steps=1000)
    project.train()
    assert project.checkpoint()["updates"] > 1
    assert caplog.text.count("target_kl has no effect") == warnings


def test_a_resume_warns_of_other_encoder_args(project, caplog):
    project.configure(network_settings=ENCODER, max_steps=50)
    project.train()
    project.configure(network_settings=ENCODER | {"encoder_args": {"dropout": 0.5}}, max_steps=50)
    project.train("--resume")
    assert "encoder_args is now {'dropout': 0.5}, not {}" in caplog.text


def test_a_replay_buffer_gives_the_mask_that_came_with_the_next_observation():
    scene = Scene(new_algorithm(spec_of(ActionSpec(0, (4, 3)))), time_horizon=3)
    replay, mask_of = ReplayBuffer(40, keeps_next_masks=True), {}
    for _ in range(12):
        for _ in range(4):
            scene.step()
        rollout = scene.assembler.take()
        replay.add(rollout, Transitions.of(rollout, torch.device("cpu"), with_next=False))
        mask_of |= zip(
            rollout.observations[0][:, 0].tolist(), rollout.action_mask.tolist(), strict=True
        )
    loaded = ReplayBuffer(40, keeps_next_masks=True)
    loaded.load_state({name: values.copy() for name, values in replay.state().items()})
    for each in (replay, loaded):
        batch = each.sample(200, torch.Generator().manual_seed(0), torch.device("cpu"))
        keys = batch.next_observations[0][:, 0].tolist()
        assert batch.next_action_mask.tolist() == [mask_of.get(key, [False] * 7) for key in keys]
