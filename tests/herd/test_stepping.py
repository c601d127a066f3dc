"""The contracts of poll, act and reset, and that no worker waits for another."""

import os
import signal
import threading
import time
import uuid

import numpy as np
import pytest

from simherd import ActionTuple, EnvManager, Event, EventKind, UnityPlayer
from simherd.errors import ActionError, UsageError
from simherd.side_channels import RawBytesChannel
from tests.herd import internals
from tests.herd.driving import Driver, faults, kill_and_wait, posix_only, stub, suspend
from unity_stub.scenes.probe import ECHO_CHANNEL

TEAM = "Probe?team=0"
ECHO = RawBytesChannel(ECHO_CHANNEL)


def vectors(event):
    """Rows of id, step, the last action (2 continuous, 2 discrete), a parameter, the areas."""
    return event.steps[TEAM][0].obs[-1]


def action(continuous=0.0, discrete=0, rows=2):
    return ActionTuple(np.full((rows, 2), continuous, np.float32), np.full((rows, 2), discrete))


@pytest.fixture(scope="class")
def probes(tmp_path_factory):
    sources = [stub(scene="probe", side_channels=[ECHO]), stub(scene="probe")]
    with Driver(sources, tmp_path_factory.mktemp("probes")) as run:
        yield run


@pytest.fixture
def run(probes):
    """Two workers, each waiting at the start of an episode."""
    probes.herd.reset()
    probes.unanswered.clear()
    probes.held_step(0)
    probes.held_step(1)
    return probes


class TestContracts:
    def test_actions_reach_the_simulator_that_asked(self, run):
        run.herd.act(run.unanswered.pop(1), {TEAM: action(0.25, 1)})
        acted, left_out = run.held_step(1), run.step(0)
        assert vectors(acted)[:, 1:6].tolist() == [[1, 0.25, 0.25, 1, 1]] * 2
        assert vectors(left_out)[:, 1:6].tolist() == [[1, 0, 0, 0, 0]] * 2
        assert not acted.first
        assert acted.specs.keys() == run.herd.specs.keys() == {TEAM, "Probe?team=1"}

    @pytest.mark.parametrize(
        "actions",
        [{TEAM: action(rows=3)}, {TEAM: action(np.nan)}, {TEAM: action(0, 2)}, {"Prob": action()}],
    )
    def test_refused_actions_leave_the_step_open(self, run, actions):
        with pytest.raises(ActionError):
            run.herd.act(run.held_step(), actions)
        assert vectors(run.step())[0, 1] == 1

    def test_only_an_open_step_can_be_answered(self, run):
        event = run.held_step()
        run.answer()
        with pytest.raises(UsageError, match="answered already"):
            run.herd.act(event, {})
        with pytest.raises(UsageError, match="Only a STEP"):
            run.herd.act(Event(EventKind.ENV_EXITED, 0, 0, {}), {})

    def test_reset_voids_the_open_step_of_one_worker(self, run):
        run.step(0, count=2)
        stale = run.unanswered.pop(0)
        run.herd.reset(0)
        run.herd.act(stale, {TEAM: action(0.5)})
        fresh = run.held_step()
        assert fresh.first
        assert vectors(fresh)[0, 1] == 0
        assert vectors(run.step(0))[0, 1:3].tolist() == [1, 0]
        assert not run.step(1).first

    def test_reset_in_flight_rides_on_the_next_reply(self, run):
        run.answer()
        run.herd.reset(0)
        assert run.held_step().first
        assert vectors(run.held_step())[0, 1] == 0

    def test_a_sources_side_channel_serves_only_its_own_worker(self, run):
        ECHO.send_raw_data(b"ping")
        run.step(1, count=2)
        assert ECHO.get_and_clear_received_messages() == []
        run.step(0, count=2)
        assert ECHO.get_and_clear_received_messages() == [b"ping"]

    def test_reset_of_an_unknown_worker(self, run):
        with pytest.raises(UsageError, match="no worker 2"):
            run.herd.reset(2)

    def test_poll_raises_where_it_could_only_wait_forever(self, run):
        assert run.herd.poll(0.01) == []
        with pytest.raises(UsageError, match="wait forever"):
            run.herd.poll()

    @posix_only
    def test_stopped_simulator_holds_up_nobody_and_wake_ends_the_wait(self, run):
        simulator = run.info().simulator_pid
        suspend(simulator)
        run.answer()
        run.step(1, count=20)
        threading.Timer(0.05, run.herd.wake).start()
        assert run.herd.poll() == []
        os.kill(simulator, signal.SIGCONT)
        assert vectors(run.held_step())[0, 1] == 1

    @posix_only
    def test_workers_ignore_ctrl_c(self, run):
        os.kill(run.info().pid, signal.SIGINT)
        assert run.step(count=20).generation == 0

    def test_a_healthy_log_gives_no_warning(self, run):
        run.idle(0.3)
        assert run.warnings() == []


