"""Runs a sweep's trials side by side, and keeps its ledger current."""

from __future__ import annotations

import logging
import select
import time

from simherd.cli.sweeping.hopeless import is_hopeless, reward_curves
from simherd.cli.sweeping.job import JobOptions, SeedJob, run_folder
from simherd.cli.sweeping.ledger import Ledger, SeedRun, Trial
from simherd.cli.sweeping.ranking import describe_values, ranked
from simherd.cli.sweeping.search import next_values
from simherd.cli.sweeping.space import Space
from simherd.herd.deadline import Deadline
from simherd.training.stop import Stop

_LOOK_S, _LOOKS_PER_READING = 0.5, 20
"""Reading the curves takes at most one part in this many of the time."""
_SAVING_S = 60.0
"""How long a run that is asked to stop may take to save. On Windows it is ended at once."""
_SEEDS_TO_CONDEMN = 2
_log = logging.getLogger("simherd.sweep")


class Scheduler:
    """Starts a run whenever there is room for one, until all trials are over or it is stopped."""

    def __init__(
        self,
        *,
        space: Space,
        ledger: Ledger,
        seeds: range,
        trials: int,
        parallel: int,
        stops_hopeless: bool,
        options: JobOptions,
    ) -> None:
        self._space = space
        self._ledger = ledger
        self._seeds = seeds
        self._trials = trials
        self._parallel = parallel
        self._stops_hopeless = stops_hopeless
        self._options = options
        self._jobs: list[SeedJob] = []
        self._leaving: dict[SeedJob, Deadline] = {}
        """The jobs that have been asked to save and end."""
        self._next_reading = 0.0
        for trial in (each for each in ledger.trials if not (each.is_hopeless and stops_hopeless)):
            trial.is_hopeless = False
            for seed in sorted({*seeds, *trial.runs}):  # What made a run fail may be mended now.
                if seed not in trial.runs or trial.runs[seed].state in ("failed", "stopped"):
                    trial.runs[seed] = SeedRun()

    def run(self, stop: Stop) -> None:
        try:
            while not stop.is_requested() and (self._fill_slots() or self._jobs):
                ended = self._wait()
                if not stop.is_requested():  # Else the same signal may have ended them.
                    for job in ended:
                        self._on_process_end(job)
                    self._stop_hopeless_trials(is_urgent=bool(ended))
        finally:
            for job in self._jobs:
                self._ask_to_leave(job)
            while self._jobs:
                for job in self._wait():
                    self._on_process_end(job)

    def _fill_slots(self) -> bool:
        """Returns whether it has started any job."""
        before = len(self._jobs)
        while len(self._jobs) < self._parallel and (found := self._next_run()):
            trial, seed = found
            slot = min(set(range(self._parallel)) - {job.slot for job in self._jobs})
            settings = self._space.settings_for(trial.values)
            job = SeedJob(
                trial=trial, seed=seed, settings=settings, slot=slot, options=self._options
            )
            self._jobs.append(job)
            _log.info("Starting %s%s", job.name, describe_values(trial.values, prefix=": "))
        return len(self._jobs) > before

    def _next_run(self) -> tuple[Trial, int] | None:
        trials, busy = self._ledger.trials, {(job.trial.number, job.seed) for job in self._jobs}
        for trial in trials:
            for seed, run in trial.runs.items():
                if run.state in ("waiting", "trained") and (trial.number, seed) not in busy:
                    return trial, seed
        if len(trials) >= self._trials:
            return None
        if (values := next_values(self._space, trials, self._trials)) is None:
            _log.info("There are no more valid settings to try, after %d trials.", len(trials))
            self._trials = len(trials)
            return None
        runs = {seed: SeedRun() for seed in self._seeds}
        trials.append(Trial(number=len(trials) + 1, values=dict(values), runs=runs))
        self._ledger.write(self._options.folder)
        return trials[-1], self._seeds[0]

    def _wait(self) -> list[SeedJob]:
        """Returns the jobs whose process has ended, or is overdue."""
        select.select([job.process.exited for job in self._jobs], [], [], _LOOK_S)
        overdue = [job for job, deadline in self._leaving.items() if not deadline.next_wait()]
        overdue += [job for job in self._jobs if job.is_overdue]
        return [job for job in self._jobs if job.process.returncode is not None or job in overdue]

    def _on_process_end(self, job: SeedJob) -> None:
        if self._leaving.pop(job, None):
            job.process.close()
            self._jobs.remove(job)
            return
        is_over = job.advance()
        if not is_over:
            _log.info("Judging %s on %d episodes.", job.name, self._options.episodes)
        else:
            self._jobs.remove(job)
            if job.run.cause:
                _log.warning("%s failed, and the sweep goes on: %s", job.name, job.run.cause)
            else:
                _log.info("Finished %s, with a score of %.5g.", job.name, job.run.score)
        self._ledger.write(self._options.folder)
        if job.behaviors:
            self._space.require_trained(job.behaviors)

    def _ask_to_leave(self, job: SeedJob) -> None:
        if job not in self._leaving:
            self._leaving[job] = Deadline(_SAVING_S)
            job.process.terminate()

    def _stop_hopeless_trials(self, is_urgent: bool) -> None:
        started = time.monotonic()
        leader = next((trial for trial in ranked(self._ledger.trials) if trial.is_complete), None)
        if not (self._stops_hopeless and leader and (is_urgent or started >= self._next_reading)):
            return
        folder = self._options.folder
        leaders = [reward_curves(run_folder(folder, leader, seed)) for seed in leader.runs]
        for trial in (each for each in self._ledger.trials if each.is_open):
            curves = (reward_curves(run_folder(folder, trial, seed)) for seed in trial.runs)
            verdicts = [is_hopeless(each, leaders) for each in curves if each]
            if sum(verdicts) >= max(min(_SEEDS_TO_CONDEMN, len(trial.runs)), len(verdicts) / 2):
                self._give_up(trial, leader)
        self._next_reading = started + _LOOKS_PER_READING * (time.monotonic() - started)

    def _give_up(self, trial: Trial, leader: Trial) -> None:
        _log.info("Stopping %s early, as it is far behind %s.", trial.name, leader.name)
        trial.is_hopeless = True
        for run in trial.runs.values():
            if run.state in ("waiting", "trained"):
                run.state = "stopped"
        self._ledger.write(self._options.folder)
        for job in self._jobs:
            if job.trial is trial:
                self._ask_to_leave(job)
