"""`train` with objects for `env`, and `load_policy`."""

import uuid
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import simherd
from simherd import SettingsError, UnityEditor, UnityEnv, UnityPlayer, UsageError
from simherd.cli.main import main
from simherd.side_channels import EnvironmentParametersChannel, RawBytesChannel, StatsSideChannel
from tests.exporting.models import behavior
from tests.support import free_ports, stub_reports

TINY = {
    "trainer_type": "ppo",
    "max_steps": 400,
    "summary_freq": 200,
    "time_horizon": 8,
    "hyperparameters": {"buffer_size": 200, "batch_size": 64},
    "network_settings": {"hidden_units": 8},
}
ECHO = uuid.UUID("5b1d0c3e-7a42-4f69-9c18-2e6d8a0b4f77")


@pytest.fixture
def train(tmp_path):
    def run(env, top=None, **options):
        config = {"default_settings": TINY, **(top or {})}
        return simherd.train(config, env=env, results_dir=tmp_path / "results", **options)

    return run


def stored(result):
    return (result.path / "configuration.yaml").read_text()


def test_a_function_trains_and_its_policy_acts_in_the_environment(train, capsys, log_put_back):
    result = train(lambda: gymnasium.make("Pendulum-v1"), num_envs=2, envs_per_worker=2)
    assert result.steps["Pendulum-v1"] >= 400
    assert "<svg" in result._repr_html_()
    env, policy = gymnasium.make("Pendulum-v1"), simherd.load_policy(result, deterministic=True)
    observation, _ = env.reset(seed=1)
    action = policy.act_in(env, observation)
    assert action in env.action_space
    assert action == pytest.approx(2 * policy.act(observation).continuous[0])
    assert main(["eval", str(result.path)]) == 2
    assert "the function lambda, which cannot be imported" in capsys.readouterr().err


def test_a_player_is_recorded_and_side_channels_reach_it(train, tmp_path):
    echo = RawBytesChannel(ECHO)
    echo.send_raw_data(b"hello")
    player = UnityPlayer("stub:probe", args=["--agents", 2], base_port=free_ports(2))
    small_images = {"default_settings.network_settings.vis_encode_type": "fully_connected"}
    result = train(player, side_channels=[echo], num_envs=2, overrides=small_images)
    assert set(echo.get_and_clear_received_messages()) == {b"hello"}
    assert 'env_path: "stub:probe"' in stored(result)


def test_the_callers_channels_of_the_trainers_kinds_work_beside_its_own(train, tmp_path):
    parameters, stats = EnvironmentParametersChannel(), StatsSideChannel()
    parameters.set_float_parameter("mass", 3)
    port = free_ports(2)
    stop = simherd.StopRequest()

    def on_stats(summary):
        are_connected = all(stub_reports(tmp_path / name, "progress") for name in "ab")
        if are_connected and "Balance/Fall Speed" in summary.stats:
            stop.request()

    players = [
        UnityPlayer("stub:balance", args=["--report", tmp_path / name], base_port=port)
        for name in "ab"
    ]
    top = {"environment_parameters": {"gravity": 5, "mass": 1}}
    train(
        players,
        top,
        side_channels=[parameters, stats],
        on_stats=on_stats,
        stop=stop,
        overrides={"default_settings.max_steps": 10**9},
    )
    for name in "ab":
        sent = {each["key"]: each["value"] for each in stub_reports(tmp_path / name, "parameter")}
        assert sent == {"gravity": 5, "mass": 3}
    assert list(stats.get_and_reset_stats()) == ["Balance/Fall Speed"]


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ([], {}, "empty list"),
        (3, {}, "3 is no source"),
        (gymnasium.make("CartPole-v1"), {}, "Give a function"),
        ([UnityPlayer("a"), UnityPlayer("b")], {"num_envs": 3}, "remove num_envs=3"),
        ([UnityPlayer("a"), UnityPlayer("b")], {"no_graphics": True}, "no_graphics belongs in"),
        (UnityEditor(), {"num_envs": 2}, "only one Editor"),
        (lambda: None, {"ray": "auto"}, "that the nodes can import"),
        ("stub:balance", {"ray": "auto", "side_channels": [StatsSideChannel()]}, "on Ray"),
        ("stub:balance", {"side_channels": ["stats"]}, "no side channel"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    train, tmp_path, env, options, words
):
    with pytest.raises(SettingsError, match=words):
        train(env, **options)
    assert not (tmp_path / "results").exists()


