"""Stores small runs of the installed simherd, which every later release must open.

Run it once for each release, with that release installed: `python write_runs.py COMMIT`.
"""

import json
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_SMALL = {"hidden_units": 8, "num_layers": 1}
_ON_POLICY = {"buffer_size": 128, "batch_size": 32, "num_epoch": 1}


def _lesson(name, value, threshold):
    criteria = {"measure": "progress", "behavior": "Vault", "threshold": threshold}
    return {"name": name, "value": value, "completion_criteria": criteria}


_LESSONS = [_lesson("One", 1, 0.3), _lesson("Two", 2, 0.99), {"name": "Three", "value": 3}]

# By run id: the scene and its flags, the behavior's settings, and any other keys of the config.
RUNS = {
    "ppo-lessons-curiosity": (
        ["vault"],
        {"reward_signals": {"extrinsic": {}, "curiosity": {"network_settings": _SMALL}}},
        {"environment_parameters": {"code_length": {"curriculum": _LESSONS}}},
    ),
    "sac-buffer": (
        ["balance"],
        {
            "trainer_type": "sac",
            "hyperparameters": {
                "buffer_size": 1000,
                "batch_size": 32,
                "steps_per_update": 50,
                "save_replay_buffer": True,
            },
        },
        {},
    ),
    "poca": (["rescue"], {"trainer_type": "poca"}, {}),
    "self-play": (
        ["duel"],
        {"self_play": {"save_steps": 150, "swap_steps": 100, "team_change": 300, "window": 3}},
        {},
    ),
    "camera-memory": (
        ["load", "--camera", "20x20", "--branches", "3", "--episode-length", "20"],
        {"network_settings": _SMALL | {"memory": {"memory_size": 8, "sequence_length": 4}}},
        {},
    ),
}


def write_run(run_id, archive):
    (scene, *flags), own, others = RUNS[run_id]
    behavior = {
        "trainer_type": "ppo",
        "max_steps": 600,
        "summary_freq": 200,
        "checkpoint_interval": 300,
        "time_horizon": 8,
        "hyperparameters": _ON_POLICY,
        "network_settings": _SMALL | {"normalize": True},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "c.yaml").write_text(json.dumps({"default_settings": behavior | own} | others))
        command = [sys.executable, "-m", "simherd", "learn", "c.yaml", "--run-id", run_id]
        command += ["--seed", "1", "--env", f"stub:{scene}"]
        subprocess.run(command + ["--env-args", *flags] * bool(flags), cwd=folder, check=True)
        with tarfile.open(archive, "w:xz") as stored:
            stored.add(Path(folder, "results"), "results", filter=_without_machine)


def _without_machine(member):
    """An event file's name holds that of the machine."""
    member.name = member.name.replace(f".{platform.node()}.", ".host.")
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    target = Path(__file__).parent / sys.argv[1]
    target.mkdir()
    for each in RUNS:
        write_run(each, target / f"{each}.tar.xz")
