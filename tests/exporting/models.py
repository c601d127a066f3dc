"""Behaviors to export for, and ways to run and check the models."""

import json

import numpy as np
import onnx
import onnxruntime
from mlagents_envs.base_env import ActionSpec, BehaviorSpec

from simherd.cli.main import main
from simherd.recording.format import sensor_spec

PACKAGES = ["2.0.1", "2.3.0-exp.3", "3.0.0-exp.1", "3.0.0", "4.0.0"]


def behavior(*shapes, continuous=2, branches=()):
    sensors = [sensor_spec(f"sensor{index}", shape) for index, shape in enumerate(shapes)]
    return BehaviorSpec(sensors, ActionSpec(continuous, branches))


def run(path, *observations, allowed=None, memory=None):
    """Feeds a model as Unity does, and returns its outputs by name."""
    session = onnxruntime.InferenceSession(path)
    feed = {f"obs_{index}": values for index, values in enumerate(observations)}
    for each in session.get_inputs():
        blank = np.zeros((len(observations[0]), *each.shape[1:]))
        if each.name == "action_masks":
            feed[each.name] = blank + 1 if allowed is None else allowed
        elif each.name == "recurrent_in":
            feed[each.name] = blank if memory is None else memory
    feed = {name: np.asarray(values, np.float32) for name, values in feed.items()}
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def checked(capsys, path, *flags):
    """Runs `simherd check`, and returns its exit code and all that is not ok."""
    capsys.readouterr()
    code = main(["check", str(path), "--json", *map(str, flags)])
    checks = json.loads(capsys.readouterr().out)["checks"]
    return code, [each for each in checks if each["status"] != "ok"]
