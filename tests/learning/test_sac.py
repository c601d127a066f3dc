import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mlagents_envs.base_env import ActionSpec

from simherd.checkpoints.replay_file import load_replay, save_replay
from simherd.networks.export import serialize_actor
from simherd.rollouts.batches import Transitions
from simherd.rollouts.policy import Policy
from simherd.rollouts.replay import ReplayBuffer
from tests.learning.builders import ACTIONS, Driver, Scene, new_algorithm, random_inputs, spec_of
from tests.learning.onnx_models import run_model

CPU = torch.device("cpu")


def new_sac(actions=ACTIONS["hybrid"], memory=None, **hyper):
    return new_algorithm(
        spec_of(actions),
        trainer_type="sac",
        hyperparameters=hyper,
        network_settings={"hidden_units": 8, "memory": memory},
        reward_signals={"extrinsic": {"gamma": 0.5}},
    )


def everything_in(replay):
    return replay.sample(2000, torch.Generator().manual_seed(0), CPU)


@pytest.mark.parametrize(("interrupted", "future"), [(False, 0), (True, 0.5 * 8)])
def test_losses_on_a_case_worked_out_by_hand(interrupted, future):
    sac = new_sac(ActionSpec(0, (3,)), init_entcoef=0.5)
    for network, values in ((sac.q1, [1, 3, 99]), (sac.q2, [2, 4, -99]), (sac.target, [8])):
        network.heads["extrinsic"].weight.data.zero_()
        network.heads["extrinsic"].bias.data.copy_(torch.tensor(values))
    for layer in (sac.actor.head.discrete.logits, sac.critic.heads["extrinsic"]):
        layer.weight.data.zero_()
    sac.add(Scene(sac, agents=1).episodes(1, reward=2, interrupted=interrupted))
    batch = sac.replay.sample(1, torch.Generator(), CPU)
    batch.action_mask[:], batch.discrete[:] = torch.tensor([False, False, True]), 0
    bonus = 0.5 * math.log(2)  # A fair coin between the two that are allowed.
    assert [loss.item() for loss in sac.losses(batch)] == pytest.approx(
        [
            -bonus - 2,
            0.5 * (1 - 2 - future) ** 2,
            0.5 * (2 - 2 - future) ** 2,
            0.5 * (min(2, 3) + bonus) ** 2,
            -math.log(0.5) * (0.2 * math.log(3) - math.log(2)),
        ]
    )


def test_padding_does_not_count():
    sac = new_sac(memory={"sequence_length": 4, "memory_size": 4})
    sac.add(Scene(sac).episodes(5, reward=1))
    batch = sac.replay.sample(32, torch.Generator().manual_seed(0), CPU)
    assert (len(sac.replay), batch.valid.all().item()) == (16, False)
    state = sac.generator.get_state()
    before = sac.losses(batch)
    for column in (batch.observations[0], batch.next_observations[0], batch.reward):
        column[~batch.valid] = 99
    sac.generator.set_state(state)
    assert sac.losses(batch) == before


def test_gradient_steps_keep_pace_with_the_steps_after_buffer_init_steps():
    sac = new_sac(batch_size=4, buffer_init_steps=30, steps_per_update=2.5)
    assert sac.steps_until_update == 30 + 16 * 2.5
    for steps, expected in ((36, 16), (21, 33)):
        sac.add(Scene(sac).episodes(steps))
        assert sac.steps_until_update <= 0
        sac.update(0, lambda: False)
        assert sac.optimizer.steps == expected


def test_no_entropy_at_all_stays_finite():
    sac = new_sac(batch_size=4, init_entcoef=0)
    sac.add(Scene(sac).episodes(10))
    assert sac.update(0, lambda: False).means()["Policy/Continuous Entropy Coeff"] == 0
    assert sac.is_finite()


def test_the_export_samples_as_the_policy_does():
    actor = new_sac(ACTIONS["continuous"]).actor
    actor.head.continuous.mean.bias.data += torch.tensor([0, 1, -2])
    actor.head.continuous.log_std.bias.data += torch.tensor([-1, 0, 5])
    observations = [values.repeat(8000, 0) for values in random_inputs(actor.spec, 1)[0]]
    action_mask = np.zeros((8000, 0), bool)
    exported = run_model(serialize_actor(actor), observations, action_mask)["continuous_actions"]
    acted = Policy("B", actor, 0, False).choose(observations, action_mask).scaled
    hidden, _ = actor.body([torch.from_numpy(values) for values in observations])
    learned = actor.head.continuous.rsample(hidden, torch.Generator().manual_seed(0)).detach()
    for other in (acted, learned.numpy()):
        for moment in (np.mean, np.std):
            np.testing.assert_allclose(moment(exported, 0), moment(other, 0), atol=0.05)


