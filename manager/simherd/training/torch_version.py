"""The oldest torch that can safely read a checkpoint from someone else. Imports no torch."""

from __future__ import annotations

from packaging.version import InvalidVersion, Version

OLDEST_SAFE_TORCH = Version("2.10")


def unsafe_torch_reason(version: str) -> str | None:
    """Why this torch must read no checkpoint, or None. Pre-releases of 2.10 may lack the fix."""
    try:
        if Version(version) >= OLDEST_SAFE_TORCH:
            return None
    except InvalidVersion:
        return None
    return (
        f"With torch {version}, a crafted checkpoint can corrupt memory and may run code "
        f"(CVE-2026-24747). That is fixed in torch {OLDEST_SAFE_TORCH}."
    )
