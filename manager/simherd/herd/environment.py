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
PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_USERS_PYTHONPATH = "SIMHERD_USERS_PYTHONPATH"


def worker_environment(threads: int) -> dict[str, str]:
    """Returns a worker's environment variables, with its thread limits.

    They must be set before the interpreter starts, because libraries read them only as they load.
    """
    environment = dict(os.environ)
    environment.update(dict.fromkeys(THREAD_VARIABLES, str(threads)), KMP_BLOCKTIME="0")
    _exempt_loopback(environment)

    # The worker must find the modules that this process found.
    environment[_USERS_PYTHONPATH] = environment.get("PYTHONPATH", "")
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    return environment


def _exempt_loopback(environment: dict[str, str]) -> None:
    names = ["no_proxy", "NO_PROXY"]
    if "no_grpc_proxy" in environment:  # If set, gRPC reads this one alone.
        names.append("no_grpc_proxy")
    exempt = [host.strip() for name in names for host in environment.get(name, "").split(",")]
    if "*" in exempt:  # It means no proxy at all, but gRPC takes it for a host name.
        for name in [name for name in environment if name.lower() in PROXY_VARIABLES]:
            del environment[name]
    else:
        hosts = ",".join(dict.fromkeys(filter(None, [*exempt, *_LOOPBACK])))
        environment.update(dict.fromkeys(names, hosts))


def restore_python_path() -> None:
    """Restores the user's PYTHONPATH in a worker, for a simulator with a Python of its own."""
    os.environ.pop("PYTHONPATH", None)
    if users := os.environ.pop(_USERS_PYTHONPATH, ""):
        os.environ["PYTHONPATH"] = users
