"""What a Gymnasium environment or a BaseEnv returns reaches a policy as meant, or is named."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

from simherd import ActionTuple, EnvManager, EventKind
from tests.python_envs.envs import Scripted, Teams

IMAGE = spaces.Box(0, 255, (4, 4, 1), np.uint8)
ONE = spaces.Box(-9, 9, (1,))


def play(factory, *actions):
    """The last event, after these actions or a failure."""
    with EnvManager([factory], in_process=True, images="uint8") as herd:
        event = herd.poll()[-1]
        for action in actions:
            if event.kind is EventKind.STEP:
                herd.act(event, dict.fromkeys(event.steps, action) if action else {})
                event = herd.poll()[-1]
        return event


def decisions_of(factory):
    return next(iter(play(factory).steps.values()))[0]


def reached(wrap, space):
    got = []
    ends = (ActionTuple(np.full((1, 1), end)) for end in (-1.0, 1.0))
    play(lambda: wrap(Scripted(actions=space, got=got)), *ends)
    return [float(action[0]) for action in got]


@pytest.mark.parametrize(
    ("wrap", "ends"),
    [
        (wrappers.ClipAction, [-5, 7]),
        (lambda env: wrappers.TimeLimit(wrappers.ClipAction(wrappers.ClipAction(env)), 9), [-5, 7]),
        (lambda env: wrappers.NormalizeObservation(wrappers.ClipAction(env)), [-5, 7]),
        (
            lambda env: wrappers.ClipAction(wrappers.RescaleAction(env, *np.float32([0, 1]))),
            [-5, 7],
        ),
    ],
)
def test_behind_clip_action_the_whole_range_is_reached(wrap, ends, said):
    assert reached(wrap, spaces.Box(-5, 7, (1,))) == pytest.approx(ends)
    assert said.messages == []


def test_the_range_is_not_looked_for_behind_a_wrapper_that_changes_actions(said):
    def wrap(env):
        return wrappers.TransformAction(wrappers.ClipAction(env), lambda action: 2 * action, None)

    assert reached(wrap, spaces.Box(-5, 7, (1,))) == [-2, 2]
    assert "is unbounded" in said.text


@pytest.mark.parametrize(
    ("low", "high", "ends"),
    [
        (-np.inf, np.inf, [-1, 1]),
        (0, np.inf, [0, 1]),
        (5, np.inf, [5, 7]),
        (-np.inf, -3, [-5, -3]),
        (np.finfo("f").min, np.finfo("f").max, [-1, 1]),
    ],
)
def test_an_unbounded_action_is_named_with_the_range_that_it_gets(low, high, ends, said):
    assert reached(lambda env: env, spaces.Box(low, high, (1,))) == ends
    assert f"value 0 will stay within {ends[0]}..{ends[1]}." in said.text


def test_an_integer_box_reaches_both_ends():
    assert reached(lambda env: env, spaces.Box(-3, 200, (1,), np.int16)) == [-3, 200]


@pytest.mark.parametrize(
    ("space", "observation", "seen", "warning"),
    [
        (ONE, 3.0, [3], None),
        (ONE, torch.ones(1, 1, requires_grad=True), [1], None),
        (spaces.Box(0, 9, (1,), np.uint8), [0.5], [0.5], None),
        (spaces.MultiBinary(2), [0.5, 1], [0.5, 1], None),
        (spaces.Discrete(3, start=-1), np.array([1.0]), [0, 0, 1], None),
        (spaces.MultiDiscrete([2, 2], start=[5, 0]), [6, 0], [0, 1, 1, 0], None),
        (spaces.Discrete(3), -1, [0, 0, 0], "outside Discrete(3)"),
        (spaces.MultiDiscrete([2, 2]), [2, 1], [0, 0, 0, 1], "outside MultiDiscrete"),
        (spaces.Box(0, 2**40, (1,), np.int64), [2**24 + 1], [2**24], "float32 cannot hold"),
        (spaces.Dict(a=ONE), {"a": [1], "b": [2]}, [1], "the keys ['b']"),
        (IMAGE, np.ones((4, 4)), [1] * 16, None),
        (IMAGE, np.full((4, 4, 1), 99.9), [100] * 16, "rounded and clipped"),
        (IMAGE, np.full((4, 4, 1), 256), [255] * 16, "rounded and clipped"),
        (spaces.Box(0, 1, (4, 4, 1), np.uint8), np.ones((4, 4, 1)), [1] * 16, "nearly black"),
        (spaces.Box(0, 1, (20, 20, 1)), np.ones((20, 20, 1)), [1] * 400, "no convolutions"),
        (spaces.Box(0, 255, (2, 2, 20), np.uint8), np.ones((2, 2, 20)), [1] * 80, "2 channels"),
    ],
)
def test_an_observation_keeps_its_values_or_is_warned_of(space, observation, seen, warning, said):
    decisions = decisions_of(partial(Scripted, space, observation=observation))
    assert decisions.obs[0].ravel().tolist() == seen
    assert [warning in message for message in said.messages] == [True] * bool(warning)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    ("factory", "code", "words"),
    [
        (partial(Scripted, IMAGE, None, np.full((4, 4, 1), 0.7)), "obs-size", "uint8 image, but"),
        (partial(Scripted, observation=[1e300]), "nan-data", "1e+300 at index 0 of its obs"),
        (partial(Scripted, reward=-1e300), "nan-data", "too large for float32"),
        (partial(Scripted, info={"action_mask": [0, -np.inf]}), "bad-behavior", "not 0s and 1s"),
        (partial(Scripted, info={"action_mask": [1]}), "bad-behavior", "1 values for 2"),
        (partial(Teams, agent_id=np.zeros(2)), "bad-behavior", "have the agent_id 0"),
        (partial(Teams, agent_id=["a", "b"]), "obs-size", "agent_id holds something other"),
        (partial(Teams, obs=[np.ones((2, 2))] * 2), "obs-size", "2 arrays, but 1 sensors"),
        (partial(Teams, reward=np.full(2, 1e300)), "nan-data", "too large for float32"),
        (partial(Teams, action_mask=[np.ones((2, 1))]), "bad-behavior", "[(2, 2), (2, 3)] are"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(factory, code, words):
    cause = play(factory, None).cause
    assert (cause.code, words in cause.summary) == (code, True), cause.summary


def test_an_ending_is_read_from_arrays_and_needs_no_observation_or_mask():
    class Ends(Scripted):
        def step(self, action):
            return None, torch.tensor([2.0]), np.array([True]), [False], {"action_mask": [1]}

    _, terminals = play(Ends, None).steps["Ends"]
    assert (terminals.reward.tolist(), terminals.interrupted.tolist()) == ([2], [False])
    assert len(play(partial(Scripted, terminated=[False]), None).steps["Scripted"][1]) == 0


class Masked(Scripted):
    mask = (True, False)

    def action_masks(self):
        return self.mask


MIXED = spaces.Dict(a=spaces.Discrete(2), b=ONE, c=spaces.MultiDiscrete([2, 2]))


@pytest.mark.parametrize(
    ("factory", "forbidden"),
    [
        (partial(Scripted, info={"action_masks": np.int8([0, 1])}), [1, 0]),
        (partial(Scripted, info={"action_mask": None}), [0, 0]),
        (lambda: wrappers.TimeLimit(Masked(), 5), [0, 1]),
        (
            partial(
                Scripted,
                spaces.Dict(action_mask=spaces.MultiBinary(2)),
                observation={"action_mask": [0, 1]},
            ),
            [1, 0],
        ),
        (
            partial(
                Scripted, None, MIXED, info={"action_mask": {"c": ([1, 0], [0, 1]), "b": None}}
            ),
            [0, 0, 0, 1, 1, 0],
        ),
        (partial(Teams, action_mask=[[[1, 0]], [[0, 0, 1], [0, 1, 0]]]), [1, 0, 0, 0, 1]),
    ],
)
def test_a_mask_is_used_wherever_it_is_offered(factory, forbidden, said):
    assert np.hstack(decisions_of(factory).action_mask)[0].tolist() == forbidden
    assert said.messages == []


@pytest.mark.parametrize(
    ("mask", "words"), [([1, 1, 1], "is not used as a mask"), ([0, 0], "forbids every action")]
)
def test_a_mask_that_is_of_no_use_is_warned_of(mask, words, said, monkeypatch):
    monkeypatch.setattr(Masked, "mask", mask)
    assert play(Masked, None).kind is EventKind.STEP
    assert [words in message for message in said.messages] == [True]


def test_what_is_only_named_like_a_mask_does_not_stop_an_environment(said, monkeypatch):
    monkeypatch.setattr(Masked, "action_masks", lambda self, player: [1, 0])
    for factory in (Masked, partial(Scripted, info={"action_masks": [1, 0, 1]})):
        assert np.hstack(decisions_of(factory).action_mask).tolist() == [[False, False]]
    assert ["is not used as a mask" in message for message in said.messages] == [True, True]


def test_an_empty_dict_is_a_false_flag_and_bfloat16_is_a_number():
    half = torch.tensor([0.5], dtype=torch.bfloat16)
    event = play(partial(Scripted, observation=half, reward=half, truncated={}), None)
    decisions, terminals = event.steps["Scripted"]
    assert (decisions.obs[0].item(), decisions.reward.item(), len(terminals)) == (0.5, 0.5, 0)


def test_a_base_env_shows_its_own_ids_and_is_told_if_they_are_cut(said):
    assert [steps[0].agent_id.tolist() for steps in play(Teams).steps.values()] == [[0, 1]] * 2
    assert said.messages == []
    play(partial(Teams, agent_id=np.array([1, 2**40])))
    assert "agent_id has values that do not fit int32" in said.text


def test_a_vector_environment_of_one_is_taken_as_that_one():
    assert decisions_of(lambda: gymnasium.make_vec("CartPole-v1", 1)).obs[0].shape == (1, 4)
