import json
import sys

import pytest

from simherd import SettingsError, train
from tests.support import read_jsonl
from tests.training.runs import Project

PLUGIN = """
import json
from mlagents.trainers.settings import RunOptions
from mlagents.trainers.stats import StatsSummary, StatsWriter
from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod

class Writer(StatsWriter):
    def __init__(self, options: RunOptions):
        self.path, self.entropies = f"{options.checkpoint_settings.write_path}/mine.jsonl", []
        self.note(options.as_dict()["engine_settings"]["time_scale"], list(options.behaviors))

    def note(self, *things):
        with open(self.path, "a") as file:
            print(json.dumps(things), file=file)

    def add_property(self, category, property_type, value):
        self.note(category, property_type.name, value["max_steps"])

    def on_add_stat(self, category, key, value, aggregation=StatsAggregationMethod.AVERAGE):
        self.entropies += [value] * (key == "Policy/Entropy")

    def write_stats(self, category, values, step):
        entropy = values["Policy/Entropy"]
        self.note(step, entropy.num, entropy.full_dist == self.entropies[-250:])

def writers(options):
    return [Writer(options)]

def outdated(options):
    from mlagents.trainers.stats import TensorboardWriter
"""


@pytest.mark.slow
def test_an_ml_agents_plugin_gets_the_statistics_or_is_named(tmp_path):
    (tmp_path / "old_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "old_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: old-plugin\nVersion: 1\n")
    entries = "[mlagents.stats_writer]\ngood = old_plugin:writers\nbad = old_plugin:outdated\n"
    (info / "entry_points.txt").write_text(entries)
    project = Project(tmp_path)
    with project.command(environment={"PYTHONPATH": str(tmp_path)}) as command:
        assert command.finish() == 0
    assert read_jsonl(project.run / "mine.jsonl") == [
        [20, ["3DBall"]],
        ["3DBall", "HYPERPARAMETERS", 1000],
        *([step, 250, True] for step in (250, 500, 750, 1000)),
    ]
    assert "writer bad (old_plugin:outdated) is switched off" in command.stderr
    assert "TensorboardWriter has no counterpart" in command.stderr


def history_of(file):
    """Reads an offline run: blocks of records, each with a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768 or 32768) < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # Whole, or the last part.
            items, parts = Record.FromString(parts).history.item, b""
            if items:
                rows.append(
                    {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}
                )
    return rows


@pytest.mark.slow
def test_weights_and_biases_gets_the_summaries_and_a_resume_continues_its_run(tmp_path):
    project = Project(tmp_path)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for flags in ([], ["--resume", "--set", "behaviors.3DBall.max_steps=1500"]):
        with project.command("--wandb", "games", *flags, environment=offline) as command:
            assert command.finish() == 0
        assert "switched off" not in command.stderr
    first, second = sorted(project.run.glob("run_logs/wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    rows = history_of(first) + history_of(second)
    assert [row["3DBall/Step"] for row in rows] == [250, 500, 750, 1000, 1250, 1500]
    assert all(1 < row["3DBall/Policy/Entropy"] < 2 for row in rows)


def test_without_the_library_the_flag_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SettingsError, match="pip install wandb"):
        train(env="stub:balance", wandb="games")
