import pytest

from simherd.errors import SettingsError
from simherd.settings import load_settings

CONFIG = """\
behaviors:
  Ball: &shared
    trainer_type: ppo
    hyperparameters: {beta: 0.5, epsilon: 0.3}
  v1.2: *shared
environment_parameters:
  wall:
    curriculum:
      - {name: Low, value: 1, completion_criteria: {behavior: Ball}}
      - {name: High, value: 2}
"""


@pytest.fixture
def assigned(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return lambda *assignments: load_settings(tmp_path / "config.yaml", {}, assignments).settings


def test_any_key_can_be_set_and_an_alias_keeps_its_own(assigned):
    settings = assigned(
        "behaviors.v1.2.hyperparameters.beta=1e-2",
        "behaviors.Ball.max_steps=5e6",
        "behaviors.Ball.network_settings.memory={memory_size: 8}",
        "environment_parameters.wall.curriculum[1].value=7",
        "env_settings.env_args=[--level, 3]",
    )
    ball, other = settings.behaviors.values()
    assert (ball.hyperparameters.beta, other.hyperparameters.beta) == (0.5, 0.01)
    assert (other.hyperparameters.epsilon, ball.max_steps) == (0.3, 5_000_000)
    assert (ball.network_settings.memory.memory_size, other.network_settings.memory) == (8, None)
    assert settings.environment_parameters["wall"].curriculum[1].value.sampler_parameters.value == 7
    assert settings.env_settings.env_args == ("--level", "3")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("behaviors.Ball.hyperparameters.betta=1", r"--set: .*betta: unknown key.*`beta`"),
        ("behaviors.Ball.max_steps=many", r"--set: behaviors.Ball.max_steps: "),
        ("behaviors.ball.max_steps=1", "Did you mean 'Ball'"),
        ("v1.2.max_steps=1", "Did you mean behaviors.v1.2.max_steps"),
        ("hyperparameters.beta=1", "Did you mean behaviors.Ball.hyperparameters.beta"),
        ("behaviors.Ball.max_steps", "takes KEY=VALUE"),
        ("environment_parameters.wall.curriculum.2.value=1", "no index from 0 to 1"),
    ],
)
def test_a_mistake_is_refused_by_name(assigned, assignment, message):
    with pytest.raises(SettingsError, match=message):
        assigned(assignment)


def test_a_default_that_a_behavior_overrides_is_warned_of():
    config = {"behaviors": {"A": {"max_steps": 5}, "B": {"summary_freq": 5}}}
    (warning,) = load_settings(config, {}, ["default_settings.max_steps=9"]).warnings
    assert "--set: default_settings.max_steps: does not reach A, where" in warning
