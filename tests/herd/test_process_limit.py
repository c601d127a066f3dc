"""Under a limit on processes and threads, the limit is named and no child is left."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading

import psutil
import pytest

from simherd import EnvExitedError, EnvManager
from simherd.diagnosis.evidence import KnownFailure
from simherd.herd.child import ChildProcess
from simherd.herd.system import limits
from tests.herd.driving import linux_only, posix_only, stub
from tests.support import free_ports, wait_until


@posix_only
@pytest.mark.parametrize("allowed", [0, 1])
def test_a_refused_thread_leaves_no_child_or_descriptor(tmp_path, monkeypatch, allowed):
    start, started, me = threading.Thread.start, [], psutil.Process()

    def start_if_allowed(thread):
        if len(started) == allowed:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    children, descriptors = me.children(), me.num_fds()
    with pytest.raises(KnownFailure, match="another thread") as raised:
        ChildProcess(["sleep", "600"], tmp_path / "output.log", watches_lifeline=True)
    assert raised.value.code == "process-limit"
    assert set(me.children()) <= set(children)
    wait_until(lambda: me.num_fds() <= descriptors, "all descriptors are closed", timeout=10)


def test_a_containers_limit_is_refused_before_any_launch(tmp_path, monkeypatch):
    (tmp_path / "pids.max").write_text("20\n")
    (tmp_path / "pids.current").write_text("19\n")
    monkeypatch.setattr(limits, "cgroup_folders", lambda controller: [tmp_path])
    with pytest.raises(EnvExitedError, match="pids limit is 20, and 19 are in use") as raised:
        EnvManager([stub()] * 2, log_dir=tmp_path / "logs")
    assert raised.value.cause.code == "process-limit"
    assert "--pids-limit" in raised.value.cause.fix
    assert not (tmp_path / "logs").exists()


_UNDER_LIMITS = """
import json, psutil, resource, sys
from simherd import EnvExitedError, EnvManager, UnityPlayer
folder, port = sys.argv[1:]
player = UnityPlayer("stub:balance", base_port=int(port))
for soft, hard in [(2, 999), (7, 7), (6, 6), (5, 5), (4, 4)]:
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    try:
        with EnvManager([player], log_dir=folder) as herd:
            cause = herd.poll()[0].cause
    except EnvExitedError as error:
        cause = error.cause
    said = cause and f"{cause.code}: {cause.summary}"
    print(json.dumps([said, len(psutil.Process().children(recursive=True))]))
"""


@linux_only
@pytest.mark.slow
def test_under_real_limits(tmp_path):
    if os.getuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to become a user with no other processes")
    tmp_path.chmod(0o777)
    user = random.randrange(100_000, 200_000)
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    as_user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    done = subprocess.run(
        [*as_user, sys.executable, "-B", "-c", _UNDER_LIMITS, tmp_path, str(free_ports(1))],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    raised, *refused = map(json.loads, done.stdout.splitlines())
    assert raised == [None, 0]
    for (said, children), limit in zip(refused, (7, 6, 5, 4), strict=True):
        assert said.startswith("process-limit")
        assert f"`ulimit -u` is {limit}," in said
        assert children == 0
