"""Evidence in, Cause out."""

import re
import signal
import string
import sys

import pytest

from simherd import Cause
from simherd.diagnosis.catalogue import BY_CODE, CATALOGUE
from simherd.diagnosis.diagnose import cause_of, diagnose, live_markers
from simherd.diagnosis.evidence import Evidence, KnownFailure

PHASES = ("launch", "handshake", "reset", "step")
GRAPHICS = {"graphics": "on"}
HARMLESS = """\
Fallback handler could not load library /game/Game_Data/Mono/libcoreclr.so
Unable to preload the following plugins:
\tScreenSelector.so
ALSA lib pcm.c:2642:(snd_pcm_open_noupdate) Unknown PCM default
WARNING: Shader Unsupported: 'Standard' - All subshaders removed
Forcing GfxDevice: Null
Vulkan detection: 0
[UnityMemory] Configuration Parameters - Can be set up in boot.config
      Failed Allocations. Bucket layout:
"""


def explain(output="", returncode=None, symptom="exit", **more):
    where = {"process": "simulator", "phase": "step"} | more
    return diagnose(Evidence(symptom=symptom, returncode=returncode, output=output, **where))


def codes_for_all_endings(log):
    endings = [("exit", 3), ("exit", 0), ("exit", -11), ("silence", None), ("disconnect", None)]
    return {
        (phase, symptom, returncode): explain(
            log, returncode, symptom, phase=phase, facts=GRAPHICS
        ).code
        for phase in PHASES
        for symptom, returncode in endings
    }


def live(log, phase):
    return [(marker.code, marker.fatal) for marker in live_markers(log, phase, GRAPHICS)]


def assert_drives_nothing(log):
    assert codes_for_all_endings(log) == codes_for_all_endings("")
    assert [live(log, phase) for phase in PHASES] == [[]] * len(PHASES)


def test_harmless_lines_drive_nothing_and_are_not_quoted():
    assert_drives_nothing(HARMLESS)
    assert explain("the real clue\n" + HARMLESS, 3).log_tail == "the real clue"


@pytest.mark.parametrize(
    ("log", "returncode", "code", "words"),
    [
        (
            "w: line 2: module: command not found\nw: 3: ./G: not found\n",
            127,
            "exe-not-found",
            "./G",
        ),
        (
            "w: line 3: ./G: cannot execute binary file: Exec format error\n",
            126,
            "wrong-arch",
            "./G",
        ),
        ("Planner: cannot fork the road\n", 3, "sim-exit", "code 3"),
        ("w: 3: Cannot fork\n", 2, "process-limit", "another process"),
    ],
)
def test_a_script_is_judged_by_the_line_that_ended_it(log, returncode, code, words):
    cause = explain(log, returncode, phase="launch", facts={"wrapper": "w"})
    assert (cause.code, words in cause.summary) == (code, True)


def test_a_player_that_quits_was_not_ended_by_a_thread_that_it_did_without():
    assert explain("Couldn't create thread\n", 0, "quit").code == "sim-quit"


def test_a_plain_exception_explains_a_stall():
    assert (
        explain("Exception: no goal\n  at Maze.Reset ()\n", None, "silence").code
        == "csharp-exception"
    )


def test_a_worker_is_given_advice_that_fits_an_environment():
    error = "torch.OutOfMemoryError: CUDA out of memory."
    assert "fewer workers" in explain("", None, "exception", process="worker", traceback=error).fix
    if sys.platform != "win32":
        assert "ulimit -t" in explain("", -signal.SIGXCPU, process="worker").fix


