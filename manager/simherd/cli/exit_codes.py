"""The exit codes of the commands."""

from __future__ import annotations

import logging
import signal

from simherd.errors import SettingsError, SimherdError

DONE = 0
FAILED = 1
BAD_SETTINGS = 2

_log = logging.getLogger(__name__)


def report_error(error: SimherdError) -> int:
    """Prints the error, with our own traceback only under --debug, and returns its exit code."""
    _log.error("%s", error, exc_info=error if _log.isEnabledFor(logging.DEBUG) else None)
    return BAD_SETTINGS if isinstance(error, SettingsError) else FAILED


def after_signal(number: int) -> int:
    """Returns the exit code for a stop. As in mlagents-learn, Ctrl-C counts as success."""
    return DONE if signal.Signals(number).name in ("SIGINT", "SIGBREAK") else 128 + number
