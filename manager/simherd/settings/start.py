"""Settles options that each say how a run starts: resume, force, initialize_from."""

from __future__ import annotations

from collections.abc import Collection

from simherd.settings.findings import Findings
from simherd.settings.run import RunSettings


def settle_start(
    settings: RunSettings, overridden: Collection[str], findings: Findings
) -> RunSettings:
    """Of two that conflict, a flag beats the file, and otherwise resuming wins."""
    run = settings.checkpoint_settings
    resume, force, initialize_from = run.resume, run.force, run.initialize_from
    if_exists = settings.simherd.resume_if_exists

    def is_flag(key: str) -> bool:
        return f"checkpoint_settings.{key}" in overridden

    def warn(key: str, message: str) -> None:
        findings.warn(findings.place_of(("checkpoint_settings", key)), message)

    if run.train_model:
        warn("train_model", "has no effect: training is the default, and --inference turns it off")
    loads = run.load_model and is_flag("load_model")
    if loads:
        warn("load_model", "is the old name of --resume; resuming")
    elif run.load_model:
        warn("load_model", "has no effect in a file. To continue a run, use `resume: true`")
    resume = resume or loads
    resume_is_flag = loads or is_flag("resume")

    if resume and if_exists:
        if_exists = "simherd.resume_if_exists" in overridden or not resume_is_flag
        resume = not if_exists

    if resume and initialize_from is not None:
        if is_flag("initialize_from") and not resume_is_flag:
            warn("resume", f"is ignored: --initialize-from starts anew from {initialize_from!r}")
            resume = False
        else:
            warn("initialize_from", "is ignored, because the run is resumed")
            initialize_from = None

    if is_flag("inference") and initialize_from is not None and not is_flag("initialize_from"):
        warn("initialize_from", "is ignored: --inference plays this run's own weights")
        initialize_from = None

    if force and (resume or if_exists):
        warn("force", "is ignored: an existing run is resumed, and nothing is replaced")
        # A saved file with both reads as in mlagents-learn, where resume wins too.
        force = not (if_exists or resume_is_flag or is_flag("force"))

    settled = {"resume": resume, "force": force, "initialize_from": initialize_from}
    return settings.model_copy(
        update={
            "checkpoint_settings": run.model_copy(update=settled),
            "simherd": settings.simherd.model_copy(update={"resume_if_exists": if_exists}),
        }
    )
