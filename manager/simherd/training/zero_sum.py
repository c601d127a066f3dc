"""Whether the results of self-play's games can bear a rating."""

from __future__ import annotations

import logging
from collections import defaultdict
from statistics import fmean

from simherd.specs import Array

_GAMES_TO_JUDGE = 100
"""Of each team."""
_MOST_GAMES_TO_JUDGE = 2000
"""Of one team. Another's may all be cut short."""
_UNBALANCED, _BALANCED = 0.25, 0.1
_log = logging.getLogger(__name__)


class ZeroSumCheck:
    """ELO takes one team's win for another's loss. This checks that the teams' results agree."""

    def __init__(self) -> None:
        self._scores: defaultdict[int, list[float]] = defaultdict(list)
        self._undecided = 0
        self._has_had_a_winner = False
        self._has_warned = False

    def note(self, team: int, scores: Array, episodes: int) -> None:
        """`scores` are 1, 0.5 or 0, for those of the `episodes` that were played to their end."""
        self._scores[team] += scores.tolist()
        self._has_had_a_winner |= bool((scores != 0.5).any())
        if not self._has_had_a_winner:
            before, self._undecided = self._undecided, self._undecided + episodes
            if before < 10 * _GAMES_TO_JUDGE <= self._undecided:
                _log.warning(
                    "self_play has had no win or loss in %d episodes, so ELO cannot move. End a "
                    "game with EndEpisode and a last reward above 0 for the winner and below 0 for "
                    "the loser. Until then, the best model is chosen by mean reward.",
                    self._undecided,
                )

    def judge(self, imbalance: float) -> float:
        """The new `imbalance`: 0 if the game is zero-sum, and else wins less losses per game."""
        teams = self._scores.values()
        games = [len(scores) for scores in teams]
        if not games or (min(games) < _GAMES_TO_JUDGE and max(games) < _MOST_GAMES_TO_JUDGE):
            return imbalance
        found = fmean((2 * sum(each) - len(each)) / max(len(each), 1) for each in teams)
        for scores in teams:
            scores.clear()
        if len(teams) < 2:
            return imbalance
        if abs(found) > _UNBALANCED:
            self._warn(found)
            return found
        # Beginners may all lose, as to a penalty for time, and winners come with skill.
        return 0.0 if imbalance < 0 and abs(found) < _BALANCED else imbalance

    def _warn(self, imbalance: float) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The games of self_play are not zero-sum: over all teams, last rewards are mostly "
                "%s, so ELO %s whatever the skill. While that lasts, the best model is chosen by "
                "mean reward. For a true ELO, give the winner a last reward above 0, the loser one "
                "below 0, and both 0 in a draw.",
                "positive" if imbalance > 0 else "negative",
                "rises" if imbalance > 0 else "falls",
            )
