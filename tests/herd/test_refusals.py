"""Causes that a restart cannot cure, and failures of the first launch, end the herd at once."""

import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from simherd import EnvExitedError, EnvManager, Outcome
from tests.herd.driving import (
    STUB,
    CuedPlayer,
    Driver,
    faults,
    linux_only,
    player,
    posix_only,
    python_output,
    refusal,
    shell_script,
    stub,
)

pytestmark = posix_only

OMP_15 = "OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized."


def refused_before_launch(source):
    with pytest.raises(EnvExitedError) as raised:
        EnvManager([source])
    return raised.value.cause


@pytest.fixture
def compile_c(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")

    def compile_c(name, code, *flags):
        command = ["gcc", "-x", "c", "-", "-o", name, *flags]
        subprocess.run(command, input=code, text=True, cwd=tmp_path, check=True)
        return tmp_path / name

    return compile_c


@linux_only
class TestBrokenBuilds:
    def test_wrong_path_lists_the_builds_nearby(self, tmp_path):
        shell_script(tmp_path / "Game.x86_64", "")
        for path in (tmp_path / "Gaem", tmp_path):
            cause = refused_before_launch(player(path))
            assert cause.code == "exe-not-found"
            assert "Game.x86_64" in cause.fix

    def test_lost_execute_bit(self, tmp_path):
        game = shell_script(tmp_path / "Game", "")
        game.chmod(0o644)
        cause = refused_before_launch(player(game))
        assert (cause.code, cause.fix) == ("no-exec-bit", f"Run: chmod +x {game}")

    def test_build_for_another_cpu_or_system(self, compile_c):
        game = compile_c("Game", "int main() {}")
        elf = game.read_bytes()
        for program, target in (
            (elf[:18] + b"\xf3\0" + elf[20:], "Linux on riscv64"),
            (b"MZ" + elf[2:], "Windows"),
        ):
            game.write_bytes(program)
            cause = refused_before_launch(player(game))
            assert cause.code == "wrong-arch"
            assert target in cause.summary
            assert platform.machine() in cause.summary

    def test_file_that_is_no_program(self, tmp_path):
        game = shell_script(tmp_path / "Game", "")
        game.write_text("half a download")
        assert refusal(player(game), tmp_path).code == "build-damaged"

    @pytest.mark.parametrize(
        ("body", "code", "words"),
        [
            ('./Game.x86_64 "$@"', "exe-not-found", "cannot find ./Game.x86_64"),
            ('"$0.data" "$@"', "no-exec-bit", "run.sh.data"),
            ('sleep 600 "$@" 2> /dev/null &', "sim-quit", "start the player with `exec`"),
            ("sleep 600", "never-connects", "does not pass its arguments on"),
            ("ulimit -f 1; exec head -c 9999 /dev/zero > $0.data", "file-size-limit", "ulimit -f"),
        ],
    )
    def test_wrapper_scripts(self, tmp_path, body, code, words):
        (tmp_path / "run.sh.data").touch()
        timeout = 0.5 if code == "never-connects" else None
        cause = refusal(player(shell_script(tmp_path / "run.sh", body)), tmp_path, timeout=timeout)
        assert (cause.code, words in str(cause)) == (code, True), cause

    def test_il2cpp_build_that_gives_up(self, tmp_path):
        (tmp_path / "Game_Data" / "il2cpp_data").mkdir(parents=True)
        body = 'echo "Couldn\'t connect to trainer on port $4"; sleep 600'
        cause = refusal(player(shell_script(tmp_path / "Game", body)), tmp_path, timeout=None)
        assert (cause.code, cause.signal) == ("il2cpp-build", None)

    def test_localhost_that_does_not_lead_to_loopback(self, tmp_path, monkeypatch):
        (tmp_path / "sitecustomize.py").write_text(
            "import socket\n"
            "def unknown(*_): raise socket.gaierror(-2, 'Name or service not known')\n"
            "socket.getaddrinfo = unknown"
        )
        monkeypatch.syspath_prepend(tmp_path)
        body = 'echo "Couldn\'t connect to trainer on port $4"; sleep 600'
        cause = refusal(player(shell_script(tmp_path / "Game", body)), tmp_path, timeout=None)
        assert (cause.code, "127.0.0.1 localhost" in cause.fix) == ("localhost-unresolved", True)

    def test_library_left_behind(self, compile_c, tmp_path):
        engine = compile_c("UnityPlayer.so", "int play() { return 0; }", "-shared")
        game = compile_c("Game", "int play(); int main() { play(); }", "-L.", "-l:UnityPlayer.so")
        engine.unlink()
        cause = refusal(player(game), tmp_path)
        assert (cause.code, cause.phase, cause.exit_code) == ("missing-lib", "launch", 127)
        assert "UnityPlayer.so" in cause.summary

    def test_glibc_too_old(self, compile_c, tmp_path):
        game = compile_c("Game", "int main() {}")
        if b"GLIBC_2.34" not in game.read_bytes():
            pytest.skip("needs glibc 2.34 or later")
        game.write_bytes(game.read_bytes().replace(b"GLIBC_2.34", b"GLIBC_2.99"))
        cause = refusal(player(game), tmp_path)
        assert (cause.code, cause.exit_code) == ("glibc-old", 1)
        assert f"2.99; this machine has {platform.libc_ver()[1]}" in cause.summary

    def test_renamed_executable(self, tmp_path):
        (tmp_path / "UnityPlayer.so").touch()
        (tmp_path / "Old_Data").mkdir()
        cause = refused_before_launch(player(shell_script(tmp_path / "New.x86_64", "")))
        assert cause.code == "missing-data"
        assert "Rename Old_Data to New_Data" in cause.fix

    @pytest.mark.skipif(platform.machine() != "x86_64", reason="the trap is another signal here")
    def test_illegal_instruction(self, compile_c, tmp_path):
        cause = refusal(player(compile_c("Game", "int main() { __builtin_trap(); }")), tmp_path)
        assert (cause.code, cause.process, cause.signal) == ("sigill", "simulator", "SIGILL")

    def test_full_shared_memory(self, compile_c, tmp_path):
        alone = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        mount = "mount -t tmpfs -o size=2m tmpfs /dev/shm"
        if not shutil.which("unshare") or subprocess.run([*alone, mount]).returncode:
            pytest.skip("needs the right to mount a /dev/shm of its own")
        game = compile_c(
            "Game",
            """#include <fcntl.h>
            #include <string.h>
            #include <sys/mman.h>
            #include <unistd.h>
            int main() {
                int size = 4 << 20, file = open("/dev/shm/frames", O_RDWR | O_CREAT, 0600);
                ftruncate(file, size);
                memset(mmap(0, size, PROT_WRITE, MAP_SHARED, file, 0), 1, size);
            }""",
        )
        code = f"""from tests.herd.driving import *
print(refusal(player({str(game)!r}), {str(tmp_path)!r}))"""
        script = f"{mount} && exec {shlex.join([sys.executable, '-c', code])}"
        root = Path(__file__).parents[2]
        done = subprocess.run([*alone, script], capture_output=True, text=True, cwd=root)
        assert "SIGBUS, likely because /dev/shm is full (2 MiB). [shm-small" in done.stdout, done
        assert "--shm-size" in done.stdout


@pytest.mark.parametrize(
    ("code", "said", "ending", "in_summary"),
    [
        ("missing-data", "FindDataPath: Player data not found!", "exit 1", "Game_Data"),
        ("no-display", "Desktop is 0 x 0 @ 0 Hz", "kill -SEGV $$", "SIGSEGV"),
        ("no-renderer", "No supported renderers found, exiting", "exit 1", "OpenGL"),
        ("egl-missing", "unable to find EGL device for CUDA device 0", "kill -ABRT $$", "EGL"),
        ("grpc-plugin", "DllNotFoundException: grpc_csharp_ext", "sleep 600", "grpc_csharp_ext"),
        ("never-connects", "Couldn't connect to trainer on port 5004", "sleep 600", "port 5004"),
    ],
)
def test_markers_at_launch(tmp_path, code, said, ending, in_summary):
    warning = "Fewer observations (0) made than vector observation size (4)."
    # With graphics, the fourth argument is the path after -logFile.
    body = f"printf '%s\\n' {shlex.join([warning, said])} > \"$4\"; {ending}"
    source = player(shell_script(tmp_path / "Game", body), no_graphics=False)
    cause = refusal(source, tmp_path, timeout=None)
    assert (cause.code, cause.phase, cause.restartable) == (code, "launch", False)
    assert in_summary in cause.summary
    assert said in cause.log_tail


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("exit 1", "sim-exit"),
        ('(echo Player data not found; seq 100) > "$6"; sleep 600', "missing-data"),
    ],
)
def test_only_this_launchs_part_of_a_users_log_file_counts(tmp_path, body, code):
    log = tmp_path / "mine.log"
    log.write_text("Couldn't connect to trainer on port 5004\n")
    source = player(shell_script(tmp_path / "Game", body), "-logFile", log)
    assert refusal(source, tmp_path, timeout=None).code == code


