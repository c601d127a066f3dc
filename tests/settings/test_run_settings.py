"""Inheritance between behaviors, and the record of a run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from simherd.errors import SettingsError
from simherd.settings import BehaviorSettings, SACHyperparameters, dump_yaml, load_settings

DEFAULTS = """\
default_settings:
  hyperparameters: {batch_size: 32, beta: 0.1}
  network_settings: {hidden_units: 16, memory: {sequence_length: 8}}
behaviors:
"""


def test_a_behavior_inherits_key_by_key(load):
    own = "  A: {network_settings: {memory: null}, reward_signals: {curiosity: {}}}\n"
    run = load(DEFAULTS + own).settings
    a = run.for_behavior("A")
    assert (a.network_settings.hidden_units, a.network_settings.memory) == (16, None)
    assert list(a.reward_signals) == ["extrinsic", "curiosity"]
    assert run.for_behavior("Unlisted") == run.default_settings


def test_an_empty_value_inherits_unless_its_key_can_be_null(load):
    defaults = "default_settings: {max_steps: 7, init_path: a.pt}\n"
    a = load(defaults + "behaviors: {A: {max_steps: , init_path: }}").settings.for_behavior("A")
    assert (a.max_steps, a.init_path) == (7, None)


def test_without_default_settings_listed_signals_replace_extrinsic(load):
    run = load("behaviors: {A: {reward_signals: {curiosity: {encoding_size: 9}}}}").settings
    ((name, signal),) = run.for_behavior("A").reward_signals.items()
    assert (name, signal.network_settings.hidden_units) == ("curiosity", 9)


def test_sac_under_ppo_defaults_inherits_what_it_knows(load):
    run = load(DEFAULTS + "  A: {trainer_type: sac}\n").settings
    assert run.for_behavior("A").hyperparameters == SACHyperparameters(batch_size=32)


def test_schedules_follow_the_behaviors_own_and_say_so(load):
    loaded = load(DEFAULTS + "  A: {hyperparameters: {learning_rate_schedule: constant}}\n")
    assert loaded.settings.for_behavior("A").hyperparameters.beta_schedule == "constant"
    assert "where mlagents-learn keeps" in loaded.warnings[0]


def test_even_checkpoints_divide_the_run(load):
    run = load("behaviors: {A: {even_checkpoints: true, max_steps: 1003}}").settings
    assert run.for_behavior("A").checkpoint_interval == 200


def test_an_unlisted_behavior_is_refused_with_the_near_miss(load):
    run = load("behaviors: {3DBall: {}, 007: {}}").settings
    with pytest.raises(SettingsError, match=r"'3dball', .* lists '3DBall', '007'\. If '3DBall'"):
        run.for_behavior("3dball")


def test_an_entry_named_with_its_team_still_applies(load):
    loaded = load("behaviors: {'A?team=0': {max_steps: 7}}")
    assert loaded.settings.for_behavior("A").max_steps == 7
    assert "Remove ?team=" in loaded.warnings[0]


def test_without_a_file_every_behavior_gets_the_defaults_also_from_its_record(load):
    run = load_settings(None).settings
    again = load(dump_yaml(run))
    assert (again.settings, again.warnings) == (run, [])
    assert again.settings.for_behavior("Any") == BehaviorSettings()


def test_the_record_lists_hyperparameters_in_the_order_of_mlagents_learn(load):
    record = load("behaviors: {A: {}, B: {trainer_type: sac}}").settings.to_dict()
    ppo, sac = (" ".join(each["hyperparameters"]) for each in record["behaviors"].values())
    assert "learning_rate beta epsilon lambd num_epoch learning_rate_schedule beta_schedule" in ppo
    assert sac.startswith("learning_rate learning_rate_schedule batch_size buffer_size ")


def test_settings_are_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        load_settings(None).settings.env_settings.seed = 1


def test_the_record_has_the_seed_and_no_one_off_option():
    lasting = {"checkpoint_settings.run_id": "a/b", "simherd.editor_port": 6000}
    one_off = ["force", "load_model", "train_model", "inference"]
    overrides = {f"checkpoint_settings.{key}": True for key in one_off}
    run = load_settings(None, lasting | overrides | {"simherd.resume_if_exists": True}).settings
    record = run.for_record(seed=42)
    assert record == load_settings(None, lasting | {"env_settings.seed": 42}).settings
    assert record.to_dict()["simherd"] == {"editor_port": 6000}


AWKWARD = ["no", "None", "null", "010", "1e3", "a #b", "a: b", "<<", "C:\\x", "\u201cq\u201d", " a"]
TEXT = st.sampled_from(AWKWARD) | st.text(
    st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="\ufffd"), min_size=1
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(text=TEXT, number=st.floats(1e-30, 1e30))
def test_any_text_and_number_survive_the_record(tmp_path_factory, text, number):
    overrides = {
        "env_settings.env_path": text,
        "env_settings.env_args": [text, ""],
        "engine_settings.time_scale": number,
    }
    run = load_settings(None, overrides).settings
    path = tmp_path_factory.getbasetemp() / "record.yaml"
    path.write_text(dump_yaml(run), encoding="ascii")
    again = load_settings(path)
    assert (again.settings, again.warnings) == (run, [])
