import subprocess
import sys

import pytest

CRASHING = """
    import sys
    from mlagents_envs.environment import UnityEnvironment

    fault = ["--fault", "signal:SIGSEGV@3"]
    port = int(sys.argv[1])
    env = UnityEnvironment("stub:balance", base_port=port, additional_args=fault, log_folder="logs")
    env.reset()
    for _ in range(3):
        env.step()
        print(env.get_steps("3DBall?team=0")[1].interrupted.sum())
"""


def python(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def test_a_script_runs_as_under_python(run_script, tmp_path):
    (tmp_path / "beside.py").write_text("import mlagents_envs.side_channel")
    text = "import sys, beside; print(__name__, sys.argv[1:]); sys.exit(7)"
    words = ["--max", "-m", "x", "--", "--help", "--max-restarts=3"]
    assert run_script(text, *words, code=7).stdout == f"__main__ {words}\n"
    as_module = python(tmp_path, "-Pm", "simherd", "run", "-m", "script", *words)
    assert (as_module.returncode, as_module.stdout) == (7, f"__main__ {words}\n")


def test_a_crash_is_raised_in_the_script_with_its_cause(run_script, free_port, tmp_path):
    errors = run_script(CRASHING, free_port, code=1).stderr
    assert errors.splitlines()[1].startswith(f'  File "{tmp_path / "script.py"}", line ')
    assert "ended by SIGSEGV. [sim-crash" in errors
    assert "Replay: simherd replay" in errors
    assert (tmp_path / "logs" / "Player-0.log").stat().st_size


def test_with_restarts_the_script_goes_on(run_script, free_port):
    result = run_script(CRASHING, free_port, flags=["--max-restarts", "1"])
    assert result.stdout.split() == ["0", "12", "0"]
    assert "SIGSEGV" in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("from mlagents.trainers.ppo.trainer import PPOTrainer", "mlagents.trainers.ppo has no"),
        (
            "from mlagents.trainers.learn import run_cli",
            "run_cli has no counterpart in simherd. Tr",
        ),
        ("import mlagents_envs.rpc_communicator", "Use UnityEnvironment"),
    ],
)
def test_what_has_no_counterpart_says_so_in_one_line(run_script, line, words):
    (said,) = run_script(f"\n{line}", code=1).stderr.splitlines()
    assert "script.py:2: " in said
    assert words in said


@pytest.mark.parametrize("words", [[], ["absent.py"], ["-m", "absent.main"]])
def test_nothing_to_run_is_refused(tmp_path, words):
    result = python(tmp_path, "-m", "simherd", "run", *words)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_children_of_multiprocessing_get_the_hook(run_script):
    text = """
        import multiprocessing
        from mlagents_envs.environment import UnityEnvironment

        def restarts(_):
            from simherd.compat import finder
            return finder.max_restarts

        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.map_async(restarts, [0]).get(60))
    """
    assert set(run_script(text, flags=["--max-restarts", "4"]).stdout.split()) == {"4"}


def test_the_import_mends_a_process_in_which_the_old_one_has_failed(tmp_path):
    text = """
import pkgutil, simherd, simherd.side_channels
try:
    import mlagents_envs.side_channel.stats_side_channel
except TypeError as error:
    print(str(error).splitlines()[0])
import simherd.compat
from simherd.compat.modules import SOURCES
import mlagents_envs.communicator_objects as messages, mlagents_envs.registry
generated = pkgutil.iter_modules(messages.__path__, messages.__name__ + ".")
for name in [*SOURCES, *(each.name for each in generated)]:
    __import__(name)
from mlagents_envs.side_channel import SideChannel
from mlagents_envs.base_env import ActionSpec
from mlagents_envs.envs import ThreeDBall
hybrid = ActionSpec.create_hybrid(1, (2,))
print(SideChannel is simherd.side_channels.SideChannel, hybrid.discrete_size)
print(ThreeDBall.env_id, mlagents_envs.registry.default_registry._manifests[0].split("/")[-2])
"""
    result = python(tmp_path, "-c", text)
    expected = ["Descriptors cannot be created directly.", "True 1", "3DBall 1.1.0"]
    assert result.stdout.splitlines() == expected, result.stderr


@pytest.mark.slow
def test_torchrls_wrapper_collects_a_rollout(run_script, free_port):
    text = """
        import sys
        from mlagents_envs.environment import UnityEnvironment
        from torchrl.envs import UnityMLAgentsWrapper

        env = UnityMLAgentsWrapper(UnityEnvironment("stub:balance", base_port=int(sys.argv[1])))
        rollout = env.rollout(5, break_when_any_done=False)
        print(rollout.batch_size[0], float(rollout["next", "group_0", "agent_1", "reward"].sum()))
        env.close()
    """
    steps, reward = run_script(text, free_port).stdout.split()[-2:]
    assert (int(steps), float(reward)) == (5, pytest.approx(0.5))


def test_the_script_stays_main_for_what_runs_after_its_last_line(run_script, tmp_path):
    text = """
        import atexit, pickle, sys
        class Table: pass
        atexit.register(lambda: print(sys.argv[0], type(pickle.loads(pickle.dumps(Table())))))
    """
    assert run_script(text).stdout == "script.py <class '__main__.Table'>\n"
    (tmp_path / "app").mkdir()
    (tmp_path / "script.py").rename(tmp_path / "app" / "__main__.py")
    for words in (["app"], ["-m", "app"]):
        assert "__main__.Table" in python(tmp_path, "-m", "simherd", "run", *words).stdout
