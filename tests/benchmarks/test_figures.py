"""The arithmetic that turns the stub's records into figures."""

from pathlib import Path

import pytest

from benchmarks.policy_tasks import TASKS
from benchmarks.records import Record, RecordFollower
from benchmarks.solving import steps_when_solved
from benchmarks.steps_to_solve import compare
from benchmarks.throughput import stepping_rate
from benchmarks.time_to_policy import Comparison, Outcome, step_bars
from benchmarks.turns import Turn, on_own_clock
from unity_stub import baselines


def episodes(rewards: list[float]) -> list[Record]:
    """From two simulators in turn, ten steps each."""
    return [
        {
            "behavior": "Ball",
            "reward": reward,
            "time": n,
            "source": str(n % 2),
            "agent_steps": 10 * (n // 2 + 1),
        }
        for n, reward in enumerate(rewards)
    ]


def test_only_a_full_window_solves() -> None:
    assert steps_when_solved(episodes([1] * 99), {"Ball": 0.9}) is None
    assert steps_when_solved(episodes([0] * 60 + [1] * 200), {"Ball": 0.9}) == 1500


def test_every_behavior_must_be_solved() -> None:
    assert steps_when_solved(episodes([1] * 200), {"Ball": 0.9, "Other": 0.9}) is None


def test_unsolved_seeds_count_against_their_trainer() -> None:
    assert compare([120, None, 90], [100, 100, 100]).met
    assert not compare([None, None, 90], [100, 100, 100]).met
    assert not compare([90, 90, 90], [None, None, 100]).met


def test_the_rate_counts_pauses_but_not_the_wait_for_the_exit() -> None:
    progress = [
        {"source": source, "time": time, "agent_steps": steps}
        for time, steps in [(90, 6), (100, 12), (101, 512), (104, 1012), (160, 1020)]
        for source in "ab"
    ]
    assert stepping_rate(progress) == 2 * 1000 / 4


def test_the_turns_of_another_run_do_not_count():
    records = [{"time": time} for time in (100.25, 101.25, 103.0)]
    turns = [Turn(100, 100.5), Turn(101, 101.5), Turn(102, 102.5)]
    assert [each["time"] for each in on_own_clock(records, turns)] == [0.25, 0.75, 1.5]


def test_a_half_written_line_is_read_once_it_is_whole(tmp_path: Path) -> None:
    follower = RecordFollower(tmp_path, "*.jsonl", "event")
    with (tmp_path / "7.jsonl").open("wb", buffering=0) as file:
        file.write(b'{"event": "a", "time": 1}\n{"event": "a",')
        assert len(follower.read("a")) == 1
        file.write(b' "time": 2}\n')
    assert [(r["source"], r["time"]) for r in follower.read("a")] == [("7", 1), ("7", 2)]


def test_a_stalled_baseline_gives_a_lower_bound_and_a_stalled_recipe_fails_its_bar():
    task = TASKS[0]
    stalled, quick, poor = Outcome(None, 1.0), Outcome(task.budget // 4, 20.0), Outcome(10, 5.0)
    assert Comparison(task, [stalled] * 3, [quick] * 3).row()[3] == "> 4.0x"
    bars = step_bars([Comparison(task, [quick] * 3, [stalled, stalled, poor])])
    assert [bar.met for bar in bars] == [False] * 4
    assert all(bar.met for bar in step_bars([Comparison(task, [stalled] * 3, [quick] * 3)]))


def test_the_marks_of_the_tasks_are_those_at_which_their_scenes_are_solved():
    for task in (each for each in TASKS if not each.is_gym and not each.parameters):
        (marks,) = baselines.measure(task.env).values()
        assert (task.random, task.good) == pytest.approx((marks.random, marks.solved), abs=0.01)
    assert 3 * sum(not task.is_tuned_on for task in TASKS) >= len(TASKS)
