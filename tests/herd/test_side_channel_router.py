"""Damaged side-channel data, and other faults of one player, cost only that player."""

import struct
import uuid

import pytest

from simherd import EnvExitedError, Outcome, UnityListener
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.side_channel_router import SideChannelRouter
from simherd.side_channels import (
    EngineConfigurationChannel,
    EnvironmentParametersChannel,
    FloatPropertiesChannel,
    RawBytesChannel,
    StatsSideChannel,
)
from tests.herd.driving import STUB, Driver, faults, running, stub

KEY = b"\3\0\0\0Key"
STAT = KEY + struct.pack("<fi", 2, 0)


@pytest.mark.parametrize(
    ("kind", "payload"),
    [
        *[(StatsSideChannel, STAT[:size]) for size in range(len(STAT))],
        *[(FloatPropertiesChannel, STAT[:size]) for size in range(len(KEY) + 4)],
        (StatsSideChannel, STAT.replace(b"Key", b"K\xffy")),
        (StatsSideChannel, KEY + struct.pack("<fi", 2, 4)),
        (StatsSideChannel, KEY + struct.pack("<fi", 2, -1)),
        (StatsSideChannel, b"\xff\xff\xff\x7f" + STAT),
        (FloatPropertiesChannel, b"\xfc\xff\xff\xff" + STAT),
        (EngineConfigurationChannel, STAT),
        (EnvironmentParametersChannel, STAT),
    ],
)
def test_damage_is_found_on_arrival_and_spares_the_messages_of_others(kind, payload):
    channel, stats = kind(), StatsSideChannel()
    router = SideChannelRouter({0: [channel], 1: [stats]})
    router.accept(1, [(stats.channel_id.int, STAT)])
    with pytest.raises(KnownFailure) as raised:
        router.accept(0, [(channel.channel_id.int, payload)])
    router.deliver()
    assert raised.value.code == "bad-message"
    assert [value for value, _ in stats.stats["Key"]] == [2]


def test_a_users_handler_reads_any_format_and_its_exception_reaches_the_user():
    class Mine(FloatPropertiesChannel):
        def on_message_received(self, msg):
            raise KeyError(msg.get_raw_bytes())

    router = SideChannelRouter({0: [channel := Mine(uuid.uuid4())]})
    router.accept(0, [(channel.channel_id.int, b"a"), (channel.channel_id.int, b"b")])
    for payload in "ab":
        with pytest.raises(KeyError, match=f"b'{payload}'"):
            router.deliver()


def test_messages_for_an_absent_simulator_have_a_bound_that_loses_no_state(caplog):
    mebibyte = 1 << 20
    parameters, raw = EnvironmentParametersChannel(), RawBytesChannel(uuid.uuid4())
    router = SideChannelRouter({0: [parameters, raw], 1: [parameters, raw]})
    parameters.set_float_parameter("gravity", 1)
    for number in range(40):
        raw.send_raw_data(payload := bytes([number]) * mebibyte)
        assert router.outgoing(0)[-1][1] == payload
    payloads = [payload for _, payload in router.outgoing(1)]
    assert sum(map(len, payloads)) <= 32 * mebibyte
    assert b"gravity" in payloads[0]
    assert payloads[-1] == payload
    assert ["worker 1" in message for message in caplog.messages] == [True]


def test_ever_new_channels_are_not_all_named(caplog):
    router = SideChannelRouter({0: []})
    router.accept(0, [(number, b"") for number in range(1000)])
    router.deliver()
    assert len(caplog.messages) == 20


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_cut_stat_restarts_its_player(tmp_path, step):
    victim = stub(*faults(f"cut-stat@{step}"), "--fault-once", tmp_path / "once")
    with Driver([victim, stub()], tmp_path / "logs", side_channels=[StatsSideChannel()]) as run:
        event = run.next_exit(answering=(0, 1))
        assert [run.step(worker_id, count=5).generation for worker_id in (0, 1)] == [1, 0]
    assert (event.cause.code, event.outcome) == ("bad-message", Outcome.RESTARTING)
    assert "Speed" in event.cause.summary
    assert event.cause.log_path == str(tmp_path / "logs" / "Player-0.1.log")
    assert [record["cause"]["code"] for record in run.journal("ENV_EXITED")] == ["bad-message"]


@pytest.mark.slow
def test_a_build_whose_first_step_is_always_damaged_ends_the_run(tmp_path):
    with Driver([stub(*faults("garbage@1"))] * 2, tmp_path) as run:
        with pytest.raises(EnvExitedError, match="bad-message"):
            run.until(lambda: False)
        assert max(event.generation for event in run.exits) == 1


@pytest.mark.slow
def test_cut_stat_from_a_player_that_the_user_starts_uses_no_quota(tmp_path, free_port):
    command = [*STUB, "--mlagents-port", free_port, "-logFile", tmp_path / "own.log"]
    source = UnityListener(free_port, side_channels=[StatsSideChannel()])
    with Driver([source], tmp_path, max_lifetime_restarts=0) as run:
        with running(*command, *faults("cut-stat@2")):
            event = run.next_exit()
        assert (event.cause.code, event.outcome) == ("bad-message", Outcome.WAITING)
        run.until(lambda: run.info().port)
        with running(*command):
            assert run.step().generation == 1


def test_what_no_restart_cures_retires_a_player_that_had_stepped(tmp_path):
    with Driver([stub(*faults("obs-size@2"))] * 2, tmp_path) as run:
        events = [run.next_exit(answering=[worker_id]) for worker_id in (0, 1)]
    assert [event.cause.code for event in events] == ["obs-size"] * 2
    assert [event.outcome for event in events] == [Outcome.RETIRED, Outcome.FATAL]
