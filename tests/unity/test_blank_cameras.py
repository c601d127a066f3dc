import numpy as np
import pytest

from tests.unity import wire
from tests.unity.session import Session, raises_failure

UNITY_GREY = 205
SCENERY = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)


def flat(*levels):
    return np.stack([np.full((4, 5), level, np.uint8) for level in levels])


def grey(level):
    return flat(level, level, level)


def show(session, *pictures, steps=1, compressed=True):
    """One agent for each picture. Returns what the caller gets."""
    agents = []
    for index, planes in enumerate(pictures):
        if compressed:
            data = {"png": b"".join(map(wire.png, np.split(planes, len(planes) // 3)))}
        else:
            data = {"floats": planes.transpose(1, 2, 0).ravel() / 255}
        camera = wire.observation(planes.shape, name="Eye", **data)
        agents.append(wire.agent(index, wire.vector(0.803), camera))
    for _ in range(steps):
        decisions, _ = session.step(*agents)
    return decisions.obs[1]


@pytest.mark.parametrize("image_format", ["float32", "uint8"])
@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize(
    "picture", [grey(UNITY_GREY), flat(0, 0, 0, *[UNITY_GREY] * 3)], ids=["single", "stacked"]
)
def test_unitys_grey_without_graphics_is_refused_at_once(picture, compressed, image_format):
    session = Session(no_graphics=True, image_format=image_format)
    with raises_failure(
        "blank-camera", wire.BEHAVIOR, "sensor 1 (Eye)", "0.804", "without graphics"
    ):
        show(session, picture, picture, compressed=compressed)


@pytest.mark.parametrize(
    ("no_graphics", "level", "words"), [(True, 128, "0.502"), (False, UNITY_GREY, "server build")]
)
def test_a_likely_blank_is_refused_after_twenty_steps_in_a_row(no_graphics, level, words):
    session = Session(no_graphics=no_graphics)
    show(session, grey(level), steps=19)
    show(session, grey(0))
    show(session, grey(level), steps=19)
    with raises_failure("blank-camera", "20 steps", words):
        show(session, grey(level))


@pytest.mark.parametrize(
    ("no_graphics", "pictures"),
    [
        (True, [grey(0)]),
        (True, [grey(255)]),
        (True, [flat(0, 255, 0)]),
        (True, [SCENERY % 2 * 255]),
        (True, [flat(UNITY_GREY, 0, 0)]),
        (True, [grey(UNITY_GREY), SCENERY]),
        (False, [grey(128)]),
    ],
    ids=["empty grid", "full grid", "one tag", "grid", "red wall", "one sees", "grey wall"],
)
def test_other_frames_pass(no_graphics, pictures):
    seen = show(Session(no_graphics=no_graphics, image_format="uint8"), *pictures, steps=25)
    assert np.array_equal(seen, pictures)


def test_a_sensor_that_has_shown_a_real_frame_is_trusted():
    session = Session(no_graphics=True, image_format="uint8")
    show(session, SCENERY)
    assert (show(session, grey(UNITY_GREY), steps=25) == UNITY_GREY).all()