class TestRealLogs:
    @pytest.fixture
    def real(self, corpus):
        return lambda name: (corpus / "player-logs" / f"{name}.log").read_text("utf-8", "replace")

    @pytest.mark.parametrize(
        "name", ["macos-healthy", "windows-healthy-no-graphics", "linux-api-version-warning"]
    )
    def test_healthy(self, real, name):
        assert_drives_nothing(real(name))

    def test_could_not_connect(self, real):
        log = real("macos-could-not-connect")
        assert live(log, "launch") == [("never-connects", True)]
        cause = explain(log, symptom="marker", phase="launch", facts={"port": "6001"})
        assert "listens on port 6001" in cause.summary
        assert cause.log_tail.startswith("Couldn't connect to trainer")

    def test_no_line_of_any_log_explains_what_happens_after_it(self, corpus):
        for path in (corpus / "player-logs").glob("*.log"):
            for (phase, symptom, returncode), code in codes_for_all_endings("").items():
                old = {"logs": [path], "log_offsets": [path.stat().st_size], "facts": GRAPHICS}
                assert explain("", returncode, symptom, phase=phase, **old).code == code

    def test_exception_while_loading_warns_but_explains_no_exit(self, real):
        log = real("windows-null-reference")
        assert live(log, "launch") == live(log, "step") == [("csharp-exception", False)]
        assert "GetGUIDFromPath" in explain(log, symptom="silence").log_tail.splitlines()[1]
        assert explain(log, 3).code == "sim-exit"


@pytest.mark.parametrize(
    ("returncode", "code"),
    [
        (0, "sim-quit"),
        (255, "sim-exit"),
        (-200, "sim-exit"),
        (0xC0000005, "sim-crash"),
        (0xC0000006, "sim-crash"),
        (0xC000008E, "sim-crash"),
        (0xC0000409, "sim-crash"),
        (0xC000001D, "sigill"),
        (0xC0000135, "missing-lib"),
        (0xC000007B, "wrong-arch"),
        (0xC0000017, "out-of-memory"),
        (0xC000013A, "sim-killed"),
        (0xE0434352, "sim-exit"),
    ],
)
def test_exit_statuses(returncode, code):
    cause = explain(returncode=returncode)
    assert cause.code == code
    assert str(abs(returncode)) in cause.summary or f"0x{returncode:08X}" in cause.summary


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_memory_is_blamed_only_with_evidence():
    assert explain(returncode=-9).code == "sim-killed"
    assert explain(returncode=137, facts={"oom_kill": "counted"}).code == "out-of-memory"


def test_missing_display_outranks_the_signal_only_with_graphics():
    log = "Desktop is 0 x 0 @ 0 Hz\nCaught fatal signal - signo:11\n"
    assert explain(log, -11, phase="launch", facts=GRAPHICS).code == "no-display"
    assert explain(log, -11, phase="launch").code == "sim-crash"
    assert explain(log, -11, phase="step", facts=GRAPHICS).code == "sim-crash"


def test_exception_from_before_the_last_step_does_not_explain_a_stall(tmp_path):
    log = tmp_path / "Player.log"
    size = log.write_bytes(b"NullReferenceException: long ago\n")
    assert explain(symptom="silence", logs=[log]).code == "csharp-exception"
    assert explain(symptom="silence", logs=[log], log_offsets=[size]).code == "step-hang"


def test_some_causes_are_restartable_only_after_a_good_start():
    silent = {"symptom": "silence", "phase": "launch"}
    assert not explain(**silent).restartable
    assert explain(**silent, ran_before=True).restartable


@pytest.mark.parametrize("process", ["simulator", "worker", "trainer"])
@pytest.mark.parametrize(
    "symptom", ["exit", "quit", "silence", "disconnect", "exception", "marker"]
)
def test_any_evidence_has_a_cause(process, symptom):
    for phase in (*PHASES, "close"):
        cause = explain("last words", 3, symptom, process=process, phase=phase)
        assert (cause.process, cause.phase, cause.exit_code) == (process, phase, 3)
        assert cause.log_tail == "last words"


def test_table_has_unique_codes_and_well_formed_texts():
    assert len(BY_CODE) == len(CATALOGUE)
    facts = {"activity", "data_folder", "error", "memory", "port", "waited", "wrapper"}
    facts |= {"file_size", "task_limit"}
    for signature in (signature for known in CATALOGUE for signature in known.signatures):
        texts = string.Formatter().parse(signature.summary + (signature.fix or ""))
        quoted = {name for _, name, _, _ in texts if name}
        grouped = {name for name in quoted if f"(?P<{name}>" in (signature.marker or "")}
        assert quoted - grouped <= facts | {"process", "ended", "glibc", "doing", signature.fact}, (
            signature
        )
        assert signature.marker or not signature.live, signature


