"""What the tests of both vector adapters share."""

import os
import signal

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from tests.support import is_gone, wait_until

BOX = spaces.Box(-1, 1, (2, 3), np.float64)


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours}\n!=\n{theirs}"


def kill(envs, worker_id):
    pid = envs.workers[worker_id].pid
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid), "the worker is dead")
