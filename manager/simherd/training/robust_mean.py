"""A mean of episodes' rewards that one glitch cannot raise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import fmean

_LONE_GAP, _SHARED_GAP = 10.0, 1e8
"""As multiples of the size of all lower rewards. A few alike may well be rare successes."""
_MOST_SHARING = 0.1
"""Of the episodes, as when one glitch reaches all members of a group."""


def robust_mean(
    rewards: Sequence[float], earlier: Iterable[float] = (), in_groups: bool = False
) -> float:
    """The mean of `rewards`, in which a high outlier counts as the next lower reward.

    `earlier` rewards only help to tell what is an outlier. Without one, this is the plain mean.
    Both are in the order in which the episodes ended. If agents play `in_groups`, high rewards in
    a row count as one, since a group's members share their reward and end together.
    """
    in_time = [*earlier, *rewards]
    places = sorted(range(len(in_time)), key=in_time.__getitem__)
    ordered = [in_time[place] for place in places]
    ceiling = ordered[-1]
    for above in range(1, min(max(1, int(_MOST_SHARING * len(ordered))), len(ordered) - 1) + 1):
        below = ordered[-above - 1]
        is_in_a_row = max(places[-above:]) - min(places[-above:]) < above
        gap = _LONE_GAP if above == 1 or (in_groups and is_in_a_row) else _SHARED_GAP
        if ordered[-above] - below > gap * max(1.0, abs(below), abs(ordered[0])):
            ceiling = below
    return fmean(min(reward, ceiling) for reward in rewards)
