import numpy as np
import pytest
from mlagents_envs.base_env import ActionSpec

from simherd.api import train
from simherd.diagnosis.evidence import KnownFailure
from simherd.errors import SettingsError
from simherd.settings import dump_yaml, load_settings
from simherd.training.collector import NewBehavior
from simherd.training.recipe import apply_recipe
from tests.learning.builders import spec_of
from tests.training.runs import CONFIGS
from unity_stub.record import main as record

FAST = {"simherd.recipe": "fast"}
USERS_OWN = {"network_settings", "reward_signals", "self_play", "max_steps", "trainer_type"}


def chosen(behavior, agents=12, actions=2, assignments=()):
    settings = load_settings({"behaviors": {"A": behavior}}, FAST, assignments).settings
    spec = spec_of(ActionSpec(actions, ()))
    return apply_recipe(NewBehavior("A", 0, spec, [np.zeros((agents, 4))], None), settings)


def on_record(project):
    return load_settings(project.run / "configuration.yaml").settings


def test_it_follows_the_agents_the_actions_and_the_network():
    usual = chosen({}).hyperparameters
    assert chosen({}, agents=500).hyperparameters.initial_buffer_size > usual.initial_buffer_size
    assert chosen({}, actions=39).hyperparameters.initial_buffer_size > usual.initial_buffer_size
    wide = chosen({"network_settings": {"hidden_units": 512}})
    assert wide.hyperparameters.learning_rate == usual.learning_rate / 2
    long = {"network_settings": {"memory": {"sequence_length": 1024}}}
    assert chosen(long).time_horizon == chosen(long).hyperparameters.batch_size == 1024


def test_it_takes_bfloat16_only_where_that_pays(monkeypatch):
    def takes(hyperparameters=None, **network):
        network = {"normalize": True} | network
        behavior = {"network_settings": network, "hyperparameters": hyperparameters or {}}
        return chosen(behavior, assignments=["torch_settings.device=cpu"]).hyperparameters.bfloat16

    monkeypatch.setattr("simherd.training.recipe.has_bfloat16", lambda: True)
    assert takes(hidden_units=256)
    assert not takes(hidden_units=128)
    assert not takes(hidden_units=256, normalize=False)
    assert takes(hidden_units=10**7), "it must build nothing before the memory check"
    assert not takes(hidden_units=256, memory={})
    assert not takes({"shared_critic": True}, hidden_units=256)
    assert not takes({"bfloat16": False}, hidden_units=256)
    monkeypatch.setattr("simherd.training.recipe.has_bfloat16", lambda: False)
    assert not takes(hidden_units=256)


def test_set_and_its_own_keys_win_over_it():
    given = {"trainer_type": "ppo", "hyperparameters": {"target_kl": None, "num_epoch": 1}}
    sets = ["behaviors.A.hyperparameters.lambd=0.5", "behaviors.A={time_horizon: 7}"]
    hyper = chosen(given, assignments=sets[:1]).hyperparameters
    assert (hyper.target_kl, hyper.lambd, hyper.sparse_lambd) == (None, 0.5, None)
    assert hyper.num_epoch > 1
    assert chosen(given, assignments=sets[1:]).time_horizon == 7
    with pytest.raises(SettingsError, match="no setting that the recipe replaces"):
        load_settings({"simherd": {"recipe_keeps": ["learning_rate"]}})


def test_environments_that_share_a_worker_count_once():
    flags = FAST | {"env_settings.num_envs": 32, "simherd.envs_per_worker": 32}
    behavior = NewBehavior("A", 0, spec_of(ActionSpec(2, ())), [np.zeros((32, 4))], None)
    settings = apply_recipe(behavior, load_settings(None, flags).settings)
    assert settings.hyperparameters.initial_buffer_size == 512


def test_a_default_that_a_behavior_replaces_is_not_kept_for_it():
    config = {"behaviors": {"Own": {"time_horizon": 5}, "Heir": {}}}
    settings = load_settings(config, FAST, ["default_settings.time_horizon=9"]).settings
    assert settings.kept_from_recipe("Own") == set()
    assert settings.kept_from_recipe("Heir") == {"time_horizon"}


def test_a_behavior_without_actions_is_refused_as_without_it():
    with pytest.raises(KnownFailure, match="has no actions"):
        chosen({}, actions=0)


def test_sac_is_left_alone_with_a_warning(said):
    assert chosen({"trainer_type": "sac"}).hyperparameters.batch_size == 128
    assert "is for PPO and POCA" in said.text


def test_on_real_configs_it_keeps_the_users_part_and_its_result_is_stable(corpus):
    checked = 0
    for path in sorted(corpus.glob("configs/official/*.yaml")):
        for given in load_settings(path).settings.behaviors.values():
            result = chosen(given.model_dump(mode="json"))
            assert result.model_dump(include=USERS_OWN) == given.model_dump(include=USERS_OWN)
            assert chosen(result.model_dump(mode="json")) == result
            checked += 1
    assert checked > 30


def test_without_it_a_config_gains_no_key_that_mlagents_would_refuse():
    text = dump_yaml(load_settings(CONFIGS / "balance.yaml").settings)
    assert not any(key in text for key in ("recipe", "max_grad_norm", "normalize_values"))


def test_it_is_printed_recorded_and_kept_by_a_resume(project, said):
    project.configure(max_steps=1100)
    project.train("--recipe", "fast")
    assert "hyperparameters.num_epoch: 3 -> 6" in said.text
    recorded = on_record(project)
    assert recorded.simherd.recipe == "fast"
    assert recorded.behaviors["3DBall"].hyperparameters.num_epoch == 6

    project.configure(max_steps=1300)
    project.train("--resume")
    assert on_record(project).behaviors["3DBall"].hyperparameters.normalize_values
    project.configure(max_steps=1600)
    project.train("--resume", "--recipe", "none")
    assert on_record(project).simherd.recipe == "none"
    assert not on_record(project).behaviors["3DBall"].hyperparameters.normalize_values


def test_it_learns_balance_within_two_of_the_examples_buffers(tmp_path):
    summaries = []
    train(
        CONFIGS / "balance.yaml",
        overrides={"behaviors.3DBall.max_steps": 20_000, "behaviors.3DBall.summary_freq": 5000},
        on_stats=summaries.append,
        env="stub:balance",
        recipe="fast",
        seed=1,
        results_dir=tmp_path,
    )
    stats = summaries[-1].stats
    assert stats["Environment/Cumulative Reward"].value > 18
    assert stats["Speed/Steps per Second"].value > 0
    assert 0 < stats["Policy/Approximate KL"].value < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["maze-cloning", "maze-gail", "vault", "crowd"])
def test_it_goes_with_demonstrations_lessons_and_attention(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(["maze", "maze.demo"])
    scene = name.partition("-")[0]
    options = {"recipe": "fast", "seed": 1, "stop_at_reward": 0.8}
    assert train(CONFIGS / f"{name}.yaml", env=f"stub:{scene}", **options).ended == "target_reward"


@pytest.mark.parametrize(
    ("behavior", "assignments", "overlaps"),
    [
        ({}, ["env_settings.num_envs=3"], True),
        ({}, ["env_settings.num_envs=4"], False),
        ({}, ["env_settings.seed=1"], False),
        ({"threaded": False}, [], False),
    ],
)
def test_it_overlaps_learning_where_a_core_is_spare(behavior, assignments, overlaps, monkeypatch):
    monkeypatch.setattr("simherd.training.recipe.usable_cpus", lambda: 4)
    assert chosen(behavior, assignments=assignments).threaded == overlaps