def test_finding_takes_the_rows_fix_and_is_made_printable():
    cause = cause_of(KnownFailure("nan-data", "Behavior \x1b[31m{red}\x07"), "simulator", "step")
    assert (cause.summary, cause.fix) == ("Behavior {red}\\x07", BY_CODE["nan-data"].fix)


def test_cause_from_a_later_release_can_be_read():
    cause = explain(returncode=1)
    assert Cause.from_dict(cause.to_dict() | {"added_later": 1}) == cause


def test_a_trainer_that_ray_turns_away_is_told_from_one_that_just_exits():
    said = "[C 84 84] raylet_ipc_client.cc:85: Failed to connect to socket at address:/tmp/ray\n"
    trainer = {"process": "trainer", "phase": "launch"}
    assert "no node of the cluster" in explain(said, 1, facts={"on_ray": ""}, **trainer).summary
    assert explain(said, 1, **trainer).code == "trainer-died"


FATAL_LINES = [
    "OMP: Error #15: Initializing libiomp5.so, but found libomp.so already initialized.",
    "Could not allocate memory: System out of memory!",
    "MemoryError",
    "OSError: [Errno 24] Too many open files",
    "OSError: [Errno 28] No space left on device",
    "OSError: [Errno 122] Disk quota exceeded",
    "IOException: Disk full. Path /game/timers.json",
    "libgomp: Thread creation failed: Resource temporarily unavailable",
    "GRPC Exception: Received message larger than max (5000000 vs. 4194304).",
    "TypeError: Descriptors cannot be created directly.",
    "Caught fatal signal - signo:11 code:1 errno:0 addr:0x13",
]


@pytest.mark.parametrize("line", FATAL_LINES)
def test_a_line_explains_only_an_end_that_it_directly_precedes(tmp_path, line):
    logs = [tmp_path / "Player.log", tmp_path / "output.log"]
    sizes = [log.write_text(f"{line}\n") and log.stat().st_size for log in logs]
    for offsets in ([0, sizes[1]], [sizes[0], 0]):
        cause = explain(returncode=1, logs=logs, log_offsets=offsets, ran_before=True, steps=300)
        assert (cause.code != "sim-exit", cause.restartable) == (True, True)
    for (phase, symptom, returncode), code in codes_for_all_endings("").items():
        cause = explain("", returncode, symptom, phase=phase, logs=logs, log_offsets=sizes)
        assert cause.code == code


@pytest.mark.parametrize("line", FATAL_LINES)
def test_a_workers_old_output_explains_neither_its_exit_nor_its_exception(line):
    assert explain(f"{line}\n" + "fine\n" * 20, 1, process="worker").code == "worker-died"
    cause = explain(line, None, "exception", process="worker", traceback="KeyError: 'x'")
    assert cause.code == "worker-error"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("returncode", [-9, -11])
def test_a_workers_last_output_explains_no_kill_segfault_or_hang(returncode):
    for line in FATAL_LINES:
        assert explain(line, returncode, process="worker").code == "worker-died"
        assert explain(line, None, "silence", process="worker").code == "step-hang"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("Desktop is 0 x 0 @ 0 Hz", "no-display"),
        ("Unable to find a supported OpenGL core profile", "no-renderer"),
        ("libsteam.so: version `GLIBC_2.38' not found", "glibc-old"),
        ("xrandr: error while loading shared libraries: libX11.so.6: cannot open", "missing-lib"),
    ],
)
def test_trouble_that_the_engine_got_past_explains_no_exit(line, code):
    launch = {"phase": "launch", "facts": GRAPHICS}
    assert explain(f"{line}\n", 1, **launch).code == code
    assert explain(f"{line}\nUnloadTime: 1.6 ms\n", 1, **launch).code == "sim-exit"


def test_a_games_own_messages_end_no_launch_and_make_no_crash():
    said = "Data folder not found, creating it\nError loading native library libfmod\nCrash!!!\n"
    assert live(said, "launch") == []
    assert explain(said, 0).code == "sim-quit"
    assert explain(said, symptom="silence").code == "step-hang"