@posix_only
def test_worker_stopped_inside_a_message_over_4_mib_holds_up_nobody(tmp_path):
    sources = [stub(*faults("huge-obs@1")), stub(scene="corridor")]
    with Driver(sources, tmp_path) as run:

        def stop_inside_a_message():
            run.answer()
            internals.wait_until_a_message_begins(run.herd, 0)
            suspend(run.info().pid)
            run.step(1, count=20)
            assert 0 not in run.unanswered

        run.held_step()
        stop_inside_a_message()
        os.kill(run.info().pid, signal.SIGCONT)
        (observations,) = run.held_step().steps["3DBall?team=0"][0].obs
        assert observations.nbytes > 4 << 20

        stop_inside_a_message()
        kill_and_wait(run.info().pid)
        cause = run.next_exit().cause
        assert (cause.code, cause.signal) == ("worker-died", "SIGKILL")
        assert "inside a message" in cause.transport_error


def test_reply_over_the_players_own_limit_is_named(tmp_path):
    channel = RawBytesChannel(uuid.uuid4())
    with Driver([stub()], tmp_path, side_channels=[channel]) as run:
        run.held_step()
        channel.send_raw_data(bytes(5 << 20))
        assert run.next_exit().cause.code == "grpc-4mb"


def test_the_callers_time_does_not_count_against_a_simulator(tmp_path):
    thrown = "NullReferenceException: Object reference not set"
    padded = "Fewer observations (0) made than vector observation size (4)."
    lines = faults(f"log:{thrown}@launch", f"log:{padded}@2", f"log:{padded}@3")
    sources = [stub(*lines), stub(), stub()]
    longer_than_any_deadline = 3.5
    with Driver(sources, tmp_path, timeout=1, start_timeout=60) as run:
        run.until(lambda: len(run.unanswered) == 3)
        # Worker 0 passes on a warning while its step is held, and worker 2 is simply held.
        run.step(0)
        run.until(lambda: len(run.warnings()) == 2)
        run.idle(0.1)
        run.answer(1)  # Its step will arrive while nobody polls.
        time.sleep(longer_than_any_deadline)
        run.idle(0.3)
        for worker_id in range(3):
            run.step(worker_id, count=3)
        run.idle(0.3)
        assert run.exits == []
        exception, padding = sorted(run.warnings())
    assert "A script threw NullReferenceException" in exception
    assert "Space Size is 4" in padding


def test_large_herds_launch_in_waves(tmp_path, monkeypatch):
    internals.launch_one_worker_at_a_time(monkeypatch)
    with Driver([stub()] * 2, tmp_path) as run:
        assert [worker.phase for worker in run.herd.workers] == ["launch", None]
        assert run.held_step(1).first


def test_older_package_runs_with_its_images_turned(tmp_path):
    old = ["--package-version", "2.0.1", "--communication-version", "1.3.0", "--blank-cameras"]
    with Driver([stub(*old, scene="probe", no_graphics=False)], tmp_path, images="uint8") as run:
        camera, *_, stacked, _, _ = run.step().steps[TEAM][0].obs
    assert (camera.shape, stacked.shape) == ((2, 3, 6, 8), (2, 6, 6, 8))
    assert camera[0, 1, 2, 3] == 8 + 50 + 16 * 2 + 3 * 3


@pytest.mark.parametrize(
    ("sources", "settings", "message"),
    [
        ([], {}, "at least one"),
        (UnityPlayer("stub:balance"), {}, "takes a list"),
        (["Build/Game"], {}, "is no source"),
        ([UnityPlayer("stub:balance", args="--fast")], {}, "must be a list"),
        ([UnityPlayer("stub:balance", base_port=70000)], {}, "between 1 and 65535"),
        ([UnityPlayer("stub:balance")], {"timeout": 0}, "above 0"),
        ([UnityPlayer("stub:balance")], {"threads_per_worker": [1, 2]}, "threads_per_worker"),
        ([UnityPlayer("stub:balance")], {"images": "png"}, "uint8"),
        ([UnityPlayer("stub:balance")], {"side_channels": ["stats"]}, "not a side channel"),
    ],
)
def test_bad_arguments(sources, settings, message):
    with pytest.raises(UsageError, match=message):
        EnvManager(sources, **settings)
