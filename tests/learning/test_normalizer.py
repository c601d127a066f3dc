import numpy as np
import onnxruntime
import pytest
import torch

from simherd.networks.export import serialize_actor
from simherd.networks.normalizer import Normalizer, RunningMoments
from simherd.networks.normalizer_repair import NormalizerRepair
from simherd.rollouts.policy import Policy
from tests.learning.builders import ACTIONS, new_algorithm, spec_of

FLOAT_MAX = float(np.finfo(np.float32).max)


def noise(rows, seed=0):
    return np.random.default_rng(seed).normal(size=rows)


def column(values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def fed(values, batch=32, moments=None):
    moments = moments or RunningMoments(1)
    for part in column(values).split(batch):
        moments.update(part)
    return moments


def assert_standardizes(moments, values, tolerance=0.15):
    scaled = moments(column(values))
    assert abs(scaled.mean()) < tolerance
    assert abs(scaled.std() - 1) < tolerance


@pytest.mark.parametrize("batch", [7, 32, 2000])
def test_ordinary_values_give_the_statistics_of_ml_agents(batch):
    rare_flag = np.arange(2000) % 500 == 499
    for values in (3 * noise(2000) + 2, rare_flag, np.zeros(2000), np.linspace(1, 90, 2000)):
        with_start = np.append(values.astype(np.float32), 0).astype(np.float64)
        moments = fed(values, batch)
        assert float(moments.mean) == pytest.approx(with_start.mean())
        assert float(moments.squared_deviations) == pytest.approx(2001 * with_start.var() + 1)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-8), (0, 1e25), (1e6, 1), (-1e25, 1e22)])
@pytest.mark.parametrize("constant_at_first", [0, 64])
def test_any_offset_and_scale_is_standardized(offset, scale, constant_at_first):
    values = offset + scale * noise(3000)
    moments = fed(np.append(np.full(constant_at_first, offset), values))
    assert_standardizes(moments, values)


def test_torch_numpy_and_the_export_act_alike_at_extreme_scales():
    ppo = new_algorithm(spec_of(ACTIONS["continuous"], sizes=(4,)))
    rows = (noise((200, 4)) * [1e-8, 1e25, 1, 1e-3] + [0, 0, 1e6, 0]).astype(np.float32)
    rows[::3, 3] = FLOAT_MAX
    ppo.actor.normalizer.update([torch.from_numpy(rows)])
    (scaled,) = ppo.actor.normalizer([torch.from_numpy(rows)])
    assert (scaled[1::3].std(0) > 0.7).all()
    expected = ppo.actor.head.continuous.mean(ppo.actor.body([scaled])[0]).detach().numpy() / 3
    policy = Policy("B", ppo.actor, 0, deterministic=True)
    for count in (8, 200):  # In NumPy alone, and with torch's layers.
        acted = policy.choose([rows[:count]], np.zeros((count, 0), bool)).scaled
        np.testing.assert_allclose(acted, expected[:count], atol=1e-5)
    session = onnxruntime.InferenceSession(serialize_actor(ppo.actor))
    (exported,) = session.run(["deterministic_continuous_actions"], {"obs_0": rows})
    np.testing.assert_allclose(exported, expected, atol=1e-5)


@pytest.mark.parametrize("outlier", [1e3, -1e12, 1e30, FLOAT_MAX])
@pytest.mark.parametrize(("place", "batch"), [(0, 1), (0, 32), (5, 3000), (1500, 32)])
def test_one_outlier_blinds_nothing(outlier, place, batch):
    values = noise(3000 if batch > 1 else 600)
    assert_standardizes(fed(np.insert(values, place, outlier), batch), values)


def test_the_way_up_of_an_explosion_blinds_nothing():
    values = noise(3000)
    assert_standardizes(fed(np.insert(values, 1000, 1e3 * 1.5 ** np.arange(150))), values)


@pytest.mark.parametrize(("sentinel", "share"), [(FLOAT_MAX, 0.3), (FLOAT_MAX, 0.9), (9999, 0.3)])
def test_a_sentinel_is_clipped_and_the_other_values_stay_distinct(sentinel, share):
    values = noise(6000)
    is_sentinel = np.random.default_rng(1).random(6000) < share
    moments = fed(np.where(is_sentinel, sentinel, values))
    assert_standardizes(moments, values)
    assert moments(column([sentinel])) == 5


@pytest.mark.parametrize("before", [noise(3000), np.zeros(3000)], ids=["varied", "zero"])
def test_a_lasting_shift_is_followed(before):
    moved = 1e6 + noise(1000, seed=1)
    assert_standardizes(fed(np.append(before, moved)), moved)
    wider = 1e5 * noise(3000, seed=1)
    assert_standardizes(fed(np.append(before, wider)), wider, tolerance=0.5)
    rare = wider * (np.arange(3000) % 30 == 0)
    assert 1e3 < fed(np.append(before, rare)).deviation < 1e5


def test_an_input_that_goes_back_and_forth_comes_to_span_both_places():
    moments = fed(np.concatenate([noise(1024) + 1e6 * (turn % 2) for turn in range(6)]))
    near, far = moments(column([0, 1e6]))[:, 0].tolist()
    assert -2 < near < 0 < far < 2


def test_a_reward_signal_without_normalize_stays_finite_on_a_sentinel():
    normalizer = Normalizer(spec_of(ACTIONS["continuous"], (1,)).observation_specs, enabled=False)
    (inputs,) = normalizer([column([FLOAT_MAX, -123])])
    assert inputs[:, 0].tolist() == [1e6, -123]


def test_a_stored_normalizer_that_is_blind_is_named_and_faded_in_where_that_is_safe(said):
    spec = spec_of(ACTIONS["continuous"], sizes=(4,))
    ppo, count = new_algorithm(spec), 10_000
    # After one outlier of 1e12; healthy and large; healthy but at rest; far from its values.
    mean, deviation = torch.tensor([[1e8, 0, 0, 1e6], [1e10, 1e4, 10, 1e6]])
    stored = {
        "count": torch.tensor(count),
        "mean": mean,
        "squared_deviations": count * deviation**2,
    }
    ppo.load({f"actor.normalizer.sensors.0.{key}": value for key, value in stored.items()}, {})
    rows = (noise((1000, 4)) * [1, 1e4, 1e-6, 1]).astype(np.float32)
    (before,) = ppo.actor.normalizer([torch.from_numpy(rows)])
    torch.testing.assert_close(before, (torch.from_numpy(rows) - mean) / deviation)

    repair = NormalizerRepair("B", spec.observation_specs, ppo.networks)
    repair.observe([rows])
    (after,) = ppo.actor.normalizer([torch.from_numpy(rows)])
    assert (after - before)[:, 0].abs().max() < 0.5
    assert "of B is blind to an input, as after a huge outlier: index 0 of sensor 0" in said.text
    assert ["faded in" in record.getMessage() for record in said.records] == [True, False]
    for _ in range(40):
        repair.observe([rows])
    (after,) = ppo.actor.normalizer([torch.from_numpy(rows)])
    assert float(after[:, 0].std()) == pytest.approx(1, abs=0.01)
    assert torch.equal(after[:, 1:], before[:, 1:])
