import pickle

from hypothesis import given
from hypothesis import strategies as st

from tests.learning.builders import Driver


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
    driver, sizes = Driver(time_horizon=64), []
    for agent in range(2000):
        driver.decide(0, {agent: 1})
        driver.end(0, {agent: 2})
        driver.take()
        if agent in (0, 1999):
            driver.assembler.cut_off(0)  # It remembers each agent's next lesson, up to a limit.
            sizes.append(len(pickle.dumps(driver.assembler)))
    assert sizes[1] < 1.05 * sizes[0]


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
