"""Environments that bend Gymnasium's API still work, and mistakes are named as what they are."""

import contextlib
import threading
import types
from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from simherd import EnvExitedError, UnityPlayer
from simherd.adapters.gymnasium import HerdVectorEnv
from simherd.adapters.pettingzoo import HerdParallelEnv
from simherd.adapters.sb3 import HerdVecEnv
from simherd.errors import UsageError
from tests.python_envs.envs import Scripted

BYTES, ONE = spaces.Box(0, 255, (2,), np.uint8), spaces.Box(-9, 9, (1,))


def step_once(*factories, **options):
    with contextlib.closing(HerdVectorEnv(factories, **{"in_process": True} | options)) as envs:
        envs.reset()
        return envs.step(np.zeros(envs.num_envs, int))


@pytest.mark.parametrize(
    "wrap", [np.array, lambda v: np.array([[v]]), lambda v: [v], lambda v: torch.tensor([v])]
)
@pytest.mark.parametrize("terminated", [False, True])
def test_a_reward_or_flag_may_be_an_array_of_one(wrap, terminated):
    result = {"reward": 0.5, "terminated": terminated, "truncated": not terminated}
    env = partial(Scripted, **{key: wrap(value) for key, value in result.items()})
    assert [part.tolist() for part in step_once(env)[1:4]] == [[v] for v in result.values()]


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (BYTES, [0.7, -1.2]),
        (BYTES, [256, 1]),
        (spaces.Discrete(3), 1.5),
        (spaces.MultiBinary(2), [0.5, 1.0]),
        (ONE, [1e300]),
    ],
)
def test_values_that_their_dtype_cannot_hold_are_passed_on(space, observation, said):
    assert step_once(partial(Scripted, space, None, observation))[0].tolist() == [observation]
    nested = spaces.Dict(a=spaces.Tuple([space]))
    observations = step_once(partial(Scripted, nested, None, {"a": (observation,)}))[0]
    assert observations["a"][0].tolist() == [observation]
    assert f"observation['a'][0] has values that do not fit {space.dtype}" in said.text


def test_a_cast_that_loses_nothing_is_made_in_silence(said):
    observations = step_once(partial(Scripted, BYTES, None, np.array([255.0, 0.0])))[0]
    assert (observations.tolist(), observations.dtype, said.messages) == ([[255, 0]], np.uint8, [])


def test_floats_get_past_shared_memory_beside_anothers_bytes(said):
    frames = spaces.Box(0, 255, (5000,), np.uint8)
    sources = [partial(Scripted, frames, None, np.full(5000, value)) for value in (0.5, 7)]
    observations = step_once(*sources, in_process=False, envs_per_worker=2)[0]
    assert (observations[:, -1].tolist(), len(said.messages)) == ([0.5, 7], 1)


@pytest.mark.parametrize("terminated", [False, True])
def test_odd_infos_cost_only_what_cannot_be_pickled(terminated, said):
    infos = [None, types.MappingProxyType({"a": 1}), {"a": 2, "lock": threading.Lock()}]
    sources = [partial(Scripted, info=info, terminated=terminated) for info in infos]
    with contextlib.closing(HerdVecEnv(sources, in_process=True)) as envs:
        envs.reset()
        assert [info.get("a") for info in envs.step(np.zeros(3))[3]] == [None, 1, 2]
    assert ["info['lock'], a lock, is left out" in text for text in said.messages] == [True]


def test_async_vector_envs_arguments_are_taken():
    with pytest.warns(UserWarning, match="context has no effect"):
        rewards = step_once(Scripted, context="fork", daemon=False, shared_memory=False)[1]
    assert rewards.tolist() == [0]


class Parallel(pettingzoo.ParallelEnv):
    pass


class TakesTurns(pettingzoo.AECEnv):
    pass


class NoReturn(Scripted):
    def step(self, action):
        pass


class SpaceIsAMethod(gymnasium.Env):
    def observation_space(self):
        return ONE


PAIR = spaces.Dict(depth=ONE, compass=ONE)
MISTAKES = [
    (Parallel, "factory-not-callable", "a PettingZoo ParallelEnv (Parallel)"),
    (TakesTurns, "factory-not-callable", "a PettingZoo AECEnv"),
    (Parallel(), "factory-not-callable", "The source is a PettingZoo ParallelEnv"),
    (lambda: gymnasium.make_vec("CartPole-v1", 2), "factory-not-callable", "a vector environment"),
    (lambda: DummyVecEnv([Scripted]), "factory-not-callable", "a vector environment"),
    (lambda: None, "factory-not-callable", "`return env`"),
    (lambda: Scripted, "factory-not-callable", "Return an instance: Scripted()"),
    (lambda: "CartPole-v1", "factory-not-callable", "gymnasium.make('CartPole-v1')"),
    (lambda: UnityPlayer("stub:balance"), "factory-not-callable", "Pass the UnityPlayer itself"),
    (SpaceIsAMethod, "bad-behavior", "observation_space is a method"),
    (gymnasium.Env, "bad-behavior", "observation_space is None"),
    (NoReturn, "bad-behavior", "NoReturn.step() returned None"),
    (lambda: gymnasium.wrappers.TimeLimit(NoReturn(), 9), "bad-behavior", "step() returned None"),
    (partial(Scripted, reward=None), "bad-behavior", "returned None as the reward"),
    (partial(Scripted, reward=np.ones(2)), "bad-behavior", "shape (2,) as the reward"),
    (partial(Scripted, terminated={"a": False}), "bad-behavior", "{'a': False} as terminated"),
    (partial(Scripted, PAIR, None, {"depth": [0]}), "obs-size", "without the keys ['compass']"),
    (partial(Scripted, PAIR), "obs-size", "its space is a Dict of"),
    (partial(Scripted, PAIR, None, {"depth": [0], "compass": None}), "obs-size", "None as obs"),
    (partial(Scripted, spaces.Tuple([ONE, ONE]), None, ([0],)), "obs-size", "a Tuple of 2"),
    (partial(Scripted, observation={"a": 1}), "obs-size", "the dict {'a': 1} as observation"),
    (partial(Scripted, BYTES, None, 3), "obs-size", "observation of shape ()"),
]


@pytest.mark.parametrize("as_agent", [False, True])
@pytest.mark.parametrize(("source", "code", "words"), MISTAKES)
def test_a_mistake_is_named_with_its_fix(source, code, words, as_agent):
    def play():
        if not as_agent:
            step_once(source)
        with contextlib.closing(HerdParallelEnv(source, in_process=True)) as env:
            env.step(dict.fromkeys(env.reset()[0], 0))

    with pytest.raises(EnvExitedError) as raised:
        play()
    report = str(raised.value)
    assert (raised.value.cause.code, words in report) == (code, True), report
    assert [wrong for wrong in ("bug", "shimmy", "Behavior Parameters") if wrong in report] == []


@pytest.mark.parametrize(
    ("adapter", "given", "words"),
    [
        (HerdParallelEnv, [Scripted], "HerdParallelEnv takes one source, not a list"),
        (HerdVectorEnv, Scripted, "A vector adapter takes a list"),
        (HerdVecEnv, "CartPole-v1", "A vector adapter takes a list"),
        (HerdVecEnv, Scripted(), "A built environment"),
    ],
)
def test_a_list_in_place_of_one_source_and_the_reverse_are_named(adapter, given, words):
    with pytest.raises(UsageError, match=words):
        adapter(given)
