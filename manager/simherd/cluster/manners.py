"""What Ray has no public setting or function for. Every use of its private names is here."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, MutableMapping
from typing import Any

from ray import _raylet
from ray._private import ray_constants, services, worker
from ray._private.authentication import authentication_utils

_BETTER_TOLD_BY_US = re.compile(r"A worker died|Task Collector\.|has been marked dead")
_ABSENT = object()
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Whoever reaches a Ray can run code on it. Only on macOS and Windows is this its default."""
    with (
        replaced(vars(ray_constants), "ENABLE_RAY_CLUSTER", False),
        replaced(os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
    ):
        yield


def notices_logged() -> contextlib.AbstractContextManager[None]:
    """Ray prints them past any logger, in colour and across the live view."""
    return replaced(vars(worker), "print_to_stdstream", _log_notice)


def joined_address() -> str:
    """The address that `auto` stands for. Raises `ConnectionError` if there is no cluster."""
    return str(services.get_ray_address_from_environment("auto", None))


def node_records(timeout_s: float) -> dict[str, Any]:
    """Ray's `GcsNodeInfo` by node id.

    `ray.nodes()` ends this process, unsaved, if the head stops while the question is under way.
    A signal to the whole job does that to a local Ray.
    """
    records = worker.global_worker.gcs_client.get_all_node_info(timeout=timeout_s)  # type: ignore[attr-defined]
    return {node_id.hex(): record for node_id, record in records.items()}


def sends_token() -> bool:
    """Whether this process uses token authentication, whose default depends on the release."""
    return authentication_utils.is_token_auth_enabled()


def forget_token() -> None:
    """Ray keeps the first token that it finds for as long as the process lives."""
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def _log_notice(notice: dict[str, Any], *_: object, **__: object) -> None:
    for text in notice.get("lines", ()):
        level = logging.DEBUG if _BETTER_TOLD_BY_US.search(text) else logging.WARNING
        _log.log(level, "Ray: %s", text.strip().partition("\n")[0])  # Whole logs may follow.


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
