import json
import math

import numpy as np
import pytest

from simherd.unity.demo import DemoError, EmptyDemoError, read_demo
from tests.unity import wire
from tests.unity.wire import action, agent, vector

RECORDS = [(agent(0, vector(step), reward=step), action([step, -1])) for step in range(3)]
EMPTY_HEADER = wire.integer(1, 1) + wire.blob(2, b"Expert") + wire.integer(3, 0)


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, **options):
        (tmp_path / "Expert.demo").write_bytes(data)
        return read_demo(tmp_path / "Expert.demo", **options)

    return read_bytes


def check_spec(spec, expected):
    assert spec.action_spec.continuous_size == expected["continuous_size"]
    assert list(spec.action_spec.discrete_branches) == expected["discrete_branches"]
    for sensor, want in zip(spec.observation_specs, expected["observations"], strict=True):
        axes = list(zip(want["shape"], want["dimension_property"], strict=True))
        if len(axes) == 3 and want["dimension_property"] != [1, 2, 2]:
            axes.insert(0, axes.pop())
        assert list(zip(sensor.shape, sensor.dimension_property, strict=True)) == axes
        assert sensor.name == want["name"]
        assert sensor.observation_type.value == want["observation_type"]


def check_action(demo, index, expected):
    values = [value for part in expected.values() for value in part]
    assert demo.has_action[index] == bool(values)
    if values:
        assert [*demo.continuous[index], *demo.discrete[index]] == values


def test_recorded_demos_read_as_ml_agents_reads_them(corpus):
    paths = sorted((corpus / "demos").glob("*.demo"))
    assert paths
    for path in paths:
        demo = read_demo(path)
        expected = json.loads(path.with_suffix(".expected.json").read_text())
        check_spec(demo.spec, expected["behavior_spec"])
        records, buffer = expected["records"], expected["buffer"]
        assert len(demo.reward) == records["steps"]
        assert demo.steps_in_header == records["steps_in_header"]
        assert demo.done.sum() == records["episodes_done"]
        assert demo.action_mask.sum() == records["masked_actions"]
        assert demo.reward.sum(dtype=float) == pytest.approx(records["reward_sum"])
        check_action(demo, 0, records["first_action"])
        check_action(demo, -1, records["last_action"])
        if "rejected" in buffer:  # ML-Agents cannot read channels-last images.
            assert 0 <= demo.observations[0].min() < demo.observations[0].max() <= 1
            continue
        # Its buffer pairs each observation with the next record's reward.
        sums = [values[:-1].sum(dtype=float) for values in demo.observations]
        assert sums == pytest.approx(buffer["observation_sums"])
        assert demo.reward[1:].sum(dtype=float) == pytest.approx(buffer["reward_sum"])
        assert demo.done[1:].sum() == buffer["episodes_done"]
        check_action(demo, buffer["steps"] - 1, buffer["last_action"])


@pytest.mark.parametrize(
    "data",
    [
        wire.demo(RECORDS),
        wire.demo(RECORDS, declared=0),
        wire.demo(RECORDS + RECORDS[:1], declared=0)[:-4],
        wire.demo(RECORDS, declared=0) + bytes(64),
    ],
    ids=["closed", "never closed", "cut inside a record", "zero-filled"],
)
def test_whole_records_are_read(read, data):
    demo = read(data)
    assert demo.observations[0].tolist() == [[0], [1], [2]]
    assert demo.continuous.tolist() == [[0, -1], [1, -1], [2, -1]]


def test_actions_of_actuator_components_are_kept(read):
    demo = read(wire.demo([(agent(0, vector(0)), action([1, 2, 3], [4]))]))
    assert (demo.continuous.tolist(), demo.discrete.tolist()) == ([[1, 2, 3]], [[4]])


def test_masks_are_read(read):
    records = [(agent(0, vector(0), mask=mask), action([], [1])) for mask in ([], [1, 0])]
    demo = read(wire.demo(records, announced=wire.brain(branches=[2])))
    assert demo.action_mask.tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize(("chw", "expected"), [(False, [0, 2, 1, 3]), (True, [0, 1, 2, 3])])
def test_the_caller_says_how_float_images_are_ordered(read, chw, expected):
    camera = wire.observation([2, 1, 2], range(4), properties=[1, 2, 2])
    demo = read(wire.demo([(agent(0, camera), action())]), floats_are_channels_first=chw)
    assert np.ravel(demo.observations[0]).tolist() == expected


BAD_FILES = {
    "cut short": wire.demo(RECORDS)[:36],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64,
    "step 3 of 5 is empty": wire.demo(RECORDS, declared=5)[:-12] + bytes(9),
    "ends after 3 of 9 steps": wire.demo(RECORDS, declared=9)[:-12],
    "format version is 2": wire.demo(RECORDS, version=2),
    "NaN at index 0 of behavior Walker": wire.demo([(agent(0, vector(math.nan)), action())]),
    "inf as a reward": wire.demo([(agent(0, vector(0), reward=math.inf), action())]),
    "of a continuous action": wire.demo([(agent(0, vector(0)), action([math.nan, 0]))]),
    "actions differ in size": wire.demo([*RECORDS, (agent(0, vector(0)), action([1]))]),
    "discrete action": wire.demo(
        [(agent(0, vector(0)), action(deprecated=[0.5]))], announced=wire.old_brain([2], False)
    ),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_named_with_the_reason(read, words):
    with pytest.raises(DemoError, match=f"Expert.demo is not a usable .*{words}"):
        read(BAD_FILES[words])


@pytest.mark.parametrize(
    "data",
    [b"", bytes(4096), wire.demo([]), wire.demo([]) + EMPTY_HEADER],
    ids=["no bytes", "zeros", "never closed", "closed"],
)
def test_an_empty_recording_is_not_called_damaged(read, data):
    with pytest.raises(EmptyDemoError, match=r"Expert\.demo is an empty recording"):
        read(data)


def test_a_missing_file(tmp_path):
    with pytest.raises(DemoError, match=r"Cannot read .*Gone\.demo"):
        read_demo(tmp_path / "Gone.demo")
