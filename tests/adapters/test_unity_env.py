import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from mlagents_envs.exception import UnityCommunicatorStoppedException, UnityEnvironmentException

from simherd import EnvExitedError, UnityEnv
from tests.support import free_ports

SCRIPT = Path(__file__).with_name("low_level_script.py")
STUB = Path(sysconfig.get_path("scripts"), "unity-stub")


def seen_by(python, library, scene):
    command = [python, SCRIPT, library, STUB, str(free_ports(1)), scene]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if line.startswith("seen")]


@pytest.mark.parametrize("scene", ["balance", "corridor", "harbor", "probe"])
@pytest.mark.slow
def test_a_script_sees_the_same_under_both_libraries(peers, scene):
    official = seen_by(peers / "mlagents" / "bin" / "python", "official", scene)
    assert official[-3:] == ["seen [true]"] * 3
    assert seen_by(sys.executable, "simherd", scene) == official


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
