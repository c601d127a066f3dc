"""A plain torch module as a policy: one with a `forward`, one of CleanRL's, or one of TorchRL's."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers
from mlagents_envs.base_env import BehaviorSpec
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal

from simherd.errors import ExportError
from simherd.exporting.foreign_policy import ForeignPolicy, Sampler
from simherd.exporting.spaces import EnvLayout, normalized
from simherd.specs import describe_actions

_ACTING_METHODS = ("get_action", "get_action_and_value", "forward")
_LEAVING_OBSERVATIONS_ALONE = (
    wrappers.ClipAction,
    wrappers.ClipReward,
    wrappers.DictInfoToList,
    wrappers.NormalizeReward,
    wrappers.RecordEpisodeStatistics,
    wrappers.TransformReward,
)
_TO_AND_FROM_TORCH = "NumpyToTorch"


class ModulePolicy(ForeignPolicy):
    """Calls the module as its training did, with `Sampler` in place of torch's distributions."""

    def __init__(self, module: nn.Module, source: Any, memory_size: int, is_greedy: bool) -> None:
        """`source` is a behavior's spec, or the vector environment that the module trained in."""
        super().__init__()
        self.module = module
        self.memory_size, self.is_greedy = memory_size, is_greedy
        self.layout: EnvLayout | None = None
        self._normalizers: list[Any] = []
        if isinstance(source, BehaviorSpec):
            self.spec = source
        else:
            self.layout = self._layout_of(source)
            self.spec, self.has_scores = self.layout.spec, self.layout.has_scores

    def _layout_of(self, env: Any) -> EnvLayout:
        while isinstance(env, VectorWrapper):
            if type(env) is wrappers.NormalizeObservation:
                self._normalizers.insert(0, env)
            elif not (
                type(env) in _LEAVING_OBSERVATIONS_ALONE or type(env).__name__ == _TO_AND_FROM_TORCH
            ):
                raise ExportError(
                    f"The graph cannot reproduce the wrapper {type(env).__name__}. Do its work in "
                    "the module, and pass the environment inside it."
                )
            env = env.env
        singles = getattr(env, "__dict__", {}).get("envs", ())
        if isinstance(env, VectorEnv):
            return EnvLayout(env.single_observation_space, env.single_action_space, singles)
        if hasattr(env, "num_envs") and not hasattr(env, "venv"):  # A VecEnv with no wrapper.
            return EnvLayout(env.observation_space, env.action_space, singles)
        if hasattr(env, "venv"):
            raise ExportError(
                f"The wrapper {type(env).__name__} goes into the graph only for a model of "
                "Stable-Baselines3. Do its work in the module, and pass the environment inside it."
            )
        raise ExportError(
            "A torch module needs the behavior's spec as the third argument, or the vector "
            f"environment that it trained in, not a {type(env).__name__}. For example: "
            "export_onnx(module, path, env.behavior_specs[name])."
        )

    def act(
        self, observations: list[Tensor], memory: Tensor | None, sampler: Sampler
    ) -> tuple[Tensor | None, Tensor | None]:
        keys: list[Any] = [f"obs_{index}" for index in range(len(observations))]
        if self.layout:
            observed = self.layout.observed(observations)
            keys, observations = list(observed), list(observed.values())
        for wrapper in self._normalizers:
            deviation = np.sqrt(wrapper.obs_rms.var + wrapper.epsilon)
            observations = [normalized(observations[0], wrapper.obs_rms.mean, deviation)]
        with _drawing_from(sampler):
            if hasattr(self.module, "in_keys"):
                outputs, memory = self._call_torchrl(observations, sampler), None
            else:
                outputs, memory = self._call(dict(zip(keys, observations, strict=True)), memory)
            continuous = self._read_actions([*_flattened(outputs)], sampler)
        if continuous is not None and self.layout and hasattr(self.layout.action_space, "low"):
            return self.layout.unit_actions(continuous), memory
        return None if continuous is None else continuous.clamp(-1, 1), memory

    def _call(
        self, observations: dict[Any, Tensor], memory: Tensor | None
    ) -> tuple[list[Any], Tensor | None]:
        name = next(each for each in _ACTING_METHODS if hasattr(self.module, each))
        method: Callable[..., Any] = getattr(self.module, name)
        given: list[Any] = [*observations.values()]
        if len(given) > 1 and _required_arguments(method) == 1 + (memory is not None):
            given = [observations if self.layout else given]
        if memory is not None and _required_arguments(method) == len(given) + 2:
            # CleanRL's LSTM takes (hidden, cell), each [1, batch, units], and which episodes begin.
            state = tuple(half[None] for half in memory.chunk(2, 1))
            actions, *_, state = method(*given, state, torch.zeros_like(memory[:, 0]))
            return [actions], torch.cat([half[0] for half in state], 1)
        result = (self.module if name == "forward" else method)(
            *given, *[memory] * (memory is not None)
        )
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if memory is not None:
            after = outputs.pop()
            if not (outputs and isinstance(after, Tensor) and after.shape == memory.shape):
                raise ExportError(
                    "With memory_size, the policy takes the memory as its last argument, and must "
                    f"return the next as its last result, both as [batch, {self.memory_size}]."
                )
            memory = after
        return outputs if name == "forward" else outputs[:1], memory

    def _call_torchrl(self, observations: list[Tensor], sampler: Sampler) -> list[Any]:
        from tensordict import TensorDict
        from tensordict.nn import InteractionType, set_interaction_type

        module: Any = self.module
        masks = [key for key in module.in_keys if _last_part(key) in ("action_mask", "mask")]
        keys = [key for key in module.in_keys if key not in masks]
        if len(keys) != len(observations) or self.memory_size:
            raise ExportError(
                f"The policy reads {keys}, but Unity feeds {len(observations)} sensors, in their "
                "order. Wrap it in a module that takes those, and any memory as one tensor."
            )
        names = [sensor.name for sensor in self.spec.observation_specs]
        if sorted(map(_last_part, keys)) == sorted(names):
            keys.sort(key=lambda key: names.index(_last_part(key)))
        rows, width = observations[0].shape[0], sum(self.spec.action_spec.discrete_branches)
        data = TensorDict(dict(zip(keys, observations, strict=True)))
        data.update({key: torch.ones(rows, width, dtype=torch.bool) for key in masks})
        by_name = {_last_part(key): key for key in module.out_keys}
        has_values = "action_value" in by_name
        self.is_greedy |= has_values
        is_probabilistic = any(hasattr(each, "get_dist") for each in module.modules())
        kind = InteractionType.RANDOM if is_probabilistic else InteractionType.DETERMINISTIC
        with set_interaction_type(kind):
            data = module(data)
        if has_values:
            return [data[by_name["action_value"]]]
        return [data[key] for name, key in by_name.items() if name.endswith("action")]

    def _read_actions(self, outputs: list[Any], sampler: Sampler) -> Tensor | None:
        """Returns the continuous actions, and gives any logits to the sampler."""
        actions = self.spec.action_spec
        tensors: list[Tensor] = []
        integers: list[Tensor] = []
        drawn = [each.sample() if isinstance(each, Distribution) else each for each in outputs]
        for each in drawn:
            if isinstance(each, Tensor):
                kind = tensors if each.is_floating_point() else integers
                kind.append(each.reshape(each.shape[0], -1))
        if sampler.logits:
            _require_one_draw_for_each_branch(sampler.sizes, self._branches)
            sampler.returned_choices = integers or ([] if actions.continuous_size else tensors[:1])
        size, logits = actions.continuous_size, sum(actions.discrete_branches)
        widths = [int(each.shape[1]) for each in tensors]
        if self.has_scores:
            size, logits = size + logits, 0
        if sampler.logits or (size and logits == actions.discrete_size):
            logits = 0
        # A value estimate may follow. With one action, that could as well be its deviation.
        is_clear = size + logits > 1 or any(isinstance(each, Distribution) for each in outputs)
        if len(widths) > 1 and widths[-1] == 1 and sum(widths[:-1]) == size + logits and is_clear:
            del tensors[-1], widths[-1]
        if sampler.logits and not size:
            return None
        if sum(widths) != size + logits:
            found = ", ".join(map(_describe_result, drawn))
            raise ExportError(
                f"The behavior has {describe_actions(actions)}, but the policy returns {found} for "
                "each agent. Return the continuous actions and then the logits of all branches, "
                "as float tensors or as torch distributions."
            )
        joined = torch.cat(tensors, 1)
        if logits:
            sampler.choose(joined[:, size:])
        return joined[:, :size] if size else None


