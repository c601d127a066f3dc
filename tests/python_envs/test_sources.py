import os
import subprocess
import sys
import textwrap
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from simherd import ActionTuple, EnvExitedError, EnvManager, EventKind, Outcome, UnityPlayer
from simherd.errors import UsageError
from simherd.python_envs.gym_spaces import Actuator, sensors_of
from tests.python_envs.envs import Counter, Pair


def choose(*choices):
    return {"Counter": ActionTuple(discrete=np.array(choices)[:, None])}


def next_event(herd):
    (event,) = herd.poll()
    return event


def first_failure(factory, **options):
    with EnvManager([factory], **options) as herd:
        while (event := herd.poll()[-1]).kind is EventKind.STEP:
            herd.act(event, choose(1))
        return event


def run_script(folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-X", "dev", "script.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("in_process", [False, True])
def test_a_gymnasium_environment_is_an_agent(in_process):
    with EnvManager([lambda: Counter()], seed=40, in_process=in_process) as herd:
        seen = []
        for _ in range(7):
            event = next_event(herd)
            decisions, terminals = event.steps["Counter"]
            seen.append((decisions.obs[0].tolist(), terminals.obs[0].tolist()))
            herd.act(event, choose(0))
        assert (herd.workers[0].pid == os.getpid()) == in_process
    assert seen[4:] == [([[4, 40]], []), ([[0, 40]], [[5, 40]]), ([[1, 40]], [])]


def test_a_base_env_keeps_its_agents():
    with EnvManager([Pair]) as herd:
        for _ in range(3):
            herd.act(next_event(herd), {"Pair": ActionTuple(np.array([[0.25], [0.5]]))})
        decisions, terminals = next_event(herd).steps["Pair"]
    assert (decisions.agent_id.tolist(), decisions.obs[0].tolist()) == ([3, 7], [[0.25], [0.5]])
    assert (terminals.agent_id.tolist(), terminals.obs[0].tolist()) == ([7], [[10.5]])


@pytest.mark.parametrize("in_process", [False, True])
def test_an_exception_in_a_shared_worker_replaces_only_that_environment(in_process):
    sources = [partial(Counter, "raise")] * 3
    options = {"envs_per_worker": 3, "max_lifetime_restarts": 1, "in_process": in_process}
    with EnvManager(sources, **options) as herd:
        herd.act(next_event(herd), choose(0, 0, 0))
        herd.act(next_event(herd), choose(0, 1, 0))
        exited, *rest = herd.poll()
        (step,) = rest or herd.poll()
        decisions, terminals = step.steps["Counter"]
        assert (exited.env_index, exited.outcome, step.generation) == (1, Outcome.RESTARTING, 0)
        assert decisions.obs[0][:, 0].tolist() == [2, 0, 2]
        assert (terminals.agent_id.tolist(), terminals.interrupted.tolist()) == ([1], [True])
        herd.act(step, choose(0, 1, 0))
        assert next_event(herd).outcome is Outcome.FATAL


@pytest.mark.parametrize(
    ("trouble", "code", "evidence"),
    [
        ("raise", "env-raises", ["Fussy: the wheel came off", "in make_trouble"]),
        ("segfault", "worker-died", ["SIGSEGV", "in make_trouble"]),
        ("exit", "worker-died", ["exited with code 3", "SystemExit"]),
        ("_exit", "worker-died", ["exited with code 3"]),
        ("hang", "step-hang", ["idle", "time.sleep(600)  # stuck here"]),
        ("nan", "nan-data", ["nan at index 1"]),
    ],
)
def test_a_failure_in_step_is_named_and_restarted(trouble, code, evidence):
    timeouts = {"timeout": 0.5, "start_timeout": 60} if trouble == "hang" else {}
    event = first_failure(partial(Counter, trouble), **timeouts)
    assert (event.cause.code, event.cause.phase) == (code, "step")
    assert event.outcome is Outcome.RESTARTING
    assert [text for text in evidence if text not in str(event.cause)] == []
    assert "simherd/python_envs" not in str(event.cause)


def test_a_first_reset_that_raises_is_refused():
    event = first_failure(partial(Counter, "reset"))
    assert (event.cause.code, event.cause.phase) == ("env-raises", "reset")
    assert event.outcome is Outcome.FATAL


class OldReset(Counter):
    def reset(self):
        return self.state


class BareObservation(Counter):
    def reset(self, **arguments):
        return self.state


class FourValues(Counter):
    def step(self, action):
        return self.state, 0.0, False, {}


@pytest.mark.parametrize(
    ("factory", "said"),
    [
        (OldReset, r"OldReset.reset() must take `seed`"),
        (BareObservation, "must return (observation, info)"),
        (FourValues, "FourValues.step() returned 4 values"),
        (lambda: gymnasium.wrappers.TimeLimit(FourValues(), 9), "FourValues.step() must return"),
    ],
)
def test_the_old_gym_api_is_named_with_its_wrapper(factory, said):
    with EnvManager([factory], in_process=True) as herd:
        while (event := herd.poll()[-1]).kind is EventKind.STEP:
            herd.act(event, {})
    assert (event.cause.code, event.outcome) == ("old-gym-api", Outcome.FATAL)
    assert said in event.cause.summary
    assert "shimmy" in event.cause.fix


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (gymnasium.make("CartPole-v1"), r"built environment \(TimeLimit\).*\n.*\[lambda: "),
        (lambda rank: Counter(), "cannot be called without arguments"),
    ],
)
def test_what_is_no_factory_is_refused_before_anything_starts(source, said, tmp_path):
    with pytest.raises(EnvExitedError, match=said) as raised:
        EnvManager([Counter, source], log_dir=tmp_path / "logs")
    assert raised.value.cause.code == "factory-not-callable"
    assert not (tmp_path / "logs").exists()


