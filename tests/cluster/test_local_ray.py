"""`--ray` with no address."""

import contextlib
import ipaddress
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import wait_until
from tests.training.runs import FOREVER

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

SIGNALLED_AROUND_RAY = """
import os, signal, threading, time, psutil
from simherd.cluster.session import joined_to_ray
from simherd.settings.flags import LOCAL_RAY

def signal_once_ray_is_starting():
    while not psutil.Process().children():
        time.sleep(0.01)
    print("kept" if signal.getsignal(signal.SIGTERM) is handler else "replaced", flush=True)
    os.kill(os.getpid(), signal.SIGTERM)

signal.signal(signal.SIGTERM, handler := lambda *_: os.write(1, b"handled "))
(thread := threading.Thread(target=signal_once_ray_is_starting, daemon=True)).start()
with joined_to_ray(LOCAL_RAY):
    thread.join()
    signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGTERM)
"""
INTERRUPTED_AS_RAY_STARTS = """
import psutil, ray._private.services
from simherd.cluster.session import joined_to_ray
from simherd.settings.flags import LOCAL_RAY

def press_ctrl_c(*_, **__):
    print(len(psutil.Process().children()))
    raise KeyboardInterrupt

ray._private.services.start_raylet = press_ctrl_c
try:
    with joined_to_ray(LOCAL_RAY):
        pass
except KeyboardInterrupt:
    print(len(psutil.Process().children()))
"""


def listening_addresses(machine):
    lines = machine.run("ss", "--listening", "--tcp", "--numeric", "--no-header").splitlines()
    hosts = (line.split()[3].rpartition(":")[0].strip("[]") for line in lines)
    return {host.removeprefix("::ffff:") for host in hosts}


def is_an_agent(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    return False


def test_it_stays_on_loopback_and_saves_when_the_whole_job_is_signalled(project, machines):
    machine, _ = machines
    project.configure(max_steps=FOREVER)
    flags = ["--num-envs", 3, "--collectors", 2, "--ray"]
    with project.command(*flags, prefix=machine.prefix_in(project.folder)) as command:
        command.wait_for("Connected")
        command.wait_for("Mean Reward", times=3)
        addresses = listening_addresses(machine)
        assert addresses
        assert all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses
        os.killpg(command.process.pid, signal.SIGTERM)
        assert command.finish() == 128 + signal.SIGTERM, command.stderr
    assert project.checkpoint()["step"] >= 750
    assert not project.exits()
    wait_until(lambda: not machine.processes(), "nothing of Ray is left")


def test_ray_outlasts_the_signals_that_stop_a_job_and_ends_with_the_run(project, machines):
    machine, _ = machines
    project.configure(max_steps=FOREVER)
    with project.command("--ray", prefix=machine.prefix_in(project.folder)) as command:
        command.wait_for("Mean Reward")
        (simulator,) = (machine.member(int(each.stem)) for each in project.reports.glob("*.jsonl"))
        # With a blocked SIGTERM, a simulator could not be asked to quit.
        assert f"SigBlk:\t{0:016}" in Path(f"/proc/{simulator.pid}/status").read_text()
        of_ray = set(command.trainer.children(recursive=True)) - {simulator, simulator.parent()}
        assert {"raylet", "gcs_server"} <= {each.name() for each in of_ray}
        # A scheduler signals a job's processes in any order, so here the trainer comes last.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            for process in of_ray:
                with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers.
                    process.send_signal(number)
            command.wait_for("Mean Reward", times=command.stdout.count("Mean Reward") + 10)
        command.trainer.terminate()
        assert command.finish() == 128 + signal.SIGTERM, command.stderr
    assert project.status()["metadata"]["ended"]["reason"] == "SIGTERM"
    assert project.checkpoint()["step"] >= 31 * 250
    assert not project.exits()
    wait_until(lambda: not machine.processes(), "nothing of Ray is left", timeout=20)


def test_sigterm_keeps_its_handler_while_ray_starts_and_runs_and_after_it_ends(machines):
    machine, _ = machines
    said = machine.run(sys.executable, "-c", SIGNALLED_AROUND_RAY)
    assert said.split() == ["kept", "handled", "handled", "handled"]
    wait_until(lambda: not machine.processes(), "nothing of Ray is left", timeout=20)


def test_a_program_that_goes_on_after_ctrl_c_keeps_no_half_started_ray(machines):
    machine, _ = machines
    started, left = map(int, machine.run(sys.executable, "-c", INTERRUPTED_AS_RAY_STARTS).split())
    assert started > left == 0
    machine.power_off()


def test_an_encoder_from_the_working_folder_reaches_the_collectors(project, machines):
    machine, _ = machines
    (project.folder / "parts.py").write_text("from torch import nn\nclass Part(nn.Linear): pass")
    (project.folder / "nets.py").write_text(
        "import os, parts\n"
        "from torch import nn\n"
        "class Encoder(nn.Module):\n"
        "    def __init__(self, specs, units):\n"
        "        super().__init__()\n"
        "        self.part = parts.Part(8, units)\n"
        "    def forward(self, observations):\n"
        "        return self.part(observations[0])\n"
        # A node has none of these files.
        "os.remove('nets.py'), os.remove('parts.py')\n"
    )
    project.configure(network_settings={"encoder": "nets:Encoder"})
    with project.command("--ray", prefix=machine.prefix_in(project.folder)) as command:
        assert command.finish() == 0, command.stderr
    assert "actor.body.custom.module.part.weight" in project.checkpoint()["weights"]
    machine.power_off()


def test_no_collector_or_simulator_outlives_a_killed_trainer(project, machines):
    machine, _ = machines
    project.configure(max_steps=FOREVER)
    with project.command("--ray", prefix=machine.prefix_in(project.folder)) as command:
        command.wait_for("Mean Reward")
        # Ray's agents spend a minute on trying to report the death to the dead.
        command.seen -= {each for each in machine.processes() if is_an_agent(each)}
        command.trainer.kill()
        assert command.finish() == 128 + signal.SIGKILL
    machine.power_off()
