from types import SimpleNamespace

import numpy as np
import pytest

from simherd.checkpoints.format import Checkpoint
from simherd.rollouts.rollout import Episodes
from simherd.settings.run import SimherdSettings
from simherd.training.metrics import Scores
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of
from tests.training.curricula import curriculum, lessons


def played(scores, step, reward, episodes=100, rating=None, lesson=None, elo=None, group_share=0.5):
    """`reward` is one for all episodes, or one for each."""
    rewards = np.full(episodes, reward, float)
    ended = Episodes(
        ended_at=np.arange(1, episodes + 1),
        reward=rewards * (1 - group_share),
        group_reward=rewards * group_share,
        length=np.ones(episodes),
        lesson=lesson and np.full(episodes, lesson),
    )
    scores.note(SimpleNamespace(episodes=ended, stayed_to_the_end=np.ones(episodes, bool)))
    scores.update_best(checkpoint(step=step, self_play={"elo": elo} if elo else {}), rating)
    return scores.best and scores.best.step


def checkpoint(**given):
    blank = ("behavior", "updates", "spec", "trainer_type", "network_settings", "weights")
    return Checkpoint(**dict.fromkeys(blank), **given)


def test_a_full_window_and_then_a_later_lesson_beat_any_reward():
    course = curriculum(wall=lessons({"threshold": 1}))
    scores = Scores(SimherdSettings(stop_at_reward=2), course)
    assert [played(scores, 1, 9, episodes=99), played(scores, 2, 5), played(scores, 3, 4)] == [
        1,
        2,
        2,
    ]
    assert scores.reason_to_stop(3) is None, "the target counts only in the last lesson"
    course.numbers["wall"] = 1
    assert [played(scores, 4, 1, episodes=50), played(scores, 5, 1, episodes=50)] == [2, 5]
    played(scores, 6, 2)
    assert (scores.best.score, scores.reason_to_stop(6)) == (2, "target_reward")


def test_a_plateau_needs_later_weights_that_did_no_better():
    scores = Scores(SimherdSettings(stop_on_plateau=1000), curriculum())
    for step, reward in ((0, 1), (2000, 2), (4000, 3)):
        played(scores, step, reward)
        assert scores.reason_to_stop(step + 3999) is None
    played(scores, 6000, 3)
    assert scores.reason_to_stop(8000) == "plateau"


def test_a_member_that_left_its_group_early_does_not_count():
    scene = Scene(new_algorithm(spec_of(ACTIONS["one branch"])), group=1)
    scene.step()
    scene.step(reward=0, ended=[0], absent=[0])
    scene.step(reward=1, ended=[1], absent=[0, 1])
    (scores := Scores(SimherdSettings(), curriculum())).note(scene.assembler.take())
    assert scores.reward == 1


def test_in_self_play_the_rating_counts():
    scores = Scores(SimherdSettings(), curriculum())
    assert [played(scores, n, -n, rating=elo) for n, elo in enumerate([10, 30, 20])] == [0, 1, 1]


@pytest.mark.parametrize("outliers", [[300], [1e12], [1e25] * 4])
def test_an_outlier_is_no_best_and_reaches_no_target(outliers):
    scores = Scores(SimherdSettings(stop_at_reward=3), curriculum())
    played(scores, 1, [*outliers, *[2] * (100 - len(outliers))])
    assert (scores.best.score, scores.reason_to_stop(1)) == (2, None)
    assert played(scores, 2, 2.5) == 2


def test_one_outlier_that_reaches_a_whole_group_is_no_best():
    scores = Scores(SimherdSettings(stop_at_reward=3), curriculum())
    played(scores, 1, [2] * 50 + [1e6] * 3 + [2] * 47)
    assert (scores.best.score, scores.reason_to_stop(1)) == (2, None)


@pytest.mark.parametrize(("second", "group_share"), [(1, 0), (40, 0.5)])
def test_rare_successes_count_in_full(second, group_share):
    scores = Scores(SimherdSettings(stop_at_reward=2e4), curriculum())
    played(scores, 1, 1e6 * np.isin(range(100), [0, second]), group_share=group_share)
    assert (scores.best.score, scores.reason_to_stop(1)) == (2e4, "target_reward")


@pytest.mark.parametrize(("stored", "best_step"), [(1e23, 5000), (1e4, 5000), (100, 1)])
def test_a_stored_best_yields_only_if_an_outlier_made_its_score(stored, best_step, said):
    scores = Scores(SimherdSettings(stop_on_plateau=1000), curriculum())
    scores.best = checkpoint(step=1, score=stored, scored_episodes=100)
    assert played(scores, 4000, 2, episodes=99) == 1
    assert played(scores, 5000, 2) == best_step
    assert ("must come from an outlier" in said.text) == (best_step != 1)
    assert (scores.reason_to_stop(5000) == "plateau") == (best_step == 1)


def test_episodes_begun_under_the_last_lesson_make_no_best_of_this_one():
    course = curriculum(wall=lessons({"threshold": 1}))
    scores, easy = Scores(SimherdSettings(stop_at_reward=2), course), course.stamp
    played(scores, 1, 9, lesson=easy)
    course.numbers["wall"] = 1
    assert (played(scores, 2, 9, lesson=easy), scores.reason_to_stop(2)) == (1, None)
    assert played(scores, 3, 1, lesson=course.stamp) == 3


def test_a_rating_and_a_reward_are_never_compared():
    scores = Scores(SimherdSettings(), curriculum())
    played(scores, 1, -1, rating=1190, elo=1190)
    assert [played(scores, n, reward, elo=1100) for n, reward in ((2, -1), (3, -0.1), (4, -1))] == [
        2,
        3,
        3,
    ]
    assert played(scores, 5, -1, rating=-50, elo=-50) == 5


@pytest.mark.slow
def test_the_best_survives_a_resume_that_does_worse(project):
    project.configure(max_steps=3000)
    project.train("--seed", 1)
    model = (project.run / "3DBall-best.onnx").read_bytes()
    project.configure({"environment_parameters": {"gravity": 500}}, max_steps=4500)
    result = project.train("--resume")
    assert result.rewards["3DBall"] < project.checkpoint(file="best.pt")["score"]
    assert result.best_models["3DBall"].read_bytes() == model
