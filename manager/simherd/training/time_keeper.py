"""Books a run's time, for timers.json and for the advice at its end."""

from __future__ import annotations

import logging

from simherd.reporting.time_advice import TimeSpent, describe_time
from simherd.reporting.timers import Timers
from simherd.training.collector import Harvest
from simherd.training.compute import IdleCores

_SHORTEST_RUN_S = 2.0
_log = logging.getLogger(__name__)


class TimeKeeper:
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._cores: IdleCores | None = None
        self._simulator_steps = self._decisions = 0

    def note(self, harvest: Harvest) -> None:
        """Waiting for a launch, or for Play, says nothing about speed."""
        self._cores = self._cores or (IdleCores() if harvest.newcomers else None)
        is_stepping = harvest.simulator_steps > 0
        self._timers.add("simulators" if is_stepping else "no simulator", harvest.waiting_s)
        self._timers.add("acting", harvest.acting_s, harvest.simulator_steps)
        if harvest.transport_s:
            self._timers.add("transport", harvest.transport_s)
        self._simulator_steps += harvest.simulator_steps
        self._decisions += harvest.decisions

    def advise(self) -> None:
        seconds = self._timers.seconds
        waiting, acting = seconds("simulators"), seconds("acting")
        learning = seconds("learning") + seconds("advantages")
        if self._cores and waiting + acting + learning >= _SHORTEST_RUN_S and self._decisions:
            collecting = waiting + acting
            spare = self._cores.spare_within(collecting) - acting / collecting
            agents = self._decisions / self._simulator_steps
            spent = TimeSpent(waiting, acting, learning, agents, spare, seconds("transport"))
            _log.info("%s", describe_time(spent))
