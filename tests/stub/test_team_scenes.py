"""The scenes for groups, self-play, sparse rewards and throughput."""

import numpy as np
import pytest

from simherd.unity.messages import communicator_pb2 as pb
from tests.stub.games import Game, announced, pixels, start
from tests.stub.harness import entries, vector
from unity_stub import baselines
from unity_stub.scenes import maze

RESCUE, DUEL_0, DUEL_1 = "Rescue?team=0", "Duel?team=0", "Duel?team=1"


def choose(key, *choices):
    return {key: {"value": [{"discrete_actions": [choice]} for choice in choices]}}


def watched(game):
    episodes = []
    game.academy.on_episode = episodes.append
    return episodes


def rescue_with_lever_at(slot):
    """One group, whose first message is yet to come."""
    for seed in range(100):
        first, second = (Game("rescue", seed=seed, flags="--agents 3") for _ in range(2))
        if vector(entries(first.run(2)[1], RESCUE)[slot])[2]:
            return second
    raise AssertionError("the lever never falls there")


@pytest.mark.parametrize(
    ("scene", "random", "expert"), [("rescue", 0.23, 1), ("duel", -0.9, 0.86), ("maze", 0, 1)]
)
def test_the_baselines(scene, random, expert):
    (baseline,) = baselines.measure(scene, episodes=150).values()
    assert baseline[:2] == pytest.approx((random, expert), abs=0.1)


def test_the_one_who_opens_the_gate_leaves_before_the_reward():
    game = rescue_with_lever_at(0)
    episodes = watched(game)
    messages = [game.next(agent_actions=choose(RESCUE, 1, 0)), *game.run(6)]
    sent = [entries(message, RESCUE) for message in messages]
    assert [[(e.id, e.done, e.group_reward) for e in step] for step in sent] == [
        [(0, False, 0), (1, False, 0)],
        [(0, True, 0), (1, False, 0), (2, False, 0)],
        *[[(1, False, 0), (2, False, 0)]] * 3,
        [(1, True, 1), (2, True, 1), (1, False, 0), (3, False, 0)],
        [(1, False, 0), (3, False, 0), (4, False, 0)],
    ]
    assert {(e.group_id, e.max_step_reached) for step in sent for e in step} == {(1, False)}
    assert [e.reward for e in sent[1]] == pytest.approx([0, 0.01, 0])
    assert [vector(e)[1] for e in sent[1]] == [1, 1, 1]
    assert [(episode.reward, episode.length) for episode in episodes] == [(1, 5)]


@pytest.mark.parametrize(
    ("choices", "reward", "length"),
    [
        ([(0, 0), (0, 0, 1)], 1, 5),
        ([(1, 0), (0, 1)], 0.5, 5),
        ([(1, 1), (1,)], 0, 2),
        ([(1, 0)], 0, 5),
        ([(0, 0), (0, 0, 0), (0, 0, 1)], 0, 5),
    ],
    ids=["lever", "two", "all", "another", "too late"],
)
def test_the_group_is_judged_once(choices, reward, length):
    game = rescue_with_lever_at(2)
    episodes = watched(game)
    for step in choices:
        game.next(agent_actions=choose(RESCUE, *step))
    game.run(5 - len(choices))
    assert [(episode.reward, episode.length) for episode in episodes] == [(reward, length)]


def test_a_reset_restarts_the_group_and_brings_back_its_dead():
    game = rescue_with_lever_at(0)
    game.next(agent_actions=choose(RESCUE, 1, 0))
    game.next(command=pb.RESET)
    after, later = (entries(message, RESCUE) for message in game.run(2))
    assert [(e.id, e.done, *vector(e)[:2]) for e in after] == [(i, False, 0, 0) for i in (1, 2, 3)]
    assert [e.id for e in later] == [1, 2, 3]


def test_a_duel_is_zero_sum_and_pays_only_at_its_real_end():
    game = start("duel", scripted_opponent=1)
    *before, last = game.run(21)
    sent = [e for message in before for key in (DUEL_0, DUEL_1) for e in entries(message, key)]
    assert not any(e.done or e.reward for e in sent)
    ours, theirs = ([e for e in entries(last, key) if e.done] for key in (DUEL_0, DUEL_1))
    assert len(ours) == 16
    for one, other in zip(ours, theirs, strict=True):
        assert one.reward == -other.reward == np.sign(vector(one)[6])
        assert not one.max_step_reached
        assert (vector(one)[:4] == vector(other)[[2, 3, 0, 1]]).all()


