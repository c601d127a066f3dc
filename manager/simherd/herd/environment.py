"""The environment variables of a worker, which its simulator inherits."""

from __future__ import annotations

import os
import sys

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_USERS_PYTHONPATH = "SIMHERD_USERS_PYTHONPATH"


def worker_environment(threads: int) -> dict[str, str]:
    """Set before the interpreter starts, because libraries read these only as they load."""
    environment = dict(os.environ)
    environment.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), KMP_BLOCKTIME="0")

    names = ["no_proxy", "NO_PROXY"]
    if "no_grpc_proxy" in environment:  # If set, gRPC reads this one alone.
        names.append("no_grpc_proxy")
    exempt = [host.strip() for name in names for host in environment.get(name, "").split(",")]
    hosts = ",".join(dict.fromkeys(filter(None, [*exempt, *_LOOPBACK])))
    for name in names:
        if environment.get(name) != "*":
            environment[name] = hosts

    # The worker must find the modules that this process found.
    environment[_USERS_PYTHONPATH] = environment.get("PYTHONPATH", "")
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return environment


def restore_python_path() -> None:
    """In the worker, so that a simulator with a Python of its own does not get our modules."""
    os.environ.pop("PYTHONPATH", None)
    if users := os.environ.pop(_USERS_PYTHONPATH, ""):
        os.environ["PYTHONPATH"] = users
