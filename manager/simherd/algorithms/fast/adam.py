"""Adam over one flat vector that holds all the parameters.

`torch.optim.Adam` computes the same. But for networks this small its bookkeeping costs several
times the arithmetic, and building it imports the compiler, which takes seconds.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_LARGEST_GUARDED_GRADIENT = 1e4


class FlatAdam:
    """Adam for all of a network's parameters in one call."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """The parameters and their `.grad` become views of this optimizer's vectors.

        Only parameters that share a storage stay where they are, and are copied at each step.
        Those are an LSTM's on CUDA: cuDNN needs them at the very start of a storage, in its own
        layout, and else warns and packs them anew in every call.
        """
        self._parameters = dict(parameters)
        self._units: Tensor | None = None
        of_actor = itertools.takewhile(lambda name: name.startswith("actor."), parameters)
        self._actor_size = sum(parameters[name].numel() for name in of_actor)
        self.is_guarded = False
        """Whether gradients are clipped, so that none can overflow or swamp the moments."""
        self.weights = torch.cat([tensor.detach().flatten() for tensor in parameters.values()])
        self.gradient = torch.zeros_like(self.weights)
        self._start_afresh()
        self._left_in_place: dict[str, tuple[Tensor, Tensor]] = {}
        """Each such parameter, and its copy in `weights`."""
        weights, gradients = self._by_name(self.weights), self._by_name(self.gradient)
        for name, parameter in parameters.items():
            if parameter.untyped_storage().nbytes() > parameter.nbytes:
                self._left_in_place[name] = parameter.detach(), weights[name]
            else:
                parameter.data = weights[name]
            parameter.grad = gradients[name]
        self._gradient_views = [(each, gradients[name]) for name, each in parameters.items()]

    @classmethod
    def of(cls, module: nn.Module) -> FlatAdam:
        """Returns one for those of the module's parameters that can learn."""
        return cls({name: each for name, each in module.named_parameters() if each.requires_grad})

    def another_for(self, prefix: str) -> FlatAdam:
        """Returns an optimizer with its own moments, for the first parameters, with this prefix."""
        own = {name: each for name, each in self._parameters.items() if name.startswith(prefix)}
        assert list(own) == list(self._parameters)[: len(own)]
        other = self._part(slice(len(own)), slice(sum(each.numel() for each in own.values())))
        other._units = None
        other._start_afresh()
        return other

    @contextlib.contextmanager
    def in_halves(self) -> Iterator[tuple[FlatAdam, FlatAdam]]:
        """Yields the actor's part and the rest, which may step in parallel threads meanwhile."""
        actors = sum(name.startswith("actor.") for name in self._parameters)
        halves = (
            self._part(slice(actors), slice(self._actor_size)),
            self._part(slice(actors, None), slice(self._actor_size, None)),
        )
        halves[1]._actor_size = 0
        try:
            yield halves
        finally:
            self.steps: int = max(half.steps for half in halves)
            self._step_count.fill_(self.steps)

    def _part(self, parameters: slice, values: slice) -> FlatAdam:
        """Returns one that shares those weights and moments, and counts its own steps."""
        part = copy.copy(self)
        part._parameters = dict(list(self._parameters.items())[parameters])
        part._gradient_views = self._gradient_views[parameters]
        part._left_in_place = {
            name: pair for name, pair in self._left_in_place.items() if name in part._parameters
        }
        part.weights, part.gradient = self.weights[values], self.gradient[values]
        part._mean, part._square = self._mean[values], self._square[values]
        part._units = None if self._units is None else self._units[values]
        part._step_count = self._step_count.clone()
        return part

    def backward(self, loss: Tensor) -> None:
        """Replaces the gradient with that of `loss`."""
        self._reclaim_gradients()
        self.gradient.zero_()
        loss.backward()

    def set_unit(
        self, parameter: Tensor, unit: float | Tensor, columns: slice = slice(None)
    ) -> None:
        """Those columns then learn as if they were `unit` times a parameter of ordinary size.

        A parameter that is not this optimizer's is ignored.
        """
        for name in (name for name, own in self._parameters.items() if own is parameter):
            if self._units is None:
                self._units = torch.ones_like(self.weights)
            self._by_name(self._units)[name][..., columns] = unit

    def step(
        self, learning_rate: float, max_grad_norm: float | None = None, actor_share: float = 1.0
    ) -> None:
        """The actor gets `actor_share` of the rate, and its norm is clipped apart from the rest."""
        self._read_parameters()
        self._reclaim_gradients()
        if self._units is not None:
            self.gradient *= self._units
        if self.is_guarded:
            limit = _LARGEST_GUARDED_GRADIENT
            self.gradient.nan_to_num_(0.0).clamp_(-limit, limit)
        if max_grad_norm:
            for part in self.gradient.tensor_split([self._actor_size]):
                part *= (max_grad_norm / part.norm()).clamp_(max=1.0)
        if self._units is None and actor_share == 1:
            self._move(self.weights, learning_rate)
        else:
            change = torch.zeros_like(self.weights)
            self._move(change, learning_rate)
            change[: self._actor_size] *= actor_share
            self.weights += change if self._units is None else change.mul_(self._units)
        for parameter, own in self._left_in_place.values():
            parameter.copy_(own)

    def _reclaim_gradients(self) -> None:
        """A plug-in's call of `zero_grad()` drops the views, and nothing would learn any more."""
        for parameter, view in self._gradient_views:
            if (own := parameter.grad) is not view:
                view.zero_()
                if own is not None:
                    view += own
                parameter.grad = view

    def _read_parameters(self) -> None:
        """Loading weights, or another optimizer, may have changed those that were left in place."""
        for parameter, own in self._left_in_place.values():
            own.copy_(parameter)

    def _move(self, weights: Tensor, learning_rate: float) -> None:
        self.steps += 1
        adam(
            params=[weights],
            grads=[self.gradient],
            exp_avgs=[self._mean],
            exp_avg_sqs=[self._square],
            max_exp_avg_sqs=[],
            state_steps=[self._step_count],
            fused=True,
            amsgrad=False,
            beta1=_BETA1,
            beta2=_BETA2,
            lr=learning_rate,
            weight_decay=0.0,
            eps=_EPSILON,
            maximize=False,
        )

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        self._read_parameters()
        return self.weights, self._mean, self._square

    def state(self) -> dict[str, Any]:
        """Keeps the moments by parameter name, so that they survive the addition of others."""
        mean, square = self._by_name(self._mean), self._by_name(self._square)
        return {"steps": self.steps, "mean": mean, "square": square}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Parameters that are new, or have another shape, keep their moments."""
        self.steps = int(state["steps"])
        self._step_count.fill_(self.steps)
        for key, vector in (("mean", self._mean), ("square", self._square)):
            for name, view in self._by_name(vector).items():
                if name in state[key] and state[key][name].shape == view.shape:
                    view.copy_(state[key][name])

    def _start_afresh(self) -> None:
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._step_count = self.weights.new_zeros(())
        self.steps = 0

    def _by_name(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([parameter.numel() for parameter in self._parameters.values()])
        return {
            name: part.view(parameter.shape)
            for (name, parameter), part in zip(self._parameters.items(), parts, strict=True)
        }
