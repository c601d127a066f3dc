"""A policy from another library, and how its actions become the outputs that Unity reads."""

from __future__ import annotations

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import torch
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn
from torch.nn import functional

from simherd.errors import ExportError
from simherd.exporting.comparison import Feed, Reference
from simherd.exporting.dry_run import require_plain_layers
from simherd.networks.action_outputs import add_discrete_outputs
from simherd.networks.export import Graph
from simherd.specs import Array, tie_breakers
from simherd.unity_models.probabilities import probabilities_name

TRIAL_ROWS = 47
"""So many random choices show nearly any change that a policy makes to one."""


class Sampler:
    """Stands in for the chance in one call of a policy. With a `seed`, its choices are random."""

    def __init__(self, draws_noise: bool, seed: int | None = None) -> None:
        self.logits: list[Tensor] = []
        """Those of all discrete choices so far. The model masks them and draws from them itself."""
        self.choices: list[Tensor] = []
        self.sizes: list[int] = []
        """How many there were to choose from, in each choice of one agent."""
        self.returned_choices: list[Tensor] = []
        """What the policy returned as its discrete actions, where it drew them itself."""
        self._draws_noise = draws_noise
        self._random = None if seed is None else torch.Generator().manual_seed(seed)

    def normal(self, mean: Tensor, std: Tensor) -> Tensor:
        """This is the one form of noise that all of Unity's engines get right."""
        return mean + std * torch.randn_like(mean) if self._draws_noise else mean

    def choose(self, logits: Tensor) -> Tensor:
        self.logits.append(logits.flatten(1))
        self.sizes += [int(logits.shape[-1])] * math.prod(map(int, logits.shape[1:-1]))
        scores = torch.rand(logits.shape, generator=self._random) if self._random else logits
        self.choices.append(scores.max(-1).indices)
        return self.choices[-1]

    def require_choices_unchanged(self) -> None:
        """Unity gets each index as it was drawn, whatever the policy has made of it."""
        if not self.returned_choices:
            return
        drawn = torch.cat([each.reshape(len(each), -1) for each in self.choices], 1)
        returned = torch.cat(self.returned_choices, 1).float()
        one_hot = torch.cat([*map(functional.one_hot, drawn.T, self.sizes)], 1)
        # CleanRL may stack its branches along the first axis, and TorchRL gives one-hot rows.
        if not any(
            each.shape == returned.shape and torch.allclose(each.float(), returned, atol=1e-4)
            for each in (drawn, drawn.T, one_hot)
        ):
            raise ExportError(
                "The policy returns other discrete actions than those that it drew from its "
                "Categorical. Draw them in the order of the branches and return them as they are, "
                "or return the logits in their place."
            )