def _flattened(result: Any) -> Iterator[Any]:
    """Also opens the dict that the adapters take from a behavior with both kinds of action."""
    if isinstance(result, dict) and result.keys() == {"continuous", "discrete"}:
        result = result["continuous"], result["discrete"]
    if isinstance(result, tuple | list):
        for each in result:
            yield from _flattened(each)
    else:
        yield result


def _describe_result(result: object) -> str:
    if not isinstance(result, Tensor):
        return f"a {type(result).__name__}"
    return f"{list(result.shape[1:]) or [1]}{'' if result.is_floating_point() else ' integers'}"


def _require_one_draw_for_each_branch(sizes: list[int], branches: list[int]) -> None:
    if sizes != branches:
        raise ExportError(
            f"The policy draws from Categoricals of the sizes {sizes}, but the behavior has the "
            f"discrete branches {branches}. Draw once for each branch, in their order."
        )


@contextlib.contextmanager
def _drawing_from(sampler: Sampler) -> Iterator[None]:
    """Checks of a distribution's arguments would read their numbers, which a model cannot."""

    def normal(self: Normal, sample_shape: object = ()) -> Tensor:
        return sampler.normal(self.loc, self.scale)

    def choose(self: Categorical, sample_shape: object = ()) -> Tensor:
        return sampler.choose(self.logits)

    with (
        mock.patch.multiple(Normal, sample=normal, rsample=normal),
        mock.patch.object(Categorical, "sample", choose),
        mock.patch.object(Distribution, "_validate_args", False),
    ):
        yield


def _required_arguments(method: Callable[..., Any]) -> int:
    parameters = inspect.signature(method).parameters.values()
    return sum(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        for each in parameters
    )


def _last_part(key: str | tuple[str, ...]) -> str:
    return key if isinstance(key, str) else key[-1]
