"""Unity's bytes, written out by hand so that a mistake in our .proto cannot hide on both ends."""

import struct
import zlib

BEHAVIOR = "Walker?team=0"
OK = bytes.fromhex("0a0308c801")
GOODBYE = bytes.fromhex("0a03089003")


def varint(value):
    value &= (1 << 64) - 1
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])


def nested(number, *parts):
    body = b"".join(parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


# C# leaves out every default value.
def blob(number, data):
    return nested(number, data) if data else b""


def integer(number, value):
    return varint(number << 3) + varint(int(value)) if value else b""


def real(number, value):
    return varint(number << 3 | 5) + struct.pack("<f", value) if value else b""


def integers(number, values):
    return blob(number, b"".join(varint(int(value)) for value in values))


def reals(number, values):
    return blob(number, struct.pack(f"<{len(values)}f", *values))


def hello(package="3.0.0", communicator="1.5.0"):
    said = nested(
        2,
        blob(1, b"AcademySingleton"),
        blob(2, communicator.encode()),
        blob(7, package.encode()),
        nested(8, *(integer(number, True) for number in range(1, 8))),
    )
    return OK + nested(2, said)


def brain(name=BEHAVIOR, continuous=0, branches=()):
    spec = nested(9, integer(1, continuous), integer(2, len(branches)), integers(3, branches))
    return blob(7, name.encode()) + integer(8, True) + spec


def old_brain(sizes, continuous):
    return integers(3, sizes) + integer(6, continuous) + blob(7, BEHAVIOR.encode())


def observation(shape, floats=(), png=None, mapping=(), properties=(), goal=False, name=""):
    data = nested(4, reals(1, floats)) if png is None else integer(2, 1) + nested(3, png)
    tail = integers(5, mapping) + integers(6, properties) + integer(7, goal)
    return integers(1, shape) + data + tail + blob(8, name.encode())


def vector(*values):
    return observation([len(values)], values, properties=[1], name="Speed")


def agent(
    agent_id, *observations, reward=0, done=False, interrupted=False, mask=(), group=0, shared=0
):
    head = real(7, reward) + integer(8, done) + integer(9, interrupted) + integer(10, agent_id)
    sensors = b"".join(nested(13, one) for one in observations)
    return head + integers(11, mask) + sensors + integer(14, group) + real(15, shared)


def listed(number, lists):
    """A map from behavior to its agents, or to their actions."""
    return b"".join(
        nested(number, blob(1, name.encode()), nested(2, *(nested(1, item) for item in items)))
        for name, items in lists.items()
    )


def step(agents, brains=(), side_channel=b""):
    announced = blob(2, b"".join(nested(5, one) for one in brains))
    return OK + nested(2, nested(1, listed(2, agents), blob(3, side_channel)), announced)


def action(continuous=(), discrete=(), deprecated=()):
    return reals(1, deprecated) + reals(6, continuous) + integers(7, discrete)


def reply(actions, command=0, side_channel=b""):
    return OK + nested(3, nested(1, listed(1, actions), integer(4, command), blob(5, side_channel)))


def frame(channel, payload):
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload


def png_chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_file(width, height, rows, depth=8, color=2, extra=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, color, 0, 0, 0)
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows), 0))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + extra + pixels + png_chunk(b"IEND")


def png(planes):
    """From a uint8 array of [3, H, W]."""
    _, height, width = planes.shape
    return png_file(width, height, [row.tobytes() for row in planes.transpose(1, 2, 0)])


def demo(records, declared=None, announced=None, version=1):
    """`records` are pairs of an agent and an action. Declaring 0 leaves the file unclosed."""
    declared = len(records) if declared is None else declared
    meta = integer(1, version) + blob(2, b"Expert") + integer(3, declared)
    messages = [announced or brain(continuous=2)]
    messages += [nested(1, info) + nested(2, acted) for info, acted in records]
    body = b"".join(varint(len(message)) + message for message in messages)
    return (varint(len(meta)) + meta).ljust(33, b"\0") + body + (meta if declared else b"")