@pytest.mark.parametrize("scripted", [0, 1])
def test_the_scripted_opponent_ignores_its_actions(scripted):
    def play(move):
        game = start("duel", scripted_opponent=scripted)
        return game.run(4, agent_actions=choose(DUEL_1, *[move] * 16))

    assert (play(0) == play(3)) == bool(scripted)


def test_a_reset_restarts_every_duel():
    game = Game("duel")
    game.run(7)
    game.next(command=pb.RESET)
    assert not any(vector(e)[6:].any() for e in entries(game.next(), DUEL_1))


@pytest.mark.parametrize(
    ("scene", "flags", "keys"),
    [
        ("duel", "--behavior-name A", ["A?team=0", "A?team=1"]),
        ("duel", "--behavior-name A --behavior-name B", ["A?team=0", "B?team=1"]),
        ("load", "", ["Load?team=0"]),
        (
            "load",
            "--behavior-name A --behavior-name Load --behavior-name C --teams 2",
            [f"{name}?team={team}" for name in ("A", "Load", "C") for team in (0, 1)],
        ),
    ],
)
def test_behavior_names_reach_the_wire(scene, flags, keys):
    assert [brain.brain_name for brain in announced(Game(scene, flags=flags).next())] == keys


def test_random_play_almost_never_solves_the_maze():
    index = {cell: number for number, cell in enumerate(maze.CELLS)}
    step = np.zeros((len(index), len(index)))
    for cell in index:
        for move in range(4):
            step[index[cell], index[cell if cell == maze.GOAL else maze.walk(cell, move)]] += 1 / 4
    chance = np.linalg.matrix_power(step, maze.TIME_LIMIT)[index[maze.START], index[maze.GOAL]]
    assert 0 < chance < 1 / 20_000
    assert 20 <= maze.DISTANCES[maze.START] <= 24


def test_the_maze_interrupts_at_its_time_limit():
    *before, last = Game("maze", flags="--agents 1").run(maze.TIME_LIMIT + 1)
    assert not any(e.done for message in before for e in entries(message, "Maze?team=0"))
    ending, _ = entries(last, "Maze?team=0")
    assert (ending.max_step_reached, ending.reward, vector(ending).sum()) == (True, 0, 1)


@pytest.mark.parametrize(
    ("flags", "shapes", "continuous", "branches"),
    [
        ("", [[8]], 2, []),
        ("--observations 32 --branches 3,3", [[32]], 0, [3, 3]),
        ("--observations 0 --camera 40x30 --continuous 1 --branches 5", [[3, 30, 40]], 1, [5]),
    ],
)
def test_the_flags_shape_the_load(flags, shapes, continuous, branches):
    message = Game("load", flags=flags).next()
    (brain,) = announced(message)
    assert brain.action_spec.num_continuous_actions == continuous
    assert brain.action_spec.discrete_branch_sizes == branches
    assert [seen.shape for seen in entries(message, "Load?team=0")[0].observations] == shapes


def test_the_load_camera_sees_blocks_on_a_floor():
    sent = entries(Game("load", flags="--camera 84x84").next(), "Load?team=0")
    assert len({e.observations[0].compressed_data for e in sent}) > 1
    assert 2 <= len(np.unique(pixels(sent[0].observations[0]).reshape(-1, 3), axis=0)) <= 6


@pytest.mark.parametrize(("flag", "ids"), [("", 12), ("--new-ids", 36)])
def test_load_games_end_together_at_staggered_steps(flag, ids):
    game = Game("load", flags=f"--agents 6 --group-size 3 --teams 2 --episode-length 4 {flag}")
    endings, seen = [], set()
    for message in game.run(9):
        sent = [e for team in (0, 1) for e in entries(message, f"Load?team={team}")]
        seen |= {e.id for e in sent}
        assert sum(not e.done for e in sent) == 12
        assert all(e.reward == e.group_reward and abs(e.reward) == e.done for e in sent)
        assert sum(e.reward for e in sent) == 0
        endings.append([e.group_id for e in sent if e.done])
    first, second = [1, 1, 1, 2, 2, 2], [3, 3, 3, 4, 4, 4]
    assert endings == [[], *[[], second, [], first] * 2]
    assert len(seen) == ids
