"""`behavioral_cloning`: nudges the actor towards what the demonstrations did."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from simherd.learning.adam import FlatAdam
from simherd.learning.batch import Demonstrations, Transitions
from simherd.learning.frames import FrameStore
from simherd.learning.networks import Actor
from simherd.learning.pieces import accumulate, rows_in_a_piece
from simherd.learning.schedules import LEARNING_RATE_FLOOR, scheduled
from simherd.learning.stats import Stats
from simherd.settings import BehaviorSettings

_LOSS = "Losses/Pretraining Loss"
_DEFAULT_EPOCHS = 3


class Cloning:
    """Trains the actor on the demonstrations after every update."""

    def __init__(
        self,
        actor: Actor,
        optimizer: FlatAdam,
        settings: BehaviorSettings,
        demos: Demonstrations,
        generator: torch.Generator,
    ) -> None:
        assert settings.behavioral_cloning
        self._own = settings.behavioral_cloning
        self._actor = actor
        self._optimizer = optimizer
        self._generator = generator
        self._learning_rate = settings.hyperparameters.learning_rate * self._own.strength
        self._batch_size = self._own.batch_size or settings.hyperparameters.batch_size
        buffer_size = settings.hyperparameters.buffer_size
        self._piece_rows = rows_in_a_piece(actor.spec, optimizer.weights.device, buffer_size)
        # Shuffled by number, and padded by number, so that no frame is copied before its turn.
        self._frames = FrameStore()
        numbered = self._frames.keep([each.numpy() for each in demos.transitions.observations])
        self._demos = replace(demos.transitions, observations=list(map(torch.from_numpy, numbered)))
        if memory := settings.network_settings.memory:
            blank = torch.zeros(1, memory.memory_size).expand(len(self._demos), -1)
            self._demos = self._demos.in_sequences(demos.lengths, memory.sequence_length, blank)
        self._previous_step: int | None = None

    def update(self, step: int, stats: Stats, should_stop: Callable[[], bool]) -> None:
        """At the rate of the previous update's step, so that even few `steps` give one update."""
        own, previous, self._previous_step = self._own, self._previous_step, step
        if previous is None:
            previous = step if self._optimizer.steps else 0
        progress = previous / own.steps if own.steps else 0.0
        rate = scheduled("linear", self._learning_rate, LEARNING_RATE_FLOOR, progress)
        if rate <= LEARNING_RATE_FLOOR:
            stats.add({_LOSS: torch.zeros((), device=self._optimizer.weights.device)})
            return
        most = (
            max(1, own.samples_per_update // self._batch_size) if own.samples_per_update else None
        )
        for _ in range(own.num_epoch or _DEFAULT_EPOCHS):
            epoch = self._demos.shuffled_minibatches(self._batch_size, self._generator)
            for minibatch in itertools.islice(epoch, most):
                gradient = self._optimizer.gradient
                stats.add(accumulate(gradient, minibatch, self._piece_rows, self._gradients))
                self._optimizer.step(rate)
                if should_stop():
                    return

    def _gradients(self, piece: Transitions, _: float) -> dict[str, Tensor]:
        piece = replace(piece, observations=self._frames.look_up(piece.observations))
        loss = self.loss(piece.to(self._optimizer.weights.device))
        self._optimizer.backward(loss)
        return {_LOSS: loss}

    def loss(self, batch: Transitions) -> Tensor:
        """Masks play no part: a player at the keyboard is not bound by them."""
        head, real = self._actor.head, batch.only_real
        hidden = real(self._actor.body(self._actor.normalizer(batch.observations), batch.memory))
        loss = hidden.new_zeros(())
        if head.continuous:
            actions = head.continuous.sample(hidden, self._generator)
            loss = loss + functional.mse_loss(actions, real(batch.continuous) * head.scale)
        if head.discrete:
            loss = loss - head.discrete.judge(hidden, None, real(batch.discrete)).log_probs.mean()
        return loss
