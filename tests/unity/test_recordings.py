"""Connections recorded from Unity's own C# client, replayed against a real herd."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from simherd import Outcome, UnityEditor, UnityListener
from simherd.side_channels import StatsAggregationMethod, StatsSideChannel
from tests.unity.replay import replay

QUADRANT_COLOUR = np.array([250, 180, 90]).reshape(3, 1, 1)
UNKNOWN_CHANNEL = "621f0a70-4f87-11ea-a6bf-784f4387d1f7"


@pytest.fixture
def play(corpus, tmp_path, free_port, said):
    """Also checks what holds for every recording."""

    def play(name, package, source=UnityListener, warns_of=(), **settings):
        run = replay(corpus / "wire" / f"{name}.jsonl", source(free_port), tmp_path, **settings)
        assert run.versions == {"package": package, "communicator": "1.5.0"}
        assert [event.first for event in run.steps] == [True] + [False] * (len(run.steps) - 1)
        assert list(map(outline, run.replies)) == list(map(outline, run.recorded_replies))
        warnings = [each.getMessage() for each in said.records if each.levelno >= logging.WARNING]
        assert len(warnings) == len(warns_of), warnings
        assert all(word in warning for word, warning in zip(warns_of, warnings, strict=True))
        return run

    return play


def outline(reply):
    """All of a reply that the client relies on, less the values of the actions."""
    handshake_reply, step = reply.unity_input.rl_initialization_input, reply.unity_input.rl_input
    actions = {
        behavior: [(len(one.continuous_actions), len(one.discrete_actions)) for one in agents.value]
        for behavior, agents in step.agent_actions.items()
        if agents.value
    }
    return (
        reply.header.status,
        handshake_reply.communication_version,
        handshake_reply.capabilities,
        step.command,
        actions,
    )


def layout(spec):
    actions = spec.action_spec
    shapes = [sensor.shape for sensor in spec.observation_specs]
    return shapes, actions.continuous_size, actions.discrete_branches


def assert_quit(run):
    assert [(event.cause.code, event.outcome) for event in run.exits] == [
        ("sim-quit", Outcome.WAITING)
    ]


def assert_shows_the_picture(png, raw):
    """One quadrant has a colour, and any other pixel is (column, row from the bottom, 17)."""
    assert_allclose(raw, png, atol=1e-6)
    rows, columns = np.indices((20, 22))
    background = np.stack([columns, 19 - rows, np.full_like(rows, 17)])
    quadrants = 2 * (rows >= 10) + (columns >= 11)
    pictures = [np.where(quadrants == each, QUADRANT_COLOUR, background) for each in range(4)]
    assert any(np.allclose(255 * png, picture, atol=1e-3) for picture in pictures)


@pytest.mark.parametrize(
    ("name", "steps"), [("hybrid-4.0.0", 18), ("hybrid-4.0.0-official-server", 17)]
)
def test_hybrid_actions_masks_and_stats(play, name, steps):
    stats = StatsSideChannel()
    run = play(name, "4.0.0", warns_of=[UNKNOWN_CHANNEL], side_channels=[stats])
    assert {key: layout(spec) for key, spec in run.specs.items()} == {
        "Hybrid?team=0": ([(5,)], 1, (4, 3))
    }
    assert (len(run.steps), run.exits, run.replies[-1].header.status) == (steps, [], 400)

    for step, (decisions, terminals) in enumerate(run.of("Hybrid?team=0")):
        assert decisions.agent_id.tolist() == [0, 1, 2]
        cues = decisions.obs[0][:, 1:]
        assert np.sort(cues).tolist() == [[0, 0, 0, 1]] * 3
        first_branch, second_branch = decisions.action_mask
        assert first_branch.sum(axis=1).tolist() == [1, 1, 1]
        assert not cues[first_branch].any()
        assert second_branch.tolist() == [[True, False, False]] * 3
        assert terminals.interrupted.tolist() == ([True] * 3 if step and step % 4 == 0 else [])

    actions, heard = 3 * (steps - 1), stats.get_and_reset_stats()
    assert {key: [method for _, method in values] for key, values in heard.items()} == {
        "Game/Average": [StatsAggregationMethod.AVERAGE] * actions,
        "Game/Recent": [StatsAggregationMethod.MOST_RECENT] * actions,
        "Game/Sum": [StatsAggregationMethod.SUM] * actions,
        "Game/Histogram": [StatsAggregationMethod.HISTOGRAM] * actions,
    }
    assert {value for value, _ in heard["Game/Recent"]} == {7}
    assert {value for value, _ in heard["Game/Sum"]} == {1}


def test_cameras_and_stacks(play):
    run = play("cameras-4.0.0", "4.0.0")
    assert {key: layout(spec) for key, spec in run.specs.items()} == {
        "Seer?team=0": ([(3, 20, 22), (3, 20, 22), (10, 20, 20), (2, 20, 22)], 0, (4,))
    }
    assert_quit(run)

    steps = run.of("Seer?team=0")
    assert [terminals.interrupted.tolist() for _, terminals in steps] == [[], [], [], [True], []]
    older_grid = older_gray = None
    for step, (decisions, _) in enumerate(steps):
        png, raw, grid, gray = decisions[0].obs
        assert_shows_the_picture(png, raw)
        assert_allclose(gray[1], png.mean(axis=0), atol=1e-6)
        assert np.unique(grid[5:]).tolist() == [0, 1]
        assert grid[5:].sum(axis=0).max() == 1
        is_first_of_episode = step % 3 == 0
        assert_array_equal(grid[:5], 0 if is_first_of_episode else older_grid)
        assert_array_equal(gray[0], 0 if is_first_of_episode else older_gray)
        older_grid, older_gray = grid[5:], gray[1]


def test_groups_in_the_editor(play):
    run = play("groups-editor-3.0.0", "3.0.0", source=UnityEditor)
    assert {key: layout(spec) for key, spec in run.specs.items()} == {
        f"Mate?team={team}": ([(3,)], 0, (3,)) for team in (0, 1)
    }
    assert_quit(run)

    results, disabled = [], []
    for step, event in enumerate(run.steps):
        teams = [event.steps[f"Mate?team={team}"] for team in (0, 1)]
        for group, (decisions, terminals) in enumerate(teams, start=1):
            assert {*decisions.group_id, *terminals.group_id} == {group}
            assert np.sort(decisions.obs[0]).tolist() == [[0, 0, 1]] * len(decisions)
            assert not decisions.group_reward.any()
            assert not terminals.interrupted.any()
        if step % 6 == 0:
            assert [len(decisions) for decisions, _ in teams] == [3, 3]
        if step and step % 6 == 0:
            results.append([set(terminals.group_reward) for _, terminals in teams])
        else:
            (decisions, terminals), (_, other_terminals) = teams
            assert not other_terminals
            assert not set(terminals.agent_id) & set(decisions.agent_id)
            disabled += terminals.agent_id.tolist()
    assert results == [[{-1}, {1}], [{-1}, {1}], [{0}, {0}], [{1}, {-1}]]
    assert disabled == [2, 0, 7]


def test_two_behaviors_of_package_2(play):
    run = play("two-behaviors-2.0.1", "2.0.1", side_channels=[StatsSideChannel()])
    assert {key: layout(spec) for key, spec in run.specs.items()} == {
        "Odd?team=0": ([(1,)], 1, ()),
        "Seer?team=0": ([(3, 20, 22), (3, 20, 22)], 0, (4,)),
    }
    assert_quit(run)

    odd, seers = run.of("Odd?team=0"), run.of("Seer?team=0")
    asking = [decisions.agent_id.tolist() for decisions, _ in odd if decisions]
    assert asking == [[0], [2], [0, 2], [2]]
    assert [decisions.agent_id.tolist() for decisions, _ in seers] == [[1, 3]] * 5
    assert [terminals.reward.tolist() for _, terminals in seers] == [[], [], [], [0, 1], []]
    for agents in (half for step in seers for half in step):
        for agent_id in agents:
            png, raw = agents[agent_id].obs
            assert_shows_the_picture(png, raw)