def test_an_exception_that_the_player_has_stepped_through_explains_no_stall(tmp_path):
    log = tmp_path / "Player.log"
    harmless = b"NullReferenceException: not set\n  at Hud.Update ()\n\n"
    stall = {"symptom": "silence", "logs": [log], "log_offsets": [len(harmless)]}
    log.write_bytes(harmless * 3)
    assert explain(**stall).code == "step-hang"
    log.write_bytes(harmless * 3 + b"NullReferenceException: not set\n  at Walker.Step ()\n")
    assert explain(**stall).log_tail.endswith("at Walker.Step ()")


def test_an_exception_before_the_first_step_does_not_hide_the_behavior_type():
    cause = explain("IOException: no save file\n", symptom="silence", phase="reset")
    assert "IOException" in cause.summary
    assert "Behavior Type" in cause.fix


@pytest.mark.parametrize("phase", PHASES)
def test_a_stopped_player_is_blamed_for_nothing_else(phase):
    facts = {"activity": "stopped (by SIGSTOP or a debugger)", "il2cpp": "yes"}
    cause = explain("IOException: x\n", symptom="silence", phase=phase, facts=facts)
    assert (cause.code, "stopped" in cause.fix) == ("step-hang", True)


def test_advice_fits_the_launch():
    launch = {"symptom": "marker", "phase": "launch"}
    cause = explain("No supported renderers found", facts={"no_graphics": "yes"}, **launch)
    assert (cause.code, "--no-graphics" in cause.fix) == ("no-renderer", False)

    gave_up = "Couldn't connect to trainer on port 5005 using API version 1.5.0."
    assert "right port" in explain(gave_up, facts={"port": "5005"}, **launch).summary
    assert "listens on port 5006" in explain(gave_up, facts={"port": "5006"}, **launch).summary

    cause = explain(symptom="silence", phase="launch", facts={"mono": "yes"})
    assert not re.search("Mono|wrapper", cause.fix)


@pytest.mark.parametrize(
    ("exception", "code", "advice"),
    [
        ("NotSupportedException: add an attribute 'MonoPInvokeCallback'", "il2cpp-build", "Mono"),
        (f"Exception: x\n  at Grpc.A () [0x00000] in <{'0' * 32}>:0", "il2cpp-build", "Mono"),
        ("DllNotFoundException: libdl.so", "grpc-plugin", "libdl.so.2"),
        (
            "Not found in any of the possible locations: /b/libgrpc_csharp_ext.x64.so",
            "grpc-plugin",
            "Copy that library",
        ),
        ('Error loading native library "C:\\Ян\\grpc_csharp_ext.x64.dll"', "grpc-plugin", "ASCII"),
        ('Error loading native library "/b/libgrpc_csharp_ext.x64.bundle"', "grpc-plugin", "Intel"),
        ("ExecutionEngineException: Couldn't create thread. Error 0x0", "process-limit", "ulimit"),
    ],
)
def test_a_communicator_that_does_not_start_is_explained_by_its_exception(exception, code, advice):
    log = f"Unexpected exception when trying to initialize communication: {exception}\n"
    assert ("grpc-plugin", True) in live(log, "launch")
    cause = explain(log, symptom="marker", phase="launch")
    assert (cause.code, advice in cause.fix) == (code, True)


@pytest.mark.skipif(sys.platform != "linux", reason="has Linux's signal numbers")
@pytest.mark.parametrize(
    ("process", "returncode", "facts", "code"),
    [
        ("simulator", -4, {}, "sim-crash"),
        ("worker", -4, {}, "worker-died"),
        ("simulator", -7, {"shm_full": "64 MiB"}, "shm-small"),
        ("simulator", -25, {}, "file-size-limit"),
        ("simulator", 0xC0000135, {}, "missing-lib"),
    ],
)
def test_a_worker_that_has_run_is_restarted(process, returncode, facts, code):
    cause = explain("", returncode, process=process, facts=facts, ran_before=True)
    assert (cause.code, cause.restartable) == (code, True)
