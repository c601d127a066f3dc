"""The agent steps until a good policy, with `--recipe fast` and with the YAML as written.

Each task is trained to its full budget, by the `learn` command, from the config of the nearest
ML-Agents example. Its exported checkpoints then play fresh episodes, with sampled actions as in
Unity. A run has a good policy at the first checkpoint whose mean reward reaches the task's mark,
and it has stalled if there is none. A stalled baseline counts as its budget, so a ratio with a
">" is a lower bound. Ratios are of medians over the seeds. The recipe "ends lower" if its mean
final reward is below the baseline's by more than two standard errors.

With `--clock`, it measures seconds instead, on `balance` with one simulator that needs 5 ms for a
step: from the start of each command until its first good model was written. Use an idle machine.

The tasks on Gymnasium need: pip install "gymnasium[mujoco]" box2d pygame
"""

import json
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import Queue
from pathlib import Path
from statistics import fmean, median, variance
from typing import NamedTuple

import psutil

from benchmarks.command import (
    Bar,
    conclude,
    new_parser,
    note,
    positive_int,
    print_table,
    required_peer,
)
from benchmarks.policy_tasks import GYM_AGENTS, TASKS, Task
from benchmarks.solving import steps_when_solved
from benchmarks.trainers import SIMHERD, STUB, Run, Trainer, training

LEAST_STEP_RATIO, LEAST_TIME_RATIO = 3.0, 6.0
RECIPE = ("--recipe", "fast")
_SLOW_BALANCE = ("--scene", "balance", "--step-delay", "0.005", "--report-episodes")
_BY_NAME = {task.name: task for task in TASKS}


class Trial(NamedTuple):
    """One training: the task, the flags that `learn` gets, and the seed."""

    task: str
    flags: tuple[str, ...]
    seed: int


class Outcome(NamedTuple):
    """What one training reached."""

    good_at: int | None
    final_reward: float


def _models_by_step(run: Run) -> dict[int, Path]:
    return {int(path.stem.rpartition("-")[2]): path for path in run.results.glob("*/*-*.onnx")}


def train_and_judge(trial: Trial) -> Outcome:
    task = _BY_NAME[trial.task]
    with training(
        SIMHERD,
        task.config(),
        simulators=GYM_AGENTS if task.is_gym else 1,
        seed=trial.seed,
        env=task.env if task.is_gym else STUB,
        flags=[*trial.flags, *[f"--envs-per-worker={GYM_AGENTS}"] * task.is_gym],
        stub_flags=[] if task.is_gym else ["--scene", task.env],
    ) as run:
        if run.process.wait() != 0:
            raise run.error(f"{trial} failed")
        models = _models_by_step(run)
        final = task.reward_of(models[max(models)], task.episodes, seed=0)
        return Outcome(task.first_good(models), final)


def _take_a_core(cores: "Queue[int]") -> None:
    psutil.Process().cpu_affinity([cores.get()])


def outcomes_of(trials: Sequence[Trial], kept: Path | None) -> dict[Trial, Outcome]:
    """Runs the trials, one on each core. Those that the file `kept` has are not run again."""
    lines = kept.read_text().splitlines() if kept and kept.exists() else []
    outcomes = {
        Trial(task, tuple(flags), seed): Outcome(*outcome)
        for (task, flags, seed), outcome in map(json.loads, lines)
    }
    missing = [trial for trial in trials if trial not in outcomes]
    cores: Queue[int] = Queue()
    for core in (allowed := psutil.Process().cpu_affinity()):
        cores.put(core)
    with ProcessPoolExecutor(len(allowed), initializer=_take_a_core, initargs=(cores,)) as pool:
        for trial, outcome in zip(missing, pool.map(train_and_judge, missing), strict=True):
            outcomes[trial] = outcome
            note(f"{trial}: {outcome}")
            if kept:
                with kept.open("a") as file:
                    print(json.dumps([trial, outcome]), file=file)
    return outcomes


class Comparison(NamedTuple):
    """One task's outcomes, by seed."""

    task: Task
    baseline: list[Outcome]
    recipe: list[Outcome]

    @property
    def steps(self) -> tuple[float, float]:
        return (
            median(each.good_at or self.task.budget for each in self.baseline),
            median(each.good_at or math.inf for each in self.recipe),
        )

    @property
    def ratio(self) -> float:
        baseline, recipe = self.steps
        return baseline / recipe

    @property
    def stalls(self) -> list[int]:
        return [sum(not each.good_at for each in arm) for arm in (self.baseline, self.recipe)]

    @property
    def finals(self) -> list[list[float]]:
        return [[each.final_reward for each in arm] for arm in (self.baseline, self.recipe)]

    @property
    def ends_lower(self) -> bool:
        baseline, recipe = self.finals
        spread = variance(baseline) + variance(recipe) if len(recipe) > 1 else 0.0
        return fmean(recipe) < fmean(baseline) - 2 * math.sqrt(spread / len(recipe))

    def row(self) -> list[str]:
        task, (baseline, recipe) = self.task, self.steps
        over = "> " * (baseline == task.budget)
        return [
            f"`{task.name}`" + ("" if task.is_tuned_on else " (never tuned on)"),
            f"{over}{baseline:,.0f}",
            f"{recipe:,.0f}",
            f"{over}{self.ratio:.1f}x",
            " / ".join(map(str, self.stalls)),
            " / ".join(f"{fmean(each):.4g}" for each in self.finals),
        ]


