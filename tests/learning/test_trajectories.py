import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from simherd.learning.policy import Choices
from simherd.learning.trajectories import Arrivals, TrajectoryAssembler, agent_keys


class Driver:
    """An entry's observation is a number, and its reward and action are that number too."""

    def __init__(self, time_horizon):
        self.assembler = TrajectoryAssembler(time_horizon)

    def arrivals(self, worker, entries):
        numbers = np.array(list(entries.values()), np.float32)
        keys = agent_keys(worker, np.array(list(entries), np.int32))
        return Arrivals(keys, [numbers[:, None]], numbers, numbers / 2)

    def decide(self, worker, entries):
        arrivals, rows = self.arrivals(worker, entries), len(entries)
        numbers, zeros = arrivals.observations[0], np.zeros(rows, np.int32)
        choices = Choices(numbers, numbers, np.zeros((rows, 0), np.int64), numbers, numbers[:, 0])
        self.assembler.record(arrivals, np.zeros((rows, 0), bool), choices, zeros, zeros, 7)

    def end(self, worker, entries, interrupted=False):
        self.assembler.end_episodes(
            self.arrivals(worker, entries), np.full(len(entries), interrupted)
        )

    def take(self):
        """Trajectories as (observations, rewards, final observation, terminated), and episodes."""
        ready = self.assembler.ready_steps
        if not ready:
            return [], []
        rollout = self.assembler.take()
        assert len(rollout) == ready
        np.testing.assert_array_equal(rollout.continuous, rollout.observations[0])
        np.testing.assert_array_equal(rollout.group_reward, rollout.reward / 2)
        assert set(rollout.policy_version) == {7}
        cuts = rollout.lengths.cumsum()[:-1]
        trajectories = zip(
            [part.tolist() for part in np.split(rollout.observations[0][:, 0], cuts)],
            [part.tolist() for part in np.split(rollout.reward, cuts)],
            rollout.final_observations[0][:, 0].tolist(),
            rollout.terminated.tolist(),
            strict=True,
        )
        episodes = zip(rollout.episodes.reward, rollout.episodes.length, strict=True)
        return list(trajectories), list(episodes)


def test_a_reward_belongs_to_the_action_before_it_and_the_first_to_none():
    driver = Driver(time_horizon=64)
    driver.decide(0, {5: 1})
    driver.decide(0, {5: 2})
    driver.end(0, {5: 3, 6: 99})  # Agent 6 never decided.
    assert driver.take() == ([([1, 2], [2, 3], 3, True)], [(5, 2)])


def test_time_horizon_cuts_a_trajectory_but_not_its_episode():
    driver = Driver(time_horizon=2)
    for number in (1, 2, 3, 4):
        driver.decide(0, {0: number})
    assert driver.take() == ([([1, 2], [2, 3], 3, False)], [])
    driver.end(0, {0: 5}, interrupted=True)
    assert driver.take() == ([([3, 4], [4, 5], 5, False)], [(14, 4)])


def test_a_failure_keeps_completed_transitions_and_spares_other_workers():
    driver = Driver(time_horizon=64)
    for number in (1, 2, 3):
        driver.decide(0, {-1: number})
        driver.decide(1, {-1: 10 + number})
    driver.assembler.cut_off(0)
    driver.decide(0, {-1: 50})  # The replacement reuses the id.
    driver.end(1, {-1: 14})
    trajectories, episodes = driver.take()
    assert trajectories == [([1, 2], [2, 3], 3, False), ([11, 12, 13], [12, 13, 14], 14, True)]
    assert episodes == [(39, 3)]


def test_ever_new_ids_take_no_more_memory():
    driver = Driver(time_horizon=64)
    for agent in range(2000):
        driver.decide(0, {agent: 1})
        driver.end(0, {agent: 2})
        driver.take()
    assert driver.assembler._pool.capacity == 257
    assert not driver.assembler._last_row


ACTS = st.tuples(
    st.sampled_from(["decide"] * 5 + ["end", "interrupt", "fail", "take"]),
    st.integers(0, 1),
    st.lists(st.integers(0, 3), min_size=1, unique=True),
)


@given(st.integers(1, 4), st.lists(ACTS, max_size=60))
def test_any_traffic_gives_what_a_loop_over_agents_would(time_horizon, script):
    driver, numbers = Driver(time_horizon), iter(range(1, 10_000))
    seen, expected, actual = {}, [], []

    def close(entries, terminated):
        if len(entries) > 1:
            expected.append((entries[:-1], entries[1:], entries[-1], terminated))

    for act, worker, ids in script:
        entries = {agent: next(numbers) for agent in ids}
        if act == "decide":
            driver.decide(worker, entries)
            for agent, number in entries.items():
                seen.setdefault((worker, agent), []).append(number)
                if len(seen[worker, agent]) > time_horizon:
                    close(seen[worker, agent], False)
                    seen[worker, agent] = [number]
        elif act == "fail":
            driver.assembler.cut_off(worker)
            for key in [key for key in seen if key[0] == worker]:
                close(seen.pop(key), False)
        elif act == "take":
            actual += driver.take()[0]
        else:
            driver.end(worker, entries, interrupted=act == "interrupt")
            for agent, number in entries.items():
                close([*seen.pop((worker, agent), []), number], act == "end")
    assert sorted(actual + driver.take()[0]) == sorted(expected)
