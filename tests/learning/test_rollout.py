import numpy as np
import pytest

from simherd.rollouts.rollout import join
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of

MEMORY = {"hidden_units": 16, "memory": {"sequence_length": 4, "memory_size": 4}}


def parts(algorithm):
    """Groups of different sizes, and none. POCA scales by the largest so far, so that is first."""
    made = []
    for number, (agents, group) in enumerate([(4, 1), (3, 0), (2, 1)]):
        scene = Scene(algorithm, agents, time_horizon=3, group=group)
        scene.keys += 100 * number
        scene.steps = 50 * number
        made.append(scene.episodes(4 + number, reward=1 + number))
    return made


@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_a_joined_rollout_is_judged_as_its_parts_are(trainer_type):
    settings = {"trainer_type": trainer_type, "network_settings": MEMORY}
    at_once, in_turn = (new_algorithm(spec_of(ACTIONS["hybrid"]), **settings) for _ in range(2))
    rollouts = parts(at_once)
    whole = at_once.add(join(rollouts))
    pieces = [in_turn.add(rollout) for rollout in rollouts]
    assert whole.estimates
    for tag, values in whole.estimates.items():
        expected = np.concatenate([piece.estimates[tag] for piece in pieces])
        np.testing.assert_allclose(values, expected, atol=1e-5, err_msg=tag)


def test_episodes_keep_their_places_and_no_array_is_shared():
    rollouts = parts(new_algorithm(spec_of(ACTIONS["hybrid"])))
    whole = join(rollouts)
    assert whole.episodes.reward.tolist() == [4] * 4 + [10] * 3 + [18] * 2
    assert whole.agent[whole.last_trajectories].tolist() == [0, 1, 2, 3, 100, 101, 102, 200, 201]
    assert not np.shares_memory(join(rollouts[:1]).reward, rollouts[0].reward)
