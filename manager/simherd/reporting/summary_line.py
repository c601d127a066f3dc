"""The summary line, in the form that scripts written for mlagents-learn parse."""

from __future__ import annotations

import logging

from simherd.reporting.stats import ELO, GROUP_REWARD, REWARD, Summary

_log = logging.getLogger(__name__)


class SummaryLines:
    """A stats writer that logs each summary as one line."""

    def write(self, summary: Summary) -> None:
        parts = [summary.behavior, f"Step: {summary.step}"]
        parts.append(f"Time Elapsed: {summary.elapsed_s:.3f} s")
        if (reward := summary.stats.get(REWARD)) and reward.kept:
            parts.append(f"Mean Reward: {reward.value:.3f}")
            if group := summary.stats.get(GROUP_REWARD):
                parts.append(f"Mean Group Reward: {group.value:.3f}")
            else:
                parts.append(f"Std of Reward: {reward.values.std():.3f}")
        else:
            parts.append("No episode was completed since last summary")
        parts.append("Training" if summary.is_training else "Not Training")
        if elo := summary.stats.get(ELO):
            parts.append(f"ELO: {elo.value:.3f}")
        _log.info("%s.", ". ".join(parts))

    def close(self) -> None:
        """Nothing is held open."""
