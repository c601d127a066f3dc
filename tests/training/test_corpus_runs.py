"""Other people's configs train, with only sizes, step counts, paths and the device replaced."""

import json
import os
import re
from pathlib import Path

import onnxruntime
import pytest

from simherd.registries import VISUAL_ENCODERS
from simherd.settings import load_settings
from unity_stub.record import record_demo

pytestmark = pytest.mark.slow

ACCEPTED = [
    path
    for path in sorted(Path(os.environ.get("SIMHERD_CORPUS", "none")).glob("configs/*/*.yaml"))
    if "resolved" in json.loads(path.with_suffix(".expected.json").read_text("utf-8"))
]
SHAPE = ["--continuous", "1", "--branches", "2", "--episode-length", "5"]


def shrunk(value, demo):
    sizes = {"hidden_units": 8, "encoding_size": 8, "memory_size": 4, "sequence_length": 2}
    sizes |= {"batch_size": 32, "buffer_size": 64, "samples_per_update": 32, "buffer_init_steps": 0}
    steps = {"max_steps": 150, "steps_per_update": 4, "reward_signal_steps_per_update": 40}
    paths = {"demo_path": demo, "init_path": None, "initialize_from": None, "resume": False}
    replaced = sizes | steps | paths | {"num_envs": 1, "device": "cpu", "team_change": 60}
    if not isinstance(value, dict):
        return value
    return {k: replaced[k] if k in replaced and v else shrunk(v, demo) for k, v in value.items()}


@pytest.mark.parametrize("path", ACCEPTED, ids=lambda path: path.stem)
def test_it_trains_through_an_update_and_exports(project, path):
    settings = load_settings(path).settings
    encoders = re.findall(r'"vis_encode_type": "(\w+)"', json.dumps(settings.to_dict()))
    side = max(VISUAL_ENCODERS[encoder].smallest_side for encoder in encoders)
    shape = [*SHAPE, "--camera", f"{side}x{side}"]
    demo = record_demo("load", project.folder / "expert.demo", episodes=4, flags=shape)
    project.config.write_text(json.dumps(shrunk(settings.to_dict(), str(demo))))
    names = list(settings.behaviors) or ["Unlisted"]
    stub = [*shape, "--agents", 4, "--group-size", 2]
    stub += [word for name in names for word in ("--behavior-name", name)]
    if any(settings.for_behavior(name).self_play for name in names):
        stub += ["--teams", 2]
    project.train("--run-id", "ppo", scene="load", stub=stub)
    for name in names:
        assert all(state["steps"] for state in project.checkpoint(name)["optimizers"].values())
        onnxruntime.InferenceSession(project.run / f"{name}.onnx")
