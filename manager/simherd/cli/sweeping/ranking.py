"""Orders a sweep's trials, and says how sure that order is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from simherd.cli.sweeping.ledger import Trial
from simherd.cli.sweeping.space import Values
from simherd.reporting.estimates import difference_of_means, estimate

_DIGITS_THAT_COUNT = 6


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Trials with a score for every seed come first. Of two equal ones, the sooner learner wins."""

    def merit(trial: Trial) -> tuple[bool, bool, float, float]:
        mean = float(f"{fmean(trial.scores or [0]):.{_DIGITS_THAT_COUNT}g}")
        is_in_the_race = bool(trial.scores) and not trial.is_hopeless
        return trial.is_complete, is_in_the_race, mean, _training_reward(trial) or 0.0

    return sorted(trials, key=merit, reverse=True)


def describe_values(values: Values, prefix: str = "") -> str:
    """Keys are cut to their last part where that is unique."""
    counts = Counter(key.rpartition(".")[2] for key in values)
    names = [last if counts[last := key.rpartition(".")[2]] == 1 else key for key in values]
    text = " ".join(f"{name}={value}" for name, value in zip(names, values.values(), strict=True))
    return prefix + text if text else ""


def as_data(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    return [
        trial.model_dump(mode="json")
        | {"name": trial.name, "score": estimate(trial.scores)._asdict() if trial.scores else None}
        for trial in ranked(trials)
    ]


def as_lines(trials: Sequence[Trial]) -> Iterator[str]:
    order = ranked(trials)
    rows = [("Trial", "Mean", "95% interval", "In training", "Seeds", "Settings")]
    rows += map(_row, order)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
    for trial in order:
        for seed, run in trial.runs.items():
            if run.cause:
                yield f"{trial.name}, seed {seed} failed: {run.cause}"
    if len(order) > 1 and order[1].is_complete:
        yield _verdict(order[0], order[1])


def _row(trial: Trial) -> tuple[str, str, str, str, str, str]:
    score, training = estimate(trial.scores) if trial.scores else None, _training_reward(trial)
    states = Counter(run.state for run in trial.runs.values())
    words = {"stopped": "stopped early", "trained": "not judged"}
    return (
        trial.name,
        f"{score.mean:.5g}" if score else "-",
        "{:.5g} to {:.5g}".format(*score.ci95) if score and score.ci95 else "-",
        "-" if training is None else f"{training:.5g}",
        ", ".join(f"{count} {words.get(state, state)}" for state, count in states.items()),
        describe_values(trial.values),
    )


def _training_reward(trial: Trial) -> float | None:
    known = [run.training_reward for run in trial.runs.values() if run.training_reward is not None]
    return fmean(known) if known else None


def _verdict(first: Trial, second: Trial) -> str:
    lead = difference_of_means(first.scores, second.scores)
    if lead.ci95 is None:
        return "With one seed, this order may be luck. Use --seeds 3 or more."
    if lead.is_beyond_noise:
        return f"{first.name} beats {second.name} by more than noise."
    return f"The lead of {first.name} over {second.name} is within noise. More --seeds may tell."
