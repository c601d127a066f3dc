"""Stable-Baselines3's models give their own deterministic actions as Unity's models."""

import contextlib
import json

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common import vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from simherd import ExportError, UnityPlayer, export_onnx
from simherd.adapters.agent_spaces import AgentSpaces
from simherd.adapters.sb3 import HerdVecEnv
from simherd.cli.main import main
from tests.exporting.models import behavior, checked, run

VECTOR = spaces.Box(-50, 150, (5,), np.float32)
CAMERA, SCREEN = (spaces.Box(0, 255, shape, np.uint8) for shape in ((3, 36, 40), (36, 40, 3)))
SEVERAL = spaces.Dict(a=CAMERA, b=VECTOR, c=spaces.Discrete(3))
PUSH, WIDE = spaces.Box(-1, 1, (2,), np.float32), spaces.Box(0, 8, (2,), np.float32)
CHOICE, CHOICES = spaces.Discrete(4), spaces.MultiDiscrete([3, 2])


class Noise(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def herd(observation_space, action_space):
    return HerdVecEnv([lambda: Noise(observation_space, action_space)] * 8, in_process=True)


def model_on(env, algorithm, **options):
    """Its weights are shaken, since those of a new policy give actions near zero."""
    space = env.observation_space
    name = (
        "MultiInput"
        if isinstance(space, spaces.Dict)
        else "Cnn"
        if len(space.shape) == 3
        else "Mlp"
    )
    name += "LstmPolicy" if algorithm is RecurrentPPO else "Policy"
    options |= {"buffer_size": 64} if algorithm in (SAC, TD3, DQN, QRDQN) else {"n_steps": 8}
    model = algorithm(options.pop("policy", name), env, seed=0, **options)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += torch.randn_like(parameter) / parameter[0].numel() ** 0.5 / 4
    return model


def as_unity_feeds(observation):
    def sensor(values):
        if values.ndim == 4:
            return (values.transpose(0, 3, 1, 2) if values.shape[3] == 3 else values) / 255
        return np.eye(3)[values] if values.ndim == 1 else values

    return map(sensor, observation.values() if isinstance(observation, dict) else [observation])


CASES = {
    "PPO": (PPO, VECTOR, PUSH, {}),
    "PPO, a wide Box": (PPO, VECTOR, WIDE, {}),
    "PPO, branches": (PPO, VECTOR, CHOICES, {}),
    "PPO, switches": (PPO, VECTOR, spaces.MultiBinary(3), {}),
    "PPO, gSDE": (PPO, VECTOR, PUSH, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "PPO, CNN": (PPO, CAMERA, PUSH, {}),
    "PPO, channels last": (PPO, SCREEN, PUSH, {}),
    "PPO, several": (PPO, SEVERAL, PUSH, {"policy_kwargs": {"share_features_extractor": False}}),
    "A2C": (A2C, VECTOR, CHOICE, {}),
    "SAC": (SAC, VECTOR, WIDE, {}),
    "SAC, gSDE": (SAC, VECTOR, PUSH, {"use_sde": True}),
    "SAC, several": (SAC, SEVERAL, PUSH, {}),
    "TD3": (TD3, VECTOR, PUSH, {}),
    "DQN": (DQN, VECTOR, CHOICE, {}),
    "DQN, CNN": (DQN, CAMERA, CHOICE, {}),
    "QRDQN": (QRDQN, VECTOR, CHOICE, {}),
    "MaskablePPO": (MaskablePPO, VECTOR, CHOICES, {}),
    "MaskablePPO, several": (MaskablePPO, SEVERAL, CHOICE, {}),
    "RecurrentPPO": (RecurrentPPO, VECTOR, PUSH, {"policy_kwargs": {"n_lstm_layers": 2}}),
    "RecurrentPPO, CNN": (RecurrentPPO, CAMERA, CHOICE, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_its_librarys_actions_over_several_steps(name, path, capsys):
    algorithm, observation_space, action_space, options = CASES[name]
    with contextlib.closing(inner := herd(observation_space, action_space)):
        keys = {"norm_obs_keys": ["b"]} if observation_space is SEVERAL else {}
        is_image = observation_space in (CAMERA, SCREEN)
        env = vec_env.VecNormalize(vec_env.VecMonitor(inner), norm_obs=not is_image, **keys)
        env.reset()
        model = model_on(env, algorithm, **options)
        export_onnx(model, path)
        assert checked(capsys, path) == (0, [])
        state = memory = allowed = None
        for _ in range(3):
            raw, masks = inner.reset(), {}
            if algorithm is MaskablePPO:
                allowed = np.ones((8, 5 if action_space is CHOICES else 4), bool)
                allowed[np.arange(8), np.arange(8) % allowed.shape[1]] = False
                masks = {"action_masks": allowed}
            expected, state = model.predict(
                env.normalize_obs(raw), state, deterministic=True, **masks
            )
            outputs = run(path, *as_unity_feeds(raw), allowed=allowed, memory=memory)
            memory = outputs.get("recurrent_out")
            kind = "continuous" if isinstance(action_space, spaces.Box) else "discrete"
            actions = outputs[f"deterministic_{kind}_actions"]
            actions = (actions + 1) * 4 if action_space is WIDE else actions
            np.testing.assert_allclose(actions, expected.reshape(8, -1), atol=1e-4)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_sampled_actions_are_spread_as_the_librarys(algorithm, path):
    with contextlib.closing(env := herd(spaces.Box(-1, 1, (3,), np.float32), PUSH)):
        model, same = model_on(env, algorithm), env.reset()[:1].repeat(8000, 0)
        ours, theirs = (
            run(export_onnx(model, path), same)["continuous_actions"],
            model.predict(same)[0],
        )
    np.testing.assert_allclose(
        [ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.06
    )


def test_an_input_that_never_varies_is_normalized_exactly(path):
    with contextlib.closing(inner := herd(VECTOR, PUSH)):
        env = vec_env.VecNormalize(inner)
        env.obs_rms.update(constant := np.full((10**5, 5), 100.1, np.float32).astype(np.float64))
        env.obs_rms.var[:] = 0
        model = model_on(env, PPO)
        expected = model.predict(env.normalize_obs(constant[:2]), deterministic=True)[0]
        actions = run(export_onnx(model, path), constant[:2])["deterministic_continuous_actions"]
    np.testing.assert_allclose(actions, expected, atol=1e-4)


class Doubling(vec_env.VecNormalize):
    pass


@pytest.mark.parametrize("wrap", [lambda env: vec_env.VecFrameStack(env, 2), Doubling])
def test_a_wrapper_that_the_graph_cannot_reproduce_is_refused_by_name(wrap, path):
    with contextlib.closing(env := wrap(herd(VECTOR, PUSH))):
        model = model_on(vec_env.VecMonitor(env), PPO)
        with pytest.raises(ExportError, match=f"wrapper {type(env).__name__}"):
            export_onnx(model, path)


def test_a_wrapper_within_each_environment_is_refused_also_after_loading(path, tmp_path):
    def make():
        return gymnasium.wrappers.NormalizeObservation(Noise(VECTOR, PUSH))

    with contextlib.closing(env := HerdVecEnv([make], in_process=True)):
        PPO("MlpPolicy", env).save(tmp_path / "model")
    for model in (PPO.load(tmp_path / "model"), PPO("MlpPolicy", make())):
        with pytest.raises(ExportError, match="wrapper NormalizeObservation"):
            export_onnx(model, path)


def test_a_trained_model_behind_a_new_normalizer_is_refused(path):
    with contextlib.closing(env := herd(VECTOR, PUSH)):
        model = model_on(env, PPO)
        model.num_timesteps = 64
        with pytest.raises(ExportError, match="VecNormalize is new"):
            export_onnx(model, path, vec_env.VecNormalize(env))


def test_a_loaded_off_policy_model_gets_a_warning_of_its_normalizer(path, tmp_path, said):
    with contextlib.closing(env := herd(VECTOR, CHOICE)):
        model = model_on(env, DQN).learn(8)
        export_onnx(model, path)
        assert "VecNormalize" not in said.text
        model.save(tmp_path / "model")
        export_onnx(DQN.load(tmp_path / "model", env), path)
    assert "does not show if it had a VecNormalize" in said.text


def test_scores_in_a_box_become_the_choices_that_the_adapter_made(path, capsys):
    spec = behavior((4,), branches=(3, 2))
    adapter = AgentSpaces("Tug", spec, [np.zeros((1, 4), np.float32)], hybrid_actions="box")
    model = model_on(Noise(adapter.observation_space, adapter.action_space), A2C)
    model.policy.action_net.weight.data *= 8  # Scores that are clipped to 1 tie.
    observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    allowed = np.ones((200, 5), bool)
    allowed[np.arange(200), np.arange(200) % 5] = False
    outputs = run(export_onnx(model, path), observations, allowed=allowed)
    expected = adapter.actions(model.predict(observations, deterministic=True)[0], allowed)
    continuous = outputs["deterministic_continuous_actions"]
    np.testing.assert_allclose(continuous, expected.continuous, atol=1e-4)
    assert (outputs["deterministic_discrete_actions"] == expected.discrete).all()
    assert (outputs["discrete_actions"] != expected.discrete).any()
    assert checked(capsys, path) == (0, [])


def test_a_policy_that_changes_its_actions_outside_its_layers_is_refused(path):
    class Shifted(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, deterministic) + 0.1

    with contextlib.closing(env := herd(VECTOR, PUSH)):
        model = model_on(env, PPO, policy=Shifted)
        with pytest.raises(ExportError, match=r"differ by up to 0\.1"):
            export_onnx(model, path, vec_env.VecNormalize(env))


def test_a_saved_model_knows_its_behavior_and_misses_its_normalizer(path, tmp_path, free_port):
    player = UnityPlayer("stub:balance", base_port=free_port, args=["--package-version", "2.0.1"])
    with contextlib.closing(env := vec_env.VecNormalize(HerdVecEnv([player]))):
        model = PPO("MlpPolicy", env, n_steps=8, batch_size=96, n_epochs=1).learn(96)
        model.save(tmp_path / "model")
        env.save(tmp_path / "normalizer")
        before, loaded = export_onnx(model, path).read_bytes(), PPO.load(tmp_path / "model")
        with pytest.raises(ExportError, match=r"VecNormalize\.load"):
            export_onnx(loaded, path)
        export_onnx(loaded, path, vec_env.VecNormalize.load(tmp_path / "normalizer", env.venv))
        model.learn(96)
    assert path.read_bytes() == before
    metadata = {each.key: each.value for each in onnx.load(path).metadata_props}
    assert (metadata["behavior"], metadata["package"]) == ("3DBall", "2.0.1")


@pytest.mark.slow
def test_ppo_from_balance_is_solved_under_eval(path, free_port, capsys):
    herd = HerdVecEnv([UnityPlayer("stub:balance", base_port=free_port)], seed=0)
    with contextlib.closing(env := vec_env.VecNormalize(herd, norm_reward=False)):
        options = {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "seed": 0}
        export_onnx(PPO("MlpPolicy", env, **options).learn(25_000), path)
    flags = ["--env", "stub:balance", "--base-port", str(free_port), "--seed", "0", "--json"]
    assert main(["eval", str(path), *flags]) == 0
    assert (
        json.loads(capsys.readouterr().out)["behaviors"]["3DBall?team=0"]["reward"]["mean"] > 18.08
    )