def step_bars(comparisons: Sequence[Comparison]) -> list[Bar]:
    bars = []
    untuned = [each for each in comparisons if not each.task.is_tuned_on]
    for which, group in (("all tasks", comparisons), ("tasks never tuned on", untuned)):
        if group:
            ratio, least = median(each.ratio for each in group), LEAST_STEP_RATIO
            what = f"Median ratio of steps, {which}"
            bars.append(Bar(what, f"{ratio:.1f}x", f"at least {least:g}x", ratio >= least))
    failing = {
        "needs more steps": [each for each in comparisons if each.ratio < 1],
        "stalls more often": [each for each in comparisons if each.stalls[1] > each.stalls[0]],
        "ends lower": [each for each in comparisons if each.ends_lower],
    }
    for what, group in failing.items():
        names = ", ".join(each.task.name for each in group) or "none"
        bars.append(Bar(f"Tasks on which the recipe {what}", names, "none", not group))
    return bars


def seconds_until_good(trainer: Trainer, flags: Sequence[str], seed: int) -> float:
    task = _BY_NAME["balance"]
    with training(
        trainer, task.config(), simulators=1, seed=seed, flags=flags, stub_flags=_SLOW_BALANCE
    ) as run:
        # Training's own mean lags, so by then the good model has long been written.
        while not steps_when_solved(run.reports("episode"), {"3DBall": task.good}):
            if run.watch(run.has_ended, 1.0):
                break
        run.interrupt()
        models = _models_by_step(run)
        if (step := task.first_good(models)) is None:
            raise run.error(f"{trainer.name} wrote no good model")
        seconds = models[step].stat().st_mtime - run.started
        note(f"{trainer.name}, seed {seed}: step {step:,}, after {seconds:.1f} s")
        return seconds


def compare_by_the_clock(peer: Trainer, seeds: range, json_file: Path | None) -> int:
    pairs = [
        (seconds_until_good(peer, (), seed), seconds_until_good(SIMHERD, RECIPE, seed))
        for seed in seeds
    ]
    rows = [(seed, *(f"{s:.1f}" for s in pair)) for seed, pair in zip(seeds, pairs, strict=True)]
    print_table(["Seed", f"{peer.name} (s)", "simherd --recipe fast (s)"], rows)
    theirs, ours = map(median, zip(*pairs, strict=True))
    ratio, least = theirs / ours, LEAST_TIME_RATIO
    bar = Bar("Ratio of median times", f"{ratio:.1f}x", f"at least {least:g}x", ratio >= least)
    return conclude([bar], {"seconds": pairs}, json_file)


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("time_to_policy", __doc__)
    parser.add_argument("--tasks", nargs="+", choices=_BY_NAME, default=list(_BY_NAME))
    parser.add_argument("--seeds", type=positive_int, default=5)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the recipe's runs, such as hyperparameters.normalize_values=false",
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FILE", help="add each result to it, and reuse those it has"
    )
    parser.add_argument("--clock", action="store_true", help="compare seconds with the peer")
    options = parser.parse_args(argv)
    seeds = range(1, options.seeds + 1)
    if options.clock:
        return compare_by_the_clock(required_peer(parser, options.peer), seeds, options.json)

    arms = ((), (*RECIPE, *(f"--set=default_settings.{each}" for each in options.set)))
    trials = [Trial(task, arm, seed) for seed, task, arm in product(seeds, options.tasks, arms)]
    outcomes = outcomes_of(trials, options.keep)
    comparisons = []
    for name in options.tasks:
        baseline, recipe = ([outcomes[Trial(name, arm, seed)] for seed in seeds] for arm in arms)
        comparisons.append(Comparison(_BY_NAME[name], baseline, recipe))
    header = ["Task", "Steps, baseline", "Steps, recipe", "Ratio", "Stalls", "Final rewards"]
    print_table(header, [each.row() for each in comparisons])
    runs = [{**trial._asdict(), **outcomes[trial]._asdict()} for trial in trials]
    return conclude(step_bars(comparisons), {"runs": runs}, options.json)


if __name__ == "__main__":
    sys.exit(main())
