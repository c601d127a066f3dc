"""Says whether models that have played the same seeds differ by more than noise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from simherd.cli.evaluation.figures import EpisodeSample
from simherd.reporting.estimates import Difference, difference_of_means, paired_difference


def compare(
    names: Sequence[str], samples: Sequence[Mapping[str, EpisodeSample]]
) -> list[dict[str, Any]]:
    """Holds each later model against the first, for each team that both have played.

    The measure is an episode's own reward and its group's, added up. A group's episode counts once.
    """
    first = samples[0]
    pairs = [
        (name, key, own[key])
        for name, own in zip(names[1:], samples[1:], strict=True)
        for key in first
        if key in own
    ]
    return [
        {"model": name, "against": names[0], "behavior": key}
        | _difference(sample, first[key], comparisons=len(pairs))._asdict()
        for name, key, sample in pairs
    ]


def describe_comparison(comparison: Mapping[str, Any]) -> str:
    gap, interval = comparison["mean"], comparison["ci95"]
    text = (
        f"{comparison['behavior']}: {comparison['model']} earns {abs(gap):.3f} "
        f"{'less' if gap < 0 else 'more'} than {comparison['against']}"
    )
    if interval is None:
        return f"{text}. One episode cannot tell whether that is noise."
    text += " (95% CI of the difference {:+.3f} to {:+.3f}).".format(*interval)
    if comparison["is_beyond_noise"]:
        return f"{text} That is more than noise."
    return f"{text} That is within noise. More --episodes may tell them apart."


def _difference(sample: EpisodeSample, other: EpisodeSample, comparisons: int) -> Difference:
    """Episodes of groups are not paired, since two models may finish different numbers of them."""
    episodes = (*sample.finished, *other.finished)
    has_groups = any(episode.group_ending or episode.left_early for episode in episodes)
    method = difference_of_means if has_groups else paired_difference
    return method(_independent_rewards(sample), _independent_rewards(other), comparisons)


def _independent_rewards(sample: EpisodeSample) -> list[float]:
    """A member that left early lacks its group's later reward, so it is left out."""
    episodes = sample.in_fixed_order
    stayed = [episode for episode in episodes if not episode.left_early] or episodes
    together: defaultdict[object, list[float]] = defaultdict(list)
    for index, episode in enumerate(stayed):
        together[episode.group_ending or index].append(episode.reward + episode.group_reward)
    return list(map(fmean, together.values()))
