import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings
from simherd.training.collector import NewBehavior
from simherd.training.demos import load_demos
from simherd.unity.demo import read_demo
from tests.unity import wire
from unity_stub.record import record_demo
from unity_stub.scenes import maze


def load(path, spec):
    settings = BehaviorSettings(behavioral_cloning={"demo_path": str(path)})
    return load_demos(NewBehavior("B", 0, spec, [], "3.0.0"), settings, "auto")[str(path)]


def test_each_observation_is_paired_with_the_action_taken_there(tmp_path):
    files = [record_demo("maze", tmp_path / f"{count}.demo", episodes=count) for count in (1, 2)]
    demos = load(tmp_path, read_demo(files[0]).spec)
    assert demos.lengths.tolist() == [22] * 3
    steps = demos.transitions
    cells = [maze.CELLS[index] for index in steps.observations[0].argmax(1)]
    reached = list(map(maze.walk, cells, steps.discrete[:, 0].tolist()))
    assert reached == [*cells[1:22], maze.GOAL] * 3
    assert steps.ended.nonzero().flatten().tolist() == [21, 43, 65]


def test_empty_recordings_are_skipped_by_name_unless_there_is_no_other(tmp_path, caplog):
    good = record_demo("maze", tmp_path / "Walk.demo", episodes=1)
    spec = read_demo(good).spec
    (tmp_path / "Walk_0.demo").write_bytes(wire.demo([]))
    (tmp_path / "Walk_1.demo").touch()
    (tmp_path / "._Walk.demo").write_bytes(b"\0\5\x16\7 Mac OS X")
    assert load(tmp_path, spec).lengths.tolist() == [22]
    first, second = caplog.messages
    assert "Walk_0.demo is an empty recording" in first
    assert "Walk_1.demo is an empty recording" in second

    good.unlink()
    with pytest.raises(SettingsError, match=r"all 2 recordings are empty .*Walk_1\.demo"):
        load(tmp_path, spec)
    with pytest.raises(SettingsError, match=r"Walk_0\.demo is an empty recording"):
        load(tmp_path / "Walk_0.demo", spec)


def test_real_recordings_load_with_frames_as_bytes(corpus):
    for path in sorted((corpus / "demos").glob("*.demo")):
        demo = read_demo(path)
        branches = demo.spec.action_spec.discrete_branches
        spec = BehaviorSpec(
            demo.spec.observation_specs, ActionSpec(demo.continuous.shape[1], branches)
        )
        if path.name == "fps-hybrid-stacked.demo":  # Its author's heuristic overshot a branch.
            with pytest.raises(SettingsError, match="action 1 in branch 0, whose size is 1"):
                load(path, spec)
            continue
        demos = load(path, spec)
        assert len(demos.transitions) == demos.lengths.sum() > 0
        if path.name == "visual-png-hwc-discrete.demo":
            assert demos.transitions.observations[0].dtype == torch.uint8
    assert np.isfinite(demos.transitions.continuous.numpy()).all()


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--observations", "5"], r"shape \[5\] instead of \[8\] in sensor 0"),
        (["--camera", "20x20"], "2 sensors"),
        (["--branches", "3,2"], r"discrete branches \[3, 2\] instead of 2 continuous"),
    ],
)
def test_a_demo_that_does_not_fit_is_refused_naming_the_difference(tmp_path, flags, difference):
    spec = read_demo(record_demo("load", tmp_path / "good.demo", episodes=1)).spec
    record_demo("load", tmp_path / "other.demo", episodes=1, flags=flags)
    with pytest.raises(SettingsError, match=f"other.demo does not fit .* {difference}"):
        load(tmp_path, spec)


@pytest.mark.parametrize(
    ("name", "message"), [("none.demo", "there is no"), (".", "holds no .demo")]
)
def test_a_wrong_demo_path_is_refused_before_anything_starts(project, name, message):
    project.configure(reward_signals={"gail": {"demo_path": str(project.folder / name)}})
    with pytest.raises(SettingsError, match=f"3DBall.reward_signals.gail.demo_path.*{message}"):
        project.train()
    assert not project.results.exists()
