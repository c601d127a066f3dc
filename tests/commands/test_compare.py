import json
import random

import pytest

from simherd.cli.evaluation.compare import compare
from simherd.cli.evaluation.figures import Episode, EpisodeSample
from simherd.reporting.estimates import difference_of_means, paired_difference


def test_models_play_the_same_seed_and_one_is_no_different_from_its_copy(troubled, simherd):
    first = min(troubled.run.glob("3DBall/*.onnx"))
    played = [troubled.run, troubled.run / "3DBall.onnx", first]
    code, out, _ = simherd("eval", *played, "--episodes", 12, "--env", "stub:balance", "--json")
    figures = json.loads(out)
    assert code == 0
    assert {result["seed"] for result in figures["results"]} == {figures["seed"]}
    copy, other = figures["comparisons"]
    assert (copy["mean"], copy["ci95"], copy["is_beyond_noise"]) == (0, [0, 0], False)
    means = [each["behaviors"]["3DBall?team=0"]["reward"]["mean"] for each in figures["results"]]
    assert (other["model"], other["mean"]) == (str(first), pytest.approx(means[2] - means[0]))


def test_a_bad_second_model_is_refused_before_the_first_plays(troubled, tmp_path, simherd):
    (tmp_path / "bad.onnx").write_text("no model")
    code, out, errors = simherd("eval", troubled.run, tmp_path / "bad.onnx")
    assert (code, "Playing" in out, "bad.onnx is not a usable" in errors) == (2, False, True)


def test_intervals_agree_with_students_table():
    paired = paired_difference([11, 22, 33, 44], [10, 20, 30, 40])
    assert paired.ci95 == pytest.approx((0.446, 4.554), abs=0.01)  # t is 3.182 for 3 degrees.
    assert paired.is_beyond_noise
    assert not difference_of_means([11, 22, 33, 44], [10, 20, 30, 40]).is_beyond_noise
    assert not paired_difference([11, 22, 33, 44], [10, 20, 30, 40], 3).is_beyond_noise
    assert difference_of_means([1, 2, 3], [0, 0, 0]).ci95 == pytest.approx(
        (-0.484, 4.484), abs=0.01
    )


@pytest.mark.parametrize("difference", [paired_difference, difference_of_means])
def test_equal_models_seem_different_about_one_time_in_twenty(difference):
    draw = random.Random(1)
    samples = [[draw.gauss(0, 1) for _ in range(20)] for _ in range(1200)]
    alarms = sum(map(lambda a, b: difference(a, b).is_beyond_noise, samples[::2], samples[1::2]))
    assert 15 < alarms < 45


def test_a_group_counts_once_and_without_those_who_left_early():
    def groups(reward, sacrifices):
        sample = EpisodeSample(12)
        sample.begin(range(12), playing=12)
        for agent in range(12):
            group, leaves = agent // 3, sacrifices and agent % 3 == 0
            earned = 0.0 if leaves else reward + group / 4
            sample.end(agent, Episode(0.0, earned, 5, leaves, (leaves, group)))
        return {"Team": sample}

    (result,) = compare(["A", "B"], [groups(0.7, False), groups(1.0, True)])
    assert result["mean"] == pytest.approx(0.3)
    assert result["ci95"] == pytest.approx(
        difference_of_means([1, 1.25, 1.5, 1.75], [0.7, 0.95, 1.2, 1.45]).ci95
    )
    assert not result["is_beyond_noise"]
