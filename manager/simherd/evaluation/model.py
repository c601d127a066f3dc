"""An .onnx of simherd or ML-Agents, fed and read as Unity does it."""

from __future__ import annotations

import numpy as np
import onnxruntime
from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps

from simherd.errors import SettingsError
from simherd.specs import Array

_MODEL_FORMAT = 3
_ERRORS_ONLY = 3


class Model:
    def __init__(self, content: bytes, label: str, deterministic: bool) -> None:
        self.label = label
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _ERRORS_ONLY
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common base.
            raise SettingsError(
                f"{label} is not a usable .onnx: {str(error)[:200]} Copy it again (a Git LFS "
                "pointer needs `git lfs pull`), or export it anew."
            ) from error
        self._inputs = {each.name: each.shape[1:] for each in self._session.get_inputs()}
        constants = self._constants()
        self.memory_size = int(constants["memory_size"].item())
        self._continuous = int(constants.get("continuous_action_output_shape", np.zeros(1)).item())
        self._branches = (
            constants.get("discrete_action_output_shape", np.zeros(0)).ravel().astype(int).tolist()
        )
        prefix = "deterministic_" if deterministic else ""
        wanted = {"continuous": self._continuous, "discrete": sum(self._branches)}
        self._outputs = {kind: f"{prefix}{kind}_actions" for kind, size in wanted.items() if size}
        if missing := [name for name in self._outputs.values() if name not in constants]:
            raise SettingsError(f"{label} has no output {missing[0]}. Go without --deterministic.")
        if self.memory_size:
            self._outputs["memory"] = "recurrent_out"

    def difference_from(self, spec: BehaviorSpec) -> str | None:
        """What Unity's Inspector would warn of."""
        sensors = {f"obs_{i}": list(each.shape) for i, each in enumerate(spec.observation_specs)}
        own = {name: shape for name, shape in self._inputs.items() if name.startswith("obs_")}
        for name in sorted(sensors.keys() | own.keys()):
            if own.get(name) != sensors.get(name) and sensors.get(name) != [0]:
                there, here = own.get(name, "absent"), sensors.get(name, "absent")
                return f"{name} is {there} there, and {here} here"
        actions = spec.action_spec.continuous_size, list(spec.action_spec.discrete_branches)
        if actions != (self._continuous, self._branches):
            return (
                f"it has {self._continuous} continuous actions and branches {self._branches}, "
                f"not {actions[0]} and {actions[1]}"
            )
        return None

    def act(self, decisions: DecisionSteps, memory: Array) -> tuple[ActionTuple, Array]:
        """`memory` is [agents, memory_size], before and after."""
        feed = {
            f"obs_{index}": values / np.float32(255) if values.dtype == np.uint8 else values
            for index, values in enumerate(decisions.obs)
        }
        if decisions.action_mask:
            feed["action_masks"] = (~np.concatenate(decisions.action_mask, 1)).astype(np.float32)
        feed["recurrent_in"] = memory[:, None]
        results = self._session.run([*self._outputs.values()], {k: feed[k] for k in self._inputs})
        given = dict(zip(self._outputs, results, strict=True))
        actions = ActionTuple(given.get("continuous"), given.get("discrete"))
        return actions, given.get("memory", memory).reshape(memory.shape)

    def _constants(self) -> dict[str, Array]:
        """From a run on blank inputs."""
        names = [output.name for output in self._session.get_outputs()]
        is_known = all(
            name.startswith("obs_") or name in ("action_masks", "recurrent_in")
            for name in self._inputs
        )
        if is_known and {"version_number", "memory_size"} <= set(names):
            feed = {name: np.ones((1, *shape), np.float32) for name, shape in self._inputs.items()}
            outputs = dict(zip(names, self._session.run(None, feed), strict=True))
            if outputs["version_number"].item() == _MODEL_FORMAT:
                return outputs
        raise SettingsError(
            f"{self.label} is no model for ML-Agents' package 2.0 or later: its inputs are "
            f"{', '.join(self._inputs)}. Export it anew."
        )
