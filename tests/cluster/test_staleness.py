"""`RayCollector` with scripted collectors, whose answers come exactly when the test says."""

import itertools
import pickle
import time
from collections import deque
from types import SimpleNamespace

import pytest

from simherd.training.collector import Harvest, Newcomer, Seat, SeatPlan
from tests.learning.builders import ACTIONS, Scene, new_learner, spec_of

pytest.importorskip("ray")
from simherd.cluster import collector as ray_collector
from simherd.cluster.link import Call
from simherd.cluster.messages import Delivery

SEAT = Seat("B")
LEARNER = new_learner(spec_of(ACTIONS["one branch"]))


class ScriptedLink:
    """Answers at every `period`-th wait, with one episode whose reward is the version it had."""

    def __init__(self, number, period):
        self.share, self.period, self.calls = SimpleNamespace(number=number), period, deque()

    def order(self, briefing, wanted):
        self.calls.append(Call(None, wanted, briefing.learning_versions))

    def answer(self):
        call = self.calls.popleft()
        rollout = Scene(LEARNER, agents=1).episodes(1, call.versions.get(SEAT, -1))
        return self, call, Delivery(Harvest({SEAT: rollout}))


class ScriptedFleet:
    def __init__(self, *periods):
        self.links = self.running = [ScriptedLink(*each) for each in enumerate(periods)]
        self.exits, self._waits = [], itertools.count(1)

    def wait(self, timeout):
        count = next(self._waits)
        return [link for link in self.links if link.calls and count % link.period == 0]

    def receive(self, links):
        return [link.answer() for link in links]


@pytest.fixture
def warned(monkeypatch):
    warnings = []
    monkeypatch.setattr(ray_collector._log, "warning", lambda text, *_: warnings.append(text))
    return warnings


def seated(fleet, is_on_policy=True):
    collector = ray_collector.RayCollector(fleet)
    collector.add_seat(SEAT, SeatPlan(LEARNER.actor, 0, 0, False, 8, False, is_on_policy))
    collector.load_weights(SEAT, {}, 0)
    return collector


def collect(collector):
    while not (harvest := collector.collect({SEAT: 1})).rollouts:
        pass
    return harvest


def lags(collector, updates=12):
    """With an update after every harvest."""
    seen = []
    for version in range(updates):
        seen += (version - collect(collector).rollouts[SEAT].episodes.reward).tolist()
        collector.load_weights(SEAT, {}, version + 1)
    return seen


def test_a_slow_collector_is_waited_for_so_nothing_is_over_one_update_old(warned):
    assert max(lags(seated(ScriptedFleet(1, 7)))) == 1
    assert not warned


def test_one_that_is_too_slow_is_passed_over_and_its_steps_are_dropped(monkeypatch, warned):
    monkeypatch.setattr(ray_collector, "_PATIENCE_S", 0)
    assert max(lags(seated(ScriptedFleet(1, 11)), updates=30)) == 1
    assert len(warned) == 1


def test_time_in_which_the_trainer_was_suspended_makes_no_collector_late(monkeypatch, warned):
    fleet = ScriptedFleet(1, 7)
    readings = itertools.count()

    def clock():
        """Jumps by a minute between two readings, now and then."""
        return 60.0 * (next(readings) // 25)

    monkeypatch.setattr(
        ray_collector, "time", SimpleNamespace(perf_counter=clock, monotonic=time.monotonic)
    )
    assert max(lags(seated(fleet), updates=30)) == 1
    assert not warned


def test_a_new_behavior_comes_with_its_package_version():
    fleet = ScriptedFleet(1)
    newcomer = Newcomer("B", 0, spec_of(ACTIONS["one branch"]), [], package="2.0.1")
    delivery = pickle.loads(pickle.dumps(Delivery(Harvest(newcomers=[newcomer]))))
    fleet.receive = lambda links: [(link, link.calls.popleft(), delivery) for link in links]
    harvest = ray_collector.RayCollector(fleet).collect({})
    assert [each.package for each in harvest.newcomers] == ["2.0.1"]


def test_an_off_policy_learner_waits_for_nobody():
    fleet = ScriptedFleet(1, 1000)
    assert len(lags(seated(fleet, is_on_policy=False))) == 12
    assert next(fleet._waits) == 13


def test_what_comes_too_late_for_a_restart_of_episodes_is_not_used(monkeypatch):
    monkeypatch.setattr(ray_collector, "_PATIENCE_S", 0)
    collector = seated(fleet := ScriptedFleet(1, 1000))
    collect(collector)
    collector.restart_episodes()
    collector.load_weights(SEAT, {}, 1)
    fleet.links[1].period = 1
    rewards = [collect(collector).rollouts[SEAT].episodes.reward.tolist() for _ in range(5)]
    assert set(itertools.chain(*rewards)) == {1}
