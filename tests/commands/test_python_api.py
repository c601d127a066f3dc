import pytest
import torch

import simherd
from tests.support import free_ports
from tests.training.runs import FOREVER, Project, same_weights

CONFIG = {
    "behaviors": {
        "3DBall": {
            "trainer_type": "ppo",
            "max_steps": 1000,
            "summary_freq": 250,
            "hyperparameters": {"buffer_size": 200, "batch_size": 64},
            "network_settings": {"hidden_units": 8},
        }
    }
}
ENDLESS = {"behaviors.3DBall.max_steps": FOREVER}


@pytest.fixture
def train(tmp_path):
    def run(**options):
        common = {"env": "stub:balance", "results_dir": tmp_path / "results", "seed": 1}
        return simherd.train(CONFIG, base_port=free_ports(1), **common | options)

    return run


def test_callbacks_get_stats_and_events_and_can_stop_the_run(train, tmp_path):
    stats, events, stop = [], [], simherd.StopRequest()

    def on_stats(summary):
        stats.append(summary)
        if events:
            stop.request()

    fault = ["--fault", "exit:3@90", "--fault-once", tmp_path / "once", "--agents", 12]
    result = train(
        overrides=ENDLESS, env_args=fault, on_stats=on_stats, on_event=events.append, stop=stop
    )
    assert [event.cause.exit_code for event in events] == [3]
    assert (stats[0].behavior, stats[0].step) == ("3DBall", 250)
    assert stats[0].stats["Policy/Entropy"].value > 1
    assert (result.ended, result.steps["3DBall"] >= stats[-1].step) == ("requested", True)
    assert result.models == {"3DBall": result.path / "3DBall.onnx"}


def test_a_stop_request_serves_many_runs_and_only_its_owner_sets_it(train):
    stop = simherd.StopRequest()
    assert train(overrides=ENDLESS, stop=stop, stop_after_minutes=1e-6).ended == "time_limit"
    assert not stop.is_requested()
    stop.request("cancelled")
    assert train(run_id="next", stop=stop).ended == "cancelled"


@pytest.mark.slow
def test_two_runs_in_one_process_share_nothing(train, tmp_path):
    state, project = torch.random.get_rng_state(), Project(tmp_path)
    first = train(run_id="a")
    train(run_id="between", seed=2, overrides={"behaviors.3DBall.max_steps": 100})
    second = train(run_id="b")
    assert first.rewards == second.rewards
    assert same_weights(*(project.checkpoint(run=each.path)["weights"] for each in (first, second)))
    assert torch.equal(state, torch.random.get_rng_state())


def test_a_callback_that_raises_ends_the_run_after_saving(train, tmp_path):
    with pytest.raises(simherd.RunError) as raised:
        train(on_stats=lambda summary: 1 / 0)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert Project(tmp_path).checkpoint()["step"] >= 250


def test_a_misspelt_keyword_is_refused(train):
    with pytest.raises(simherd.SettingsError, match="Did you mean num_envs"):
        train(num_env=2)


@pytest.mark.slow
def test_a_run_stops_by_the_clock_or_on_a_plateau(train, tmp_path):
    assert train(overrides=ENDLESS, stop_after_minutes=0.001).ended == "time_limit"
    frozen = ENDLESS | {"behaviors.3DBall.hyperparameters.learning_rate": 0}
    result = train(overrides=frozen, stop_on_plateau=500, resume_if_exists=True)
    status = Project(tmp_path).status()
    assert status["metadata"]["ended"]["reason"] == result.ended == "plateau"
    assert 500 <= result.steps["3DBall"] - status["3DBall"]["best_checkpoint"]["steps"] < 1200


PLUGIN = """
class Writer:
    def __init__(self, behavior, run):
        self.file = (run / f"{behavior}.txt").open("w")
    def write(self, summary):
        print(summary.step, file=self.file)
    def close(self):
        self.file.close()

class Failing(Writer):
    def __init__(self, behavior, run):
        self.mark = run / "closed"
    def close(self):
        self.mark.touch(exist_ok=False)
"""


def test_installed_stats_writers_are_found_and_a_broken_one_is_named(
    train, tmp_path, monkeypatch, caplog
):
    (tmp_path / "steps_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "steps_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: steps-plugin\nVersion: 1\n")
    entries = "[simherd.stats_writers]\nsteps = steps_plugin:Writer\nbad = steps_plugin:Missing\n"
    (info / "entry_points.txt").write_text(entries + "late = steps_plugin:Failing\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (train().path / "3DBall.txt").read_text().split() == ["250", "500", "750", "1000"]
    assert "stats writer bad (steps_plugin:Missing) is switched off" in caplog.text
    assert caplog.text.count("stats writer late") == 1
    assert (tmp_path / "results" / "ppo" / "closed").exists()
