"""`self_play`: one team learns at a time, against earlier versions of the others."""

from __future__ import annotations

import logging
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from simherd.rollouts.rollout import Rollout
from simherd.settings.behavior import SelfPlaySettings
from simherd.specs import Array
from simherd.training.collector import PolicyId

Weights = Mapping[str, Tensor]

_ELO_SCALE = 400
_GAMES_TO_JUDGE = 100
"""The check waits until every team has played this many games."""
_MOST_GAMES_TO_JUDGE = 2000
"""Or until one team has played this many, since another's may all be cut short."""
_UNBALANCED, _BALANCED = 0.25, 0.1
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class RatedPolicy:
    """A policy's weights with their ELO rating."""

    weights: Weights
    rating: float


class League:
    """Keeps one behavior's snapshots and ratings, and picks them as opponents for its teams."""

    def __init__(
        self, settings: SelfPlaySettings, copy_weights: Callable[[], Weights], seed: int
    ) -> None:
        self.settings = settings
        self.latest = RatedPolicy({}, settings.initial_elo)
        self.snapshots: deque[RatedPolicy] = deque(maxlen=settings.window)
        self.teams: list[int] = []
        self.opponents_by_team: dict[int, RatedPolicy] = {}
        self.steps_since = {"save": 0, "swap": 0, "change": 0}
        self.imbalance = 0.0
        """Wins less losses per game, over all teams, if the games have proved not zero-sum."""
        self._copy_weights = copy_weights
        self._random = random.Random(seed)

    @property
    def policies(self) -> list[RatedPolicy]:
        return [self.latest, *self.snapshots]

    @property
    def skill(self) -> float | None:
        """The latest weights' rating, unless that says nothing of their skill."""
        has_moved = not math.isclose(self.latest.rating, self.settings.initial_elo, abs_tol=1e-6)
        return self.latest.rating if has_moved and not self.imbalance else None

    def take_snapshot(self) -> None:
        self.snapshots.append(RatedPolicy(self._copy_weights(), self.latest.rating))
        self.steps_since["save"] = 0

    def choose_opponent(self, team: int) -> Weights:
        """Picks what `team` plays with while it does not learn, and returns those weights."""
        if self._random.random() < self.settings.play_against_latest_model_ratio:
            self.opponents_by_team[team] = self.latest
            return self._copy_weights()
        self.opponents_by_team[team] = self._random.choice(self.snapshots)
        return self.opponents_by_team[team].weights

    def state(self) -> dict[str, Any]:
        return {
            "elo": self.latest.rating,
            "snapshots": [vars(snapshot).copy() for snapshot in self.snapshots],
            "steps_since": dict(self.steps_since),
            "imbalance": self.imbalance,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `state` returned. A run of mlagents-learn has only the rating."""
        self.latest.rating = state.get("elo", self.latest.rating)
        self.snapshots.extend(RatedPolicy(**snapshot) for snapshot in state.get("snapshots", ()))
        self.steps_since |= state.get("steps_since", {})
        self.imbalance = state.get("imbalance", 0.0)


class SelfPlay:
    """Decides which team learns, and rates the games, over all leagues of a run.

    A team spans behaviors: its strikers and its goalie learn together.
    """

    def __init__(self) -> None:
        self.learning_team: int | None = None
        self.resumed_team: int | None = None
        self._teams: list[int] = []
        self._leagues: dict[str, League] = {}
        self._has_warned = False
        self._zero_sum = ZeroSumCheck()

    def join(self, behavior: str, league: League, team: int) -> None:
        self._leagues[behavior] = league
        league.teams.append(team)
        if team not in self._teams:
            self._teams.append(team)
            if self.learning_team is None or team == self.resumed_team:
                self.learning_team = team

    def is_opponent(self, policy_id: PolicyId) -> bool:
        return policy_id.team not in (None, self.learning_team)

    def steps_until_due(self, policy_id: PolicyId) -> int:
        """The steps of this policy until the next snapshot, swap or change of team."""
        league = self._leagues[policy_id.behavior]
        own, since = league.settings, league.steps_since
        if self.is_opponent(policy_id):
            return max(1, own.swap_steps + 1 - since["swap"])
        return max(1, min(own.save_steps - since["save"], own.team_change - since["change"]) + 1)

    def note_opponent(self, policy_id: PolicyId, rollout: Rollout) -> None:
        self._leagues[policy_id.behavior].steps_since["swap"] += len(rollout)
        self._note_results(policy_id, rollout)

    def note_learning_team(self, policy_id: PolicyId, rollout: Rollout) -> None:
        league = self._leagues[policy_id.behavior]
        league.steps_since["save"] += len(rollout)
        league.steps_since["change"] += len(rollout)
        opponents = {
            policy for each in self._leagues.values() for policy in each.opponents_by_team.values()
        }
        results = self._note_results(policy_id, rollout)
        for score in results.tolist() if opponents else ():
            gap = fmean(policy.rating for policy in opponents) - league.latest.rating
            change = score - 1 / (1 + 10 ** (gap / _ELO_SCALE))
            league.latest.rating += change
            for policy in opponents:
                policy.rating -= change

    def next_team(self, training: Collection[str]) -> int | None:
        """Takes the snapshots that are due, and returns the team to learn next if it is time.

        `training` names the behaviors that are still training.
        """
        self._check_zero_sum()
        for league in self._leagues.values():
            if league.steps_since["save"] > league.settings.save_steps:
                league.take_snapshot()
                self._warn_if_alone()
        if self.learning_team is None or not training:
            return None
        learning_leagues = self._leagues_of(self.learning_team, training)
        if learning_leagues and all(
            each.steps_since["change"] <= each.settings.team_change for each in learning_leagues
        ):
            return None
        for league in self._leagues.values():
            league.steps_since["change"] = 0
        place = self._teams.index(self.learning_team)
        others = self._teams[place + 1 :] + self._teams[:place]
        return next((team for team in others if self._leagues_of(team, training)), None)

    def change_team(self, team: int) -> None:
        _log.info("Team %d learns now.", team)
        self.learning_team, self.resumed_team = team, None
        for league in self._leagues.values():
            league.opponents_by_team.clear()

    def swaps(self) -> Iterator[tuple[PolicyId, Weights]]:
        """Yields each opponent that is due to change, with its new weights."""
        for behavior, league in self._leagues.items():
            if league.steps_since["swap"] > league.settings.swap_steps:
                league.steps_since["swap"] = 0
                league.opponents_by_team.clear()
            for team in league.teams:
                if team != self.learning_team and team not in league.opponents_by_team:
                    yield PolicyId(behavior, team), league.choose_opponent(team)

    def _note_results(self, policy_id: PolicyId, rollout: Rollout) -> Array:
        assert policy_id.team is not None
        results = game_results(rollout)
        self._zero_sum.note(policy_id.team, results, len(rollout.episodes.reward))
        return results

    def _check_zero_sum(self) -> None:
        """Must be called between two collections, when all teams have reported the same games."""
        known = max((each.imbalance for each in self._leagues.values()), key=abs, default=0.0)
        imbalance = self._zero_sum.update_imbalance(known)
        for league in self._leagues.values():
            league.imbalance = imbalance

    def _leagues_of(self, team: int, behaviors: Collection[str]) -> list[League]:
        pairs = self._leagues.items()
        return [league for name, league in pairs if team in league.teams and name in behaviors]

    def _warn_if_alone(self) -> None:
        if len(self._teams) == 1 and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "self_play has had no opponent so far: all its agents are in team %d. Give one "
                "side another Team Id in Behavior Parameters.",
                self.learning_team,
            )


def game_results(rollout: Rollout) -> Array:
    """Returns 1, 0.5 or 0 for each game that ended without a time limit, crash or reset."""
    assert rollout.mates
    is_final = rollout.terminated & ~rollout.mates.go_on
    last_rows = rollout.lengths.cumsum()[is_final] - 1
    result: Array = (np.sign(rollout.reward + rollout.group_reward)[last_rows] + 1) / 2
    return result


class ZeroSumCheck:
    """Checks that one team's win is another's loss, as ELO assumes."""

    def __init__(self) -> None:
        self._results: defaultdict[int, list[float]] = defaultdict(list)
        self._undecided = 0
        self._has_had_a_winner = False
        self._has_warned = False

    def note(self, team: int, results: Array, episodes: int) -> None:
        """`results` are 1, 0.5 or 0, for those of the `episodes` that were played to their end."""
        self._results[team] += results.tolist()
        self._has_had_a_winner |= bool((results != 0.5).any())
        if not self._has_had_a_winner:
            before, self._undecided = self._undecided, self._undecided + episodes
            if before < 10 * _GAMES_TO_JUDGE <= self._undecided:
                _log.warning(
                    "self_play has had no win or loss in %d episodes, so ELO cannot move. End a "
                    "game with EndEpisode and a last reward above 0 for the winner and below 0 for "
                    "the loser. Until then, the best model is chosen by mean reward.",
                    self._undecided,
                )

    def update_imbalance(self, imbalance: float) -> float:
        """Returns the new imbalance: 0 for a zero-sum game, or else wins less losses per game."""
        teams = self._results.values()
        games = [len(results) for results in teams]
        if not games or (min(games) < _GAMES_TO_JUDGE and max(games) < _MOST_GAMES_TO_JUDGE):
            return imbalance
        found = fmean((2 * sum(each) - len(each)) / max(len(each), 1) for each in teams)
        for results in teams:
            results.clear()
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
