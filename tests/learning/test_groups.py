import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from simherd.rollouts.policy import Actions
from simherd.rollouts.trajectories import AgentSteps, TrajectoryAssembler, agent_keys
from tests.learning.builders import ACTIONS, Scene, new_algorithm, spec_of


class Groups:
    """An entry's observation, reward and action are one number. Agent n is in group n // 3."""

    def __init__(self, time_horizon=64):
        self.assembler = TrajectoryAssembler(time_horizon, tracks_groups=True)

    def step(self, deciding=None, ended=None, worker=0):
        def steps(entries):
            numbers = np.array(list(entries.values()), np.float32)
            keys = agent_keys(worker, np.array(list(entries), np.int32))
            return AgentSteps(keys, [numbers[:, None]], numbers, 0 * numbers)

        if ended:
            self.assembler.end_episodes(steps(ended), np.zeros(len(ended), bool))
        if deciding:
            entries, groups = steps(deciding), np.array(list(deciding), np.int32) // 3
            numbers, none = entries.observations[0], np.zeros((len(deciding), 0), np.int64)
            chosen = Actions(numbers, numbers, none, numbers, numbers[:, 0])
            self.assembler.record(entries, none.astype(bool), chosen, 0 * groups, groups, 0)
        self.assembler.end_step()

    def take(self):
        """By observation: each row's mates and their reward; each last row's, and if they go on."""
        if not self.assembler.ready_steps:
            return {}, {}
        rollout = self.assembler.take()
        mates, own = rollout.mates, rollout.observations[0][:, 0]
        table = mates.observations[0][:, 0]
        acted = mates.of_rows[mates.of_rows >= 0]
        np.testing.assert_array_equal(mates.continuous[acted, 0], table[acted])

        def described(owners, indices, extra):
            found = ({table[index] for index in row if index >= 0} for row in indices)
            return dict(zip(owners.tolist(), zip(found, extra.tolist(), strict=True), strict=True))

        return (
            described(own, mates.of_rows, mates.reward),
            described(own[rollout.lengths.cumsum() - 1], mates.of_finals, mates.go_on),
        )


def test_one_leaves_early_and_one_joins_late():
    groups = Groups()
    groups.step({3: 1, 4: 2, 0: 50, 1: 51})
    groups.step({4: 4, 5: 5}, ended={3: 3})
    assert groups.take() == ({1: ({2}, 4)}, {1: ({4}, True)})
    groups.step({4: 8, 5: 9}, ended={4: 6, 5: 7, 0: 52})  # The next episode begins at once.
    rows, finals = groups.take()
    assert rows == {2: ({1}, 3), 4: ({5}, 7), 5: ({4}, 6), 50: (set(), 0)}
    assert finals == {4: ({7}, False), 5: ({6}, False), 50: (set(), False)}


def test_a_mate_that_decides_more_often_has_each_reward_counted_once():
    groups = Groups()
    groups.step({3: 1, 4: 2})
    groups.step({4: 10})
    groups.step({4: 20})
    groups.step(ended={3: 3})
    groups.step(ended={4: 30})
    rows, _ = groups.take()
    assert rows == {1: ({2}, 30), 2: ({1}, 0), 10: ({1}, 0), 20: ({1}, 3)}


IDS = st.lists(st.integers(1, 7), unique=True, max_size=5)
STEPS = st.tuples(st.sampled_from(["step"] * 6 + ["fail", "take"]), st.integers(0, 1), IDS, IDS)


