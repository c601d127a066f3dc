"""PPO and POCA hold each frame once, and learn from it in parts what they would at once."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from mlagents_envs.base_env import ActionSpec, BehaviorSpec, ObservationSpec, ObservationType
from torch.overrides import TorchFunctionMode

from simherd.checkpoints.replay_file import load_replay, save_replay
from simherd.rollouts import frames
from simherd.rollouts.batches import Demonstrations, Transitions
from tests.learning.builders import Scene, new_algorithm

SIDE = 48
FRAME_BYTES = 4 * 3 * SIDE * SIDE
SPEC = BehaviorSpec(
    [
        ObservationSpec((3, SIDE, SIDE), (1, 2, 2), ObservationType.DEFAULT, "camera"),
        ObservationSpec((2,), (1,), ObservationType.DEFAULT, "vector"),
    ],
    ActionSpec(1, (3,)),
)
NETWORK = {"hidden_units": 4, "num_layers": 1, "vis_encode_type": "fully_connected"}
CASES = {
    "ppo": {},
    "curiosity": {"reward_signals": {"extrinsic": {}, "curiosity": {"network_settings": NETWORK}}},
    "rnd": {"reward_signals": {"extrinsic": {}, "rnd": {"network_settings": NETWORK}}},
    "cloning": {"behavioral_cloning": {"demo_path": "demo", "num_epoch": 1}},
    "memory": {"network_settings": NETWORK | {"memory": {"sequence_length": 4, "memory_size": 4}}},
    "poca": {"trainer_type": "poca"},
}


def use_micro_batches_of_16(monkeypatch):
    """As with a large camera."""

    def rows(spec, device, buffer_size, observations_per_row=1):
        return 16 // observations_per_row

    for module in ("on_policy", "cloning"):
        monkeypatch.setattr(f"simherd.algorithms.{module}.micro_batch_rows", rows)


def algorithm_for(case, batch_size):
    expert = Scene(new_algorithm(SPEC, network_settings=NETWORK), agents=4).episodes(6)
    transitions = Transitions.of(expert, torch.device("cpu"), with_next=False)
    transitions.discrete[:] = 1  # Only continuous actions are cloned with random draws.
    settings = {"network_settings": NETWORK} | CASES[case]
    hyper = {"batch_size": batch_size, "buffer_size": 256, "num_epoch": 1}
    demos = {"demo": Demonstrations(transitions, expert.lengths)}
    return new_algorithm(SPEC, demos=demos, hyperparameters=hyper, **settings)


def fill(algorithm, scene, steps):
    """Endings are staggered, so that teammates and next frames lie in other rollouts."""
    rows = 0
    for step in range(steps):
        scene.step(reward=step % 3, ended=[step // 20 % 3] if step % 20 == 1 else [])
        if scene.assembler.ready_steps:
            rollout = scene.assembler.take()
            rows += len(rollout)
            algorithm.add(rollout)
    return rows


class LargestTensor(TorchFunctionMode):
    """Notes the most bytes that any one of torch's results holds, which tracemalloc cannot see."""

    bytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None:
            self.bytes = max(self.bytes, result.nbytes)
        return result


@pytest.mark.parametrize("case", ["ppo", "curiosity", "memory", "poca"])
def test_two_buffers_in_turn_peak_below_1_3_times_the_frames_of_one(case, monkeypatch):
    use_micro_batches_of_16(monkeypatch)
    algorithm = algorithm_for(case, batch_size=100)
    scene = Scene(algorithm, agents=3, time_horizon=5, group=1)
    scene.step()  # The collector's own pool is allocated now, and is no part of the buffer.
    largest = LargestTensor()
    tracemalloc.start()
    try:
        fill(algorithm, scene, 20)
        algorithm.update(0, lambda: False)
        rows = fill(algorithm, scene, 100)
        with largest:
            algorithm.update(0, lambda: False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows * FRAME_BYTES < peak
    assert peak + largest.bytes < 1.3 * rows * FRAME_BYTES


@pytest.mark.parametrize("case", CASES)
def test_numbered_frames_in_parts_give_the_gradients_of_whole_ones(case, monkeypatch):
    monkeypatch.setattr("simherd.networks.gaussians.noise_like", lambda values, _: 0 * values)

    def updated():
        algorithm = algorithm_for(case, batch_size=40)
        fill(algorithm, Scene(algorithm, agents=3, time_horizon=5, group=1), 24)
        stats = algorithm.update(0, lambda: False).means()
        return stats, {name: each.state()["mean"] for name, each in algorithm.optimizers.items()}

    with monkeypatch.context() as patch:
        patch.setattr(frames, "is_stored", lambda values: False)
        stats, moments = updated()
    use_micro_batches_of_16(monkeypatch)
    stats_in_parts, moments_in_parts = updated()
    assert stats_in_parts == pytest.approx(stats, rel=1e-3, abs=1e-6)
    torch.testing.assert_close(moments_in_parts, moments, rtol=1e-3, atol=1e-5)


def test_a_row_without_teammates_has_no_frames_to_look_up():
    poca = algorithm_for("poca", batch_size=4)
    rollout = Scene(poca, agents=2).episodes(4)
    poca.add(replace(rollout, reward=np.arange(8, dtype=np.float32)))
    assert poca.update(0, lambda: False).means()["Losses/Baseline Loss"] > 0


def test_a_rollout_of_frames_is_small_and_one_of_vectors_is_not_limited():
    assert frames.largest_rollout(SPEC) * 3 * SIDE * SIDE == pytest.approx(2**22, rel=0.01)
    assert frames.largest_rollout(SPEC._replace(observation_specs=SPEC.observation_specs[1:])) > 1e6


def test_loading_a_replay_buffer_holds_its_frames_once(tmp_path):
    saved, loaded = (
        new_algorithm(SPEC, trainer_type="sac", network_settings=NETWORK) for _ in range(2)
    )
    saved.add(Scene(saved, agents=32).episodes(7))
    save_replay(saved, tmp_path)
    tracemalloc.start()
    try:
        load_replay(loaded, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(loaded.replay) == 32 * 7
    assert peak < 1.3 * saved.replay.state()["sensor 0"].nbytes
