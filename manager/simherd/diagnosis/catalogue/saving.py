"""Causes that arise in saving and resuming a run."""

from __future__ import annotations

from simherd.diagnosis.signatures import KnownCause, Restart

CAUSES = (
    KnownCause(
        "ckpt-corrupt",
        "A checkpoint is damaged. The one before it is used; this is reported if none is left.",
        "Restore the run from a backup, or start anew with --force.",
        Restart.USELESS,
    ),
    KnownCause(
        "resume-mismatch",
        "The saved weights no longer fit the build or the network settings.",
        "Undo that change, or start a new run id with --initialize-from to keep what still fits.",
        Restart.USELESS,
    ),
    KnownCause(
        "onnx-export",
        "The .onnx cannot be written. This is tried at the start, and never costs weights.",
        "Reinstall the exporter: pip install --force-reinstall onnx",
        Restart.USELESS,
    ),
    KnownCause(
        "results-lost",
        "The run's folder was moved, deleted or made read-only while the run was writing to it.",
        "Leave a run's folder in place until the run has ended, and check the disk or share that "
        "holds it.",
        Restart.USELESS,
    ),
    KnownCause(
        "run-in-use",
        "Another live run has the same run id.",
        "Stop that run first, or choose another --run-id.",
        Restart.USELESS,
    ),
)