def test_own_port_argument_would_never_connect():
    cause = refused_before_launch(stub("--mlagents-port", 5005))
    assert cause.code == "never-connects"
    assert "--base-port" in cause.fix


def test_a_restartable_cause_is_fatal_at_the_first_launch(tmp_path):
    game = shell_script(tmp_path / "Game", "sh -c 'kill -SEGV $$'; exit $?")
    cause = refusal(player(game), tmp_path)
    assert (cause.code, cause.exit_code, cause.restartable) == ("sim-crash", 139, True)
    assert "likely SIGSEGV" in cause.summary


class TestSilentStarts:
    def test_never_connects(self, tmp_path):
        source = player(shell_script(tmp_path / "Game", "exec sleep 600"))
        cause = refusal(source, tmp_path, timeout=2)
        assert (cause.code, cause.phase) == ("never-connects", "launch")
        assert f"port {source.base_port}" in cause.summary

    @pytest.mark.parametrize(
        ("phase", "code"), [("handshake", "never-connects"), ("reset", "behavior-type")]
    )
    def test_connects_and_falls_silent(self, tmp_path, phase, code):
        # The chatter stands for a loading log, so that a slow machine is no failure of its own.
        log = shlex.quote(str(tmp_path / "Player-0.log"))
        chatter = f"(while [ ! -e {log} ]; do echo loading; sleep 0.1; done) &"
        game = shell_script(tmp_path / "Game", f'{chatter}\nexec {shlex.join(STUB)} "$@"')
        harmless = "log:DllNotFoundException: libAppUINativePlugin.so@launch"
        cause = refusal(player(game, *faults(harmless, f"hang@{phase}")), tmp_path, timeout=2)
        assert (cause.code, cause.phase) == (code, phase)

    def test_growing_log_extends_the_wait_up_to_a_cap(self, tmp_path):
        game = shell_script(tmp_path / "Game", "while echo loading; do sleep 0.05; done")
        cause = refusal(player(game), tmp_path, timeout=1)
        assert cause.code == "slow-start"
        assert "after 5 s" in cause.summary
        assert "--start-timeout" in cause.fix

    def test_given_start_timeout_holds_for_a_quiet_player_too(self, tmp_path):
        with Driver([stub("--start-delay", 1)], tmp_path, timeout=0.3, start_timeout=60) as run:
            assert run.held_step().first


