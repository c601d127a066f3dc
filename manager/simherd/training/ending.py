"""What is said and recorded when a run fails. Loads no numeric library: the guardian uses it."""

from __future__ import annotations

import errno
import json
import os
import shutil
import traceback
from pathlib import Path

from simherd.cause import Cause, Phase, Process
from simherd.checkpoints.results import behaviors_with_checkpoints
from simherd.checkpoints.status import TrainingStatus
from simherd.diagnosis.catalogue.endings import LATE_GPU_ERROR_FIX
from simherd.diagnosis.commands import command_line
from simherd.diagnosis.diagnose import cause_of, diagnose
from simherd.diagnosis.evidence import Evidence, KnownFailure
from simherd.diagnosis.logs import read_log
from simherd.errors import EnvExitedError
from simherd.files import CONFIGURATION_FILE, EVENTS_FILE, LATEST, LOG_FOLDER, append_event
from simherd.herd.system.limits import describe_bytes, memory_limit
from simherd.registries import loaded_plugins

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def explain(error: BaseException, phase: Phase, run: Path, process: Process = "trainer") -> Cause:
    """Turns an exception that has ended the run in the folder `run` into its cause."""
    if isinstance(error, EnvExitedError):
        return error.cause
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        folder = next(place for place in (run, *run.absolute().parents) if place.exists())
        free = describe_bytes(shutil.disk_usage(folder).free)
        summary = f"Cannot write {error.filename or run}: {error.strerror} ({free} free)."
        error = KnownFailure("disk-full", summary)
    elif isinstance(error, OSError) and _is_within(error.filename, run):
        error = KnownFailure("results-lost", f"Cannot write {error.filename}: {error.strerror}.")
    if isinstance(error, KnownFailure):
        return cause_of(error, process, phase)
    facts = {
        "error": "".join(traceback.format_exception_only(error)).strip().partition("\n")[0],
        "memory": f"The limit is {describe_bytes(memory_limit())}.",
    }
    stack = "".join(traceback.format_exception(error))
    evidence = Evidence(
        process=process, phase=phase, symptom="exception", traceback=stack, facts=facts
    )
    cause = diagnose(evidence)
    if cause.fix == LATE_GPU_ERROR_FIX:  # CUDA errors come late, so the plug-in may be innocent.
        return cause
    if cause.code == "trainer-error" and (blamed := _plugin_at_fault(error)):
        plugin, evidence.traceback = blamed
        evidence.finding = KnownFailure("plugin-error", f"Your {plugin} raised {facts['error']}")
        return diagnose(evidence)
    return cause


def _plugin_at_fault(error: BaseException) -> tuple[str, str] | None:
    """Returns the innermost plug-in that was running, and the traceback from there on.

    What an algorithm merely inherits from simherd does not count.
    """
    plugins, found, place = loaded_plugins(), None, error.__traceback__
    while place:
        frame = place.tb_frame
        owner = frame.f_locals.get(frame.f_code.co_varnames[0] if frame.f_code.co_argcount else "")
        is_ours = frame.f_globals.get("__name__", "").startswith("simherd.")
        plugin = None if is_ours else plugins.get(owner if isinstance(owner, type) else type(owner))
        if is_ours and (encoder := getattr(frame.f_locals.get("self"), "plugin_name", None)):
            plugin = f"encoder {encoder}"  # Also on a node, where no config was read.
        if plugin and not (found and found[0] == plugin):
            found = plugin, place
        place = place.tb_next
    return found and (found[0], "".join(traceback.format_exception(type(error), error, found[1])))


def _is_within(filename: object, run: Path) -> bool:
    return run != Path() and isinstance(filename, str) and Path(filename).is_relative_to(run)


def record_failure(run: Path, cause: Cause) -> None:
    """Writes the cause into the run's events.jsonl and its status file."""
    log_dir = run / LOG_FOLDER
    # The herd has recorded its workers' exits, but not what it refused before launching any.
    if (
        json.dumps(cause.to_dict()) not in read_log(log_dir / EVENTS_FILE)
        or cause.process == "trainer"
    ):
        details = {"worker_id": None, "outcome": "fatal", "cause": cause.to_dict()}
        append_event(log_dir / EVENTS_FILE, "ENV_EXITED", details)
    TrainingStatus(log_dir).record_end("failed", cause)


def how_to_continue(run: Path) -> str:
    """Returns a sentence with the last good checkpoint and the command that resumes from it."""
    if not behaviors_with_checkpoints(run):
        return "The run has ended. It had not yet saved a checkpoint."
    saved = ", ".join(
        f"{run / path.parent.name / LATEST} (step {step})"
        for path, step in TrainingStatus(run / LOG_FOLDER).latest_checkpoints()
    )
    command = command_line("simherd", "learn", os.fspath(run / CONFIGURATION_FILE), "--resume")
    return f"The run has ended. Last good checkpoint: {saved or run}. To resume: {command}"
