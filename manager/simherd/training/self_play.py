"""`self_play`: one team learns at a time, against earlier versions of the others."""

from __future__ import annotations

import logging
import math
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from simherd.learning.rollout import Rollout
from simherd.settings.behavior import SelfPlaySettings
from simherd.specs import Array
from simherd.training.collector import Seat
from simherd.training.zero_sum import ZeroSumCheck

Weights = Mapping[str, Tensor]

_ELO_SCALE = 400
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Player:
    weights: Weights
    rating: float


class League:
    """One behavior's snapshots and ratings, and whom its teams field while they do not learn."""

    def __init__(
        self, settings: SelfPlaySettings, copy_weights: Callable[[], Weights], seed: int
    ) -> None:
        self.settings = settings
        self.latest = Player({}, settings.initial_elo)
        self.snapshots: deque[Player] = deque(maxlen=settings.window)
        self.teams: list[int] = []
        self.fielded: dict[int, Player] = {}
        self.steps_since = {"save": 0, "swap": 0, "change": 0}
        self.imbalance = 0.0
        """Wins less losses per game, over all teams, if the games have proved not zero-sum."""
        self._copy_weights = copy_weights
        self._random = random.Random(seed)

    @property
    def players(self) -> list[Player]:
        return [self.latest, *self.snapshots]

    @property
    def skill(self) -> float | None:
        """The latest weights' rating, unless that says nothing of their skill."""
        has_moved = not math.isclose(self.latest.rating, self.settings.initial_elo, abs_tol=1e-6)
        return self.latest.rating if has_moved and not self.imbalance else None

    def take_snapshot(self) -> None:
        self.snapshots.append(Player(self._copy_weights(), self.latest.rating))
        self.steps_since["save"] = 0

    def field(self, team: int) -> Weights:
        if self._random.random() < self.settings.play_against_latest_model_ratio:
            self.fielded[team] = self.latest
            return self._copy_weights()
        self.fielded[team] = self._random.choice(self.snapshots)
        return self.fielded[team].weights

    def state(self) -> dict[str, Any]:
        return {
            "elo": self.latest.rating,
            "snapshots": [vars(snapshot).copy() for snapshot in self.snapshots],
            "steps_since": dict(self.steps_since),
            "imbalance": self.imbalance,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """A run of mlagents-learn has only the rating."""
        self.latest.rating = state.get("elo", self.latest.rating)
        self.snapshots.extend(Player(**snapshot) for snapshot in state.get("snapshots", ()))
        self.steps_since |= state.get("steps_since", {})
        self.imbalance = state.get("imbalance", 0.0)


class SelfPlay:
    """All leagues of a run. A team spans behaviors: its strikers and its goalie learn together."""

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

    def is_opponent(self, seat: Seat) -> bool:
        return seat.team not in (None, self.learning_team)

    def steps_until_due(self, seat: Seat) -> int:
        league = self._leagues[seat.behavior]
        own, since = league.settings, league.steps_since
        if self.is_opponent(seat):
            return max(1, own.swap_steps + 1 - since["swap"])
        return max(1, min(own.save_steps - since["save"], own.team_change - since["change"]) + 1)

    def note_opponent(self, seat: Seat, rollout: Rollout) -> None:
        self._leagues[seat.behavior].steps_since["swap"] += len(rollout)
        self._note_results(seat, rollout)

    def note_learner(self, seat: Seat, rollout: Rollout) -> None:
        league = self._leagues[seat.behavior]
        league.steps_since["save"] += len(rollout)
        league.steps_since["change"] += len(rollout)
        opponents = {player for each in self._leagues.values() for player in each.fielded.values()}
        results = self._note_results(seat, rollout)
        for score in results.tolist() if opponents else ():
            gap = fmean(player.rating for player in opponents) - league.latest.rating
            change = score - 1 / (1 + 10 ** (gap / _ELO_SCALE))
            league.latest.rating += change
            for player in opponents:
                player.rating -= change

    def next_team(self, training: Collection[str]) -> int | None:
        """The team whose turn it now is, if that is another. `training` are behaviors."""
        self._check_zero_sum()
        for league in self._leagues.values():
            if league.steps_since["save"] > league.settings.save_steps:
                league.take_snapshot()
                self._warn_if_alone()
        if self.learning_team is None or not training:
            return None
        learners = self._leagues_of(self.learning_team, training)
        if learners and all(
            each.steps_since["change"] <= each.settings.team_change for each in learners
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
            league.fielded.clear()

    def swaps(self) -> Iterator[tuple[Seat, Weights]]:
        """The opponents that are due to change."""
        for behavior, league in self._leagues.items():
            if league.steps_since["swap"] > league.settings.swap_steps:
                league.steps_since["swap"] = 0
                league.fielded.clear()
            for team in league.teams:
                if team != self.learning_team and team not in league.fielded:
                    yield Seat(behavior, team), league.field(team)

    def _note_results(self, seat: Seat, rollout: Rollout) -> Array:
        assert seat.team is not None
        results = scores(rollout)
        self._zero_sum.note(seat.team, results, len(rollout.episodes.reward))
        return results

    def _check_zero_sum(self) -> None:
        """Between harvests, when all teams have reported the same games."""
        known = max((each.imbalance for each in self._leagues.values()), key=abs, default=0.0)
        imbalance = self._zero_sum.judge(known)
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


def scores(rollout: Rollout) -> Array:
    """1, 0.5 or 0 for each game that was played to its end: no time limit, crash or reset."""
    assert rollout.mates
    is_final = rollout.terminated & ~rollout.mates.go_on
    last_rows = rollout.lengths.cumsum()[is_final] - 1
    result: Array = (np.sign(rollout.reward + rollout.group_reward)[last_rows] + 1) / 2
    return result