class Counter(torch.nn.Module):
    """Prefers the choice whose number is that of its steps so far."""

    def forward(self, observation, memory):
        logits = -((torch.arange(4.0) - memory) ** 2) + 0 * observation[:, :1]
        return logits, memory + 1


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    path = tmp_path_factory.mktemp("counter") / "counter.onnx"
    return simherd.export_onnx(
        Counter(), path, behavior((3,), continuous=0, branches=(4,)), memory_size=1
    )


def test_each_agent_has_its_own_memory_until_it_is_reset(counter):
    policy = simherd.load_policy(counter, deterministic=True)

    def choices(*ids):
        return policy.act(np.zeros((len(ids), 3)), agent_ids=ids).discrete[:, 0].tolist()

    assert [choices(7), choices(3, 7), choices(7, 3)] == [[0], [0, 1], [2, 1]]
    policy.reset([7])
    assert choices(7, 3) == [0, 2]
    policy.reset()
    assert choices(0, 1, 3) == [0, 0, 0]
    policy.reset(np.array([False, True]))
    assert choices(0, 1) == [1, 0]


@pytest.mark.parametrize(
    "ended", [2, [False, False, True], torch.tensor([2]), {0: False, 1: False, 2: True}]
)
def test_reset_forgets_only_the_agent_that_has_ended(counter, ended):
    policy = simherd.load_policy(counter, deterministic=True)
    policy.act(np.zeros((3, 3)), agent_ids=torch.arange(3))
    policy.reset(ended)
    assert policy.act(np.zeros((3, 3))).discrete[:, 0].tolist() == [1, 1, 0]


def test_masks_hold_in_both_conventions_and_misfits_are_named(counter):
    policy = simherd.load_policy(counter)
    assert policy.act([0, 0, 0], [0, 0, 0, 1]).discrete.tolist() == [[3]]
    forbidden = [np.array([[True, True, False, True]] * 2)]
    assert policy.act({"obs_0": np.zeros((2, 3))}, forbidden).discrete.tolist() == [[2], [2]]
    assert policy.act([np.zeros((0, 3))]).discrete.shape == (0, 1)
    with pytest.raises(
        UsageError, match=r"of \[\[3\]\] for each agent, and was given \[\[2, 5\]\]"
    ):
        policy.act(np.zeros((2, 5)))
    with pytest.raises(UsageError, match=r"must have the shape \[1, 4\]"):
        policy.act([0, 0, 0], [1, 1])
    with pytest.raises(SettingsError, match="is one model"):
        simherd.load_policy(counter, best=True)


def test_a_runs_policy_takes_decision_steps(train):
    player = UnityPlayer("stub:harbor", base_port=free_ports(1))
    result = train(player)
    with pytest.raises(SettingsError, match="Choose one with behavior="):
        simherd.load_policy(result.path)
    policy, decided = simherd.load_policy(result.path, behavior="Tug?team=0"), 0
    with UnityEnv("stub:harbor", base_port=free_ports(1)) as env:
        for _ in range(20):
            env.step()
            decisions, terminals = env.get_steps("Tug?team=0")
            policy.reset(terminals)
            env.set_actions("Tug?team=0", policy.act(decisions))
            decided += len(decisions)
    assert decided


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_progress_and_curves(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert "<progress" in shown
    assert "Mean reward" in shown.partition("<svg")[2]
    assert float(outputs[-1].text.split()[-1]) > 0.7
