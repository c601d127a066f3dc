import socket

import pytest
from mlagents_envs.exception import (
    UnityCommunicatorStoppedException,
    UnityEnvironmentException,
    UnityWorkerInUseException,
)

from simherd import EnvExitedError, UnityEnv


def test_failures_are_the_exceptions_that_scripts_catch(free_port):
    with pytest.raises(UnityEnvironmentException, match="exited with code 3"):
        UnityEnv("stub:balance", base_port=free_port, additional_args=["--fault", "exit:3@launch"])
    env = UnityEnv("stub:balance", base_port=free_port, additional_args=["--fault", "quit@2"])
    env.reset()
    with pytest.raises(UnityCommunicatorStoppedException) as raised:
        env.step()
    assert isinstance(raised.value, EnvExitedError)
    env.close()


def test_with_restarts_a_crash_interrupts_the_open_episodes(free_port):
    fault = ["--fault", "signal:SIGSEGV@2"]
    with UnityEnv(
        "stub:balance", base_port=free_port, additional_args=fault, max_restarts=1
    ) as env:
        env.reset()
        env.step()
        decisions, terminals = env.get_steps("3DBall?team=0")
        assert (len(decisions), terminals.interrupted.tolist()) == (0, [True] * 12)
        assert env.last_cause.code == "sim-crash"
        env.step()
        assert len(env.get_steps("3DBall?team=0")[0]) == 12
        with pytest.raises(EnvExitedError):
            env.step()


def test_a_port_that_is_held_is_the_exception_that_scripts_catch(free_port):
    with (
        socket.create_server(("127.0.0.1", free_port)),
        pytest.raises(UnityWorkerInUseException) as raised,
    ):
        UnityEnv(base_port=free_port)
    assert str(raised.value) == str(raised.value.cause)
