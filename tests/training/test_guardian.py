"""The trainer's own death, and the signals that end a run."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import wait_until
from tests.training.runs import FOREVER

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

OPENMP = Path(sys.prefix, "lib", "libiomp5.so")
EVERY_STEP_SAVED = ["--checkpoint-minutes", 1e-6]


@pytest.fixture
def project(project):
    project.configure(max_steps=FOREVER)
    return project


def on_sigusr2(folder, code):
    """An environment in which the trainer runs `code` when it gets SIGUSR2."""
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(
        "import os, signal\n"
        "if 'SIMHERD_GUARDIAN' in os.environ:\n"
        f"    signal.signal(signal.SIGUSR2, lambda *_: exec({code!r}, {{}}))\n"
    )
    return {"PYTHONPATH": str(folder / "site")}


def send_to_guardian(learn, number):
    learn.process.send_signal(number)


def send_to_group(learn, number):
    os.killpg(learn.process.pid, number)


def send_to_every_process(learn, number):
    for process in [learn.process, *learn.process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("name", "send", "exit_code"),
    [
        ("SIGINT", send_to_group, 0),
        pytest.param("SIGINT", send_to_every_process, 0, marks=pytest.mark.slow),
        ("SIGTERM", send_to_every_process, 143),
        pytest.param("SIGHUP", send_to_guardian, 129, marks=pytest.mark.slow),
        pytest.param(
            "SIGUSR1", send_to_every_process, 128 + signal.SIGUSR1, marks=pytest.mark.slow
        ),
    ],
)
def test_a_stop_signal_saves_exports_and_leaves_quietly(project, name, send, exit_code):
    with project.command("--num-envs", 2, "--auto-resume", 1) as learn:
        learn.wait_for("Step: 500")
        send(learn, signal.Signals[name])
        assert learn.finish() == exit_code
        assert (learn.stderr, learn.stdout.count("Exported")) == ("", 1)
    assert project.checkpoint()["step"] >= 500
    assert (project.run / "3DBall.onnx").exists()
    assert project.status()["metadata"]["ended"]["reason"] == name
    assert project.exits() == []


@pytest.mark.slow
def test_ctrl_c_again_and_again_tears_nothing(project):
    with project.command("--no-guardian") as learn:
        learn.wait_for("Step: 500")
        assert len(learn.seen) == 2, "only a worker and its simulator"
        wait_until(
            lambda: send_to_group(learn, signal.SIGINT) or "Stopped" in learn.stdout, "saved"
        )
        assert (learn.finish(), learn.stderr) == (0, "")
    assert project.checkpoint()["step"] == project.status()["3DBall"]["final_checkpoint"]["steps"]


@pytest.mark.skipif(not OPENMP.exists(), reason="needs the intel-openmp package")
@pytest.mark.slow
def test_two_real_openmp_runtimes_are_named_once(project):
    copies = [str(shutil.copy(OPENMP, project.folder / f"libiomp5-{n}.so")) for n in (1, 2)]
    code = f"import ctypes\nfor path in {copies}: ctypes.CDLL(path).omp_get_max_threads()"
    flags = ["--num-envs", 2, "--auto-resume", 1, *EVERY_STEP_SAVED]
    with project.command(*flags, environment=on_sigusr2(project.folder, code)) as learn:
        learn.wait_for("Step: 500")
        learn.trainer.send_signal(signal.SIGUSR2)
        assert learn.finish() == 128 + signal.SIGABRT
        assert learn.stderr.count("[omp-15; trainer, during step]") == 1
        assert not re.search("EOFError|BrokenPipe|Resuming", learn.stdout + learn.stderr)
        assert re.search(r"checkpoint.pt \(step \d+\)\. To resume: simherd learn", learn.stderr)
    (event,) = project.exits()
    assert (event["cause"]["code"], event["cause"]["signal"]) == ("omp-15", "SIGABRT")
    assert "sitecustomize.py" in event["cause"]["traceback"]
    assert project.status()["metadata"]["ended"]["cause"] == event["cause"]


def test_an_illegal_instruction_while_torch_loads_is_named(project):
    (project.folder / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGILL)")
    with project.command(environment={"PYTHONPATH": str(project.folder)}) as learn:
        assert learn.finish() == 128 + signal.SIGILL
        assert "[sigill; trainer, during launch]" in learn.stderr
        assert "torch.py" in learn.stderr


@pytest.mark.parametrize("module", ["pydantic", "torch"])
def test_a_broken_install_is_named(project, module):
    (project.folder / f"{module}.py").write_text("import a_missing_part")
    with project.command(environment={"PYTHONPATH": str(project.folder)}) as learn:
        assert learn.finish() == 1
        assert "No module named 'a_missing_part' [dep-pins; trainer" in learn.stderr


@pytest.mark.slow
def test_what_a_worker_once_printed_is_no_evidence_about_the_trainer(project):
    fault = ["--fault", "log:System out of memory@40", "--fault", "exit:1@40"]
    with project.command(stub=[*fault, "--fault-once", project.folder / "once"]) as learn:
        learn.wait_for("[out-of-memory; simulator")
        learn.trainer.send_signal(signal.SIGSEGV)
        assert learn.finish() == 128 + signal.SIGSEGV
    assert project.exits()[-1]["cause"]["code"] == "trainer-died"


@pytest.mark.slow
def test_kills_at_any_instant_leave_a_run_that_resumes_by_itself(project):
    chance = random.Random(0)
    with project.command("--force", "--auto-resume", 3, *EVERY_STEP_SAVED) as learn:
        for attempt in (1, 2, 3, 4):
            learn.wait_for("Training in", attempt)
            learn.wait_for(". Step: ", learn.stdout.count(". Step: ") + chance.randint(2, 4))
            learn.trainer.kill()
            learn.wait_for("[trainer-died; trainer", attempt)
        assert learn.finish() == 128 + signal.SIGKILL
    resumed_at = [int(step) for step in re.findall(r"continues from step (\d+)", learn.stdout)]
    assert len(resumed_at) == 3
    assert resumed_at == sorted(set(resumed_at))
    assert "damaged" not in learn.stderr
    saved = project.checkpoint()
    assert saved["weights"]["actor.normalizer.sensors.0.count"] == saved["step"] + 1
    assert [path.name for path in project.results.iterdir()] == ["ppo"]
    assert not list((project.run / "3DBall").glob("3DBall-*")), "clock saves are not numbered"


def test_killing_the_guardian_ends_everything_and_it_loads_no_numeric_library(project):
    with project.command("--num-envs", 2) as learn:
        learn.wait_for("Step: 250")
        if sys.platform == "linux":
            mapped = " ".join(mapping.path for mapping in learn.process.memory_maps())
            assert not re.search("-packages/(numpy|torch|grpc|pydantic)", mapped)
        assert len(learn.seen) == 5
        learn.trainer.suspend()
        learn.process.kill()


@pytest.mark.parametrize(
    "code",
    ["1 / 0", "import threading; threading.Thread(target=lambda: 1 / 0).start()"],
    ids=["in the loop", "in a thread"],
)
@pytest.mark.slow
def test_an_exception_in_the_trainer_is_shown_once_and_the_run_is_saved(project, code):
    with project.command(environment=on_sigusr2(project.folder, code)) as learn:
        learn.wait_for("Step: 500")
        learn.trainer.send_signal(signal.SIGUSR2)
        assert learn.finish() == 1
        assert learn.stderr.count("Traceback (most recent call last)") == 1
        assert "The trainer raised ZeroDivisionError" in learn.stderr
    assert [event["cause"]["code"] for event in project.exits()] == ["trainer-error"]
    assert (project.run / "3DBall.onnx").exists()


@pytest.mark.slow
def test_many_workers_with_one_cause_print_it_once(project):
    fault = ["--fault", "stderr:\x1b[2J[bold]boom@launch", "--fault", "exit:3@launch"]
    with project.command("--num-envs", 4, stub=fault) as learn:
        assert learn.finish() == 1
        assert learn.stderr.count("exited with code 3") == learn.stderr.count("[bold]boom") == 1
        assert not re.search("Traceback|\x1b|\x1e", learn.stderr)


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(project):
    mount = ["unshare", "-rm", "sh", "-c"]
    probe = [*mount, f"mount -t tmpfs none {project.folder}"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system in a namespace")
    project.configure(max_steps=FOREVER, checkpoint_interval=100, keep_checkpoints=-1)
    project.results.mkdir()
    script = (
        'mount -t tmpfs -o size=400k none results; "$@"; code=$?; cp -r results kept; exit $code'
    )
    with project.command(prefix=[*mount, script, "sh"]) as learn:
        assert learn.finish() == 1
        assert re.search(r"Cannot write .*results/ppo.*MiB free.*\[disk-full", learn.stderr)
        assert "Traceback" not in learn.stderr
    assert project.checkpoint(run=project.folder / "kept" / "ppo")["step"] >= 100


def test_bad_settings_exit_with_2_and_no_traceback(project):
    project.config.write_text("behaviours:\n  A: {}\n")
    with project.command() as learn:
        assert learn.finish() == 2
        assert "behaviors" in learn.stderr
        assert "Traceback" not in learn.stderr
