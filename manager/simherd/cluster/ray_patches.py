"""What Ray has no public setting or function for. Every use of its private names is here.

Any release may drop such a name, so each is looked up when it is needed and has a fallback.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import ray

from simherd.cluster.shielded_process import ShieldedProcess

_BETTER_TOLD_BY_US = re.compile(r"A worker died|Task Collector\.|has been marked dead")
_ABSENT = object()
_log = logging.getLogger("simherd.cluster.manners")


class NodeRecord(NamedTuple):
    """What Ray's head knows of one node."""

    is_alive: bool
    death_reason: str
    address: tuple[str, int]
    cpus: float


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Makes a Ray that is started in here listen only on loopback, as on macOS and Windows.

    Whoever reaches a Ray can run code on it, so the caller checks the result and warns.
    """
    with (
        _patched("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
        replaced(os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
    ):
        yield


@contextlib.contextmanager
def shielded_from_stop_signals() -> Iterator[None]:
    """Makes a Ray that is started in here ignore the stop signals that this process survives.

    When Ray stops, one of its background threads can end this process before the run has saved.
    On exit, any Ray process that still runs is killed, as `ray.shutdown` misses a half-started Ray.

    This does nothing outside Linux. On macOS, Ray needs SIGTERM to end its own processes if this
    one dies, whereas on Linux the kernel kills them.
    """
    with contextlib.ExitStack() as stack:

        def start(*args: Any, **kwargs: Any) -> ShieldedProcess:
            process = ShieldedProcess(*args, **kwargs)
            stack.callback(process.terminate)
            return process

        if sys.platform == "linux":
            stack.enter_context(_patched("ray._private.services", "ConsolePopen", start))
        yield


@contextlib.contextmanager
def without_signal_handlers() -> Iterator[None]:
    """Keeps a `ray.init` in here from replacing this process's handlers for SIGTERM and crashes."""
    with (
        _patched("ray._private.utils", "set_sigterm_handler", lambda _: None),
        _patched("ray._private.ray_constants", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def notices_logged() -> contextlib.AbstractContextManager[None]:
    """Sends Ray's notices to our logger. Otherwise Ray prints them across the live view."""
    return _patched("ray._private.worker", "print_to_stdstream", _log_notice)


def joined_address() -> str:
    """Returns the address that `auto` stands for, or `auto` itself if Ray cannot be asked.

    Raises `ConnectionError` if there is no cluster.
    """
    find = _private("ray._private.services:get_ray_address_from_environment")
    with contextlib.suppress(TypeError):  # It is gone, or takes other arguments now.
        return str(find("auto", None))
    return "auto"


def node_records(timeout_s: float) -> dict[str, NodeRecord]:
    """Asks the head for its nodes, and returns them by id.

    The public `ray.nodes()` is only the fallback. It ends this process, unsaved, if the head stops
    while the question is under way, as it may after a signal to the whole job.
    """
    ask = _private("ray._private.worker:global_worker.gcs_client.get_all_node_info")
    with contextlib.suppress(TypeError, AttributeError):  # It is gone, or has changed its form.
        return {
            node_id.hex(): NodeRecord(
                is_alive=node.state == node.ALIVE,
                death_reason=node.death_info.reason_message,
                address=(node.node_manager_address, node.node_manager_port),
                cpus=node.resources_total.get("CPU", 0),
            )
            for node_id, node in ask(timeout=timeout_s).items()
        }
    return {
        node["NodeID"]: NodeRecord(
            is_alive=node["Alive"],
            death_reason=node.get("DeathReasonMessage", ""),
            address=(node["NodeManagerAddress"], node["NodeManagerPort"]),
            cpus=node["Resources"].get("CPU", 0),
        )
        for node in ray.nodes()
    }


def sends_token() -> bool:
    """Whether this process uses token authentication, whose default depends on the release."""
    if ask := _private("ray._private.authentication.authentication_utils:is_token_auth_enabled"):
        return bool(ask())
    return os.environ.get("RAY_AUTH_MODE", "token").lower() != "disabled"


def forget_token() -> None:
    """Clears Ray's cached token. It would keep the first one for as long as the process lives."""
    with contextlib.suppress(AttributeError):
        _private("ray._raylet:AuthenticationTokenLoader").instance().reset_cache()


@contextlib.contextmanager
def replaced(names: MutableMapping[str, Any], name: str, value: object) -> Iterator[None]:
    """Gives `name` another value for the time being."""
    before, names[name] = names.get(name, _ABSENT), value
    try:
        yield
    finally:
        if before is _ABSENT:
            del names[name]
        else:
            names[name] = before


def _private(path: str) -> Any:
    """Returns what `module:name` stands for, or None if this release of Ray lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _log.debug("Ray %s has no %s, so simherd goes without it.", ray.__version__, path)
        return None


def _patched(module: str, name: str, value: object) -> contextlib.AbstractContextManager[None]:
    if _private(f"{module}:{name}") is None:
        return contextlib.nullcontext()
    return replaced(vars(_private(f"{module}:")), name, value)


def _log_notice(notice: dict[str, Any], *_: object, **__: object) -> None:
    for text in notice.get("lines", ()):
        level = logging.DEBUG if _BETTER_TOLD_BY_US.search(text) else logging.WARNING
        _log.log(level, "Ray: %s", text.strip().partition("\n")[0])  # Whole logs may follow.