class ForeignPolicy(nn.Module, ABC):
    """Lets a policy act on the inputs that Unity feeds. A subclass knows one library's ways."""

    spec: BehaviorSpec
    memory_size = 0
    is_greedy = False
    """Whether it takes the best discrete action always, as its logits are action values."""
    has_scores = False
    """Whether its continuous actions end in a score for each choice, of which the best is taken."""

    @abstractmethod
    def act(
        self, observations: list[Tensor], memory: Tensor | None, sampler: Sampler
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the continuous actions in -1..1, and the next memory. `sampler` gets the rest."""

    def _act(
        self, observations: list[Tensor], memory: Tensor | None, sampler: Sampler
    ) -> tuple[Tensor | None, Tensor | None]:
        # A policy may change its inputs in place, and is called twice with the same.
        memory = None if memory is None else memory.clone()
        continuous, memory = self.act([each.clone() for each in observations], memory, sampler)
        if continuous is not None and self.has_scores:
            size = self.spec.action_spec.continuous_size
            sampler.choose(continuous[:, size:] - torch.tensor(tie_breakers(self._branches)))
            continuous = continuous[:, :size]
        return continuous, memory

    def make_plausible(self, feed: Feed) -> None:
        """Changes random inputs in place into some that the policy may meet."""

    def expected_outputs(self, feed: Feed) -> Mapping[str, Array]:
        """What the library makes of these inputs. By default, it is what `act` gives."""
        observations, memory = self.inputs_in(feed)
        continuous, memory = self._act(observations, memory, sampler := Sampler(draws_noise=False))
        outputs = {"deterministic_continuous_actions": continuous, "recurrent_out": memory}
        if branches := self._branches:
            logits = torch.cat(self._logits_by_branch(sampler, observations), 1)
            logits = logits.masked_fill(torch.from_numpy(feed["action_masks"] == 0), -torch.inf)
            by_branch = logits.split(branches, 1)
            outputs |= {
                probabilities_name(at): each.softmax(1) for at, each in enumerate(by_branch)
            }
            choices = [each.argmax(1) for each in by_branch]
            outputs["deterministic_discrete_actions"] = torch.stack(choices, 1)
        return {name: values.numpy() for name, values in outputs.items() if values is not None}

    @property
    def reference(self) -> Reference:
        return Reference(self.expected_outputs, self._branches, self.make_plausible)

    def inputs_in(self, feed: Feed) -> tuple[list[Tensor], Tensor | None]:
        count, memory = len(self.spec.observation_specs), feed.get("recurrent_in")
        observations = [torch.tensor(feed[f"obs_{index}"]) for index in range(count)]
        return observations, None if memory is None else torch.tensor(memory[:, 0])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Returns the sampled and the deterministic continuous actions, logits and the memory."""
        observations = list(inputs)
        before = observations.pop() if self.memory_size else None
        likeliest, memory = self._act(observations, before, sampler := Sampler(draws_noise=False))
        outputs = []
        if likeliest is not None:
            sampled, _ = self._act(observations, before, noisy := Sampler(draws_noise=True))
            assert sampled is not None
            outputs += [sampled, likeliest]
            if self.has_scores:
                outputs += self._logits_by_branch(noisy, observations)
        outputs += self._logits_by_branch(sampler, observations)
        return (*outputs, memory) if memory is not None else (*outputs,)

    def add_to(self, graph: Graph) -> None:
        graph.format_outputs(self.memory_size)
        shapes: dict[str, Sequence[int]] = {
            graph.input(f"obs_{index}", *sensor.shape): sensor.shape
            for index, sensor in enumerate(self.spec.observation_specs)
        }
        if size := self.memory_size:
            shapes[graph.reshape(graph.input("recurrent_in", 1, size), size)] = (size,)
        outputs = graph.add_traced(self, shapes)
        if size:
            graph.output("recurrent_out", graph.reshape(outputs.pop(), 1, size), 1, size)
        if actions := self.spec.action_spec.continuous_size:
            graph.continuous_outputs(outputs.pop(0), outputs.pop(0), actions)
        if count := len(self._branches):
            samples = not (self.is_greedy or self.has_scores)
            add_discrete_outputs(graph, outputs[-count:], self._branches, samples, outputs[:-count])

    def require_faithful_choices(self) -> None:
        """The model draws all its discrete actions at the end, so nothing may depend on them."""
        random = torch.Generator().manual_seed(0)
        shapes = [each.shape for each in self.spec.observation_specs]
        observations = [torch.rand(TRIAL_ROWS, *shape, generator=random) for shape in shapes]

        def results(sampler: Sampler) -> list[Tensor | None]:
            memory = torch.zeros(TRIAL_ROWS, self.memory_size) if self.memory_size else None
            outputs = self.act([each.clone() for each in observations], memory, sampler)
            sampler.require_choices_unchanged()
            return [*outputs, *sampler.logits]

        first = results(sampler := Sampler(draws_noise=False, seed=1))
        if sampler.logits and not self.is_greedy:
            _require_no_probabilities(self._logits_by_branch(sampler, observations))
        if not _are_same(first, results(Sampler(draws_noise=False, seed=2))):
            raise ExportError(
                "The policy gives other outputs each time for the same inputs. Let it draw only "
                "from torch.distributions.Normal and Categorical, let no output depend on a "
                "discrete action that it has drawn, and pass any state as memory (memory_size)."
            )
        # The sampled and the deterministic actions share one memory and one set of logits.
        if not _are_same(first[1:], results(Sampler(draws_noise=True, seed=1))[1:]):
            raise ExportError(
                "The policy's memory or logits depend on a value that it has drawn from a Normal. "
                "Compute them from its mean, or give the agent its last action as an observation."
            )

    @property
    def _branches(self) -> list[int]:
        return [*map(int, self.spec.action_spec.discrete_branches)]

    def _logits_by_branch(self, sampler: Sampler, observations: list[Tensor]) -> list[Tensor]:
        branches = self._branches
        if not sampler.logits and max(branches, default=1) == 1:  # There is nothing to choose.
            return [observations[0].new_zeros(observations[0].shape[0], 1) for _ in branches]
        if (given := sum(int(each.shape[1]) for each in sampler.logits)) != sum(branches):
            raise ExportError(
                f"The policy gives {given} logits, but the discrete branches {branches} need "
                f"{sum(branches)}. Check that `spec` is the behavior that it was trained for."
            )
        joined = torch.cat(sampler.logits, 1)
        bounds = itertools.pairwise(itertools.accumulate(branches, initial=0))
        return [joined[:, start:end] for start, end in bounds]


def _are_same(ones: Sequence[Tensor | None], others: Sequence[Tensor | None]) -> bool:
    return all(
        one is None or other is None or torch.allclose(one, other, equal_nan=True)
        for one, other in zip(ones, others, strict=True)
    )


def _require_no_probabilities(by_branch: list[Tensor]) -> None:
    """Read as logits, they give the right deterministic actions, but nearly even samples."""
    for each in by_branch:
        if each.shape[1] > 1 and (each >= 0).all() and ((each.sum(1) - 1).abs() < 1e-4).all():
            raise ExportError(
                "The policy gives probabilities where logits are needed, so the model would draw "
                "almost at random. Leave out its last softmax, or return Categorical(probs=...)."
            )


@contextlib.contextmanager
def ready_for_export(policy: nn.Module) -> Iterator[None]:
    """Puts it on the CPU, in float32 and in evaluation mode, and afterwards back as it was."""
    require_plain_layers(policy)
    modes = [(each, each.training) for each in policy.modules()]
    tensors: list[Tensor] = [*policy.parameters(), *policy.buffers()]
    originals = [(each, each.data) for each in tensors if not nn.parameter.is_lazy(each)]
    try:
        policy.eval()
        for tensor, data in originals:
            dtype = torch.float32 if data.is_floating_point() else data.dtype
            with torch.inference_mode(tensor.is_inference()):  # A copy must be of the same kind.
                tensor.data = data.to("cpu", dtype, copy=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for module, was_training in modes:
            module.training = was_training
