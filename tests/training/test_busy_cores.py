"""How a run shares the cores with other programs, with and without a seed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from simherd.herd.system.limits import usable_cpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP and affinity")

ROOT = Path(__file__).parents[2]
PLAIN, WITH_PLUGIN = str(ROOT / "config/ppo/balance.yaml"), "residual_encoder.yaml"
BRIEF = 10000
TRAIN = """
import os, sys, simherd
config, results = sys.argv[1:]
steps = {"behaviors.3DBall.max_steps": 100}
simherd.train(config, env="stub:balance", seed=1, results_dir=results, overrides=steps)
assert not {"GOMP_SPINCOUNT", "KMP_BLOCKTIME"} & set(os.environ)
"""
UPDATE_BESIDE_BUSY_LOOPS = """
import os, subprocess, sys
cores = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, cores)
import torch
from simherd.training.updates import ThreadBudget
from tests.support import wait_until

def threads_after(adapt):
    adapt()
    return torch.get_num_threads()

torch.set_num_threads(2)
seeded, unseeded = ThreadBudget(is_repeatable=True), ThreadBudget(is_repeatable=False)
loop = f"import os\\nwhile os.getppid() == {os.getpid()}: pass"
for core in cores:
    os.sched_setaffinity(subprocess.Popen([sys.executable, "-c", loop]).pid, [core])
with seeded.for_work(10**10) as adapt_seeded:
    with unseeded.for_work(10**10) as adapt:
        print(torch.get_num_threads())
        wait_until(lambda: threads_after(adapt) == 1, "it takes one thread")
    print(threads_after(adapt_seeded))
"""


def spin_count(*arguments, **variables):
    """What the trainer's OpenMP says of itself as it loads."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GOMP_", "KMP_"))}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT / "examples",
        env=inherited | variables | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return int(re.search(r"GOMP_SPINCOUNT = '(\d+)'", done.stdout + done.stderr)[1])


def learn_command(config, results, *flags):
    command = ["-m", "simherd", "learn", config, "--env=stub:balance", "--results-dir", results]
    return [*command, "--set=behaviors.3DBall.max_steps=100", *flags]


@pytest.mark.parametrize("config", [PLAIN, WITH_PLUGIN], ids=["plain", "plug-in"])
def test_the_threads_of_a_seeded_command_spin_briefly(config, tmp_path):
    assert spin_count(*learn_command(config, tmp_path, "--seed=1")) == BRIEF


@pytest.mark.parametrize("config", [PLAIN, WITH_PLUGIN], ids=["plain", "plug-in"])
def test_the_threads_of_a_seeded_script_spin_briefly_and_its_variables_are_restored(
    config, tmp_path
):
    assert spin_count("-c", TRAIN, config, tmp_path) == BRIEF


def test_a_run_without_a_seed_spins_as_usual(tmp_path):
    assert spin_count(*learn_command(PLAIN, tmp_path)) > BRIEF


def test_the_users_own_spin_count_stays(tmp_path):
    assert spin_count(*learn_command(PLAIN, tmp_path, "--seed=1"), GOMP_SPINCOUNT="77") == 77


@pytest.mark.skipif(usable_cpus() < 2, reason="needs two cores")
def test_only_an_update_without_a_seed_gives_up_busy_cores():
    script = [sys.executable, "-c", UPDATE_BESIDE_BUSY_LOOPS]
    done = subprocess.run(script, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["2", "2"]), done.stderr
