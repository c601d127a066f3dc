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

Schedule = Literal["linear", "constant"]
SCHEDULE_FOLLOWERS = ("beta_schedule", "epsilon_schedule")
"""These follow `learning_rate_schedule` unless they are set."""


class Hyperparameters(Section):
    """The keys that every algorithm has. Its own model gives the defaults that are missing here."""

    batch_size: PositiveCount
    buffer_size: PositiveCount
    learning_rate: NonNegative = 3e-4
    learning_rate_schedule: Schedule = "linear"


class OnPolicyHyperparameters(Hyperparameters):
    """The keys that PPO and POCA share."""

    leading_keys = (
        "batch_size",
        "buffer_size",
        "learning_rate",
        "beta",
        "epsilon",
        "lambd",
        "num_epoch",
    )
    simherd_keys = (
        "initial_buffer_size",
        "join_trajectories",
        "sparse_lambd",
        "normalize_values",
        "max_grad_norm",
        "target_kl",
        "recover",
        "bfloat16",
    )

    batch_size: PositiveCount = 1024
    buffer_size: PositiveCount = 10240
    beta: float = 0.005
    epsilon: NonNegative = 0.2
    lambd: Fraction = 0.95
    num_epoch: PositiveCount = 3
    beta_schedule: Schedule = Hyperparameters.default_of("learning_rate_schedule")
    epsilon_schedule: Schedule = Hyperparameters.default_of("learning_rate_schedule")
    initial_buffer_size: PositiveCount | None = None
    join_trajectories: bool = False
    sparse_lambd: Fraction | None = None
    normalize_values: bool = False
    max_grad_norm: Positive | None = None
    target_kl: Positive | None = None
    recover: bool = False
    bfloat16: bool = False

    @model_validator(mode="before")
    @classmethod
    def _follow_learning_rate_schedule(cls, given: Any) -> Any:
        for key in SCHEDULE_FOLLOWERS:
            given = with_fallback(given, key, "learning_rate_schedule")
        return given


class PPOHyperparameters(OnPolicyHyperparameters):
    shared_critic: bool = False


class SACHyperparameters(Hyperparameters):
    leading_keys = ("learning_rate", "learning_rate_schedule")

    learning_rate_schedule: Schedule = "constant"
    batch_size: PositiveCount = 128
    buffer_size: PositiveCount = 50000
    buffer_init_steps: Count = 0
    tau: Fraction = 0.005
    steps_per_update: Positive = 1.0
    save_replay_buffer: bool = False
    init_entcoef: NonNegative = 1.0
    reward_signal_steps_per_update: Positive = steps_per_update

    @model_validator(mode="before")
    @classmethod
    def _follow_steps_per_update(cls, given: Any) -> Any:
        return with_fallback(given, "reward_signal_steps_per_update", "steps_per_update")


class POCAHyperparameters(OnPolicyHyperparameters):
    """POCA has no `shared_critic`, because its critic sees the whole group."""
