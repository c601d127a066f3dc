"""`threaded: true`."""

import threading

import pytest

from simherd.algorithms.ppo import PPO
from simherd.errors import RunError
from simherd.reporting.time_advice import TimeSpent, describe_time
from simherd.training.behavior import BehaviorTrainer
from tests.training.runs import FOREVER


def test_collecting_goes_on_during_an_update_but_only_for_one_buffer(project, monkeypatch):
    arrived, lags, overlapped = threading.Event(), set(), []
    update, add, enqueue = PPO.update, PPO.add, BehaviorTrainer.enqueue

    def held_up(self, *arguments):
        arrived.clear()
        if len(overlapped) < 3:
            overlapped.append(arrived.wait(5))
        return update(self, *arguments)

    def noting_lag(self, rollout):
        lags.update(self.updates - rollout.policy_version)
        return add(self, rollout)

    def counted(self, *arguments):
        stats = held_up(self, *arguments)
        self.updates += 1
        return stats

    monkeypatch.setattr(PPO, "updates", 0, raising=False)
    monkeypatch.setattr(PPO, "update", counted)
    monkeypatch.setattr(PPO, "add", noting_lag)
    monkeypatch.setattr(BehaviorTrainer, "enqueue", lambda *given: (enqueue(*given), arrived.set()))
    project.configure(threaded=True, time_horizon=1, max_steps=3000, summary_freq=FOREVER)
    project.train()
    assert any(overlapped)
    assert lags - {2} == {0, 1}, (
        "2 is the one step that spans an update, as it does without threads"
    )
    checkpoint = project.checkpoint()
    assert checkpoint["optimizers"]["main"]["steps"] >= checkpoint["updates"] * 9 >= 100


def test_an_update_that_fails_on_its_thread_ends_the_run_with_good_weights(project, monkeypatch):
    def failing(self, *_):
        self.optimizer.weights[0] = float("nan")
        raise OverflowError("in the update")

    monkeypatch.setattr(PPO, "update", failing)
    project.configure(threaded=True, max_steps=FOREVER)
    with pytest.raises(RunError, match="OverflowError: in the update"):
        project.train()
    assert not list(project.run.glob("*/*.pt"))


@pytest.mark.parametrize(
    ("spent", "advice"),
    [
        (
            TimeSpent(6, 1, 3, 12, 2.0),
            "60% waiting for simulators, 10% acting, 30% learning. Cores",
        ),
        (TimeSpent(6, 1, 3, 12, 0.1), "more agents in a scene will help"),
        (TimeSpent(6, 1, 3, 200, 0.1), "cores are busy"),
        (TimeSpent(1, 1, 8, 12, 2.0), "most of it is learning"),
    ],
)
def test_the_advice_follows_where_the_time_went(spent, advice):
    assert advice in describe_time(spent)
