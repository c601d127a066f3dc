import struct
from statistics import fmean, stdev
from uuid import uuid4

import pytest

from unity_stub.player_log import UnityException
from unity_stub.report import Report
from unity_stub.side_channels import PARAMETERS, SideChannels


def frame(channel, payload):
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload


def sampler(kind, values):
    return frame(PARAMETERS, struct.pack("<i1s3i", 1, b"g", 1, 42, kind) + values)


def draws(channels, count=2000):
    return [channels.parameter("g", -1) for _ in range(count)]


@pytest.fixture
def log():
    return []


@pytest.fixture
def channels(log):
    return SideChannels(Report(None), log.append)


def test_a_sampler_is_drawn_on_every_read_and_restarts_when_resent(channels):
    uniform = sampler(0, struct.pack("<2f", 2, 3))
    channels.receive(uniform)
    first = draws(channels)
    assert len(set(first)) == len(first)
    assert 2 <= min(first) < max(first) <= 3
    channels.receive(uniform)
    assert draws(channels) == first


def test_the_gaussian_sampler(channels):
    channels.receive(sampler(1, struct.pack("<2f", 5, 2)))
    values = draws(channels)
    assert (fmean(values), stdev(values)) == pytest.approx((5, 2), abs=0.15)


def test_ranges_are_picked_in_proportion_to_their_width(channels):
    channels.receive(sampler(2, struct.pack("<i4f", 4, 0, 1, 10, 13)))
    values = draws(channels)
    assert not any(1 < value < 10 for value in values)
    assert fmean(value >= 10 for value in values) == pytest.approx(0.75, abs=0.04)


def test_reading_past_the_end_yields_a_default(channels):
    channels.receive(frame(PARAMETERS, struct.pack("<i1s", 1, b"g")))
    assert channels.parameter("g", -1) == 0


def test_a_frame_for_an_unknown_channel_waits_for_one_response(channels, log):
    late, never, received = uuid4(), uuid4(), []
    channels.receive(frame(late, b"early") + frame(never, b"lost"))
    assert not log
    channels.register(late, received.append)
    channels.receive(b"")
    channels.receive(b"")
    assert received == [b"early"]
    assert [str(never) in line for line in log] == [True]


def test_a_cut_off_frame_throws(channels):
    with pytest.raises(UnityException, match="malformed"):
        channels.receive(frame(PARAMETERS, b"")[:-1])
