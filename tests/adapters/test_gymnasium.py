import copy
import gc
import os
import signal
import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from simherd import EnvExitedError, SimherdError
from simherd.adapters.gymnasium import HerdVectorEnv
from tests.adapters.helpers import BOX, assert_same, kill
from tests.herd import internals
from tests.python_envs.envs import Counter, Sampled
from tests.support import is_gone, wait_until

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
SPACES = {
    "box": BOX,
    "scalar box": spaces.Box(0, 9, (), np.int16),
    "discrete": spaces.Discrete(4, start=2),
    "multi discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi binary": spaces.MultiBinary(3),
    "nested": spaces.Dict(a=BOX, b=spaces.Tuple((spaces.Discrete(2), spaces.Text(4)))),
    "sequence": spaces.Sequence(spaces.Discrete(3)),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    "one of": spaces.OneOf((spaces.Discrete(2), BOX)),
}


@pytest.fixture
def opened():
    made = []
    yield lambda *args, **options: made.append(HerdVectorEnv(*args, **options)) or made[-1]
    for envs in made:
        envs.close()


def sampled(space):
    return [lambda: Sampled(copy.deepcopy(space), space)] * 3


def assert_same_play(ours, theirs, steps=30):
    assert_same(ours.reset(seed=5, options={"a": 1}), theirs.reset(seed=5, options={"a": 1}))
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        assert_same(ours.step(actions), theirs.step(actions))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", SPACES)
def test_every_space_gives_what_sync_vector_env_does(opened, space, mode):
    sources = sampled(SPACES[space])
    ours = opened(sources, autoreset_mode=mode, envs_per_worker=2, in_process=True)
    theirs = SyncVectorEnv(sources, autoreset_mode=mode)
    for name in ("observation_space", "action_space", "metadata", "render_mode", "num_envs"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same_play(ours, theirs)


@pytest.mark.parametrize(("mode", "envs_per_worker"), list(zip(MODES, (1, 2), strict=True)))
def test_workers_give_what_sync_vector_env_does(opened, mode, envs_per_worker):
    sources = sampled(SPACES["nested"])
    ours = opened(sources, autoreset_mode=mode, envs_per_worker=envs_per_worker)
    theirs = SyncVectorEnv(sources, autoreset_mode=mode)
    for envs in (ours, theirs):
        envs.set_attr("gain", [1, 2, 3])
    assert_same_play(ours, theirs)
    assert ours.call("scaled", 2, offset=1) == (3, 5, 7)
    assert ours.np_random_seed == theirs.np_random_seed == (5, 6, 7)
    assert_same(ours.render(), theirs.render())
    with pytest.raises(AttributeError, match="missing"):
        ours.get_attr("missing")
    partly = {"seed": [None, 9, 1], "options": {"reset_mask": np.array([True, False, True])}}
    assert_same(ours.reset(**copy.deepcopy(partly)), theirs.reset(**partly))


def test_vector_wrappers_work_on_it(opened):
    def wrapped(envs):
        envs = wrappers.NormalizeObservation(wrappers.ClipAction(envs))
        return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(envs))

    sources = [lambda: gymnasium.make("Pendulum-v1", max_episode_steps=4)] * 2
    results = []
    for envs in (wrapped(opened(sources, in_process=True)), wrapped(SyncVectorEnv(sources))):
        envs.reset(seed=1)
        *_, (observations, *_, infos) = (envs.step(np.full((2, 1), 9.0)) for _ in range(9))
        results.append((observations, infos["episode"]["r"], infos["episode"]["l"]))
    assert_same(*results)


def test_returned_arrays_are_the_callers_own(opened):
    envs = opened([Counter], in_process=True)
    first, _ = envs.reset(seed=3)
    first += 100
    second, *_ = envs.step(np.array([0]))
    envs.step(np.array([0]))
    assert (first.tolist(), second.tolist()) == ([[100, 103]], [[1, 3]])


