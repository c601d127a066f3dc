import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType

from simherd.learning.batch import Batch
from simherd.learning.export import export_onnx
from simherd.learning.memory import cut_into_sequences
from simherd.learning.policy import Policy
from simherd.training.mlagents_checkpoint import weights_of
from tests.learning.builders import Scene, new_learner, random_inputs
from tests.learning.network_cases import BRANCHES, CASES, CONTINUOUS, MEMORY, case, sensor
from tests.learning.test_policy import KNOWN_GOOD_OPERATORS, interface

ROWS = 8


def ppo_for(case, actions=(CONTINUOUS, BRANCHES), trainer_type="ppo"):
    sensors = [
        ObservationSpec(each["shape"], each["properties"], ObservationType(int(each["goal"])), "")
        for each in case["sensors"]
    ]
    return new_learner(
        BehaviorSpec(sensors, ActionSpec(*actions)),
        network_settings=case["network"],
        trainer_type=trainer_type,
        hyperparameters={"shared_critic": case["shared_critic"]} if trainer_type == "ppo" else {},
    )


def inputs_for(ppo, seed=0):
    """Some entity rows are padding, and in the first row all are."""
    observations, forbidden = random_inputs(ppo.actor.spec, ROWS, seed)
    for values in observations:
        if values.ndim == 3:
            values[0] = values[1::2, 1] = 0
        elif values.ndim == 4:
            values[:] = np.rint(np.abs(values) % 1 * 255) / 255
    return observations, forbidden


@pytest.fixture(scope="module")
def official(official_trainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    for name, each in CASES.items():
        ppo = ppo_for(each)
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
    ppo = ppo_for(CASES[name])
    ppo.networks.load_state_dict(weights_of(weights))
    actor, head = ppo.actor, ppo.actor.head
    memory = None if given["memory"] is None else given["memory"][0]
    inputs = actor.normalizer(given["observations"])
    hidden, after = actor.body.step(inputs, memory)
    logits = head.discrete.logits(hidden).split(BRANCHES, 1)
    ours = {
        "mean": head.continuous.mean(hidden),
        "std": head.continuous.log_std.exp(),
        "chances": torch.cat([branch.softmax(1) for branch in logits], 1),
        "values": ppo._values(inputs, memory)[:, 0],
        **({} if after is None else {"memory": after}),
    }
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "trainer_type"), [*((name, "ppo") for name in CASES), ("everything", "sac")]
)
def test_the_export_matches_torch_with_memory_carried_over_steps(name, trainer_type):
    ppo = ppo_for(CASES[name], trainer_type=trainer_type)
    generator = torch.Generator().manual_seed(1)
    ppo.optimizer.weights += 0.03 * torch.randn(len(ppo.optimizer.weights), generator=generator)
    data = export_onnx(ppo.actor)
    assert {node.op_type for node in onnx.load_from_string(data).graph.node} <= KNOWN_GOOD_OPERATORS
    session, policy = onnxruntime.InferenceSession(data), Policy("B", ppo.actor, 0, True)
    names = [output.name for output in session.get_outputs()]
    memory = np.zeros((ROWS, policy.memory_size), np.float32) if policy.memory_size else None
    feed = {} if memory is None else {"recurrent_in": memory[:, None]}
    for step in range(3):
        observations, forbidden = inputs_for(ppo, step)
        feed |= {f"obs_{index}": values for index, values in enumerate(observations)}
        feed["action_masks"] = (~forbidden).astype(np.float32)
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        as_bytes = [np.rint(o * 255).astype(np.uint8) if o.ndim == 4 else o for o in observations]
        choices = policy.choose(as_bytes, forbidden, memory)
        np.testing.assert_allclose(
            outputs["deterministic_continuous_actions"], choices.scaled, atol=1e-5
        )
        np.testing.assert_array_equal(outputs["deterministic_discrete_actions"], choices.discrete)
        assert outputs["memory_size"].tolist() == [policy.memory_size]
        if memory is not None:
            memory, feed["recurrent_in"] = choices.next_memory, outputs["recurrent_out"]
            np.testing.assert_allclose(feed["recurrent_in"][:, 0], memory, atol=1e-5)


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
        onnx.load_from_string(export_onnx(ppo_for(network, (0, branches)).actor))
    )
    their_inputs, their_outputs = interface(onnx.load(corpus / "models" / f"{file}.onnx"))
    if "recurrent_out" in their_outputs:
        their_outputs["recurrent_out"][1][0] = (
            "batch"  # That file declares the size it was traced at.
        )
    assert inputs == their_inputs
    assert {name: outputs[name] for name in their_outputs} == their_outputs


