"""`RayCollector` with scripted collectors, whose answers come exactly when the test says."""

import itertools
import pickle
import time
from collections import deque
from types import SimpleNamespace

import pytest

from simherd.training.collector import CollectResult, NewBehavior, PolicyId, PolicyPlan
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

pytest.importorskip("ray")
from simherd.cluster import collector as ray_collector
from simherd.cluster.handle import PendingCall
from simherd.cluster.messages import CollectReply

POLICY = PolicyId("B")
ALGORITHM = new_algorithm(spec_of(ACTIONS["one branch"]))


class ScriptedHandle:
    """Answers at every `period`-th wait, with one episode whose reward is the version it had."""

    def __init__(self, number, period):
        self.share, self.period, self.calls = SimpleNamespace(number=number), period, deque()

    def request(self, broadcast, wanted):
        self.calls.append(PendingCall(None, wanted, broadcast.learning_versions))

    def answer(self):
        call = self.calls.popleft()
        rollout = Scene(ALGORITHM, agents=1).episodes(1, call.versions.get(POLICY, -1))
        return self, call, CollectReply(CollectResult({POLICY: rollout}))


class ScriptedFleet:
    def __init__(self, *periods):
        self.handles = self.running = [ScriptedHandle(*each) for each in enumerate(periods)]
        self.exits, self.waits = [], itertools.count(1)

    def wait(self, timeout):
        count = next(self.waits)
        return [handle for handle in self.handles if handle.calls and count % handle.period == 0]

    def receive(self, handles):
        return [handle.answer() for handle in handles]


def with_policy(fleet, is_on_policy=True, **options):
    collector = ray_collector.RayCollector(fleet, **options)
    collector.add_policy(POLICY, PolicyPlan(ALGORITHM.actor, 0, 0, False, 8, False, is_on_policy))
    collector.load_weights(POLICY, {}, 0)
    return collector


def collect(collector):
    while not (result := collector.collect({POLICY: 1})).rollouts:
        pass
    return result


def lags(collector, updates=12):
    """With an update after every result."""
    seen = []
    for version in range(updates):
        seen += (version - collect(collector).rollouts[POLICY].episodes.reward).tolist()
        collector.load_weights(POLICY, {}, version + 1)
    return seen


def test_a_slow_collector_is_waited_for_so_nothing_is_over_one_update_old(said):
    assert max(lags(with_policy(ScriptedFleet(1, 7)))) == 1
    assert not said.records


def test_one_that_is_too_slow_is_passed_over_and_its_steps_are_dropped(said):
    assert max(lags(with_policy(ScriptedFleet(1, 11), patience_s=0), updates=30)) == 1
    assert said.text.count("stale steps are dropped") == len(said.records) == 1


def test_time_in_which_the_trainer_was_suspended_makes_no_collector_late(monkeypatch, said):
    fleet = ScriptedFleet(1, 7)
    readings = itertools.count()

    def clock():
        """Jumps by a minute between two readings, now and then."""
        return 60.0 * (next(readings) // 25)

    monkeypatch.setattr(
        ray_collector, "time", SimpleNamespace(perf_counter=clock, monotonic=time.monotonic)
    )
    assert max(lags(with_policy(fleet), updates=30)) == 1
    assert not said.records


def test_a_new_behavior_comes_with_its_package_version():
    fleet = ScriptedFleet(1)
    new_behavior = NewBehavior("B", 0, spec_of(ACTIONS["one branch"]), [], package="2.0.1")
    reply = pickle.loads(pickle.dumps(CollectReply(CollectResult(new_behaviors=[new_behavior]))))
    fleet.receive = lambda handles: [(handle, handle.calls.popleft(), reply) for handle in handles]
    result = ray_collector.RayCollector(fleet).collect({})
    assert [each.package for each in result.new_behaviors] == ["2.0.1"]


def test_an_off_policy_algorithmwaits_for_nobody():
    fleet = ScriptedFleet(1, 1000)
    assert len(lags(with_policy(fleet, is_on_policy=False))) == 12
    assert next(fleet.waits) == 13


def test_what_comes_too_late_for_a_restart_of_episodes_is_not_used():
    collector = with_policy(fleet := ScriptedFleet(1, 1000), patience_s=0)
    collect(collector)
    collector.restart_episodes()
    collector.load_weights(POLICY, {}, 1)
    fleet.handles[1].period = 1
    rewards = [collect(collector).rollouts[POLICY].episodes.reward.tolist() for _ in range(5)]
    assert set(itertools.chain(*rewards)) == {1}
