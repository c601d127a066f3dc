"""The `behavioral_cloning` block of a behavior."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from simherd.algorithms.accumulation import accumulate_gradients, micro_batch_rows
from simherd.algorithms.fast.adam import FlatAdam
from simherd.algorithms.schedules import LEARNING_RATE_FLOOR, scheduled
from simherd.algorithms.stats import UpdateStats
from simherd.networks.actor_critic import Actor
from simherd.rollouts.batches import Demonstrations, Transitions
from simherd.rollouts.frames import FrameStore
from simherd.settings import BehaviorSettings

_LOSS = "Losses/Pretraining Loss"
_DEFAULT_EPOCHS = 3


class BehavioralCloning:
    """Trains the actor to take the demonstrations' actions, after every update."""

    def __init__(
        self,
        *,
        actor: Actor,
        optimizer: FlatAdam,
        settings: BehaviorSettings,
        demos: Demonstrations,
        generator: torch.Generator,
    ) -> None:
        """The continuous actions of `demos` are at the scale of those that the actor learns."""
        assert settings.behavioral_cloning
        self._settings = settings.behavioral_cloning
        self._actor = actor
        self._optimizer = optimizer
        self._generator = generator
        self._learning_rate = settings.hyperparameters.learning_rate * self._settings.strength
        self._batch_size = self._settings.batch_size or settings.hyperparameters.batch_size
        buffer_size = settings.hyperparameters.buffer_size
        self._micro_batch_rows = micro_batch_rows(actor.spec, optimizer.weights.device, buffer_size)
        # Shuffled by number, and padded by number, so that no frame is copied before its turn.
        self._frames = FrameStore()
        numbered = self._frames.keep([each.numpy() for each in demos.transitions.observations])
        self._demos = replace(demos.transitions, observations=list(map(torch.from_numpy, numbered)))
        if memory := settings.network_settings.memory:
            blank = torch.zeros(1, memory.memory_size).expand(len(self._demos), -1)
            self._demos = self._demos.in_sequences(demos.lengths, memory.sequence_length, blank)
        self._previous_step: int | None = None

    def update(self, step: int, stats: UpdateStats, should_stop: Callable[[], bool]) -> None:
        """Uses the rate of the previous update's step, so that even few `steps` give an update."""
        settings, previous, self._previous_step = self._settings, self._previous_step, step
        if previous is None:
            previous = step if self._optimizer.steps else 0
        progress = previous / settings.steps if settings.steps else 0.0
        rate = scheduled("linear", self._learning_rate, LEARNING_RATE_FLOOR, progress)
        if rate <= LEARNING_RATE_FLOOR:
            stats.add({_LOSS: torch.zeros((), device=self._optimizer.weights.device)})
            return
        most = (
            max(1, settings.samples_per_update // self._batch_size)
            if settings.samples_per_update
            else None
        )
        for _ in range(settings.num_epoch or _DEFAULT_EPOCHS):
            epoch = self._demos.shuffled_minibatches(self._batch_size, self._generator)
            for minibatch in itertools.islice(epoch, most):
                gradient = self._optimizer.gradient
                stats.add(
                    accumulate_gradients(
                        gradient, minibatch, self._micro_batch_rows, self._backward
                    )
                )
                self._optimizer.step(rate)
                if should_stop():
                    return

    def _backward(self, part: Transitions, _: float) -> dict[str, Tensor]:
        part = replace(part, observations=self._frames.look_up(part.observations))
        loss = self.loss(part.to(self._optimizer.weights.device))
        self._optimizer.backward(loss)
        return {_LOSS: loss}

    def loss(self, batch: Transitions) -> Tensor:
        """Masks play no part: a player at the keyboard is not bound by them."""
        head, valid = self._actor.head, batch.only_valid
        hidden, _ = self._actor.body(self._actor.normalizer(batch.observations), batch.memory)
        hidden = valid(hidden)
        loss: Tensor = hidden.new_zeros(())
        if head.continuous:
            actions = head.continuous.rsample(hidden, self._generator)
            loss = loss + functional.mse_loss(actions, valid(batch.continuous))
        if head.discrete:
            log_probs, _ = head.discrete.evaluate_actions(hidden, None, valid(batch.discrete))
            loss = loss - log_probs.mean()
        return loss
