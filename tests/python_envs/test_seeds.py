"""A seed reaches every generator that an environment may draw from."""

import contextlib
import random
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from simherd import ActionTuple, EnvManager, EventKind
from simherd.adapters.gymnasium import HerdVectorEnv

SOURCES = 6


def dice(with_torch=False):
    """It observes one draw from each source, and raises at action 1."""

    class Dice(gymnasium.Env):
        def __init__(self):
            self.observation_space = spaces.Box(0, 1, (SOURCES,))
            self.action_space = spaces.Discrete(2)
            self.built_with = np.random.rand()
            if with_torch:
                self.built_with = __import__("torch").rand(1).item()

        def reset(self, *, seed=None, options=None):
            return self.step(0)[0], {}

        def step(self, action):
            assert action == 0
            own = (self.np_random.random(), self.observation_space.sample()[0])
            draws = (random.random(), np.random.rand(), np.random.randn() % 1, *own)
            return np.float32([*draws, self.built_with]), 0.0, False, False, {}

    return Dice


def draws(factory, seed, count=1, fails=False, **options):
    """[step, environment, source]."""
    seen = []
    options |= {"envs_per_worker": count, "restarts_rate_limit_n": -1}
    with EnvManager([factory] * count, seed=seed, **options) as herd:
        while len(seen) < 3:
            event = herd.poll()[-1]
            if event.kind is EventKind.STEP:
                seen.append(event.steps["Dice"][0].obs[0].copy())
                action = np.full((count, 1), fails and len(seen) == 1)
                herd.act(event, {"Dice": ActionTuple(discrete=action)})
    return np.array(seen)


def test_a_seed_repeats_every_source_with_and_without_a_worker():
    in_worker = draws(dice(), seed=2_000_000_000, count=3)
    assert np.array_equal(in_worker, draws(dice(), seed=2_000_000_000, count=3, in_process=True))
    assert (in_worker != draws(dice(), seed=4, count=3, in_process=True)).all()
    assert (in_worker[:, 0] != in_worker[:, 1]).all(), "neighbours draw numbers of their own"


def test_a_replacement_draws_new_numbers_and_the_same_ones_each_time():
    first, again = (draws(dice(), seed=3, fails=True, in_process=True) for _ in range(2))
    assert np.array_equal(first, again)
    assert (first[0] != first[1]).all()


def test_the_callers_generators_are_left_as_they_were():
    def callers_draws(meanwhile):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        np.random.randn()  # It keeps a second number for the next call.
        meanwhile()
        return random.random(), np.random.randn(), torch.rand(1).item()

    undisturbed = callers_draws(lambda: None)
    assert callers_draws(lambda: draws(dice(True), seed=1, in_process=True)) == undisturbed


@pytest.mark.slow
def test_torch_is_seeded_as_the_environment_imports_it():
    in_worker = draws(dice(with_torch=True), seed=5)
    assert in_worker[0, 0, -1] == torch.rand(1, generator=torch.Generator().manual_seed(5))


def test_a_vector_adapters_seed_reaches_generators_that_the_function_left_alone():
    def make_env():
        np.random.seed(123)
        assert "torch" not in sys.modules
        return factory()

    factory = dice()
    with contextlib.closing(HerdVectorEnv([make_env])) as envs:
        first, again, other = (envs.reset(seed=seed)[0][0] for seed in (4, 4, 5))
    assert first[0] == again[0] != other[0]
    assert first[1] == np.float32(np.random.RandomState(123).rand(2)[1])


def test_a_vector_adapter_in_process_shares_the_callers_generators():
    with contextlib.closing(HerdVectorEnv([dice()], in_process=True)) as envs:
        random.seed(9)
        assert envs.reset(seed=1)[0][0, 0] == np.float32(random.Random(9).random())


def test_a_seed_repeats_under_a_gymnasium_that_keeps_its_generator_elsewhere(monkeypatch):
    def reset(env, *, seed=None, options=None):
        env.np_random = np.random.default_rng(seed)

    for name in ("_np_random", "np_random"):
        monkeypatch.delattr(gymnasium.Env, name)
    monkeypatch.setattr(gymnasium.Env, "reset", reset)
    first, again = (draws(dice(), seed=3, in_process=True) for _ in range(2))
    assert np.array_equal(first, again)
