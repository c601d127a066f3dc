from dataclasses import replace

import numpy as np
import pytest

from simherd.errors import SettingsError
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of
from tests.support import stub_reports
from tests.training.curricula import curriculum, lessons
from tests.training.runs import FOREVER


def after(course, rewards, progress=0.0, steps=100):
    course.note_episodes("3DBall", rewards)
    if course.advance({"3DBall": progress}, steps)[0]:
        course.forget_episodes()
    return list(course.numbers.values())


def test_a_reward_lesson_needs_its_length_and_a_mean_above_the_threshold():
    course = curriculum(a=lessons(*[{"threshold": 1, "min_lesson_length": 3}] * 2))
    assert after(course, [9, 9]) == [0]
    assert after(course, [1, 1, 1]) == [0]
    assert after(course, [1.5]) == [1]
    assert after(course, [9]) == [1], "the earlier lesson's episodes must not count"
    assert after(course, [9, 9]) == after(course, [9, 9, 9]) == [2]


def test_smoothing_lags_by_a_quarter_each_simulator_step():
    course = curriculum(
        smooth=lessons({"threshold": 0.8}),
        plain=lessons({"threshold": 0.8, "signal_smoothing": False}),
    )
    assert after(course, [1], steps=1) == [0, 1]
    assert after(course, [1], steps=1) == [1, 1]


def test_progress_moves_one_lesson_at_a_time_and_only_for_its_behavior():
    criteria = [{"measure": "progress", "threshold": limit} for limit in (0.1, 0.2)]
    course = curriculum(a=lessons(*criteria), b=lessons(*criteria, behavior="Other"))
    assert [after(course, [], progress) for progress in (0.1, 0.9, 0.9)] == [[0, 0], [1, 0], [2, 0]]


def test_a_team_suffix_is_ignored_and_an_absent_behavior_is_named_once(said):
    names = {"a": "3DBall?team=0", "b": "3dball"}
    course = curriculum(
        **{k: lessons({"threshold": 0}, behavior=name) for k, name in names.items()}
    )
    assert after(course, [1]) == [1, 0]
    for _ in range(2):
        course.warn_of_absent(["3DBall"])
    assert said.text.count("waits for behavior '3dball', but so far there is only 3DBall") == 1


@pytest.mark.parametrize("length", [0, 1, 20])
def test_one_outlier_ends_no_lesson_but_high_rewards_do(length):
    course = curriculum(a=lessons({"threshold": 3, "min_lesson_length": length}))
    assert after(course, [2] * (length - 1) + [1e6]) == after(course, [2]) == [0]
    assert after(course, [1e6] * 2) == [1]


def finished(own, group, lesson):
    rollout = Scene(new_algorithm(spec_of(ACTIONS["one branch"])), group=1).episodes(1, own)
    paid = np.full(2, group)
    episodes = replace(rollout.episodes, group_reward=paid, lesson=np.full(2, lesson))
    return replace(rollout, group_reward=paid, episodes=episodes)


def test_episodes_begun_under_one_lesson_do_not_end_the_next():
    course = curriculum(a=lessons(*[{"threshold": 1}] * 2))
    first = course.stamp
    for _ in range(2):
        course.note_rollout("3DBall", finished(2, 0, first))
        assert after(course, []) == [1]
    course.note_rollout("3DBall", finished(2, 0, course.stamp))
    assert after(course, []) == [2]


@pytest.mark.parametrize(
    ("own", "lesson", "warning"),
    [(0, 1, "only group rewards, so the lessons of wall"), (-0.1, 0, "leave out its group")],
)
def test_a_lesson_goes_by_group_rewards_if_there_are_no_others(own, lesson, warning, said):
    course = curriculum(wall=lessons({"threshold": 1}))
    for _ in range(2):
        course.note_rollout("3DBall", finished(own, 2, course.stamp))
    assert after(course, []) == [lesson]
    assert said.text.count(warning) == 1


def values_by_simulator(project):
    seen = {}
    for file in sorted(project.reports.glob("*.jsonl"), key=lambda path: path.stat().st_mtime):
        moved = project.folder / "one" / file.name
        moved.parent.mkdir(exist_ok=True)
        file.rename(moved)
        seen[file.stem] = [record["value"] for record in stub_reports(moved.parent, "parameter")]
        moved.unlink()
    return list(seen.values())


@pytest.mark.slow
def test_lessons_survive_a_restart_and_a_resume_and_can_be_set(project, said):
    first = {"measure": "progress", "threshold": 0.1, "require_reset": True}
    top = {"environment_parameters": {"gravity": lessons(first, {"threshold": FOREVER})}}
    project.configure(top, max_steps=1500)
    project.train(stub=["--fault", "signal:SIGSEGV@80", "--fault-once", project.folder / "once"])
    assert len(stub_reports(project.reports, "reset")) == 1
    assert values_by_simulator(project) == [[10, 11], [11]]
    assert project.status()["gravity"] == {"lesson_num": 1}

    (project.run / "run_logs" / "training_status.json").unlink()
    for flags, value in (
        (["--resume"], 11),
        (["--resume", "--lesson", "gravity=2"], 12),
        (["--resume-if-exists", "--lesson", "gravity=0"], 12),
    ):
        project.train(*flags)
        assert values_by_simulator(project) == [[value]]
    assert "lessons:" not in (project.run / "configuration.yaml").read_text()


@pytest.mark.parametrize(
    ("choice", "message"), [("gravity=2", "lessons are 0 to 1"), ("mass=0", "are gravity")]
)
def test_a_lesson_that_does_not_exist_is_refused(project, choice, message):
    project.configure({"environment_parameters": {"gravity": lessons({"threshold": 1})}})
    with pytest.raises(SettingsError, match=message):
        project.train("--lesson", choice)
    assert not project.results.exists()
