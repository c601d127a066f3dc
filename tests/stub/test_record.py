import subprocess
from pathlib import Path

import numpy as np
import pytest

from simherd.unity.demo import read_demo
from simherd.unity.messages import communicator_pb2 as pb
from unity_stub import record
from unity_stub.record import record_demo
from unity_stub.scenes import SCENES, maze

LOAD_FLAGS = ["--camera", "24x20", "--branches", "3,2", "--continuous", "1", "--new-ids"]


@pytest.mark.parametrize("scene", SCENES)
def test_every_scene_records_whole_episodes_that_begin_with_zero_actions(scene, tmp_path):
    demo = read_demo(record_demo(scene, tmp_path / "new" / "a.demo", episodes=3))
    assert demo.behavior == f"{SCENES[scene].behaviors[0].name}?team=0"
    assert (demo.done.sum(), demo.done[-1], demo.steps_in_header) == (3, True, len(demo.done))
    firsts = np.roll(demo.done, 1)
    assert demo.has_action.all()
    assert not demo.continuous[firsts].any()
    assert not demo.discrete[firsts].any()


@pytest.mark.parametrize("package", ["1.0.0", "3.0.0"])
def test_an_action_is_the_one_that_led_to_its_record(package, tmp_path):
    demo = read_demo(record_demo("maze", tmp_path / "a.demo", 1, package_version=package))
    cells = [maze.CELLS[index] for index in demo.observations[0].argmax(axis=1)]
    assert (cells[0], cells[-1], len(cells)) == (
        maze.START,
        maze.GOAL,
        maze.DISTANCES[cells[0]] + 1,
    )
    assert list(map(maze.walk, cells[:-1], demo.discrete[1:, 0])) == cells[1:]
    assert demo.reward.tolist() == demo.done.tolist()


def test_the_header_and_trailer_are_unitys(tmp_path):
    data = record_demo("recall", tmp_path / "a.demo", episodes=3).read_bytes()
    meta = data[1 : 1 + data[0]]
    assert pb.DemonstrationMeta.FromString(meta) == pb.DemonstrationMeta(
        api_version=1,
        demonstration_name="ExpertRecall",
        number_steps=15,
        number_episodes=4,
        mean_reward=0.75,
    )
    assert not any(data[1 + len(meta) : 33])
    assert data.endswith(meta)
    brain = pb.BrainParameters.FromString(data[34 : 34 + data[33]])
    assert not brain.is_training
    assert brain.action_spec.discrete_branch_sizes == brain.vector_action_size_deprecated == [3]


def test_a_seed_repeats_a_recording(tmp_path):
    def crane(seed):
        return record_demo("harbor", tmp_path / "a.demo", 2, "Crane", seed).read_bytes()

    assert crane(1) == crane(1) != crane(2)


def test_the_command_takes_the_scene_flags(tmp_path):
    names = ["--behavior-name", "A", "--behavior-name", "B", "--behavior", "B"]
    path = tmp_path / "a.demo"
    record.main(["load", str(path), "--episodes=2", "--episode-length=5", *LOAD_FLAGS, *names])
    demo = read_demo(path)
    assert demo.behavior == "B?team=0"
    assert [seen.shape for seen in demo.spec.observation_specs] == [(3, 20, 24), (8,)]
    assert (demo.continuous.shape, demo.discrete.shape) == ((12, 1), (12, 2))


@pytest.mark.parametrize(
    ("scene", "request_", "hint"),
    [
        ("mace", {}, "maze"),
        ("maze", {"episodes": 0}, "one episode"),
        ("harbor", {"behavior": "Ship"}, "Tug, Crane"),
        ("maze", {"flags": ["--teams", "2"]}, "--teams"),
        ("load", {"flags": ["--team", "2"]}, "--team"),
        ("harbor", {"package_version": "1.0.0"}, "hybrid"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(scene, request_, hint, tmp_path):
    with pytest.raises(ValueError, match=hint):
        record_demo(scene, tmp_path / "a.demo", **request_)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_official_loader_reads_what_simherd_reads(peers, tmp_path):
    if not (peers / "mlagents" / "bin" / "mlagents-learn").exists():
        pytest.skip("the peers have mlagents-envs but not the mlagents trainer")
    # From 4.0.1 float images are in the order that the official loader assumes.
    paths = [
        record_demo(scene, tmp_path / f"{scene}.demo", 2, package_version="4.0.1")
        for scene in SCENES
    ]
    paths.append(record_demo("load", tmp_path / "shaped.demo", 1, flags=LOAD_FLAGS))
    script = Path(__file__).with_name("official_demos.py")
    command = [peers / "mlagents" / "bin" / "python", script, *paths]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr

    for path in paths:
        ours = read_demo(path, floats_are_channels_first=True)
        # It takes reward and done from the next record, and so drops the last.
        expected = {
            "reward": ours.reward[1:],
            "done": ours.done[1:],
            "continuous": ours.continuous[:-1],
            "discrete": ours.discrete[:-1],
        }
        for index, seen in enumerate(ours.observations):
            expected[f"arr_{index}"] = (seen / 255 if seen.dtype == np.uint8 else seen)[:-1]
        with np.load(f"{path}.npz") as theirs:
            assert set(theirs) == set(expected)
            for key, values in expected.items():
                np.testing.assert_allclose(theirs[key], values, atol=1e-6, err_msg=f"{path} {key}")
