"""Keeps NaN and infinity out, and says where the first one is."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from simherd.diagnosis.evidence import Finding
from simherd.specs import Array


def refuse_non_finite(values: Array, agents: Sequence[int], what: str) -> None:
    """`values` has one row for each of `agents`."""
    if values.dtype == np.uint8 or np.isfinite(values).all():
        return
    row, *index = (int(axis) for axis in np.argwhere(~np.isfinite(values))[0])
    value = values[(row, *index)]
    place = f"at index {', '.join(map(str, index))} of" if index else "as"
    raise Finding(
        "nan-data",
        f"Agent {agents[row]} sent {'NaN' if np.isnan(value) else value} {place} {what}.",
    )
