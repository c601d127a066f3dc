import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from simherd.checkpoints.mlagents_checkpoint import weights_of
from simherd.networks.export import serialize_actor
from simherd.rollouts.batches import Batch, cut_into_sequences
from tests.learning.builders import ROWS, Scene, algorithm_for, inputs_for
from tests.learning.network_cases import BRANCHES, CASES, MEMORY, case, sensor
from tests.learning.onnx_models import interface


def values_of(ppo, inputs, memory):
    hidden, _ = (ppo.critic.body or ppo.actor.body)(inputs, memory)
    return ppo.critic.estimate(hidden)


@pytest.fixture(scope="module")
def official(official_trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    for name, each in CASES.items():
        ppo = algorithm_for(each)
        size = ppo.actor.body.memory_size
        given = {
            "observations": [torch.from_numpy(values) for values in inputs_for(ppo)[0]],
            "memory": torch.linspace(-1, 1, 2 * size).view(1, 2, size) if size else None,
            "sequence_length": ROWS // 2 if size else 1,
        }
        torch.save(given, folder / f"{name}.inputs")
    script = Path(__file__).with_name("official_networks.py")
    subprocess.run([official_trainer.with_name("python"), "-B", script, folder], check=True, env={})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_outputs_equal_the_official_networks_from_their_weights(official, name):
    given, weights, theirs = (
        torch.load(official / f"{name}.{end}") for end in ("inputs", "weights", "outputs")
    )
    ppo = algorithm_for(CASES[name])
    ppo.networks.load_state_dict(weights_of(weights))
    actor, head = ppo.actor, ppo.actor.head
    memory = None if given["memory"] is None else given["memory"][0]
    inputs = actor.normalizer(given["observations"])
    hidden, after = actor.body(inputs, memory)
    logits = head.discrete.logits(hidden).split(BRANCHES, 1)
    ours = {
        "mean": head.continuous.mean(hidden),
        "std": head.continuous.log_std.exp(),
        "chances": torch.cat([branch.softmax(1) for branch in logits], 1),
        "values": values_of(ppo, inputs, memory)[:, 0],
        **({} if after is None else {"memory": after}),
    }
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "network", "branches"),
    [
        ("sorter-attention", case(sensor(20, 23), sensor(10), sensor(8)), (3, 3, 3)),
        ("maze-visual", case(sensor(3, 21, 21)), (5,)),
        ("hallway-recurrent", case(sensor(105), sensor(3), memory={"memory_size": 128}), (5,)),
    ],
)
def test_interface_equals_that_of_real_exports(corpus, file, network, branches):
    inputs, outputs = interface(
        onnx.load_from_string(serialize_actor(algorithm_for(network, (0, branches)).actor))
    )
    their_inputs, their_outputs = interface(onnx.load(corpus / "models" / f"{file}.onnx"))
    if "recurrent_out" in their_outputs:
        their_outputs["recurrent_out"][1][0] = (
            "batch"  # That file declares the size it was traced at.
        )
    assert inputs == their_inputs
    assert {name: outputs[name] for name in their_outputs} == their_outputs


def test_sequences_are_cut_per_trajectory_and_padded_at_the_end():
    rows, valid = cut_into_sequences(np.array([4, 1, 3]), 3)
    assert rows.tolist() == [[0, 1, 2], [3, 3, 3], [4, 4, 4], [5, 6, 7]]
    assert valid.sum(1).tolist() == [3, 1, 1, 3]


def test_minibatches_keep_sequences_whole_with_their_memory():
    numbers = torch.arange(8.0)[:, None]
    batch = Batch([numbers], *[numbers] * 6).in_sequences(np.array([4, 1, 3]), 3, 10 * numbers)
    minibatches = list(batch.shuffled_minibatches(7, torch.Generator().manual_seed(0)))
    assert [len(minibatch) for minibatch in minibatches] == [6, 6]
    seen = {
        memory.item(): rows[valid].flatten().tolist()
        for each in minibatches
        for memory, rows, valid in zip(
            each.memory, each.returns.split(3), each.valid.split(3), strict=True
        )
    }
    assert seen == {0: [0, 1, 2], 30: [3], 40: [4], 50: [5, 6, 7]}