def test_a_function_that_returns_a_function_is_told_so():
    cause = first_failure(lambda: lambda: Counter(), in_process=True).cause
    assert (cause.code, "returned function" in cause.summary) == ("factory-not-callable", True)


@pytest.mark.parametrize("option", [{"in_process": True}, {"envs_per_worker": 2}])
def test_unity_refuses_the_options_for_python(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        EnvManager([UnityPlayer("stub:balance")] * 2, **option)


def test_a_script_needs_no_main_guard_and_is_never_forked(tmp_path):
    result = run_script(
        tmp_path,
        """
        import colorsys, gymnasium, sys
        from gymnasium.envs.classic_control import CartPoleEnv
        from simherd.adapters.gymnasium import HerdVectorEnv

        print("ran")
        colorsys.initialized = True  # As CUDA would be.

        class Note:
            text = "mine"

        class Mine(CartPoleEnv):
            def step(self, action):
                assert not hasattr(sys.modules["colorsys"], "initialized") and colorsys
                return *super().step(action)[:4], {"note": Note()}

        gymnasium.register("Mine-v0", Mine)
        envs = HerdVectorEnv([lambda: gymnasium.make("Mine-v0")] * 2)
        envs.reset()
        print([type(note) is Note for note in envs.step([0, 1])[4]["note"]])
        """,
    )
    assert (result.stdout, result.stderr) == ("ran\n[True, True]\n", "")


def test_a_constructor_that_raises_is_seen_once_with_its_traceback(tmp_path):
    result = run_script(
        tmp_path,
        """
        from simherd.adapters.gymnasium import HerdVectorEnv

        def make_env():
            return open("no/such/folder/monitor.csv", "w")

        HerdVectorEnv([make_env] * 4)
        """,
    )
    assert result.stderr.count("line 5, in make_env") == 1
    assert "The environment raised FileNotFoundError" in result.stderr
    assert result.stderr.count("EnvExitedError:") == 1
    assert "Exception ignored" not in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX signal")
def test_a_native_abort_in_the_constructor_is_explained_and_then_all_is_silent(tmp_path):
    result = run_script(
        tmp_path,
        """
        import gc, os, simherd

        def make_env():
            os.write(2, b"WindowlessContext: Unable to create windowless context\\n")
            os.abort()

        herd = simherd.EnvManager([make_env] * 3)
        print(herd.poll()[0].cause)
        herd.close()
        herd.close()
        del herd
        gc.collect()
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")
    for part in (
        "SIGABRT",
        "[egl-missing",
        "windowless context",
        "line 6 in make_env",
        "os.abort()",
    ):
        assert part in result.stdout


def test_actions_are_stretched_to_their_bounds():
    box = spaces.Box(np.float32([0, -4, -np.inf, 0]), np.float32([10, -2, np.inf, np.inf]))
    space = spaces.Dict(a=box, b=spaces.Discrete(3, start=-1), c=spaces.MultiBinary(2))
    actuator = Actuator(space)
    action = actuator.action(np.float32([0.5, -1, 0.25, -0.5]), np.int32([0, 1, 0]))
    assert tuple(actuator.spec) == (4, (3, 2, 2))
    assert (action["a"].tolist(), action["b"], action["c"].tolist()) == (
        [7.5, -4, 0.25, 0],
        -1,
        [1, 0],
    )
    assert action in space


def test_observations_become_vectors_and_channels_first_images():
    space = spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 255, (5, 4, 3), np.uint8)))
    choice, camera = sensors_of(space, "float32")
    frame = np.zeros((5, 4, 3), np.uint8)
    frame[1, 2, 0] = 255
    assert choice.read((2, frame)).tolist() == [0, 0, 1]
    assert (camera.spec.shape, camera.read((2, frame))[0, 1, 2]) == ((3, 5, 4), 1.0)
