import json
import struct
import subprocess
import tracemalloc

import pytest

from simherd import side_channels
from simherd.errors import SideChannelError
from simherd.side_channels import IncomingMessage, OutgoingMessage
from simherd.unity.communicator import pack_side_messages, unpack_side_messages
from tests.herd import internals
from tests.unity import channel_script, wire
from tests.unity.channel_script import KEY, RAW
from tests.unity.session import raises_failure


def test_every_built_in_channel_equals_the_official_one(peers):
    def pack(channel):
        return pack_side_messages((channel.channel_id.int, one) for one in channel.message_queue)

    command = [peers / "mlagents" / "bin" / "python", channel_script.__file__]
    official = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert official.returncode == 0, official.stderr
    assert channel_script.transcript(vars(side_channels), pack) == json.loads(official.stdout)


def test_frames_are_split_with_ids_in_dotnet_order():
    data = bytes.fromhex("33221100 5544 7766 8899aabbccddeeff 00000000") + wire.frame(RAW, b"abc")
    assert unpack_side_messages(data) == [(RAW.int, b""), (RAW.int, b"abc")]


@pytest.mark.parametrize(
    ("tail", "words"),
    [(b"", "inside a frame header"), (b"\xff" * 4, "claims -1 bytes"), (b"\2\0\0\0a", "1 follow")],
)
def test_a_broken_frame_is_refused(tail, words):
    with raises_failure("bad-message", words):
        unpack_side_messages(RAW.bytes_le + tail)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("ASCII", lambda: OutgoingMessage().write_string("größe")),
        ("2147483648 cannot be sent", lambda: OutgoingMessage().write_int32(2**31)),
        ("cannot be sent", lambda: OutgoingMessage().write_float32(1e300)),
        ("2 bytes does not hold", lambda: IncomingMessage(b"ab").read_int32()),
        ("does not hold", lambda: IncomingMessage(b"\xff\xff\xff\x7f").read_float32_list()),
        ("does not hold", lambda: IncomingMessage(b"\xff\xff\xff\xffab").read_string()),
        (
            "width and height together",
            lambda: side_channels.EngineConfigurationChannel().set_configuration_parameters(80),
        ),
        (
            "only goes to Unity",
            lambda: side_channels.EngineConfigurationChannel().on_message_received(None),
        ),
        (
            "'Key' has aggregation method 9",
            lambda: side_channels.StatsSideChannel().on_message_received(
                IncomingMessage(KEY + struct.pack("<fi", 1, 9))
            ),
        ),
    ],
)
def test_misuse_is_explained(words, call):
    with pytest.raises(SideChannelError, match=words):
        call()


def keyed(key, *values, layout="<fi"):
    return struct.pack("<i", len(key)) + key.encode() + struct.pack(layout, *values)


class TestChannelsThatNobodyReads:
    BOUND = 100_000

    @pytest.fixture(autouse=True)
    def _small_bound(self, monkeypatch):
        internals.limit_what_side_channels_hold(monkeypatch, self.BOUND)

    def fill(self, channel, payloads, caplog):
        tracemalloc.start()
        for payload in payloads:
            channel.on_message_received(IncomingMessage(payload))
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held < 3 * self.BOUND
        (warning,) = caplog.messages
        assert type(channel).__name__ in warning

    @pytest.mark.parametrize("keys", [3, 10**9])
    def test_stats_keep_the_latest(self, caplog, keys):
        channel = side_channels.StatsSideChannel()
        self.fill(channel, (keyed(f"Key {n % keys}", n, 0) for n in range(9000)), caplog)
        assert channel.get_and_reset_stats()[f"Key {8999 % keys}"][-1][0] == 8999

    def test_raw_bytes_keep_the_latest(self, caplog):
        channel = side_channels.RawBytesChannel(RAW)
        self.fill(channel, (n.to_bytes(200) for n in range(9000)), caplog)
        kept = list(map(int.from_bytes, channel.get_and_clear_received_messages()))
        assert kept == list(range(kept[0], 9000))

    def test_known_properties_still_change(self, caplog):
        channel = side_channels.FloatPropertiesChannel()
        self.fill(channel, (keyed(f"Key {n % 8999}", n, layout="<f") for n in range(9000)), caplog)
        assert channel.get_property("Key 0") == 8999

    def test_stats_that_are_read_lose_nothing(self, caplog):
        channel, seen = side_channels.StatsSideChannel(), 0
        for turn in range(20):
            for n in range(300):
                channel.on_message_received(IncomingMessage(keyed(f"Key {turn} {n}", n, 0)))
            seen += len(channel.get_and_reset_stats())
        assert (seen, caplog.messages) == (6000, [])
