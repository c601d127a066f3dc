"""Two habits of Ray that it has no setting for. If its private names change, they come back."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Iterator, MutableMapping
from typing import Any

from ray._private import ray_constants, worker

_BETTER_TOLD_BY_US = re.compile(r"A worker died|Task Collector\.|has been marked dead")
_ABSENT = object()
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Whoever reaches a Ray can run code on it. Only on macOS and Windows is this its default."""
    with (
        _replaced(vars(ray_constants), "ENABLE_RAY_CLUSTER", False),
        _replaced(os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
    ):
        yield


def notices_logged() -> contextlib.AbstractContextManager[None]:
    """Ray prints them past any logger, in colour and across the live view."""
    return _replaced(vars(worker), "print_to_stdstream", _log_notice)


def _log_notice(notice: dict[str, Any], *_: object, **__: object) -> None:
    for text in notice.get("lines", ()):
        level = logging.DEBUG if _BETTER_TOLD_BY_US.search(text) else logging.WARNING
        _log.log(level, "Ray: %s", text.strip().partition("\n")[0])  # Whole logs may follow.


@contextlib.contextmanager
def _replaced(names: MutableMapping[str, Any], name: str, value: object) -> Iterator[None]:
    before, names[name] = names.get(name, _ABSENT), value
    try:
        yield
    finally:
        if before is _ABSENT:
            del names[name]
        else:
            names[name] = before
