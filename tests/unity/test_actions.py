import numpy as np
import pytest
from mlagents_envs.base_env import ActionSpec, ActionTuple

from simherd.errors import ActionError
from tests.unity import wire
from tests.unity.session import Session
from tests.unity.wire import BEHAVIOR, action, agent, vector


def two_deciding(brain, *versions):
    session = Session(*versions, brains=[brain])
    session.step(agent(9, vector(0)), agent(4, vector(0), done=True), agent(2, vector(0)))
    return session


def rows(continuous=None, discrete=None):
    parts = (None if part is None else np.array(part) for part in (continuous, discrete))
    return {BEHAVIOR: ActionTuple(*parts)}


@pytest.mark.parametrize(
    ("continuous", "branches", "given", "sent"),
    [
        (2, [], rows([[1, -7.5], [0, 2]]), [action([1, -7.5]), action([0, 2])]),
        (2, [], rows(np.array([[1.0, 2], [3, 4]]).T), [action([1, 3]), action([2, 4])]),
        (0, [300, 2], rows(None, [[299, 0], [0, 1]]), [action([], [299, 0]), action([], [0, 1])]),
        (1, [3], rows([[0.5], [1]], [[2], [0]]), [action([0.5], [2]), action([1], [0])]),
        (0, [0, 2], rows(None, [[0, 1], [0, 0]]), [action([], [0, 1]), action([], [0, 0])]),
        (1, [3], {}, [action([0], [0])] * 2),
        (0, [], {}, [action()] * 2),
    ],
    ids=["continuous", "transposed", "discrete", "hybrid", "empty branch", "left out", "none"],
)
def test_each_decision_gets_its_row(continuous, branches, given, sent):
    session = two_deciding(wire.brain(continuous=continuous, branches=branches))
    assert session.act(given) == wire.reply({BEHAVIOR: sent})


def test_an_old_communicator_gets_continuous_actions_in_its_own_field():
    session = two_deciding(wire.old_brain([2], continuous=True), "1.0.8", "1.0.0")
    assert session.spec.action_spec == ActionSpec(2, ())
    values = [[1, 2], [3, 4]]
    sent = [action(row, deprecated=row) for row in values]
    assert session.act(rows(values)) == wire.reply({BEHAVIOR: sent})


def test_an_old_communicator_gets_discrete_actions_as_floats():
    session = two_deciding(wire.old_brain([3, 2], continuous=False), "1.6.0-preview", "1.2.0")
    assert session.spec.action_spec == ActionSpec(0, (3, 2))
    values = [[2, 1], [0, 0]]
    sent = [action(discrete=row, deprecated=row) for row in values]
    assert session.act(rows(None, values)) == wire.reply({BEHAVIOR: sent})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.zeros((2, 1)), "takes {behavior: ActionTuple}, not ndarray"),
        ({BEHAVIOR: np.zeros((2, 1))}, "needs an ActionTuple, not ndarray"),
        ({"Walker": ActionTuple()}, "no behavior 'Walker'; there are ['Walker?team=0']"),
        (rows([[0]], [[0]]), "continuous actions must have shape (2, 1), not (1, 1)"),
        (rows([0, 0], [[0], [0]]), "shape (2, 1), not (2,)"),
        (rows([[0], [0]]), "discrete actions must have shape (2, 1), not (2, 0)"),
        (rows([[0], [np.nan]], [[0], [0]]), "action 0 in row 1 of behavior Walker?team=0 is nan"),
        (rows([[np.inf], [0]], [[0], [0]]), "is inf. The policy is at fault"),
        (rows([[0], [0]], [[0], [3]]), "has 3 actions, but row 1 chooses action 3"),
        (rows([[0], [0]], [[-1], [0]]), "row 0 chooses action -1"),
    ],
)
def test_wrong_actions_are_refused_and_can_be_corrected(given, words):
    session = two_deciding(wire.brain(continuous=1, branches=[3]))
    with pytest.raises(ActionError) as caught:
        session.act(given)
    assert words in str(caught.value)
    assert session.act({}) == wire.reply({BEHAVIOR: [action([0], [0])] * 2})


def test_a_behavior_with_no_decisions_takes_only_empty_actions():
    session = Session()
    session.step(agent(0, vector(0), done=True))
    with pytest.raises(ActionError, match="has 0 deciding agents"):
        session.act(rows([[1, 2]]))
    assert session.act({BEHAVIOR: session.spec.action_spec.empty_action(0)}) == wire.reply({})
