import itertools

import pytest

from simherd.rollouts.policy import Policy
from simherd.settings.behavior import SelfPlaySettings
from simherd.training.collector import PolicyId
from simherd.training.self_play import League, SelfPlay, game_results
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of
from tests.support import stub_reports
from tests.training.runs import same_weights
from tests.training.scripted import Step, train

ALGORITHM = new_algorithm(spec_of(ACTIONS["one branch"]))


def games(reward, steps=1, interrupted=False):
    return Scene(ALGORITHM, agents=1).episodes(steps, reward, interrupted)


def league(**settings):
    """Its weights are a number that rises each time they are copied."""
    made = League(SelfPlaySettings(**settings), itertools.count().__next__, seed=0)
    made.take_snapshot()
    return made


def self_play(*members):
    play = SelfPlay()
    for member in members:
        play.join(*member)
    list(play.swaps())
    return play


def test_only_a_game_played_to_its_end_by_the_whole_group_has_a_score():
    assert [game_results(games(reward)).tolist() for reward in (0.1, 0, -5)] == [[1], [0.5], [0]]
    assert not len(game_results(games(1, interrupted=True)))
    scene = Scene(ALGORITHM, agents=2, group=1)
    scene.step()
    scene.step(reward=1, ended=[0], absent=[0])
    scene.step(reward=1, absent=[0])
    scene.assembler.cut_off(0)  # A crash.
    assert not len(game_results(scene.assembler.take()))


def test_a_rating_moves_by_the_surprise_and_the_opponents_by_as_much():
    own = league(play_against_latest_model_ratio=0)
    play = self_play(("A", own, 0), ("A", own, 1))
    own.latest.rating = 1600
    play.note_learning_team(PolicyId("A", 0), games(-1))
    assert own.latest.rating == pytest.approx(1600 - 10 / 11)
    assert own.snapshots[0].rating == pytest.approx(1200 + 10 / 11)


def test_beating_ones_own_latest_weights_proves_nothing():
    own = league(play_against_latest_model_ratio=1)
    self_play(("A", own, 0), ("A", own, 1)).note_learning_team(PolicyId("A", 0), games(1))
    assert own.latest.rating == 1200


def test_snapshots_swaps_and_turns_come_after_more_than_their_steps():
    own = league(
        save_steps=2, swap_steps=3, team_change=7, window=2, play_against_latest_model_ratio=0
    )
    play = self_play(("A", own, 0), ("A", own, 1))
    turns = []
    for _ in range(8):
        play.note_learning_team(PolicyId("A", 0), games(0))
        play.note_opponent(PolicyId("A", 1), games(0))
        turns.append((play.next_team(["A"]), [policy_id.team for policy_id, _ in play.swaps()]))
    assert turns == [*[(None, [])] * 3, (None, [1]), *[(None, [])] * 3, (1, [1])]
    assert [snapshot.weights for snapshot in own.snapshots] == [1, 2]


def test_a_team_that_has_finished_hands_over_for_good():
    play = self_play(("A", league(team_change=1), 0), ("B", league(team_change=1), 1))
    assert play.next_team(["B"]) == 1
    play.change_team(1)
    play.note_learning_team(PolicyId("B", 1), games(0, steps=5))
    assert play.next_team(["B"]) is None


def play_rounds(play, own_reward, other_reward, rounds=100):
    own, other = games(own_reward), games(other_reward)
    for _ in range(rounds):
        play.note_learning_team(PolicyId("A", 0), own)
        play.note_opponent(PolicyId("A", 1), other)
    play.next_team(["A"])


@pytest.mark.parametrize(
    ("own_reward", "other_reward", "warning"),
    [(1, -1, None), (-1, -1, "ELO falls"), (1, 0, "ELO rises"), (0, 0, "no win or loss")],
)
def test_a_rating_shows_skill_only_if_one_teams_win_is_the_others_loss(
    own_reward, other_reward, warning, said
):
    own = league(play_against_latest_model_ratio=0, save_steps=10**6, team_change=10**6)
    play_rounds(self_play(("A", own, 0), ("A", own, 1)), own_reward, other_reward, rounds=500)
    warnings = [record.getMessage() for record in said.records if record.levelname == "WARNING"]
    assert [warning in text for text in warnings] == [True] * bool(warning)
    (resumed := league()).load_state(own.state())
    assert own.skill == resumed.skill == (None if warning else own.latest.rating)


