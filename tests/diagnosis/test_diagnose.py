"""Evidence in, Cause out."""

import string
import sys

import pytest

from simherd import Cause
from simherd.diagnosis.catalogue import BY_CODE, CATALOGUE
from simherd.diagnosis.diagnose import cause_of, diagnose, live_markers
from simherd.diagnosis.evidence import Evidence, Finding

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
    assert explain(symptom="silence", logs=[log], log_offset=size).code == "step-hang"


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
    facts = {"activity", "data_folder", "error", "memory", "port", "shm_full", "waited"}
    for sign in (sign for known in CATALOGUE for sign in known.signs):
        quoted = {name for _, name, _, _ in string.Formatter().parse(sign.says) if name}
        grouped = {name for name in quoted if f"(?P<{name}>" in (sign.marker or "")}
        assert quoted - grouped <= facts | {"process", "ended", "glibc", "doing", sign.fact}, sign
        assert sign.marker or not sign.live, sign


def test_finding_takes_the_rows_fix_and_is_made_printable():
    cause = cause_of(Finding("nan-data", "Behavior \x1b[31m{red}\x07"), "simulator", "step")
    assert (cause.summary, cause.fix) == ("Behavior {red}\\x07", BY_CODE["nan-data"].fix)


def test_cause_from_a_later_release_can_be_read():
    cause = explain(returncode=1)
    assert Cause.from_dict(cause.to_dict() | {"added_later": 1}) == cause


def test_a_trainer_that_ray_turns_away_is_told_from_one_that_just_exits():
    said = "[C 84 84] raylet_ipc_client.cc:85: Failed to connect to socket at address:/tmp/ray\n"
    trainer = {"process": "trainer", "phase": "launch"}
    assert "no node of the cluster" in explain(said, 1, facts={"on_ray": ""}, **trainer).summary
    assert explain(said, 1, **trainer).code == "trainer-died"
