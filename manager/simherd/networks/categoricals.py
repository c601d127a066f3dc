"""The distributions of discrete actions. In an `action_mask`, True means not available."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from simherd.networks.action_outputs import (
    MASKED_LOGIT,
    add_discrete_outputs,
)
from simherd.networks.layers import (
    Dense,
    as_array,
    built_in,
    normal_dense,
)
from simherd.networks.sampling import (
    ActionEvaluation,
    ActionNoise,
    LogProbsWithBackward,
    Sample,
    require_finite,
)
from simherd.specs import Array

if TYPE_CHECKING:
    from simherd.networks.export import Graph

_PADDING_LOGIT = 10 * MASKED_LOGIT  # Loses even in a branch where every action is masked.
_MOST_EPSILON = 0.9999  # So that the best action stays the likeliest.


@built_in
class MultiCategorical(nn.Module):
    """Discrete actions. All branches come from one layer, and are padded to share one softmax."""

    columns: Tensor
    """[branches, widest branch]: which of the layer's outputs each padded logit is."""
    padding: Tensor
    samples = True
    """Whether its model draws from the softmax."""

    def __init__(self, inputs: int, sizes: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        self.sizes = sizes
        self.is_padded = min(sizes) < max(sizes)
        self.logits = normal_dense(inputs, sum(sizes), generator, gain=0.1)
        lengths = torch.tensor(sizes)[:, None]
        within = torch.arange(max(sizes))
        starts = lengths.cumsum(0) - lengths
        self.register_buffer("columns", starts + within.minimum(lengths - 1), persistent=False)
        self.register_buffer("padding", within >= lengths, persistent=False)

    def forward(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns every action's log-probability, as [rows, branches, widest branch]."""
        return self._by_branch(self.logits(hidden), action_mask).log_softmax(2)

    def _by_branch(self, logits: Tensor, action_mask: Tensor | None) -> Tensor:
        if action_mask is not None:
            logits = logits.masked_fill(action_mask, MASKED_LOGIT)
        if self.is_padded:
            return logits[:, self.columns].masked_fill(self.padding, _PADDING_LOGIT)
        return logits.view(len(logits), len(self.sizes), -1)

    def evaluate_actions(
        self, hidden: Tensor, action_mask: Tensor | None, actions: Tensor
    ) -> ActionEvaluation:
        log_probs = self(hidden, action_mask)
        taken = log_probs.gather(2, actions.unsqueeze(2)).squeeze(2)
        return ActionEvaluation(taken, -(log_probs.exp() * log_probs).sum((1, 2)))

    def act(self, hidden: Tensor, action_mask: Tensor, noise: ActionNoise) -> Sample[Tensor]:
        (all_log_probs,) = require_finite([self(hidden, action_mask)])
        gumbel = all_log_probs.new_tensor(noise.gumbel(all_log_probs.shape))
        actions = (all_log_probs + gumbel).argmax(2)
        log_probs, entropy = self.evaluate_actions(hidden, action_mask, actions)
        return Sample(actions, actions, log_probs, entropy)

    def to_backprop(self) -> Callable[[Tensor, Tensor, Tensor], LogProbsWithBackward]:
        layer = self.logits.to_backprop()
        unpadded = (~self.padding).flatten().nonzero()[:, 0]

        def forward(hidden: Tensor, action_mask: Tensor, actions: Tensor) -> LogProbsWithBackward:
            log_probs = self._by_branch(layer.forward(hidden), action_mask).log_softmax(2)
            taken = actions.unsqueeze(2)

            def backward(grad: Tensor, entropy_weight: float) -> Tensor:
                # d log p[taken] / d logit = one-hot - p. d entropy / d logit = -p (log p + entropy)
                probs, grad = log_probs.exp(), grad.unsqueeze(2)
                centred = log_probs.sub_((probs * log_probs).sum(2, keepdim=True))
                to_logits = centred.mul_(entropy_weight / len(probs)).sub_(grad).mul_(probs)
                to_logits = to_logits.scatter_add_(2, taken, grad).flatten(1)
                if self.is_padded:
                    to_logits = to_logits.index_select(1, unpadded)
                return layer.backward(hidden, to_logits.masked_fill_(action_mask, 0.0))

            return log_probs.gather(2, taken).squeeze(2), backward

        return forward

    def dense_layers(self) -> list[Dense]:
        return [self.logits]

    def to_numpy(self) -> Callable[[Array, Array, ActionNoise], Sample[Array]]:
        """The function takes the outputs of `dense_layers`, and the action mask."""
        columns, padding = as_array(self.columns), as_array(self.padding)

        def act(logits: Array, action_mask: Array, noise: ActionNoise) -> Sample[Array]:
            logits = np.where(action_mask, np.float32(MASKED_LOGIT), logits)[:, columns]
            logits[:, padding] = _PADDING_LOGIT
            logits -= logits.max(2, keepdims=True)
            weights = np.exp(logits)
            totals = weights.sum(2, keepdims=True)
            log_probs = logits - np.log(totals)
            actions = (logits + noise.gumbel(logits.shape)).argmax(2)
            taken = log_probs.reshape(actions.size, -1)[np.arange(actions.size), actions.ravel()]
            entropy = -(weights / totals * log_probs).sum((1, 2))
            return Sample(actions, actions, taken.reshape(actions.shape), entropy)

        return act

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        logits = [graph.add(self.logits, hidden, outputs=slice(*each)) for each in bounds]
        add_discrete_outputs(graph, logits, self.sizes, self.samples)


class EpsilonGreedy(MultiCategorical):
    """Discrete actions whose `logits` are action values. Its model always takes the best.

    In training, each branch takes a random allowed action with the probability `epsilon`.
    """

    samples = False
    epsilon: Tensor

    def __init__(self, inputs: int, sizes: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__(inputs, sizes, generator)
        self.register_buffer("epsilon", torch.ones(()))

    def values(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns [rows, branches, widest branch], with -1e8 or less for what is not allowed."""
        return self._by_branch(self.logits(hidden), action_mask)

    def forward(self, hidden: Tensor, action_mask: Tensor | None = None) -> Tensor:
        """Returns the log-probabilities with which it acts."""
        (values,) = require_finite([self.values(hidden, action_mask)])
        allowed = (values > MASKED_LOGIT).float()
        best = torch.zeros_like(values).scatter_(2, values.argmax(2, keepdim=True), 1.0)
        at_random = allowed / allowed.sum(2, keepdim=True).clamp(min=1)
        return best.lerp(at_random, self.epsilon.clamp(0, _MOST_EPSILON)).log().clamp(MASKED_LOGIT)

    def to_onnx(self, graph: Graph, hidden: str) -> None:
        super().to_onnx(graph, hidden)
