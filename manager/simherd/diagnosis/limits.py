"""The limits that the system sets on this process, which its children inherit."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_FEW_TASKS = 8192
"""Systems allow more than this unless someone has lowered the limit."""


def limit_facts() -> dict[str, str]:
    """The limits in words, under the names that the catalogue quotes."""
    facts: dict[str, str] = {}
    tasks: dict[str, int] = {}
    if sys.platform != "win32":
        import resource

        def limit(kind: int) -> int | None:
            soft = resource.getrlimit(kind)[0]
            return None if soft == resource.RLIM_INFINITY else soft

        if os.getuid() != 0 and (count := limit(resource.RLIMIT_NPROC)) is not None:
            tasks[f"{count} for this user (`ulimit -u`)"] = count  # It does not bind root.
        for flag, kind in (("-d", resource.RLIMIT_DATA), ("-v", resource.RLIMIT_AS)):
            if size := limit(kind):
                facts["address_space"] = f"`ulimit {flag}` allows a process {size >> 20:,} MiB"
        if (size := limit(resource.RLIMIT_FSIZE)) is not None:
            facts["file_size"] = f", which is {size:,} bytes"
    if (count := _cgroup_task_limit()) is not None:
        tasks[f"{count} for this container or job (pids.max)"] = count

    low = [words for words, count in tasks.items() if count < _FEW_TASKS]
    if low:
        facts["few_tasks"] = "yes"
    in_force = ", and ".join(low or tasks)
    facts["task_limit"] = (
        f"The limit on them is {in_force}." if in_force else "The limit on them is not known."
    )
    return facts


def cgroup_folders(controller: str) -> Iterator[Path]:
    """Our own cgroup and those above it, in either version of the hierarchy."""
    for line in words_in(Path("/proc/self/cgroup")):
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (relative, *relative.parents))


def words_in(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_task_limit() -> int | None:
    words = (word for folder in cgroup_folders("pids") for word in words_in(folder / "pids.max"))
    return min((int(word) for word in words if word.isdecimal()), default=None)
