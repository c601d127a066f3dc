"""Chooses the next trial: the whole grid in order, or else what Optuna's TPE sampler suggests."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from statistics import fmean

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from simherd.cli.sweeping.ledger import Trial
from simherd.cli.sweeping.space import Choices, Dimension, Space, Values
from simherd.errors import SettingsError

_RANDOM_TRIALS = 5
_TPE_ATTEMPTS, _ATTEMPTS = 10, 200


def next_values(space: Space, trials: Sequence[Trial], wanted: int) -> Values | None:
    """Returns values that are valid and not yet tried, or None if none can be found."""
    tried = [trial.values for trial in trials]
    if wanted >= space.size and not space.has_ranges:
        return next((values for values in space.grid() if values not in tried), None)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {each.key: _distribution(each) for each in space.dimensions}
    study = _study_of(space, trials, distributions)
    for attempt in range(_ATTEMPTS):
        if attempt == _TPE_ATTEMPTS:  # It keeps suggesting what was tried already.
            study.sampler = optuna.samplers.RandomSampler(seed=len(trials))
        asked = study.ask(distributions)
        values = {each.key: _text_of(each, asked.params[each.key]) for each in space.dimensions}
        study.tell(asked, state=TrialState.FAIL)
        with contextlib.suppress(SettingsError):  # Such as an odd memory_size.
            if values not in tried and space.settings_for(values):
                return values
    return None


def _study_of(
    space: Space, trials: Sequence[Trial], distributions: dict[str, BaseDistribution]
) -> optuna.Study:
    """It is built anew for each suggestion, so that the ledger stays the only record."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, constant_liar=True, seed=len(trials)
        )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    worst = min((score for trial in trials for score in trial.scores), default=0.0)
    for trial in trials:
        score = fmean(trial.scores) if trial.is_complete else worst
        study.add_trial(
            optuna.trial.create_trial(
                params={
                    each.key: _param(each, trial.values[each.key]) for each in space.dimensions
                },
                distributions=distributions,
                state=TrialState.RUNNING if trial.is_open else TrialState.COMPLETE,
                value=None if trial.is_open else score,
            )
        )
    return study


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.values)
    low, high, log = dimension.low, dimension.high, dimension.is_logarithmic
    if dimension.is_whole:
        return IntDistribution(int(low), int(high), log=log)
    return FloatDistribution(low, high, log=log)


def _text_of(dimension: Dimension, param: str | float) -> str:
    return str(param) if isinstance(dimension, Choices) else dimension.text_of(float(param))


def _param(dimension: Dimension, text: str) -> str | float:
    return text if isinstance(dimension, Choices) else float(text)
