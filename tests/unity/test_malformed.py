"""Whatever arrives is either read into sound values or refused with our own error."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simherd import side_channels
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SideChannelError
from simherd.unity.communicator import pack_side_messages, unpack_side_messages
from simherd.unity.demo import DemoError, read_demo
from tests.unity import wire
from tests.unity.session import Session

MOST_MEMORY = 32 << 20
PNG = wire.png(np.arange(18, dtype=np.uint8).reshape(3, 2, 3))
STATS = side_channels.StatsSideChannel().channel_id
STAT = b"\3\0\0\0Key\0\0\x80\x3f\2\0\0\0"
AGENT = wire.agent(
    1,
    wire.vector(1, 2),
    wire.observation([2, 2, 3], png=PNG * 2, mapping=[0, 0, 0, 1, 1, 1], properties=[1, 2, 2]),
    reward=1,
    mask=[0, 1],
)
BRAIN = wire.brain(continuous=1, branches=[2])
STEP = wire.step({wire.BEHAVIOR: [AGENT] * 2}, [BRAIN], wire.frame(STATS, STAT))
DEMO = wire.demo([(AGENT, wire.action([1], [1]))] * 2, announced=BRAIN)

sizes = st.integers(-1, 4) | st.sampled_from([2**12, 2**20, 2**28, 2**31 - 1])


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        start, new = draw(st.integers(0, len(data))), draw(st.binary(max_size=4))
        removed = draw(st.sampled_from([len(new), len(new), 0, 1, len(data)]))
        data[start : start + removed] = new
    return bytes(data)


def attempt(read, refusal):
    """What was read, or None if it was refused."""
    tracemalloc.start()
    try:
        return read()
    except refusal as error:
        if not 0 < len(str(error)) < 2000:
            raise
        return None
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < MOST_MEMORY


def check_step(data, image_format="float32"):
    session = Session(image_format=image_format)
    for name, halves in (attempt(lambda: session.receive(data), KnownFailure) or {}).items():
        sensors = session.codec.specs[name].observation_specs
        for steps in halves:
            assert [values.shape[1:] for values in steps.obs] == [one.shape for one in sensors]
            assert all(np.isfinite(values).all() for values in (*steps.obs, steps.reward))


def check_observation(observation, image_format="float32"):
    check_step(wire.step({wire.BEHAVIOR: [wire.agent(0, observation)]}, [BRAIN]), image_format)


def test_the_undamaged_samples_are_sound(tmp_path):
    decisions, _ = Session().receive(STEP)[wire.BEHAVIOR]
    (tmp_path / "sound.demo").write_bytes(DEMO)
    assert np.array_equal(read_demo(tmp_path / "sound.demo").observations[1], decisions.obs[1])


@given(damaged(STEP) | st.binary(max_size=40))
def test_damaged_messages(data):
    check_step(data)


@given(damaged(AGENT), damaged(BRAIN) | st.just(BRAIN))
def test_damage_inside_a_sound_envelope(agent, brain):
    check_step(wire.step({wire.BEHAVIOR: [AGENT, agent]}, [brain]))


@given(
    st.lists(sizes, max_size=4) | st.tuples(sizes, st.just(2), st.just(3)),
    st.lists(sizes, max_size=7),
    st.lists(sizes, max_size=3),
    st.sampled_from([None, PNG, PNG * 2]),
    st.sampled_from(["float32", "uint8"]),
)
def test_descriptions_that_do_not_fit_the_data(shape, mapping, properties, png, image_format):
    check_observation(wire.observation(shape, range(6), png, mapping, properties), image_format)


@given(damaged(PNG))
def test_damaged_pngs(png):
    check_observation(wire.observation([3, 2, 3], png=png))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from(b"IHDR PLTE IDAT tRNS iCCP zTXt iTXt gAMA cHRM pHYs acTL fcTL fdAT".split()),
    st.binary(max_size=30),
    st.sampled_from([1, 8, 16]),
    st.sampled_from([0, 2, 3, 4, 6]),
    st.sampled_from([33, -12]),
)
def test_nonsense_chunks_with_valid_checksums(kind, body, depth, color, place):
    png = wire.png_file(3, 2, [bytes(24)] * 2, depth, color)
    png = png[:place] + wire.png_chunk(kind, body) + png[place:]
    check_observation(wire.observation([3, 2, 3], png=png))


@given(damaged(wire.frame(STATS, STAT) * 2))
def test_damaged_frames(data):
    frames = attempt(lambda: unpack_side_messages(data), KnownFailure)
    assert frames is None or pack_side_messages(frames) == data


@given(damaged(STAT) | st.binary(max_size=12))
def test_damaged_payloads(payload):
    for read in (
        side_channels.StatsSideChannel().on_message_received,
        side_channels.FloatPropertiesChannel().on_message_received,
        side_channels.IncomingMessage.read_float32_list,
    ):
        message = side_channels.IncomingMessage(payload)
        attempt(lambda read=read, message=message: read(message), SideChannelError)
        assert 0 <= message.offset <= len(payload)


@given(data=damaged(DEMO))
def test_damaged_demos(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.demo"
    path.write_bytes(data)
    if demo := attempt(lambda: read_demo(path), DemoError):
        for values in (*demo.observations, demo.continuous, demo.discrete, demo.reward):
            assert len(values) == len(demo.done) > 0
            assert np.isfinite(values).all()
