import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.unity import wire
from tests.unity.session import Session, raises_failure
from tests.unity.wire import BEHAVIOR, agent, observation, png

HEIGHT, WIDTH = 4, 5
PLANES = np.random.default_rng(0).integers(1, 256, (12, HEIGHT, WIDTH), np.uint8)
BLACK = np.zeros((3, HEIGHT, WIDTH), np.uint8)
RGB = PLANES[:3]
STACKED_GRID = [0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1]


def pngs(*frames):
    return b"".join(map(png, frames))


def image(channels, channels_first=True, properties=True, **data):
    if channels_first:
        shape, meaning = [channels, HEIGHT, WIDTH], [1, 2, 2]
    else:
        shape, meaning = [HEIGHT, WIDTH, channels], [2, 2, 1]
    return observation(shape, properties=meaning if properties else (), name="Eye", **data)


PNG_CASES = {
    "rgb": (pngs(RGB), [], RGB),
    "gray": (pngs(RGB), [], RGB.mean(axis=0, keepdims=True)),
    "two channels": (pngs(RGB), [], RGB[:2]),
    "four channels": (pngs(RGB, PLANES[3:6]), [], PLANES[:4]),
    "six channels": (pngs(RGB, PLANES[3:6]), [], PLANES[:6]),
    "reordered": (pngs(RGB), [1, -1, 0], RGB[[2, 0]]),
    "stacked gray": (
        pngs(RGB, PLANES[3:6]),
        [0, 0, 0, 1, 1, 1],
        PLANES[:6].reshape(2, 3, HEIGHT, WIDTH).mean(axis=1),
    ),
    "stacked grid": (pngs(*np.split(PLANES, 4)), STACKED_GRID, PLANES[[0, 1, 2, 3, 6, 7, 8, 9]]),
    "unfilled frame": (
        pngs(BLACK, RGB, PLANES[3:6]),
        STACKED_GRID,
        np.concatenate([np.zeros_like(PLANES[:4]), PLANES[:4]]),
    ),
}


@pytest.mark.parametrize("case", PNG_CASES)
@pytest.mark.parametrize("package", ["2.0.1", "3.0.0", "4.0.1"])
def test_pngs_come_out_channels_first(package, case):
    data, mapping, expected = PNG_CASES[case]
    session = Session(package)
    values = session.observe(image(len(expected), package != "2.0.1", png=data, mapping=mapping))
    assert values.dtype == np.float32
    assert_allclose(values, expected / 255, atol=1e-6)
    (sensor,) = session.spec.observation_specs
    assert (sensor.shape, sensor.dimension_property) == (expected.shape, (1, 2, 2))


