"""The one place where tests reach inside simherd, to inject a fault or to lower a limit.

Nothing here returns private state, so the tests assert only on what a caller can see.
"""

import select
import socket

from simherd import side_channels
from simherd.adapters import agent_tracking, unity_env
from simherd.adapters.supervision import Supervisor
from simherd.herd import manager
from simherd.herd.worker_process import WorkerProcess
from simherd.unity import player_log
from tests.support import wait_until


def shorten_the_wait_on_closing(patch, seconds):
    patch.setattr(manager, "CLOSE_WAIT_S", seconds)


def launch_one_worker_at_a_time(patch):
    patch.setattr(manager, "_FEWEST_LAUNCHES_AT_ONCE", 1)
    patch.setattr(manager, "usable_cpus", lambda: 1)


def limit_what_side_channels_hold(patch, size):
    patch.setattr(side_channels, "_MOST_HELD_BYTES", size)


def limit_silent_agents(patch, agents, steps):
    patch.setattr(agent_tracking, "MOST_SILENT_AGENTS", agents)
    patch.setattr(agent_tracking, "MOST_SILENT_STEPS", steps)


def lock_player_logs(patch):
    """A log cannot be written to, as on Windows when the player shares it for reading only."""

    def refuse(file):
        raise PermissionError

    patch.setattr(player_log, "_allow_holes", refuse)


def deny_sparse_files(patch):
    patch.setattr(player_log.PlayerLogFollower, "_is_sparse", lambda log, hole: False)


def run_in_place_of_unity(patch, factory):
    """`UnityEnv` drives this Python environment, in this process."""

    def supervise(sources, options, as_agents):
        return Supervisor([factory], options | {"in_process": True}, as_agents)

    patch.setattr(unity_env, "Supervisor", supervise)


def interrupt_the_wait_for(patch, pid):
    """Ctrl-C comes as a vector adapter turns to this worker, with the earlier replies taken."""
    take_reply = WorkerProcess.take_reply

    def interrupted(worker, timeout_ms):
        if worker.pid == pid:
            raise KeyboardInterrupt
        return take_reply(worker, 10_000)

    patch.setattr(WorkerProcess, "take_reply", interrupted)


def wait_until_a_message_begins(herd, worker_id):
    """Returns once that worker has sent more than heartbeats, and reads none of it."""
    sock = herd._slots[worker_id].worker._channel.socket
    wait_until(
        lambda: (
            select.select([sock], [], [], 0)[0] and len(sock.recv(4096, socket.MSG_PEEK)) == 4096
        ),
        f"worker {worker_id} sends its step",
    )