ACTS = st.lists(st.sampled_from(["decide"] * 5 + ["end", "fail", "take", "reload"]), max_size=80)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 2), ACTS)
def test_the_buffer_has_the_newest_steps_and_each_observation_once(horizon, size, length, script):
    driver, replay, added = Driver(horizon), ReplayBuffer(size, length), []
    for number, act in enumerate(script):
        entries = {0: 2 * number + 1, 1: 2 * number + 2}
        if act == "decide":
            driver.decide(0, entries)
        elif act == "end":
            driver.end(0, {0: entries[0]})
        elif act == "fail":
            driver.assembler.cut_off(0)
        elif act == "reload" and added:
            driver, state = Driver(horizon), replay.state()
            (replay := ReplayBuffer(size, length)).load_state(state)
        elif act == "take" and driver.assembler.ready_steps:
            rollout = driver.assembler.take()
            replay.add(rollout, Transitions.of(rollout, CPU, False), None)
            added += zip(
                rollout.observations[0][:, 0].tolist(), rollout.reward.tolist(), strict=True
            )
    if not added:
        return
    batch = everything_in(replay)
    now, following = (
        side[0][:, 0].tolist() for side in (batch.observations, batch.next_observations)
    )
    assert following == (batch.reward / 1.5).tolist()  # So the driver pays.
    held = set(zip(now, following, strict=True))
    assert held == set(added[-len(held) :])
    assert len(held) >= min(len(added), math.ceil(size / length))
    state = replay.state()
    rows = np.union1d(state["observation_row"], state["next_observation_row"])
    assert len(rows) == len(set(state["sensor 0"][rows, 0]))


def test_a_full_buffer_takes_no_more_memory():
    driver, replay, sizes = Driver(time_horizon=2), ReplayBuffer(8, 2), set()
    for step in range(1, 900):
        driver.decide(0, {0: step, 1: step})
        if step % 5 == 0:
            driver.end(0, {0: step})
        if step % 3 == 0:
            driver.assembler.cut_off(0)
        if driver.assembler.ready_steps:
            rollout = driver.assembler.take()
            replay.add(rollout, Transitions.of(rollout, CPU, False), None)
            sizes.add(len(replay.state()["sensor 0"]))
    assert len(sizes) == 1


def test_frames_stay_bytes():
    driver, replay = Driver(8), ReplayBuffer(8, 1)
    driver.decide(0, {0: 1})
    driver.end(0, {0: 2})
    rollout = driver.assembler.take()
    rollout.observations[0] = rollout.final_observations[0] = np.ones((1, 3, 4, 4), np.uint8)
    replay.add(rollout, Transitions.of(rollout, CPU, False), None)
    assert everything_in(replay).next_observations[0].dtype == torch.uint8


def test_a_saved_buffer_continues_at_any_size_and_a_bad_one_is_named(tmp_path, caplog):
    sac = new_sac(buffer_size=20, batch_size=4)
    for reward in (1, 2, 3):
        sac.add(Scene(sac).episodes(4, reward))
    save_replay(sac, tmp_path)
    for size, rewards in ((8, {3}), (100, {1, 2, 3})):
        other = new_sac(buffer_size=size, batch_size=4, buffer_init_steps=8)
        load_replay(other, tmp_path)
        assert set(everything_in(other.replay).reward.tolist()) == rewards
        assert other.steps_until_update == 16
        assert size > 8 or len(other.replay.state()["sensor 0"]) == 1 + 8 + 2
        other.add(Scene(other).episodes(200))  # It must be able to grow.

    load_replay(new_sac(memory={"sequence_length": 2}), tmp_path)
    assert "it is for other sensors, actions or memory" in caplog.text
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    load_replay(other := new_sac(), tmp_path)
    assert (len(other.replay), caplog.text.count("starts empty")) == (0, 2)
    file.rename(file.with_suffix(".hdf5"))
    load_replay(other, tmp_path)
    assert "mlagents-learn's last_replay_buffer.hdf5 is not read" in caplog.text
