"""The known causes of failure, as one table. Adding a cause is adding a row to its topic's file.

A row is recognised by any of its signatures, or named directly by a `KnownFailure`. Rows are tried
from the top, so a log marker that explains a crash stands above the crash's signal.

A signature's texts may quote `{process}`, `{ended}` (the exit status in words), the named groups of
its marker, and facts. Those come from the evidence, `limits.py`, `tracebacks.py` and
`crash_report.py`; `crashed` and `killed` say how the process ended.
"""

from __future__ import annotations

from simherd.diagnosis.catalogue import (
    bad_data,
    cluster,
    connecting,
    endings,
    launch,
    machine,
    python_envs,
    saving,
    silence,
)
from simherd.diagnosis.signatures import KnownCause

CATALOGUE: tuple[KnownCause, ...] = (
    *launch.CAUSES,
    *machine.CAUSES,
    *connecting.CAUSES,
    *bad_data.CAUSES,
    *python_envs.CAUSES,
    *saving.CAUSES,
    *silence.CAUSES,
    *cluster.CAUSES,
    *endings.CAUSES,
)

BY_CODE = {known.code: known for known in CATALOGUE}
