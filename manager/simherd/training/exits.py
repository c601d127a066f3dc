"""What a run says and does when a simulator has exited."""

from __future__ import annotations

import logging
from collections.abc import Collection

from simherd.errors import EnvExitedError
from simherd.herd.events import Event, Outcome
from simherd.reporting.failures import FailureReports
from simherd.reporting.what_next import what_next
from simherd.training.behavior import BehaviorTrainer

_log = logging.getLogger(__name__)


def handle_exit(
    event: Event, is_alone: bool, failures: FailureReports, trainers: Collection[BehaviorTrainer]
) -> None:
    """A simulator that `is_alone`, and that the user starts, is the Editor."""
    cause = event.cause
    assert cause
    if event.outcome is Outcome.FATAL:
        if cause.restartable and (event.specs or event.generation):
            _log.warning("No worker is left to restart (see --max-lifetime-restarts).")
        raise EnvExitedError(cause)
    sequel = what_next(event, is_alone)
    is_editor = is_alone and event.outcome is Outcome.WAITING
    if is_editor and cause.code == "sim-quit":
        _log.info("The Editor left Play mode.")
    else:
        failures.report(event.worker_id, cause, sequel)
    if is_editor:
        for trainer in trainers:
            trainer.save(final=True)
        _log.info("%s Ctrl-C ends the run.", sequel)
    elif cause.code == "sim-quit":  # Someone may be about to end the whole run.
        for trainer in trainers:
            trainer.save_by_the_clock()