def test_the_rating_counts_again_once_games_have_winners():
    own = league(play_against_latest_model_ratio=0, save_steps=10**6, team_change=10**6)
    play = self_play(("A", own, 0), ("A", own, 1))
    play_rounds(play, -1, -1)
    assert own.skill is None
    play_rounds(play, 1, -1)
    assert own.skill == own.latest.rating


def test_opponents_act_with_one_snapshot_after_another(project, monkeypatch):
    def duel(t, _):
        return [
            Step(agent, [team, t % 3], 1 - 2 * team, done, team=team)
            for team in (0, 1)
            for agent in range(4 * team, 4 * team + 4)
            for done in (True, False)
        ]

    def bias(weights):
        return tuple(
            next(each for key, each in weights.items() if "head.continuous.mean.b" in key).tolist()
        )

    acted, choose = {0: [], 1: []}, Policy.choose
    loaded, load = {}, Policy.load

    def note_weights(policy, weights, *rest, **options):
        loaded[policy] = bias(weights)
        load(policy, weights, *rest, **options)

    def spy(policy, observations, *rest):
        acted[int(observations[0][0, 0])].append(loaded[policy])
        return choose(policy, observations, *rest)

    monkeypatch.setattr(Policy, "load", note_weights)
    monkeypatch.setattr(Policy, "choose", spy)
    league = {"save_steps": 100, "swap_steps": 30, "team_change": 10**6, "window": 50}
    league["play_against_latest_model_ratio"] = 0
    hyper = {"buffer_size": 32, "batch_size": 32}
    train(project, duel, max_steps=800, self_play=league, hyperparameters=hyper)
    snapshots = [
        bias(each["weights"]) for each in project.checkpoint("A")["self_play"]["snapshots"]
    ]
    assert len(set(snapshots)) == len(snapshots) > 5
    assert set(acted[1]) <= set(snapshots) <= set(acted[0]) | {snapshots[-1]}
    opponents = [snapshots.index(each) for each in acted[1]]
    assert len(set(opponents)) > 3
    assert opponents != sorted(opponents), "older ones get their turns too"
    assert not set(acted[0]) <= set(snapshots), "the learning team acts with its latest weights"


SETTINGS = {"save_steps": 700, "swap_steps": 600, "team_change": 1500, "window": 3}
SETTINGS["play_against_latest_model_ratio"] = 0


def test_only_the_learning_team_counts_and_the_league_survives_a_resume(project, said):
    project.configure(name="Duel", max_steps=2500, self_play=SETTINGS)
    project.train("--seed", 1, scene="duel")
    before = project.checkpoint("Duel")["self_play"]
    assert stub_reports(project.reports, "progress")[-1]["agent_steps"] > 2 * 2500
    assert len(stub_reports(project.reports, "reset")) == said.text.count("learns now") == 1
    assert (len(before["snapshots"]), before["learning_team"]) == (3, 1)
    assert project.status()["Duel"]["elo"] == before["elo"] != 1200
    assert "Training. ELO: 1" in said.text

    project.train("--resume", scene="duel")
    after = project.checkpoint("Duel")["self_play"]
    for old, new in zip(before.pop("snapshots"), after.pop("snapshots"), strict=True):
        assert same_weights(old["weights"], new["weights"])
        assert old["rating"] == new["rating"]
    del before["steps_since"]["swap"], after["steps_since"]["swap"]  # Opponents are drawn anew.
    assert after == before


@pytest.mark.slow
def test_in_an_asymmetric_game_both_behaviors_get_their_turns(project, said):
    project.configure(name=None, max_steps=2000, self_play=SETTINGS)
    result = project.train(scene="duel", stub=["--behavior-name", "A", "--behavior-name", "B"])
    assert min(result.steps["A"], result.steps["B"]) > 2000
    assert said.text.count("learns now") == 3