class TestAfterConnecting:
    @pytest.mark.parametrize("version", ["2.0.0", "API-4"])
    def test_incompatible_protocol(self, tmp_path, version):
        cause = refusal(stub("--communication-version", version), tmp_path)
        assert (cause.code, cause.phase) == ("api-version", "handshake")
        assert version in cause.summary
        assert "1.5.0" in cause.summary

    def test_workers_with_different_packages(self, tmp_path):
        with Driver([stub(), stub("--package-version", "2.0.1")], tmp_path) as run:
            event = run.next_exit(answering=())
        assert (event.cause.code, event.outcome) == ("api-version", Outcome.FATAL)
        assert "2.0.1" in event.cause.summary
        assert "3.0.0" in event.cause.summary

    def test_observation_size_changes_between_steps(self, tmp_path):
        cause = refusal(stub(*faults("obs-size@2")), tmp_path)
        assert cause.code == "obs-size"
        assert "8" in cause.summary
        assert "9" in cause.summary

    def test_observation_size_changes_after_a_restart(self, tmp_path):
        game = CuedPlayer(tmp_path)
        game.cue(*faults("quit@2"))
        with Driver([game.source], tmp_path) as run:
            assert run.next_exit().outcome is Outcome.RESTARTING
            game.cue(*faults("obs-size@1"))
            event = run.next_exit()
        assert (event.cause.code, event.outcome) == ("obs-size", Outcome.FATAL)
        assert "[9] instead of [8]" in event.cause.summary

    def test_blank_cameras(self, tmp_path):
        cause = refusal(stub("--blank-cameras", scene="probe"), tmp_path)
        assert cause.code == "blank-camera"
        assert "Camera" in cause.summary

    def test_two_openmp_runtimes_in_a_simulator(self, tmp_path):
        cause = refusal(stub(*faults(f"stderr:{OMP_15}@3", "signal:SIGABRT@3")), tmp_path)
        assert (cause.code, cause.process, cause.phase) == ("omp-15", "simulator", "step")
        assert OMP_15 in cause.log_tail


@pytest.mark.parametrize(
    ("startup", "code", "exit_code"),
    [
        (f"import os; os.write(2, b'{OMP_15}'); os.abort()", "omp-15", None),
        ("import os; os._exit(3)", "worker-died", 3),
        ("import sys; sys.modules['hpack'] = None", "worker-error", None),
    ],
)
def test_worker_that_fails_as_its_libraries_load(tmp_path, monkeypatch, startup, code, exit_code):
    (tmp_path / "sitecustomize.py").write_text(startup)
    monkeypatch.syspath_prepend(tmp_path)
    cause = refusal(stub(), tmp_path)
    assert (cause.code, cause.process, cause.phase) == (code, "worker", "launch")
    assert cause.exit_code == exit_code
    assert ("hpack" in (cause.traceback or "")) == (code == "worker-error")


def test_descriptor_limit_is_raised_or_else_named():
    said = python_output("""
import resource
from simherd import EnvExitedError, EnvManager, UnityPlayer
resource.setrlimit(resource.RLIMIT_NOFILE, (12, 64))
with EnvManager([UnityPlayer("stub:balance")]):
    print("raised", resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 12)
try:
    EnvManager([UnityPlayer("stub:balance")] * 20)
except EnvExitedError as error:
    print(error)
""")
    assert "raised True" in said
    assert "the limit is 64. [fd-limit" in said
    assert "ulimit -n" in said