@given(st.integers(1, 3), st.lists(STEPS, max_size=40))
def test_any_traffic_gives_what_a_loop_over_agents_would(time_horizon, script):
    groups, numbers = Groups(time_horizon), iter(range(1, 10_000))
    latest, mates, earned, expected, following, rows, finals = {}, {}, {}, {}, {}, {}, {}

    def others(worker, agent):
        same = [a for w, a in latest if w == worker and a // 3 == agent // 3 > 0]
        return [other for other in same if other != agent]

    for act, worker, deciders, enders in [
        *script,
        ("fail", 0, [], []),
        ("fail", 1, [], []),
        ("take",) * 4,
    ]:
        if act == "take":
            for seen, taken in zip((rows, finals), groups.take(), strict=True):
                seen.update(taken)
        elif act == "fail":
            groups.assembler.cut_off(worker)
            latest = {key: number for key, number in latest.items() if key[0] != worker}
        else:
            ended, deciding = ({a: next(numbers) for a in ids} for ids in (enders[:2], deciders))
            groups.step(deciding, ended, worker)
            arrived = deciding | ended
            for agent, own in [(a, number) for (w, a), number in latest.items() if w == worker]:
                earned[own] += sum(arrived.get(other, 0) for other in others(worker, agent))
                if agent in arrived:
                    expected[own] = (mates[own], earned[own])
                    now = {arrived.get(o, latest[worker, o]) for o in others(worker, agent)}
                    following[own] = (now, not now <= set(ended.values()))
            latest = {k: n for k, n in latest.items() if k[0] != worker or k[1] not in ended}
            latest |= {(worker, agent): number for agent, number in deciding.items()}
            for agent, own in deciding.items():
                mates[own], earned[own] = {latest[worker, o] for o in others(worker, agent)}, 0
    assert rows == expected
    assert finals.items() <= following.items()


def test_groups_whose_members_come_and_go_take_no_more_memory():
    poca = new_algorithm(spec_of(ACTIONS["continuous"]), trainer_type="poca")
    scene, sizes = Scene(poca, agents=3, time_horizon=4, group=1), []
    for step in range(1, 601):
        scene.step(ended=[step % 3] if step % 2 else [], absent=[0] if step % 5 == 0 else [])
        if step % 12 == 0:
            scene.assembler.cut_off(0)
        if scene.assembler.ready_steps:
            scene.assembler.take()
        if step in (12, 600):
            sizes.append(len(pickle.dumps(scene.assembler)))
    assert sizes[1] < 1.05 * sizes[0]


def constant_poca(value):
    signals = {"extrinsic": {"gamma": 0.5}}
    poca = new_algorithm(
        spec_of(ACTIONS["hybrid"]),
        trainer_type="poca",
        reward_signals=signals,
        hyperparameters={"lambd": 1},
    )
    poca.optimizer.weights.zero_()
    poca.critic.heads["extrinsic"].bias.data.fill_(value)
    return poca


def test_who_leaves_early_keeps_a_stake_and_mates_rewards_count():
    poca = constant_poca(10)
    scene = Scene(poca, agents=2, group=1)
    scene.step()
    scene.step(reward=1, ended=[0], absent=[0])
    scene.step(reward=4, ended=[1], absent=[0, 1])
    poca.add(scene.assembler.take())
    returns = poca.take_buffer().returns.flatten().tolist()
    assert returns == [1 + 1 + 0.5 * 10, 1 + 1 + 0.5 * 4, 4]


@pytest.mark.parametrize("group", [0, 1])
def test_the_baseline_sees_the_actions_of_mates_but_not_ones_own(group, monkeypatch):
    poca = new_algorithm(spec_of(ACTIONS["continuous"]), trainer_type="poca")
    poca.add(Scene(poca, agents=3, group=group).episodes(4))
    poca.add(Scene(poca, agents=1, group=group).episodes(2))  # Its group is smaller.
    batch = poca.take_buffer()
    before = poca.losses(batch, 9, 0).parts
    batch.continuous += 1
    assert poca.losses(batch, 9, 0).parts["Losses/Baseline Loss"] == before["Losses/Baseline Loss"]
    mates = poca.buffer.mates_of(batch)
    monkeypatch.setattr(
        poca.buffer, "mates_of", lambda _: mates._replace(continuous=mates.continuous + 1)
    )
    after = poca.losses(batch, 9, 0).parts
    assert after["Losses/Value Loss"] == before["Losses/Value Loss"]
    assert torch.equal(after["Losses/Baseline Loss"], before["Losses/Baseline Loss"]) == (not group)