@pytest.mark.parametrize("shared_critic", [False, True])
def test_learning_replays_each_agents_memory_as_it_acted(shared_critic):
    """Episodes of 7 and 10 steps, a time horizon of 6, sequences of 4, and then a crash."""
    ppo = algorithm_for(
        case(sensor(3), memory=MEMORY, normalize=False, shared_critic=shared_critic)
    )
    scene = Scene(ppo, time_horizon=6)
    for step in range(11):
        scene.step(ended=[0] if step == 7 else [], interrupted=True)
    scene.assembler.cut_off(0)
    rollout = scene.assembler.take()
    assert rollout.lengths.tolist() == [6, 6, 1, 4, 3]
    firsts = rollout.lengths.cumsum() - rollout.lengths
    assert rollout.memory[firsts].any(1).tolist() == [False, False, True, True, False]
    values = ppo.add(rollout).estimates["Policy/Extrinsic Value Estimate"]

    batch = ppo.take_buffer()
    assert (len(values), len(batch), int(batch.valid.sum())) == (20, 28, 20)
    hidden, _ = ppo.actor.body(batch.observations, batch.memory[:, :6])
    evaluation = ppo.actor.head.evaluate_actions(
        hidden, batch.action_mask, batch.continuous, batch.discrete
    )
    torch.testing.assert_close(evaluation.log_probs[batch.valid], batch.log_probs[batch.valid])
    in_sequences = values_of(ppo, batch.observations, batch.memory[:, 6:])[batch.valid, 0]
    torch.testing.assert_close(in_sequences, torch.from_numpy(values))

    before = ppo.losses(batch, 0.2, 0.01).total
    for column in (batch.observations[0], batch.returns, batch.advantages):
        column[~batch.valid] = 99
    assert ppo.losses(batch, 0.2, 0.01).total == before, "padding must not count"


def test_a_critics_memory_does_not_depend_on_where_rollouts_are_cut():
    estimates = []
    for every_step in (False, True):
        ppo = algorithm_for(case(sensor(3), memory=MEMORY, normalize=False))
        scene, values = Scene(ppo, agents=3, time_horizon=2), []
        for step in range(12):
            scene.step(ended=[1] if step in (5, 6) else [])
            if step == 8:
                scene.assembler.cut_off(0)  # Just after a horizon; the ids are used again.
            if scene.assembler.ready_steps and (every_step or step == 11):
                values += ppo.add(scene.assembler.take()).estimates.values()
        estimates.append(np.concatenate(values))
    np.testing.assert_allclose(*estimates, atol=1e-6)


@pytest.mark.parametrize("name", ["everything", "resnet", "memory"])
def test_every_parameter_learns_and_the_global_generator_is_left_alone(name):
    state = torch.random.get_rng_state()
    ppo = algorithm_for(CASES[name])
    assert torch.equal(state, torch.random.get_rng_state())
    assert ppo.is_finite()
    observations, action_mask = inputs_for(ppo)
    ones = torch.ones(ROWS, 1)
    batch = Batch(
        observations=[torch.from_numpy(values) for values in observations],
        action_mask=torch.from_numpy(action_mask),
        continuous=ones.repeat(1, 2) / 2,
        discrete=torch.zeros(ROWS, 2, dtype=torch.int64),
        log_probs=ones.repeat(1, 4),
        advantages=ones,
        returns=ones,
    )
    if size := ppo.actor.body.memory_size:
        batch = batch.in_sequences(np.array([5, 3]), 4, torch.ones(ROWS, 2 * size))
    ppo.compute_gradients(batch, 0.2, 0.01)
    unmoved = [key for key, each in ppo.networks.named_parameters() if not each.grad.any()]
    assert [
        key for key in unmoved if not key.endswith("key.bias")
    ] == []  # Softmax cancels that one.
