"""Package 4.1.0 changed how a stack of more than three channels sends its unfilled frames."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from simherd import EnvManager, UnityPlayer
from simherd.unity.messages import communicator_pb2 as pb
from tests.unity.session import Session
from unity_stub.observations import make_encoder
from unity_stub.sensors import Image
from unity_stub.versions import Release

CAPABLE = pb.Capabilities(concatenated_png_observations=True, compressed_channel_mapping=True)


@pytest.mark.parametrize(
    ("package", "channels", "unfilled", "files"),
    [
        ("4.0.3", 5, 2, 4),
        ("4.1.0", 5, 2, 6),
        ("4.0.3", 7, 1, 7),
        ("4.1.0", 7, 1, 9),
        ("2.0.1", 4, 2, 4),
        ("4.0.3", 4, 0, 6),
    ],
)
def test_unfilled_frames_are_zeros_in_both_forms(package, channels, unfilled, files):
    pixels = np.random.default_rng(0).integers(1, 256, (3 * channels, 6, 8), np.uint8)
    pixels[: unfilled * channels] = 0
    sensor = Image("Grid", channels, height=6, width=8, stack=3)
    sent = make_encoder(sensor, Release.claim(package), CAPABLE, log=None)(pixels)
    assert sent.count(b"\x89PNG") == files
    (observation,) = pb.AgentInfo.FromString(sent).observations
    seen = Session(package, image_format="uint8").observe(observation.SerializeToString())
    assert_array_equal(seen, pixels)


def test_a_player_of_4_1_0_connects_without_a_warning(free_port, said):
    player = UnityPlayer("stub:probe", args=["--package-version", "4.1.0"], base_port=free_port)
    with EnvManager([player]) as herd:
        (event,) = herd.poll()
        assert herd.versions == {"package": "4.1.0", "communicator": "1.5.0"}
    camera, _, uncompressed, *_ = event.steps["Probe?team=0"][0].obs
    assert np.allclose(camera, uncompressed)
    assert {record.levelname for record in said.records} == {"INFO"}
