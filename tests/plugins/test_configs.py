"""How a config names plug-ins, and what it is told if they cannot be used."""

import enum
import shutil
import sys
from pathlib import Path

import pytest

from simherd import SettingsError
from simherd.registries import ALGORITHMS
from simherd.settings import dump_yaml, load_settings


def load(*lines):
    Path("c.yaml").write_text("default_settings:\n" + "".join(f"  {line}\n" for line in lines))
    return load_settings(Path("c.yaml"))


def test_arguments_keep_their_yaml_types_and_survive_being_stored(project):
    note = "{a: [1, 2.5, 1e-3], b: '7', c: null, d: true, e: text}"
    settings = load(
        "trainer_type: mine.py:OwnPPO",
        "hyperparameters: {sizes: [3, 4], pair: [2, b]}",
        "network_settings:",
        "  encoder: mine:Encoder",
        f"  encoder_args: {{note: {note}}}",
        "  hidden_units: [32, 16, 8]",
    ).settings
    own = settings.default_settings
    expected = {"a": [1, 2.5, 0.001], "b": "7", "c": None, "d": True, "e": "text"}
    assert own.network_settings.encoder_args == {"note": expected}
    assert (own.hyperparameters.sizes, own.hyperparameters.pair) == ([3, 4], (2, "b"))
    assert own.network_settings.widths == (32, 16, 8)
    project.config.write_text(dump_yaml(settings))
    again = load_settings(project.config)
    assert (again.settings, again.warnings) == (settings, [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trainer_type: nowhere:DQN", "no module nowhere in .*Check the name"),
        ("trainer_type: dqn:DQM", r"dqn.py defines no DQM. Did you mean DQN\?"),
        ("trainer_type: mine:Encoder", "derives from simherd.plugins.Algorithm"),
        ("trainer_type: mine:Unfinished", "lacks add, .*update, settings_model, is_on_policy"),
        ("trainer_type: mine:OwnPPO", "sizes: is required"),
        ("reward_signals: {'mine:FewArguments': {}}", "must take spec, settings, generator, demos"),
        ("trainer_type: __main__:Mine", "Only the script that defines"),
        ("reward_signals: {'mine:Encoder': {}}", "derives from simherd.plugins.RewardSignal"),
        ("reward_signals: {'count_reward:CountReward': {bits: 99}}", "must be at most 24"),
        ("reward_signals: {'count_reward:CountReward': {bit: 9}}", "Did you mean `bits`"),
        ("network_settings: {encoder: Encoder}", "Write module:Class"),
        ("network_settings: {encoder: resnet}", "Write `vis_encode_type: resnet`"),
        ("network_settings: {encoder: 'subprocess:Popen'}", "derives from torch.nn.Module"),
        ("network_settings: {encoder: 'mine:NeedsDepth'}", "needs the argument `depth`"),
        ("network_settings: {encoder: 'mine:Encoder', encoder_args: {dropuot: 0}}", "`dropout`"),
        ("network_settings: {encoder_args: {depth: 2}}", "needs an `encoder`"),
        ("network_settings: {hidden_units: [8, 0]}", "widths of at least 1"),
        ("network_settings: {hidden_units: [8, many]}", "not a number"),
        ("network_settings: {activation: softsign}", "is not one of swish"),
    ],
)
def test_a_mistake_is_reported_with_its_line(line, words, project):
    with pytest.raises(SettingsError, match=rf"^c\.yaml:[12]: (?s:.*){words}"):
        load(line)


@pytest.mark.parametrize("code", ["import not_installed", "def broken(:", "raise SystemExit(3)"])
def test_a_module_that_fails_on_import_shows_the_users_traceback(code, project):
    Path("faulty.py").write_text(f"\n{code}\n")
    with pytest.raises(SettingsError, match="your module faulty failed") as refused:
        load("trainer_type: faulty:Mine")
    assert 'faulty.py", line 2' in str(refused.value)
    assert "importlib" not in str(refused.value)


def test_settings_that_have_no_effect_are_warned_of(project):
    network = "encoder: 'mine:Encoder', vis_encode_type: resnet, hidden_units: [4], num_layers: 3"
    warnings = load(f"network_settings: {{{network}}}").warnings
    assert [each.split(": ")[1].rpartition(".")[2] for each in warnings] == [
        "num_layers",
        "vis_encode_type",
    ]


def test_a_module_may_have_the_name_of_a_key(project):
    shutil.copy("count_reward.py", "curiosity.py")
    loaded = load("reward_signals:", "  curiosity:CountReward:", "    bits: 3")
    assert loaded.settings.default_settings.reward_signals["curiosity:CountReward"].bits == 3


def test_a_module_may_not_have_the_name_of_one_of_pythons(project):
    shutil.copy("count_reward.py", "signal.py")
    with pytest.raises(SettingsError, match="Rename yours, such as to my_signal"):
        load("reward_signals: {'signal:CountReward': {}}")


def test_a_dict_may_have_a_class_as_its_key(project):
    sys.path.insert(0, "")
    from count_reward import CountReward

    bits = enum.Enum("Bits", {"few": 3}).few
    loaded = load_settings({"default_settings": {"reward_signals": {CountReward: {"bits": bits}}}})
    assert loaded.settings.default_settings.reward_signals["count_reward:CountReward"].bits == 3


def test_an_installed_package_names_its_plug_ins_by_entry_points(project):
    (info := Path("site/agents-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: agents\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[simherd.algorithms]\ndqn = agents:DQN\n")
    shutil.move("dqn.py", "site/agents.py")
    sys.path.append(str(info.parent.absolute()))
    settings = load("trainer_type: dqn", "hyperparameters: {final_epsilon: 0.5}").settings
    assert settings.default_settings.hyperparameters.final_epsilon == 0.5
    assert ALGORITHMS["dqn"].__module__ == "agents"


def test_a_stored_config_runs_no_code_that_came_with_its_run(project):
    (project.run / "run_logs").mkdir(parents=True)
    (project.run / "theirs.py").write_text("open('ran', 'w')")
    stored = project.run / "configuration.yaml"
    stored.write_text("default_settings: {trainer_type: 'results.ppo.theirs:Mine'}")
    with pytest.raises(SettingsError, match="from inside the run"):
        load_settings(stored)
    assert not Path("ran").exists()