def test_a_killed_worker_truncates_only_its_episodes(opened):
    envs = opened([Counter] * 2)
    envs.reset(seed=10)
    envs.set_attr("label", "set once")
    envs.step([0, 0])
    kill(envs, 1)
    observations, rewards, terminated, truncated, infos = envs.step([0, 0])
    assert (observations.tolist(), rewards.tolist()) == ([[2, 10], [1, 11]], [1, 0])
    assert (terminated.tolist(), truncated.tolist()) == ([False, False], [False, True])
    assert (infos["_env_exited"].tolist(), infos["env_exited"][1].signal) == (
        [False, True],
        "SIGKILL",
    )

    observations, _, _, truncated, infos = envs.step([0, 0])
    assert (observations[:, 0].tolist(), truncated.any(), "env_exited" in infos) == (
        [3, 0],
        False,
        False,
    )
    assert observations[1, 1] not in (0, 11), "the replacement has a seed of its own"
    assert envs.get_attr("label") == ("set once", "set once")


def test_a_death_that_a_call_meets_is_still_told_at_the_next_step(opened):
    envs = opened([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset()
    envs.step([0])
    kill(envs, 0)
    assert envs.get_attr("label") == ("default",)
    observations, _, _, truncated, infos = envs.step([0])
    assert (truncated[0], infos["final_obs"][0][0], observations[0, 0]) == (True, 1, 0)
    assert infos["final_info"]["env_exited"][0].code == "worker-died"


def test_an_exception_in_a_shared_worker_spares_its_neighbours(opened):
    envs = opened([partial(Counter, "raise")] * 3, envs_per_worker=3, max_lifetime_restarts=1)
    _, first = envs.reset()
    *_, truncated, infos = envs.step([0, 1, 0])
    assert (truncated.tolist(), infos["env_exited"][1].code) == ([False, True, False], "env-raises")
    observations, *_, infos = envs.step([0, 0, 0])
    assert (observations[:, 0].tolist(), set(infos["pid"])) == ([2, 0, 2], set(first["pid"]))
    with pytest.raises(EnvExitedError, match="the wheel came off"):
        envs.step([0, 1, 0])


def test_a_call_that_kills_its_worker_raises_naming_the_call(opened):
    envs = opened([partial(Counter, "_exit")])
    with pytest.raises(EnvExitedError, match="code 3 in a call of make_trouble"):
        envs.call("make_trouble")


def test_an_exception_that_cannot_be_pickled_still_reaches_the_caller(opened):
    envs = opened([partial(Counter, "raise")], in_process=True)
    with pytest.raises(Exception, match=r"(?s)Fussy: the wheel came off.*in make_trouble"):
        envs.call("make_trouble")


def test_a_first_reset_that_raises_is_not_retried(opened, tmp_path):
    envs = opened([partial(Counter, "reset")], log_dir=tmp_path)
    with pytest.raises(EnvExitedError, match="no start position"):
        envs.reset()
    assert (tmp_path / "events.jsonl").read_text().count("ENV_EXITED") == 1


def test_unequal_spaces_are_refused(opened):
    with pytest.raises(ValueError, match="Environment 1 has the spaces"):
        opened([Counter, lambda: gymnasium.make("CartPole-v1")], in_process=True)


@pytest.mark.parametrize("is_shared", [True, False])
def test_large_observations_survive_sharing_and_a_kill(opened, is_shared, monkeypatch):
    if not is_shared:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    frames, actions = spaces.Box(0, 255, (200, 200, 3), np.uint8), spaces.Box(-1, 1, (500,))
    sources = [lambda: Sampled(copy.deepcopy(frames), actions)] * 3
    ours = opened(sources, autoreset_mode=AutoresetMode.SAME_STEP, envs_per_worker=2)
    assert_same_play(ours, SyncVectorEnv(sources, autoreset_mode=AutoresetMode.SAME_STEP), steps=8)
    last, *_ = ours.step(ours.action_space.sample())
    kill(ours, 0)
    observations, _, _, truncated, infos = ours.step(ours.action_space.sample())
    assert truncated[:2].all()
    np.testing.assert_array_equal(np.stack(infos["final_obs"][:2]), last[:2])
    assert not np.array_equal(observations[0], last[0])


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="uses a POSIX signal")
def test_a_hang_is_cut_off_and_an_interrupted_step_does_no_harm(opened):
    envs = opened([partial(Counter, "hang"), Counter], timeout=0.5, start_timeout=60)
    envs.reset()
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step(np.array([1, 0]))
    signal.signal(signal.SIGUSR1, previous)
    observations, infos = envs.reset()
    assert (observations[:, 0].tolist(), infos["env_exited"][0].code) == ([0, 0], "step-hang")
    assert envs.step(np.array([0, 0]))[0][:, 0].tolist() == [1, 1]


def test_an_interrupt_between_two_workers_replies_does_no_harm(opened, monkeypatch):
    envs = opened([Counter] * 2)
    envs.reset()
    with monkeypatch.context() as patch:
        internals.interrupt_the_wait_for(patch, envs.workers[1].pid)
        with pytest.raises(KeyboardInterrupt):
            envs.step([0, 0])
    assert envs.reset()[0][:, 0].tolist() == [0, 0]


def test_a_death_during_anothers_restart_keeps_its_last_frame_and_cause(opened):
    class Frames(Counter):
        observation_space = spaces.Box(0, 255, (4096,), np.uint8)
        victim = None

        def reset(self, *, seed=None, options=None):
            if self.victim:
                os.kill(self.victim, signal.SIGKILL)
                wait_until(lambda: is_gone(self.victim), "the other worker is dead")
            return np.zeros(4096, np.uint8), {}

        def step(self, action):
            return np.full(4096, action, np.uint8), 1.0, False, False, {}

    envs = opened([Frames] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset()
    envs.step([0, 0])
    envs.set_attr("victim", [envs.workers[1].pid, None])
    kill(envs, 0)
    assert envs.step([1, 1])[3].tolist() == [True, False]
    *_, truncated, infos = envs.step([0, 0])
    assert (truncated.tolist(), infos["final_obs"][1][0]) == ([False, True], 1)
    assert infos["env_exited"][1].signal == "SIGKILL"


def test_a_scripts_id_works_and_its_classes_come_back_unharmed(monkeypatch):
    class Scripted(Counter):
        def method(self):
            pass

    monkeypatch.setattr(sys.modules["__main__"], "Scripted", Scripted, raising=False)
    spec = gymnasium.envs.registration.EnvSpec("Scripted-v0", "__main__:Scripted")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    method = Scripted.method
    envs = HerdVectorEnv([lambda: gymnasium.make("Scripted-v0")])
    assert (type(envs.get_attr("unwrapped")[0]), Scripted.method) == (Scripted, method)

    pid = envs.workers[0].pid
    gc.disable()
    try:
        del envs
        assert is_gone(pid), "a dropped adapter needs no collection to end its workers"
    finally:
        gc.enable()


def test_a_first_reset_that_crashes_twice_is_not_retried_further(opened):
    class Exits(Counter):
        def reset(self, *, seed=None, options=None):
            sys.exit(3)

    envs = opened([Exits], in_process=True)
    with pytest.raises(EnvExitedError, match="code 3"):
        envs.reset()
    assert envs.workers[0].generation == 2


def test_a_gymnasium_that_cannot_batch_infos_is_named_before_any_launch(monkeypatch):
    monkeypatch.delattr(gymnasium.vector.VectorEnv, "_add_info")
    with pytest.raises(SimherdError, match=f"Gymnasium {gymnasium.__version__} lacks. Upgrade"):
        HerdVectorEnv([Counter])
