"""An exception is called a bug only if it is one, and a limit of the system is named."""

import json
import subprocess
import sys
import traceback

import pytest

from simherd.cause import Cause
from simherd.diagnosis import limits
from simherd.diagnosis.diagnose import diagnose
from simherd.diagnosis.evidence import Evidence
from simherd.files import write_atomically
from simherd.reporting.plugins import CallbackWriter


def cause_of_calling(function, *arguments, process="trainer"):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        function(*arguments)
    text = "".join(traceback.format_exception(raised.value))
    return diagnose(Evidence(process=process, phase="step", symptom="exception", traceback=text))


@pytest.mark.parametrize("process", ["trainer", "worker"])
def test_an_error_in_simherds_own_code_is_a_bug(process):
    cause = cause_of_calling(Cause.from_dict, None, process=process)
    assert (cause.code, "this is a bug" in cause.fix) == (f"{process}-error", True)


@pytest.mark.parametrize(
    ("callback", "advice"),
    [
        (lambda summary: 1 / 0, __file__),
        (lambda summary: json.loads("{"), __file__),
        (lambda summary: __import__("no_such_dashboard"), __file__),
        (lambda summary: Cause.from_dict(summary), __file__),
        (lambda: None, "the callback"),
    ],
)
def test_an_error_in_a_callback_is_the_users(callback, advice):
    cause = cause_of_calling(CallbackWriter(callback).write, None)
    assert (cause.code, advice in cause.fix, "bug" in cause.fix) == ("trainer-error", True, False)


def test_an_error_of_the_system_or_a_library_is_no_bug(tmp_path):
    assert "The system" in cause_of_calling(write_atomically, tmp_path / "no" / "file", b"").fix
    ours = f'  File "{limits.__file__}", line 1, in act\n    run()\n'
    theirs = '  File "/simherd/.venv/lib/site-packages/torch/nn.py", line 1, in run\n    go()\n'
    for frames, error, advice in (
        (ours + theirs, "RuntimeError: no kernel", "comes from torch"),
        (ours, "RuntimeError: CUDA error: unspecified launch failure", "CUDA_LAUNCH_BLOCKING"),
        (ours + theirs, "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "a fault late"),
        (ours, "RuntimeError: MPS does not support this", "a device"),
        (ours, "MemoryError", "more memory"),
    ):
        fix = explain(frames + error, "exception", "trainer").fix
        assert (advice in fix, "this is a bug" in fix) == (True, False)


def explain(text, symptom, process, returncode=None, phase="launch"):
    said = {"traceback": text} if symptom == "exception" else {"output": text}
    return diagnose(
        Evidence(process=process, phase=phase, symptom=symptom, returncode=returncode, **said)
    )


AGAIN = "Resource temporarily unavailable"


@pytest.mark.parametrize("process", ["simulator", "worker", "trainer"])
@pytest.mark.parametrize(
    ("line", "symptom", "returncode"),
    [
        ("RuntimeError: can't start new thread", "exception", None),
        (f"BlockingIOError: [Errno 11] {AGAIN}", "exception", None),
        (
            '  File "/p/subprocess.py", line 9, in _execute_child\n    self.pid = _fork_exec(\n'
            f"       ^^^^\nBlockingIOError: [Errno 35] {AGAIN}",
            "exception",
            None,
        ),
        (
            f"OpenBLAS blas_thread_init: pthread_create failed for thread 1: {AGAIN}",
            "exit",
            -2,
        ),
        (f"libgomp: Thread creation failed: {AGAIN}", "exit", 1),
        (f"E0000 thd.cc:154] pthread_create failed: {AGAIN}", "silence", None),
        ("System.ExecutionEngineException: Couldn't create thread. Error 0x0", "exit", 1),
        (f"terminate called after throwing 'std::system_error'\n  what():  {AGAIN}", "exit", -6),
        (f"run.sh: fork: retry: {AGAIN}", "exit", 254),
    ],
    ids=range(9),
)
def test_a_thread_or_process_that_cannot_start_names_the_limit(process, line, symptom, returncode):
    assert explain(line, symptom, process, returncode).code == "process-limit"


def test_a_socket_that_would_block_is_no_process_limit():
    text = f'  File "/env.py", line 9, in step\n    s.recv(1)\nBlockingIOError: [Errno 11] {AGAIN}'
    assert explain(text, "exception", "worker").code == "worker-error"


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError: CUDA out of memory.",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_full_gpu_is_not_blamed_on_the_machines_memory(error):
    cause = explain(error, "exception", "trainer")
    assert (cause.code, "GPU" in cause.summary) == ("out-of-memory", True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups and Linux's limits")
class TestLimitsInForce:
    def test_the_lowest_limit_of_the_cgroups_above(self, tmp_path, monkeypatch):
        for name, limit in {"job": "max", "user": "40", "root": "9000"}.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "pids.max").write_text(f"{limit}\n")
        monkeypatch.setattr(limits, "cgroup_folders", lambda controller: tmp_path.iterdir())
        cause = explain("RuntimeError: can't start new thread", "exception", "worker")
        assert "40 for this container or job (pids.max)" in cause.summary

    @pytest.mark.parametrize(
        ("limit", "failing", "words"),
        [
            ("NPROC, (1, 1)", "Thread().start()", "1 for this user (`ulimit -u`). [process-limit"),
            ("NPROC, (1, 1)", "subprocess.run('true')", "(`ulimit -u`). [process-limit"),
            ("AS, (1 << 30,) * 2", "bytes(2 << 30)", "`ulimit -v` allows a process 1,024 MiB"),
            ("FSIZE, (9, 9)", "file.write(bytes(99_999))", "which is 9 bytes. [file-size-limit"),
        ],
    )
    def test_real_limits(self, limit, failing, words):
        code = f"""
import os, resource, subprocess, tempfile, traceback
from threading import Thread
from simherd.diagnosis.diagnose import Evidence, diagnose
file = tempfile.TemporaryFile()
if os.getuid() == 0:
    os.setuid(54322)  # The limit on processes does not bind root.
resource.setrlimit(resource.RLIMIT_{limit})
try:
    {failing}
except Exception:
    text = traceback.format_exc()
    print(diagnose(Evidence(process="worker", phase="step", symptom="exception", traceback=text)))
"""
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert words in done.stdout, done.stderr
