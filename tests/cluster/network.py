"""Machines for Ray, made of namespaces: each has a name, mounts, and a network with no way out."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from tests.support import is_gone, wait_until

ADDRESSES = {"head": "10.213.0.1", "second": "10.213.0.2"}
RAY_ADDRESS = f"{ADDRESSES['head']}:6379"
_RAY = Path(sysconfig.get_path("scripts"), "ray")
_NAMESPACES = ("--net", "--uts", "--mount")
_WIRE = "wire"
_USERS_RAY_VARIABLES = ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH")


@functools.cache
def why_no_namespaces():
    """None where they can be made."""
    if sys.platform != "linux":
        return "network namespaces need Linux"
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"making network namespaces needs {', '.join(missing)} (iproute2, util-linux)"
    trial = ["unshare", *_NAMESPACES, "ip", "link", "add", "one", "type", "veth", "peer", "two"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=30)
    return f"network namespaces cannot be made: {result.stderr}" if result.returncode else None


class Machine:
    def __init__(self, name, folder):
        self.name, self.address = name, ADDRESSES[name]
        self.host = f"{name} ({self.address})"
        self.home = folder / f"home-{name}"
        """Its own, and empty at first."""
        self.home.mkdir()
        self._folder = folder
        self._started = []
        holder = ["unshare", *_NAMESPACES, "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.pid = self._holder.pid
        self._network = _network_of(self.pid)
        assert self._network not in (None, _network_of(os.getpid()))
        self.prefix = [
            "nsenter",
            *_NAMESPACES,
            "--target",
            str(self.pid),
            "--wdns=/",
            "env",
            *(f"--unset={name}" for name in _USERS_RAY_VARIABLES),
            f"HOME={self.home}",
            f"RAY_TMPDIR={folder}",
            "RAY_USAGE_STATS_ENABLED=0",
            "RAY_worker_niceness=0",  # Else other tests would starve the collectors.
        ]
        """Put before a command, to run that here."""
        self.run("hostname", name)
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("mount", "-t", "tmpfs", "none", folder / "ray")  # Not shared.
        self.run("ip", "link", "set", "lo", "up")

    def prefix_in(self, folder, **variables):
        assignments = (f"{name}={value}" for name, value in variables.items())
        return [*self.prefix, "env", f"--chdir={folder}", *assignments]

    def run(self, *words, timeout=60):
        command = [*self.prefix, *map(str, words)]
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, timeout=timeout
        ).stdout

    def start_ray(self, cpus, environment=None):
        role = (
            ["--head", "--include-dashboard=false"]
            if self.name == "head"
            else ["--address", RAY_ADDRESS]
        )
        flags = [
            "--node-ip-address",
            self.address,
            "--num-cpus",
            str(cpus),
            "--object-store-memory",
            str(1 << 30),
        ]
        prefix = self.prefix_in("/", PYTHONUNBUFFERED=1, **environment or {})
        log = self._folder / f"{self.name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*prefix, _RAY, "start", "--block", "--disable-usage-stats", *role, *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        wait_until(
            lambda: "Ray runtime started" in log.read_text() or process.poll() is not None,
            "Ray starts",
        )
        assert process.poll() is None, log.read_text()

    @contextlib.contextmanager
    def without(self, folder, read_only=False):
        """What the other machines have there, this one has not."""
        self.run("mount", "-t", "tmpfs", "-o", "ro" if read_only else "rw", "none", folder)
        try:
            yield
        finally:
            self.run("umount", "--lazy", folder)

    def set_wire(self, state):
        self.run("ip", "link", "set", _WIRE, state)

    def bytes_on_wire(self):
        """Received and sent."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        (counts,) = (line.partition(":")[2].split() for line in lines if f"{_WIRE}:" in line)
        return int(counts[0]), int(counts[8])

    def processes(self):
        """Only what was started through `prefix` can be in its network."""
        pids = (
            pid for pid in psutil.pids() if pid != self.pid and _network_of(pid) == self._network
        )
        found = []
        for pid in pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def member(self, pid):
        """The only way to a process that is to be signalled."""
        (process,) = (each for each in self.processes() if each.pid == pid)
        return process

    def power_off(self):
        def is_empty():
            living = [each for each in self.processes() if not is_gone(each.pid)]
            for process in living:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            return not living

        wait_until(is_empty, f"{self.name} has no process left")
        while self._started:
            self._started.pop().wait()

    def wipe(self):
        """Makes it a fresh machine again, on which Ray has never run."""
        self.power_off()
        self.run("find", self.home, self._folder / "ray", "-mindepth", 1, "-delete")

    def close(self):
        self.power_off()
        self._holder.communicate()


def _network_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None


def share_token(head, *others):
    """The first step of docs/cluster.md. Returns the token."""
    token = head.run("env", "RAY_AUTH_MODE=token", _RAY, "get-auth-token", "--generate")
    for machine in others:
        shutil.copytree(head.home / ".ray", machine.home / ".ray", dirs_exist_ok=True)
    return token


@contextlib.contextmanager
def two_machines():
    """The head and a second, joined by one wire and to nothing else."""
    with contextlib.ExitStack() as stack:
        # Short, as Ray puts Unix sockets in it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        (folder / "ray").mkdir()
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        head, second = (
            stack.enter_context(contextlib.closing(Machine(name, folder))) for name in ADDRESSES
        )
        head.run("ip", "link", "add", _WIRE, "type", "veth", "peer", _WIRE, "netns", second.pid)
        for machine in (head, second):
            machine.run("ip", "address", "add", f"{machine.address}/30", "dev", _WIRE)
            machine.set_wire("up")
            assert len(machine.run("ip", "route").splitlines()) == 1
        yield head, second
