import re

import numpy as np
import onnxruntime
import pytest

from simherd import EnvManager
from simherd.errors import RunError, SettingsError
from simherd.training.simulators import factory_for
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


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mistakes_nowhere:make", "There is no module mistakes_nowhere in "),
        ("mistakes:mkae", "mistakes.py defines no mkae"),
        ("mistakes:env", "env is an object of type TimeLimit, not a function"),
        ("mistakes:make", "make cannot be called without arguments"),
        ("mistakes:forgetful", "py:mistakes:forgetful returned None"),
        ("mistakes:Zoo", "py:mistakes:Zoo returned a PettingZoo ParallelEnv"),
    ],
)
def test_a_function_that_builds_no_environment_is_named(name, words, tmp_path, monkeypatch):
    (tmp_path / "mistakes.py").write_text(
        "import gymnasium, pettingzoo\nenv = gymnasium.make('CartPole-v1')\n"
        "def make(rank): pass\ndef forgetful(): pass\nclass Zoo(pettingzoo.ParallelEnv): pass\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with EnvManager([factory_for(f"py:{name}")], in_process=True) as herd:
        cause = herd.poll()[0].cause
    assert (cause.code, words in cause.summary) == ("factory-not-callable", True), cause.summary


@pytest.mark.parametrize(
    ("settings", "means"),
    [
        ({"network_settings": {"memory": {"sequence_length": 2, "memory_size": 4}}}, {"16.500"}),
        ({"trainer_type": "poca"}, {"16.500"}),
        ({"trainer_type": "poca", "self_play": {"team_change": 200}}, {"3.000", "30.000"}),
    ],
)
def test_teams_that_share_ids_keep_their_episodes_apart(project, said, settings, means):
    project.configure(name="A", max_steps=600, summary_freq=60, **settings)
    project.train("--env", "py:tests.python_envs.envs:Teams", "--in-process", scene=None)
    seen = re.findall(r"Mean Reward: (\d+\.\d+)", said.text)
    assert means <= set(seen), seen
