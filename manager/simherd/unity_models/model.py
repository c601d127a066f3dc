"""An .onnx of simherd or ML-Agents, fed and read as Unity does it."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionSpec, ActionTuple, BehaviorSpec, DecisionSteps

from simherd.errors import SettingsError
from simherd.herd.system.limits import memory_limit
from simherd.specs import Array
from simherd.unity import entity_layout

MODEL_FORMAT = 3
_FATAL_ONLY = 4
_MOST_INPUT_VALUES = 1 << 26


@functools.cache
def runtime() -> Any:
    """Loads onnxruntime, and makes all models compute within one memory pool of limited size."""
    # Otherwise it reports to Microsoft, and writes an id into the home folder.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    on_cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    pool = onnxruntime.OrtArenaCfg({"max_mem": memory_limit() // 2})
    onnxruntime.create_and_register_allocator(on_cpu, pool)
    return onnxruntime


def open_session(content: bytes, optimizes: bool = True) -> Any:
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Folding would compute parts of the graph outside the pool.
    return onnxruntime.InferenceSession(
        content, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"]
    )


def is_known_input(name: str) -> bool:
    return name.startswith("obs_") or name in ("action_masks", "recurrent_in")


def _reason(error: Exception) -> str:
    if "is smaller than requested bytes" in str(error):
        return "it needs more than half of this machine's memory."
    return str(error)[:200]


class Model:
    """Runs one .onnx, after checking that it keeps ML-Agents' contract."""

    def __init__(self, content: bytes, label: str, deterministic: bool) -> None:
        self.label = label
        self._content = content
        try:
            self._session = open_session(content)
            self._inputs = {each.name: each.shape[1:] for each in self._session.get_inputs()}
            constants = self._constants()
            self.memory_size = int(constants["memory_size"].item())
            if self.memory_size != math.prod(self._inputs.get("recurrent_in", [0])):
                raise ValueError("its memory_size is not that of its input recurrent_in.")
            continuous = constants.get("continuous_action_output_shape", np.zeros(1))
            self._continuous = int(continuous.item())
            branches = constants.get("discrete_action_output_shape", np.zeros(0))
            self._branches = [int(size) for size in branches.ravel()]
        except SettingsError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base.
            raise SettingsError(
                f"{label} is not a usable .onnx: {_reason(error)} Copy it again, or export it anew."
            ) from error
        prefix = "deterministic_" if deterministic else ""
        wanted = {"continuous": self._continuous, "discrete": sum(self._branches)}
        self._outputs = {kind: f"{prefix}{kind}_actions" for kind, size in wanted.items() if size}
        if missing := [name for name in self._outputs.values() if name not in constants]:
            raise SettingsError(f"{label} has no output {missing[0]}. Go without --deterministic.")
        if self.memory_size:
            self._outputs["memory"] = "recurrent_out"

    @property
    def observation_shapes(self) -> dict[int, tuple[int, ...]]:
        """By the sensor's index."""
        names = (name for name in self._inputs if name.removeprefix("obs_").isdecimal())
        return dict(sorted((int(name[4:]), tuple(self._inputs[name])) for name in names))

    @property
    def action_spec(self) -> ActionSpec:
        return ActionSpec(self._continuous, tuple(self._branches))

    @functools.cached_property
    def expects_scrambled_entities(self) -> bool | None:
        """Whether it was made for the Buffer Sensor of package 2.x. None if it has none."""
        if not any(len(shape) == 2 for name, shape in self._inputs.items() if "obs_" in name):
            return None
        import onnx

        return entity_layout.expects_scrambled(onnx.load_model_from_string(self._content))

    def difference_from(self, spec: BehaviorSpec) -> str | None:
        """Describes how the model does not fit a behavior, as Unity's Inspector would, if so."""
        sensors = {f"obs_{i}": list(each.shape) for i, each in enumerate(spec.observation_specs)}
        own = {name: shape for name, shape in self._inputs.items() if name.startswith("obs_")}
        for name in sorted(sensors.keys() | own.keys()):
            if own.get(name) != sensors.get(name) and sensors.get(name) != [0]:
                there, here = own.get(name, "absent"), sensors.get(name, "absent")
                return f"{name} is {there} in the model, and {here} in the build"
        actions = spec.action_spec.continuous_size, list(spec.action_spec.discrete_branches)
        if actions != (self._continuous, self._branches):
            return (
                f"it has {self._continuous} continuous actions and branches {self._branches}, "
                f"not {actions[0]} and {actions[1]}"
            )
        return None

    def act(
        self, decisions: DecisionSteps, memory: Array, package: str | None = None
    ) -> tuple[ActionTuple, Array]:
        """Runs the model as that Unity `package` would, and returns the actions and new memory.

        `memory` has the shape [agents, memory_size].
        """
        feed = {}
        for index, values in enumerate(decisions.obs):
            if values.ndim == 3 and entity_layout.scrambles_entities(package):
                values = entity_layout.scrambled(values)
            feed[f"obs_{index}"] = values / np.float32(255) if values.dtype == np.uint8 else values
        if decisions.action_mask:
            feed["action_masks"] = (~np.concatenate(decisions.action_mask, 1)).astype(np.float32)
        feed["recurrent_in"] = memory[:, None]
        try:
            inputs = {name: feed[name] for name in self._inputs}
            results = self._session.run([*self._outputs.values()], inputs)
            given = dict(zip(self._outputs, results, strict=True))
            actions = ActionTuple(given.get("continuous"), given.get("discrete"))
            return actions, given.get("memory", memory).reshape(memory.shape)
        except Exception as error:
            raise SettingsError(
                f"{self.label} fails on a step with {len(memory)} agents, as it would in Unity: "
                f"{_reason(error)} Export it anew."
            ) from error

    def _constants(self) -> dict[str, Array]:
        """Reads the model's constant outputs, by running it on dummy inputs."""
        names = [output.name for output in self._session.get_outputs()]
        is_known = all(map(is_known_input, self._inputs))
        if is_known and {"version_number", "memory_size"} <= set(names):
            if not all(isinstance(size, int) for shape in self._inputs.values() for size in shape):
                raise ValueError("an input has no fixed size.")
            if sum(map(math.prod, self._inputs.values())) > _MOST_INPUT_VALUES:
                raise ValueError(f"it takes more than {_MOST_INPUT_VALUES:,} values an agent.")
            feed = {name: np.ones((1, *shape), np.float32) for name, shape in self._inputs.items()}
            outputs = dict(zip(names, self._session.run(None, feed), strict=True))
            if outputs["version_number"].item() == MODEL_FORMAT:
                return outputs
        raise SettingsError(
            f"{self.label} is no model for ML-Agents' package 2.0 or later: its inputs are "
            f"{', '.join(self._inputs)}. Export it anew. For a policy from Stable-Baselines3 or "
            "plain torch, use simherd.export_onnx(policy, path) in place of torch.onnx.export."
        )
