"""Means and their differences, with intervals from Student's t."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev, variance
from typing import NamedTuple

_RISK = 0.05
_ROUNDING = 1e-6
"""Rewards are sums of 32-bit floats, so a smaller relative difference is none."""


class Estimate(NamedTuple):
    """The mean of some values, with their spread."""

    mean: float
    std: float | None
    ci95: tuple[float, float] | None
    """The 95% interval of the mean. Like `std`, it is None for a single value."""
    min: float
    max: float


class Difference(NamedTuple):
    """How much higher one mean is than another."""

    mean: float
    ci95: tuple[float, float] | None
    is_beyond_noise: bool


def estimate(values: Sequence[float]) -> Estimate:
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean, None, None, mean, mean)
    spread = stdev(values)
    margin = _students_t(len(values) - 1) * spread / math.sqrt(len(values))
    return Estimate(mean, spread, (mean - margin, mean + margin), min(values), max(values))


def difference_of_means(
    values: Sequence[float], others: Sequence[float], comparisons: int = 1
) -> Difference:
    """For independent samples, by Welch's method. `comparisons` is as for `paired_difference`."""
    if min(len(values), len(others)) < 2:
        return _difference(values, others, margin=None)
    parts = [(variance(each) / len(each), len(each) - 1) for each in (values, others)]
    if not (total := sum(part for part, _ in parts)):
        return _difference(values, others, margin=0.0)
    freedom = 1 / sum((part / total) ** 2 / own for part, own in parts)
    quantile = _students_t(max(1, math.floor(round(freedom, 6))), _RISK / comparisons)
    return _difference(values, others, quantile * math.sqrt(total))


def paired_difference(
    values: Sequence[float], others: Sequence[float], comparisons: int = 1
) -> Difference:
    """The interval is widened so that all of these `comparisons` hold together, by Bonferroni."""
    gaps = [value - other for value, other in zip(values, others, strict=True)]
    if len(gaps) < 2:
        return _difference(values, others, margin=None)
    quantile = _students_t(len(gaps) - 1, _RISK / comparisons)
    return _difference(values, others, quantile * stdev(gaps) / math.sqrt(len(gaps)))


def _difference(
    values: Sequence[float], others: Sequence[float], margin: float | None
) -> Difference:
    gap = fmean(values) - fmean(others)
    if margin is None:
        return Difference(gap, None, is_beyond_noise=False)
    is_beyond = abs(gap) > max(margin, _ROUNDING * abs(fmean(others)))
    return Difference(gap, (gap - margin, gap + margin), is_beyond)


def _students_t(freedom: int, risk: float = _RISK) -> float:
    """The two-sided quantile. From 3 degrees on, by Fisher's expansion around the normal one."""
    share = 1 - risk / 2
    if freedom == 1:
        return math.tan(math.pi * (share - 0.5))
    if freedom == 2:
        return (2 * share - 1) / math.sqrt(2 * share * (1 - share))
    z = NormalDist().inv_cdf(share)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
