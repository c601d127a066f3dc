"""When a wait polls before it sleeps, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from simherd.herd import eager_wait


class Peer:
    """Answers `delay_s` after a wait begins. Yielding the core takes `yield_s`."""

    def __init__(self, monkeypatch):
        self.now = self.due = self.polled_s = self.yield_s = 0.0
        self.sleeps = 0
        monkeypatch.setattr(eager_wait, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(eager_wait, "_yield_core", self.yield_core)
        self.waiter = eager_wait.EagerWait(self.poll)

    def yield_core(self):
        self.now += self.yield_s
        self.polled_s += self.yield_s

    def poll(self, timeout):
        if timeout != 0:
            self.sleeps += 1
            self.now = max(self.now, self.due)
        return ["answer"] if self.now >= self.due else []

    def run(self, seconds, delay_s, yield_s=5e-6):
        """Returns the share of waits that slept, and the share of the time that polling took."""
        self.yield_s, self.polled_s, self.sleeps = yield_s, 0.0, 0
        ends, waits = self.now + seconds, 0
        while self.now < ends:
            self.due, waits = self.now + delay_s, waits + 1
            assert self.waiter.wait(1.0) == ["answer"]
        return self.sleeps / waits, self.polled_s / seconds


@pytest.fixture
def peer(monkeypatch):
    return Peer(monkeypatch)


def test_a_quick_peer_is_awaited_without_sleep_also_after_one_slow_answer(peer):
    assert peer.run(0.1, delay_s=2e-4)[0] == 0
    peer.run(0.1, delay_s=0.2)
    assert peer.run(0.1, delay_s=2e-4)[0] == 0


@pytest.mark.parametrize(
    ("delay_s", "yield_s"),
    [(0.005, 5e-6), (2e-4, 0.003), (2e-4, 1e-4)],
    ids=["slow peer", "busy core", "shared core"],
)
def test_polling_that_does_not_pay_takes_almost_no_time_and_comes_back(peer, delay_s, yield_s):
    peer.run(0.1, delay_s=2e-4)
    peer.run(5, delay_s, yield_s)
    assert peer.run(10, delay_s, yield_s)[1] < 0.002
    peer.run(2.1, delay_s=2e-4)
    assert peer.run(0.1, delay_s=2e-4)[0] == 0
