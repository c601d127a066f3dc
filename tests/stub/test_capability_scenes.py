"""Each capability scene gives its answer away through that capability, and in no other way."""

from collections import Counter, defaultdict
from statistics import fmean

import numpy as np
import pytest

from simherd.unity.messages import communicator_pb2 as pb
from tests.stub.games import Game, announced, pixels, start
from tests.stub.harness import entries
from unity_stub import baselines


def decisions(game, count):
    """Pairs of observations on the wire and the expert's choice, which is then played."""
    academy = game.academy
    (behavior,) = academy.scene.behaviors
    act, choices = academy.scene.act, []

    def act_as_expert(decided):
        for agent in decided:
            agent.action = academy.scene.expert(agent)
            choices.append(agent.action.discrete[0])
        act(decided)

    academy.scene.act = act_as_expert
    sent = [e for message in game.run(count) for e in entries(message, f"{behavior.name}?team=0")]
    return list(zip([e.observations for e in sent if not e.done], choices, strict=True))


def best_accuracy(pairs):
    """Of the best table from one decision's observations to an action, fitted in hindsight."""
    answers = defaultdict(Counter)
    for observations, answer in pairs:
        answers[b"".join(seen.SerializeToString() for seen in observations)][answer] += 1
    return sum(max(counts.values()) for counts in answers.values()) / len(pairs)


def floats(observation):
    return np.frombuffer(observation.float_data.data, "<f4").reshape(observation.shape)


@pytest.mark.parametrize(
    ("scene", "chance"),
    [("recall", 1 / 3), ("crowd", 1 / 3), ("picture", 1 / 4), ("errand", 1 / 3), ("vault", 0)],
)
def test_the_expert_is_perfect_and_random_play_scores_by_chance(scene, chance):
    (baseline,) = baselines.measure(scene).values()
    assert baseline.expert == 1
    assert baseline.random == pytest.approx(chance, abs=0.05)


@pytest.mark.parametrize(
    ("scene", "shapes", "branch"),
    [
        ("recall", [[1], [3]], 3),
        ("crowd", [[1], [5, 4]], 3),
        ("picture", [[3, 24, 28], [1]], 4),
        ("errand", [[3], [9]], 3),
        ("vault", [[1], [4]], 4),
    ],
)
def test_the_specs_on_the_wire(scene, shapes, branch):
    message = Game(scene).next()
    (brain,) = announced(message)
    assert brain.action_spec.discrete_branch_sizes == [branch]
    observations = entries(message, f"{scene.title()}?team=0")[0].observations
    assert [seen.shape for seen in observations] == shapes
    goals = [seen.name for seen in observations if seen.observation_type == pb.GOAL_SIGNAL]
    assert goals == (["Goal"] if scene == "errand" else [])


@pytest.mark.parametrize(
    ("scene", "best"), [("crowd", 1 / 3), ("picture", 1 / 4), ("errand", 17 / 27)]
)
def test_no_policy_solves_a_blind_scene(scene, best):
    assert best_accuracy(decisions(start(scene), 60)) == 1
    assert best_accuracy(decisions(start(scene, blind=1), 60)) == pytest.approx(best, abs=0.05)


def test_recall_shows_the_door_at_the_first_decision_only():
    by_clock = defaultdict(list)
    for pair in decisions(start("recall"), 120):
        by_clock[floats(pair[0][0]).item()].append(pair)
    accuracies = [best_accuracy(pairs) for pairs in by_clock.values()]
    assert accuracies == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], abs=0.05)


def test_recall_rewards_only_the_last_choice():
    scene = start("recall").academy.scene
    assert [scene.reward([True] * answered, 4) for answered in (1, 2, 3, 4)] == [0, 0, 0, 1]
    assert scene.reward([True, True, True, False], 4) == 0


def test_the_target_stands_anywhere_in_a_crowd_of_any_size():
    places = set()
    for (_, people), door in decisions(start("crowd"), 12):
        rows = floats(people)
        (target,) = np.flatnonzero(rows[:, 3])
        assert rows[target, door] == 1
        places.add((rows.any(axis=1).sum(), target))
    assert places == {(size, target) for size in range(2, 6) for target in range(size)}


def test_the_brightest_corner_of_the_png_is_the_answer():
    for (camera, _), corner in decisions(start("picture"), 4):
        assert pixels(camera).reshape(2, 12, 2, 14, 3).sum(axis=(1, 3, 4)).argmax() == corner


def test_a_blind_picture_is_not_the_grey_of_a_missing_renderer():
    (camera, _), _ = decisions(start("picture", blind=1), 1)[0]
    assert (pixels(camera) == (10, 20, 60)).all()


@pytest.mark.parametrize(
    ("code_length", "length", "reward"), [(0, 1, 0.5), (9, 9, 0.5), (10, 10, 1), (99, 10, 1)]
)
def test_only_the_full_code_earns_the_full_reward(code_length, length, reward):
    game, episodes = start("vault", code_length=code_length), []
    game.academy.on_episode = lambda episode: episodes.append((episode.length, episode.reward))
    decisions(game, 10)
    assert set(episodes) == {(length, reward)}


def test_guessing_opens_the_shortest_code():
    game, rewards = start("vault", code_length=1), []
    game.academy.on_episode = lambda episode: rewards.append(episode.reward)
    game.run(30)
    assert fmean(rewards) == pytest.approx(0.5 / 4, abs=0.03)
