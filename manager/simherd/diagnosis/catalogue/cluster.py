"""Causes that arise only on Ray."""

from __future__ import annotations

from simherd.diagnosis.signatures import KnownCause, Restart, Signature

CAUSES = (
    KnownCause(
        "ray-unreachable",
        "Ray cannot be started or joined, has stopped on this machine, or has lost its head.",
        "Check `ray status`. This machine must be a node of the cluster: `ray start --address "
        "HOST:PORT` makes it one, with `--num-cpus 0` if it is to run no simulators.",
        Restart.HELPS,
        (
            Signature(
                "The trainer cannot join Ray, as this machine is no node of the cluster.",
                marker=r"Failed to connect to socket|Could not connect to socket",
                processes=("trainer",),
                phases=("launch",),
                fact="on_ray",
            ),
            Signature(
                "The trainer {ended}, likely because Ray has stopped on this machine: Ray then "
                "ends its programs at once.",
                statuses=(1,),
                processes=("trainer",),
                fact="on_ray",
            ),
        ),
    ),
    KnownCause(
        "no-room",
        "Ray has no node with enough free CPUs for any collector.",
        "See `ray status` for what holds the CPUs. Add a node, or raise --collectors so that each "
        "needs fewer. If nodes take longer to arrive, raise --start-timeout.",
        Restart.HELPS,
    ),
    KnownCause(
        "node-unfit",
        "A node cannot run a collector: simherd is missing there, or is of another version.",
        "Install the same versions of Python, simherd and torch on every node, in the environment "
        "from which `ray start` is run.",
        Restart.USELESS,
    ),
    KnownCause(
        "node-lost",
        "A node has left the cluster: it was shut down, preempted, or cut off from the network.",
        "Check that machine and its network. When it is back, run `ray start --address` on it.",
        Restart.HELPS,
    ),
    KnownCause(
        "collector-died",
        "A collector's process ended, while its node lives.",
        "On that node, see `dmesg` for the out-of-memory killer, and the files with that pid in "
        "Ray's session_latest/logs folder for a crash.",
        Restart.HELPS,
    ),
    KnownCause(
        "collector-silent",
        "A collector stopped answering, while Ray counts its node as alive.",
        "Check that node's load, its swap, and its network to this machine. If it is just slow, "
        "raise --timeout-wait.",
        Restart.HELPS,
    ),
)
