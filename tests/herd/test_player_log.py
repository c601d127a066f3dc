"""A living player's log stays small, and keeps what a diagnosis needs."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from simherd.diagnosis.evidence import KnownFailure
from simherd.diagnosis.logs import read_log
from simherd.unity.player_log import PlayerLogFollower
from tests.herd import internals
from tests.herd.driving import Driver, faults, linux_only, stub

MIB = 1 << 20
FLOOD = b"Touched the wall\nUnityEngine.Debug:Log (object)\nWalker:OnCollisionStay ()\n\n" * 4096


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=32 * MIB))


def flood(log, file, size):
    """The warnings that it earns."""
    log.attach()
    said = [file.write(FLOOD) and log.keep_small() for _ in range(size // len(FLOOD))]
    return list(filter(None, said))


@pytest.mark.usefixtures("small_disk")
@pytest.mark.parametrize("mode", ["ab", "wb"])
class TestWriters:
    def test_start_end_and_offsets_survive(self, tmp_path, mode):
        log = PlayerLogFollower(tmp_path / "Player-0.log", is_ours=True)
        with log.path.open(mode, buffering=0) as file:
            file.write(b"first words\n")
            (warning,) = flood(log, file, 10 * MIB)
            assert str(log.path) in warning
            assert warning.endswith("| Touched the wall")
            if sys.platform != "win32":
                assert log.path.stat().st_blocks * 512 < 2 * MIB

            for number in range(8):  # So that a cut falls at each point between the calls.
                log.read_new()
                file.write(FLOOD + b"while healthy\n")
                log.note_healthy()
                log.read_new()
                file.write(b"news %d\n" % number)
                assert log.keep_small() is None
                assert log.read_new().strip() == f"news {number}"
            file.write(b"last words\n")
        log.close()

        kept = log.path.read_bytes()
        assert (kept[:12], b"\0" in kept, len(kept) <= MIB) == (b"first words\n", False, True)
        assert kept.count(b"dropped older output") == 1
        assert read_log(log.path, log.healthy_offset) == "news 7\nlast words\n"

    def test_a_users_own_log_is_named_and_left_whole(self, tmp_path, mode):
        log = PlayerLogFollower(tmp_path / "mine.log", is_ours=False)
        with log.path.open(mode, buffering=0) as file:
            file.write(FLOOD)
            (warning,) = flood(log, file, 80 * len(FLOOD))
        log.close()
        assert "mine.log" in warning
        assert log.path.read_bytes() == FLOOD * 81


@pytest.mark.usefixtures("small_disk")
@pytest.mark.parametrize("obstacle", ["a lock", "no sparse files"])
def test_a_log_that_cannot_be_cut_ends_its_player_in_time(tmp_path, monkeypatch, obstacle):
    log = PlayerLogFollower(tmp_path / "Player-0.log", is_ours=True)
    with log.path.open("wb", buffering=0) as file, monkeypatch.context() as patch:
        if obstacle == "a lock":
            internals.lock_player_logs(patch)
        else:
            internals.deny_sparse_files(patch)
        file.write(FLOOD)
        with pytest.raises(KnownFailure, match=r"Player-0\.log.*Touched the wall") as raised:
            flood(log, file, 20 * MIB)
    log.close()
    assert raised.value.code == "log-flood"
    assert log.path.stat().st_size < MIB


def flood_from_players(folder, count, size):
    """The warnings, once each player has logged `size` bytes in each of three steps."""
    floods = faults(*(f"log-flood:{size}@{step}" for step in (2, 3, 4)), "log:last words@6")
    with Driver([stub(*floods)] * count, folder) as run:
        workers = range(count)
        run.until(lambda: run.exits or min(run.steps[each] for each in workers) > 6, workers)
        # The floods may all be over before a worker next looks at its log.
        run.until(lambda: run.exits or len(run.warnings()) >= count, workers)
        assert run.exits == []
        assert shutil.disk_usage(folder).free > 50 * MIB
    for worker in workers:
        kept = (Path(folder) / f"Player-{worker}.log").read_bytes()
        assert (b"Mono path" in kept, b"last words" in kept, len(kept) < MIB) == (True,) * 3
    return run.warnings()


def test_a_flood_is_cut_and_named_once(tmp_path):
    (warning,) = flood_from_players(tmp_path, 1, 10 * MIB)
    assert "Player-0.log" in warning
    assert "| flood flood" in warning


@linux_only
@pytest.mark.slow
def test_three_floods_fit_on_a_disk_of_100_megabytes(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=100m tmpfs {shlex.quote(os.fspath(tmp_path))}"
    if not shutil.which("unshare") or subprocess.run([*alone, mount]).returncode:
        pytest.skip("needs the right to mount a disk of its own")
    call = f"flood_from_players({str(tmp_path)!r}, 3, 50 * MIB)"
    code = f"from {__name__} import *; print(len({call}))"
    script = f"{mount} && exec {shlex.join([sys.executable, '-c', code])}"
    root = Path(__file__).parents[2]
    done = subprocess.run([*alone, script], capture_output=True, text=True, cwd=root)
    assert done.stdout == "3\n", done.stderr
