"""The `hyperparameters` block of each trainer type."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import model_validator

from simherd.settings.section import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    with_fallback,
)

TrainerType = Literal["ppo", "sac", "poca"]
Schedule = Literal["linear", "constant"]


class OnPolicyHyperparameters(Section):
    batch_size: PositiveCount = 1024
    buffer_size: PositiveCount = 10240
    learning_rate: NonNegative = 3e-4
    beta: float = 0.005
    epsilon: NonNegative = 0.2
    lambd: Fraction = 0.95
    num_epoch: PositiveCount = 3
    learning_rate_schedule: Schedule = "linear"
    beta_schedule: Schedule = "linear"
    epsilon_schedule: Schedule = "linear"

    @model_validator(mode="before")
    @classmethod
    def _follow_learning_rate_schedule(cls, given: Any) -> Any:
        given = with_fallback(given, "beta_schedule", "learning_rate_schedule")
        return with_fallback(given, "epsilon_schedule", "learning_rate_schedule")


class PPOHyperparameters(OnPolicyHyperparameters):
    shared_critic: bool = False


class SACHyperparameters(Section):
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Schedule = "constant"
    batch_size: PositiveCount = 128
    buffer_size: PositiveCount = 50000
    buffer_init_steps: Count = 0
    tau: Fraction = 0.005
    steps_per_update: Positive = 1.0
    save_replay_buffer: bool = False
    init_entcoef: NonNegative = 1.0
    reward_signal_steps_per_update: Positive = 1.0

    @model_validator(mode="before")
    @classmethod
    def _follow_steps_per_update(cls, given: Any) -> Any:
        return with_fallback(given, "reward_signal_steps_per_update", "steps_per_update")


class POCAHyperparameters(OnPolicyHyperparameters):
    """POCA's critic sees the whole group, so it cannot be shared with the actor."""


HYPERPARAMETERS: dict[str, type[Section]] = {
    "ppo": PPOHyperparameters,
    "sac": SACHyperparameters,
    "poca": POCAHyperparameters,
}
