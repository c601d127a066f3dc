"""Starting or joining Ray, and leaving it."""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from simherd.cluster import authentication, ray_patches
from simherd.diagnosis.evidence import KnownFailure
from simherd.settings.flags import LOCAL_RAY

_DIAL_S = 10.0
_LEAVE_S = 15.0
_HOST_AND_PORT = re.compile(r"[^/]*:\d+")
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def joined_to_ray(address: str) -> Iterator[None]:
    """Starts or joins Ray, and leaves it afterwards. A connection that exists already is kept."""
    if ray.is_initialized():
        if address not in (LOCAL_RAY, "auto", ray.get_runtime_context().gcs_address):
            _log.warning(
                "The address %s has no effect, as this program is on Ray already.", address
            )
        yield
        return
    with ray_patches.notices_logged(), contextlib.ExitStack() as until_left:
        try:
            _join(address, until_left)
            yield
        finally:
            with _sigterm_handler_restored():
                if not run_with_deadline(ray.shutdown):
                    atexit.unregister(ray.shutdown)


def cpus_of_cluster(address: str) -> float:
    with joined_to_ray(address):
        return float(ray.cluster_resources().get("CPU", 0))


def run_with_deadline(leave: Callable[[], None]) -> bool:
    """Calls `leave`, and returns whether it was done in time. Without its head, Ray may block."""

    def quietly() -> None:
        try:
            leave()
        except Exception:
            _log.debug("Leaving Ray failed.", exc_info=True)

    thread = threading.Thread(target=quietly, name="simherd-leave", daemon=True)
    thread.start()
    thread.join(_LEAVE_S)
    return not thread.is_alive()


def _join(address: str, until_left: contextlib.ExitStack) -> None:
    try:
        if address == LOCAL_RAY:
            until_left.enter_context(authentication.local_token())
            until_left.enter_context(ray_patches.shielded_from_stop_signals())
            _start_locally()
        else:
            _join_cluster(address)
    except KnownFailure:
        raise
    except Exception as error:
        what = "start a local Ray" if address == LOCAL_RAY else f"join Ray at {address}"
        is_about_tokens = isinstance(error, AuthenticationError) or "RAY_AUTH" in str(error)
        fix = authentication.SET_UP_ADVICE if is_about_tokens else None
        raise KnownFailure(
            "ray-unreachable", f"Cannot {what}: {str(error).strip()}", fix
        ) from error


def _join_cluster(address: str) -> None:
    head = _joined_address() if address == "auto" else address
    if _HOST_AND_PORT.fullmatch(head):  # RAY_ADDRESS may hold other forms.
        _dial(head)
        authentication.check_head(head)
    _init(address)
    authentication.check_nodes()


def _joined_address() -> str:
    try:
        return ray_patches.joined_address()
    except ConnectionError as error:
        fix = "Run `ray start --head` here, or `ray start --address HOST:PORT` to join a head."
        if ray_patches.sends_token() and not (source := authentication.find_token()).token:
            fix += f" Both fail without a token, and {source.place} {source.problem}."
            fix += f" {authentication.SET_UP_ADVICE}"
        raise KnownFailure("ray-unreachable", "No Ray is running on this machine.", fix) from error


def _start_locally() -> None:
    _log.info("Starting a local Ray.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # Simulators inherit it.
    with ray_patches.on_loopback():
        _init(LOCAL_RAY, include_dashboard=False)
    if not ipaddress.ip_address(own := ray.util.get_node_ip_address()).is_loopback:
        _log.warning("Ray listens on %s, not just loopback. Whoever reaches it can run code.", own)


def _dial(address: str) -> None:
    """Raises at once if nothing listens there. Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _DIAL_S).close()
    except (OSError, UnicodeError) as error:
        raise KnownFailure(
            "ray-unreachable",
            f"No Ray answers at {address}: {getattr(error, 'strerror', None) or error}.",
            "Run `ray start --head` on the head, and give the address that it prints.",
        ) from error


def _init(address: str, **options: Any) -> None:
    """Calls `ray.init`, and keeps our SIGTERM handler. Ray's own would exit without saving."""
    options |= {"log_to_driver": False, "logging_level": logging.ERROR}
    # Else older releases hide GPUs from an actor that asks for none, and warn about that.
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    with _sigterm_handler_restored(), ray_patches.without_signal_handlers():
        ray.init(address, **options)


@contextlib.contextmanager
def _sigterm_handler_restored() -> Iterator[None]:
    """Restores the SIGTERM handler, which Ray 2.52 replaces in `ray.init` and `ray.shutdown`.

    It does nothing off the main thread, where Python cannot set a handler.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
