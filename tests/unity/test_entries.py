import math

import numpy as np
import pytest
from mlagents_envs.base_env import ActionSpec, DimensionProperty, ObservationType

from simherd.specs import split_behavior_key
from tests.unity import wire
from tests.unity.session import Session, raises_failure
from tests.unity.wire import BEHAVIOR, agent, vector


def test_decisions_and_terminals_keep_their_own_values_in_any_order():
    decisions, terminals = Session().step(
        agent(5, vector(1, 2), reward=-1, done=True, interrupted=True, group=2, shared=4),
        agent(0, vector(3, 4)),
        agent(-9, vector(5, 6), reward=2, done=True),
        agent(300, vector(7, 8), reward=0.5, group=1, shared=-3),
    )

    def columns(steps):
        arrays = steps.agent_id, steps.obs[0], steps.reward, steps.group_id, steps.group_reward
        return [array.tolist() for array in arrays]

    assert columns(decisions) == [[0, 300], [[3, 4], [7, 8]], [0, 0.5], [0, 1], [0, -3]]
    assert columns(terminals) == [[5, -9], [[1, 2], [5, 6]], [-1, 2], [2, 0], [4, 0]]
    assert terminals.interrupted.tolist() == [True, False]
    assert decisions.action_mask is None
    assert decisions.obs[0].dtype == decisions.reward.dtype == np.float32


def test_a_behavior_appears_late_after_empty_lists_and_with_a_terminal_entry():
    session, late = Session(), "My Behavior?team=1"
    walker = [agent(0, vector(1))]
    first = session.receive(wire.step({BEHAVIOR: walker, late: []}, [wire.brain()]))
    assert list(first) == list(session.codec.specs) == [BEHAVIOR]

    ending = [agent(1, vector(1, 2, 3), done=True)]
    steps = session.receive(wire.step({BEHAVIOR: [], late: ending}, [wire.brain(late, 1, [2])]))
    ((decisions, terminals),) = steps.values()
    assert session.codec.specs[late].action_spec == ActionSpec(1, (2,))
    assert (decisions.obs[0].shape, decisions.action_mask) == ((0, 3), None)
    assert terminals.agent_id.tolist() == [1]
    assert session.act({}) == wire.reply({})


@pytest.mark.parametrize(("ends_first", "superseded"), [(True, {}), (False, {BEHAVIOR: [1]})])
def test_one_id_twice(ends_first, superseded):
    session = Session()
    twice = [agent(0, vector(2)), agent(0, vector(3), done=True)]
    decisions, terminals = session.step(agent(4, vector(1)), *twice[:: -1 if ends_first else 1])
    assert (decisions[0].obs[0], terminals[0].obs[0]) == (2, 3)
    assert session.superseded == superseded
    assert session.act({}) == wire.reply({BEHAVIOR: [wire.action([0, 0])] * 2})


def test_masks_that_are_absent_or_of_another_length_allow_everything():
    session = Session(brains=[wire.brain(branches=[3, 0, 2])])
    decisions, _ = session.step(
        agent(0, vector(0)),
        agent(1, vector(0), mask=[1, 1, 1, 1, 1], done=True),
        agent(2, vector(0), mask=[0, 1, 0, 1, 0]),
        agent(3, vector(0), mask=[1, 1]),
    )
    assert [mask.tolist() for mask in decisions.action_mask] == [
        [[0, 0, 0], [0, 1, 0], [0, 0, 0]],
        [[], [], []],
        [[0, 0], [1, 0], [0, 0]],
    ]
    decisions, _ = session.step(agent(0, vector(0)))
    assert decisions.action_mask[0].tolist() == [[False] * 3]


def test_sensors_keep_their_order_and_description():
    session = Session()
    entities = wire.observation([2, 3], range(6), properties=[4, 1], name="Z")
    goal = wire.observation([1], [1], goal=True, name="A")
    decisions, _ = session.step(agent(0, entities, goal, wire.observation([0])))
    assert [values.tolist() for values in decisions.obs] == [[[[0, 1, 2], [3, 4, 5]]], [[1]], [[]]]
    assert [tuple(sensor) for sensor in session.spec.observation_specs[:2]] == [
        ((2, 3), (DimensionProperty.VARIABLE_SIZE, 1), ObservationType.DEFAULT, "Z"),
        ((1,), (DimensionProperty.UNSPECIFIED,), ObservationType.GOAL_SIGNAL, "A"),
    ]


def test_fields_of_a_later_package_are_skipped():
    decisions, _ = Session().step(agent(1, vector(2) + wire.blob(30, b"new")) + wire.integer(31, 5))
    assert decisions.obs[0].tolist() == [[2]]


@pytest.mark.parametrize(
    ("value", "shown"), [(math.nan, "NaN"), (math.inf, "inf"), (-math.inf, "-inf")]
)
@pytest.mark.parametrize("done", [False, True])
def test_a_value_that_is_not_finite_is_located(value, shown, done):
    healthy = agent(3, vector(0), vector(0, 0, 0))
    with raises_failure(
        "nan-data", f"Agent 8 sent {shown} at index 2", BEHAVIOR, "sensor 1 (Speed)"
    ):
        Session().step(agent(8, vector(0), vector(0, 0, value), done=done), healthy)
    for field, words in (("reward", "the reward"), ("shared", "the group reward")):
        with raises_failure("nan-data", f"Agent 8 sent {shown} as {words}", BEHAVIOR):
            Session().step(
                agent(8, vector(0), vector(0, 0, 0), done=done, **{field: value}), healthy
            )


@pytest.mark.parametrize(
    ("sensors", "words"),
    [
        ([vector(1, 2, 3)], "sensor 0 (Speed), agent 6 sent shape [3], not [2]"),
        ([wire.observation([2], [1])], "agent 6 sent 1 values where its shape [2] declares 2"),
        ([vector(1, 2), vector(1)], "Agent 6 of behavior Walker?team=0 has 2 sensors"),
        ([], "has 0 sensors, where its first agent had 1"),
    ],
)
def test_a_changed_size_is_located(sensors, words):
    session = Session()
    session.step(agent(0, vector(1, 2)))
    with raises_failure("obs-size", BEHAVIOR, words):
        session.step(agent(0, vector(1, 2)), agent(6, *sensors))


@pytest.mark.parametrize("shape", [[], [-1], [2**20, 2**20], [1] * 70])
def test_an_impossible_shape_is_refused(shape):
    with raises_failure("bad-message", BEHAVIOR, "shape"):
        Session().observe(wire.observation(shape, [1]))


@pytest.mark.parametrize("actions", [{"continuous": -1}, {"branches": [-2]}, {"branches": [2**30]}])
def test_an_impossible_action_spec_is_refused(actions):
    with raises_failure("bad-behavior", BEHAVIOR):
        Session(brains=[wire.brain(**actions)]).observe(vector(0))


def test_agents_need_brain_parameters():
    with raises_failure("bad-message", BEHAVIOR, "brain parameters"):
        Session(brains=[]).observe(vector(0))


@pytest.mark.parametrize(
    ("key", "parts"),
    [
        ("My Behavior?team=12", ("My Behavior", 12)),
        ("A?team=1?team=-2", ("A?team=1", -2)),
        ("Old", ("Old", 0)),
        ("A?team=red", ("A?team=red", 0)),
        pytest.param("A?team=" + "9" * 5000, ("A?team=" + "9" * 5000, 0), id="endless team"),
    ],
)
def test_behavior_keys(key, parts):
    assert split_behavior_key(key) == parts