@pytest.mark.parametrize("case", PNG_CASES)
def test_bytes_are_kept_only_where_that_loses_nothing(case):
    data, mapping, expected = PNG_CASES[case]
    values = Session(image_format="uint8").observe(image(len(expected), png=data, mapping=mapping))
    assert values.dtype == (np.float32 if "gray" in case else np.uint8)
    assert_allclose(values, expected / 255 if "gray" in case else expected, atol=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize("properties", [True, False])
@pytest.mark.parametrize(
    ("package", "order", "shape_is_chw", "floats_are_chw"),
    [
        ("1.0.8", "auto", False, False),
        ("2.3.0-exp.3", "auto", False, False),
        ("3.0.0-exp.1", "auto", True, False),
        ("4.0.0", "auto", True, False),
        ("4.0.1", "auto", True, True),
        ("4.0.0", "chw", True, True),
        ("4.0.1", "hwc", True, False),
    ],
)
def test_float_layouts(package, order, shape_is_chw, floats_are_chw, properties, channels):
    expected = PLANES[:channels].astype(np.float32)
    floats = (expected if floats_are_chw else expected.transpose(1, 2, 0)).ravel()
    sent = image(channels, shape_is_chw, properties, floats=floats)
    session = Session(package, float_order=order, image_format="uint8")
    assert_array_equal(session.observe(sent), expected, strict=True)


def test_dimension_properties_outrank_the_package():
    values = Session("4.0.1").observe(image(3, channels_first=False, png=png(RGB)))
    assert_allclose(values, RGB / 255, atol=1e-6)


@pytest.mark.parametrize(("image_format", "scale"), [("float32", 255), ("uint8", 1)])
def test_agents_of_one_behavior_may_differ_in_compression(image_format, scale):
    session = Session("4.0.1", image_format=image_format)
    compressed, floats = agent(0, image(3, png=png(RGB))), RGB.ravel() / 255
    decisions, _ = session.step(compressed, agent(1, image(3, floats=floats)))
    assert_allclose(decisions.obs[0], [RGB / scale] * 2, atol=1e-6)
    floats[WIDTH + 2] = np.nan
    with raises_failure("nan-data", "Agent 1 sent NaN at index 0, 1, 2", "sensor 0 (Eye)"):
        session.step(compressed, agent(1, image(3, floats=floats)))


def test_pixels_that_look_like_the_end_of_a_png_do_not_split_it():
    row = (wire.png_chunk(b"IEND") + b"\x89PNG\r\n\x1a\n").ljust(21)
    sent = observation([6, 1, 7], png=wire.png_file(7, 1, [row]) * 2)
    assert Session(image_format="uint8").observe(sent)[3:].transpose(1, 2, 0).tobytes() == row


@pytest.mark.parametrize(
    ("row", "depth", "color", "expected"),
    [
        (b"\x10\x20\x30\x00", 8, 6, [16, 32, 48]),
        (b"\x40", 8, 0, [64] * 3),
        (b"\x40\1", 16, 0, [64] * 3),
    ],
    ids=["rgba", "gray", "16-bit gray"],
)
def test_other_color_types(row, depth, color, expected):
    sent = observation([3, 1, 1], png=wire.png_file(1, 1, [row], depth, color))
    assert Session(image_format="uint8").observe(sent).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("code", "words", "sent"),
    [
        ("obs-size", "Grid Sensor must be square", image(3, png=png(RGB.transpose(0, 2, 1)))),
        ("obs-size", "60000 wide", image(3, png=wire.png_file(60000, 60000, []))),
        ("obs-size", "3 PNG planes for 6 declared", image(6, png=png(RGB))),
        ("obs-size", "3 PNG planes where 6", image(6, png=png(RGB), mapping=range(6))),
        ("obs-size", "more PNG planes", image(3, png=pngs(RGB, RGB), mapping=range(3))),
        ("obs-size", "mapping [0, 0, 2]", image(3, png=png(RGB), mapping=[0, 0, 2])),
        ("obs-size", "mapping [0, 1, 7]", image(3, png=png(RGB), mapping=[0, 1, 7])),
        ("obs-size", "mapping [0, 1, 2]", image(2**21, png=png(RGB), mapping=range(3))),
        ("bad-message", "no PNG signature", image(3, png=b"")),
        ("bad-message", "cut short", image(3, png=png(RGB)[:-1])),
        ("bad-message", "checksum", image(3, png=png(RGB).replace(b"IDATx", b"IDATy"))),
        ("bad-message", "damaged PNG", image(3, png=wire.png_file(WIDTH, HEIGHT, [b"short"]))),
        ("bad-message", "limit", observation([3, 9000, 9000], png=wire.png_file(9000, 9000, []))),
        ("bad-message", "limit", observation([3, 99, 99], png=png(BLACK), mapping=[0] * 9999)),
        ("bad-message", "compression type 1 for shape [3]", observation([3], png=png(RGB))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_located(code, words, sent):
    with raises_failure(code, BEHAVIOR, "sensor 0", "agent 7", words):
        Session().observe(sent)


def test_many_small_pngs_that_would_fill_the_memory_are_refused_undecoded():
    bomb = observation([3, 4096, 4096], png=wire.png_file(4096, 4096, []))
    with raises_failure("bad-message", BEHAVIOR, "6 agents", "in one step"):
        Session().step(*(agent(number, bomb) for number in range(6)))


def test_a_float_image_with_swapped_sides_is_refused():
    turned = observation([3, WIDTH, HEIGHT], RGB.ravel())
    with raises_failure("obs-size", "agent 1 sent shape [3, 5, 4], not [3, 4, 5]"):
        Session().step(agent(0, image(3, floats=RGB.ravel())), agent(1, turned))