def test_sequences_are_cut_per_trajectory_and_padded_at_the_end():
    rows, real = cut_into_sequences(np.array([4, 1, 3]), 3)
    assert rows.tolist() == [[0, 1, 2], [3, 3, 3], [4, 4, 4], [5, 6, 7]]
    assert real.sum(1).tolist() == [3, 1, 1, 3]


def test_minibatches_keep_sequences_whole_with_their_memory():
    numbers = torch.arange(8.0)[:, None]
    batch = Batch([numbers], *[numbers] * 6).in_sequences(np.array([4, 1, 3]), 3, 10 * numbers)
    minibatches = list(batch.shuffled_minibatches(7, torch.Generator().manual_seed(0)))
    assert [len(minibatch) for minibatch in minibatches] == [6, 6]
    seen = {
        memory.item(): rows[real].flatten().tolist()
        for each in minibatches
        for memory, rows, real in zip(
            each.memory, each.returns.split(3), each.real.split(3), strict=True
        )
    }
    assert seen == {0: [0, 1, 2], 30: [3], 40: [4], 50: [5, 6, 7]}


@pytest.mark.parametrize("shared_critic", [False, True])
def test_learning_replays_each_agents_memory_as_it_acted(shared_critic):
    """Episodes of 7 and 10 steps, a time horizon of 6, sequences of 4, and then a crash."""
    ppo = ppo_for(case(sensor(3), memory=MEMORY, normalize=False, shared_critic=shared_critic))
    scene = Scene(ppo, time_horizon=6)
    for step in range(11):
        scene.step(ended=[0] if step == 7 else [], interrupted=True)
    scene.assembler.cut_off(0)
    rollout = scene.assembler.take()
    assert rollout.lengths.tolist() == [6, 6, 1, 4, 3]
    firsts = rollout.lengths.cumsum() - rollout.lengths
    assert rollout.memory[firsts].any(1).tolist() == [False, False, True, True, False]
    values = ppo.add(rollout).estimates["Policy/Extrinsic Value Estimate"]

    batch = ppo._take_buffer()
    assert (len(values), len(batch), int(batch.real.sum())) == (20, 28, 20)
    hidden = ppo.actor.body(batch.observations, batch.memory[:, :6])
    judged = ppo.actor.head.judge(hidden, batch.forbidden, batch.continuous, batch.discrete)
    torch.testing.assert_close(judged.log_probs[batch.real], batch.log_probs[batch.real])
    in_sequences = ppo._values(batch.observations, batch.memory[:, 6:])[batch.real, 0]
    torch.testing.assert_close(in_sequences, torch.from_numpy(values))

    before = ppo.losses(batch, 0.2, 0.01).total
    for column in (batch.observations[0], batch.returns, batch.advantages):
        column[~batch.real] = 99
    assert ppo.losses(batch, 0.2, 0.01).total == before, "padding must not count"


def test_a_critics_memory_does_not_depend_on_where_rollouts_are_cut():
    estimates = []
    for every_step in (False, True):
        ppo = ppo_for(case(sensor(3), memory=MEMORY, normalize=False))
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
    ppo = ppo_for(CASES[name])
    assert torch.equal(state, torch.random.get_rng_state())
    assert ppo.is_sound()
    observations, forbidden = inputs_for(ppo)
    ones = torch.ones(ROWS, 1)
    batch = Batch(
        [torch.from_numpy(values) for values in observations],
        torch.from_numpy(forbidden),
        *(
            ones.repeat(1, 2) / 2,
            torch.zeros(ROWS, 2, dtype=torch.int64),
            ones.repeat(1, 4),
            ones,
            ones,
        ),
    )
    if size := ppo.actor.body.memory_size:
        batch = batch.in_sequences(np.array([5, 3]), 4, torch.ones(ROWS, 2 * size))
    ppo.compute_gradients(batch, 0.2, 0.01)
    unmoved = [key for key, each in ppo.networks.named_parameters() if not each.grad.any()]
    assert [
        key for key in unmoved if not key.endswith("key.bias")
    ] == []  # Softmax cancels that one.
