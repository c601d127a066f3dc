import numpy as np
import onnxruntime
import pytest

from simherd.errors import RunError, SettingsError
from tests.training.runs import same_weights


@pytest.mark.slow
def test_cartpole_is_learned(project, said):
    hyper = {"buffer_size": 1024, "batch_size": 128, "num_epoch": 8, "learning_rate": 3e-3}
    project.configure(
        name="CartPole-v1",
        max_steps=20_000,
        summary_freq=5000,
        time_horizon=64,
        hyperparameters=hyper,
        network_settings={"hidden_units": 32},
    )
    flags = ["--num-envs", 8, "--envs-per-worker", 8, "--seed", 1, "--time-scale", 3]
    project.train("--env", "gym:CartPole-v1", *flags, scene=None)
    last = [message for message in said.messages if "Mean Reward" in message][-1]
    assert float(last.split("Mean Reward: ")[1].split(". ")[0]) > 120
    assert "time_scale has no effect on a Python environment" in said.text
    session = onnxruntime.InferenceSession(project.run / "CartPole-v1.onnx")
    leaning = {"obs_0": np.float32([[0, 0, 0.1, 1], [0, 0, -0.1, -1]])}
    feed = leaning | {"action_masks": np.ones((2, 2), np.float32)}
    assert session.run(["deterministic_discrete_actions"], feed)[0].tolist() == [[1], [0]]


def test_a_function_in_the_working_folder_trains_alike_with_and_without_a_worker(
    project, monkeypatch
):
    (project.folder / "my_pendulum.py").write_text(
        "import gymnasium\ndef make():\n    return gymnasium.make('Pendulum-v1')\n"
    )
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder / "nothing")  # Restores sys.path afterwards.
    project.configure(name=None, max_steps=500)
    weights = []
    for flags in (["--run-id", "worker"], ["--run-id", "here", "--in-process"]):
        result = project.train("--env", "py:my_pendulum:make", "--seed", 2, *flags, scene=None)
        weights.append(project.checkpoint("Pendulum-v1", result.path)["weights"])
    assert same_weights(*weights)


def test_names_that_lead_nowhere_are_explained(project):
    with pytest.raises(RunError, match=r"Did you mean: `CartPole`"):
        project.train("--env", "gym:CartPoll-v1", scene=None)
    with pytest.raises(SettingsError, match="py:my_module:make_env"):
        project.train("--env", "py:only_a_module", scene=None)
    with pytest.raises(SettingsError, match="--in-process is for"):
        project.train("--in-process")
