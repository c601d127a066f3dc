"""Single values: how they may be written, and their ranges."""

import pytest


def behavior(entry):
    return f"behaviors:\n  Ball:\n    trainer_type: ppo\n    {entry}\n"


@pytest.mark.parametrize(
    ("key", "text", "value", "warns"),
    [
        ("summary_freq", "5e6", 5_000_000, False),
        ("summary_freq", "5.0e5", 500_000, False),
        ("summary_freq", "1_000", 1000, False),
        ("summary_freq", "'64'", 64, False),
        ("summary_freq", "\uff16\uff14", 64, False),
        ("summary_freq", "08", 8, False),
        ("summary_freq", "1,000", 1000, True),
        ("summary_freq", "1.000.000", 1_000_000, True),
        ("summary_freq", "1 000", 1000, True),
        ("summary_freq", "2.5M", 2_500_000, True),
        # These four are surprising, but they are what mlagents-learn trained with.
        ("summary_freq", "10.000", 10, True),
        ("summary_freq", "3.7", 3, True),
        ("summary_freq", "010", 8, True),
        ("summary_freq", "1:30", 90, True),
        ("threaded", "yes", True, False),
        ("threaded", "Off", False, False),
        ("threaded", "1", True, False),
        ("threaded", "'false'", False, True),
        ("init_path", "2024", "2024", False),
        ("init_path", "1.10", "1.10", True),
        ("init_path", "'None'", "None", False),
        ("init_path", "None", None, True),
        ("init_path", '"runs\\new"', "runs\new", True),
    ],
)
def test_spellings(load, key, text, value, warns):
    loaded = load(behavior(f"{key}: {text}"))
    assert getattr(loaded.settings.behaviors["Ball"], key) == value
    assert len(loaded.warnings) == warns
    assert all(f":4: behaviors.Ball.{key}: " in warning for warning in loaded.warnings)


@pytest.mark.parametrize(
    ("text", "value"), [("3e-4", 3e-4), ("3E\u22124", 3e-4), (".5", 0.5), ("0,5", 0.5), ("2f", 2)]
)
def test_spellings_of_a_fraction(load, text, value):
    loaded = load(behavior(f"hyperparameters:\n      beta: {text}"))
    assert loaded.settings.behaviors["Ball"].hyperparameters.beta == value


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("max_steps: .inf", "must be finite"),
        ("max_steps: 1e999", "too large"),
        ("max_steps: lots", "is not a number"),
        ("max_steps: [1]", "takes a single value"),
        ("threaded: maybe", "neither true nor false"),
        ("time_horizon: 0", "time_horizon: is 0, but must be at least 1"),
        ("hyperparameters: {beta: .nan}", "must be finite"),
        ("hyperparameters: {beta: '1,000'}", "not clear as a number"),
        ("hyperparameters: {beta_schedule: liner}", "Did you mean linear?"),
        ("reward_signals: {extrinsic: {gamma: 99}}", "gamma: is 99.0, but must be at most 1"),
        ("reward_signals: {gail: {}}", "gail.demo_path: is required"),
        ("reward_signals: {}", "lists no signal"),
        ("network_settings: {memory: {memory_size: 5}}", "multiple of 2"),
        ("network_settings: {memory: {sequence_length: 2000}}", "raise batch_size"),
        ("even_checkpoints: true\n    keep_checkpoints: 0", "at least 1 with even_checkpoints"),
    ],
)
def test_one_bad_value_gives_one_error(refusal, entry, message):
    (error,) = refusal(behavior(entry)).splitlines()
    assert message in error


def test_all_problems_come_at_once_in_the_order_of_the_file(refusal):
    errors = refusal(
        "env_settings: {num_envs: 0}\n"
        "default_settings: {time_horizon: -1}\n"
        "behaviors:\n"
        "  A: {max_steps: lots}\n"
        "  B: {treaded: true}\n"
    ).splitlines()
    assert [error.partition("config.yaml:")[2].split(": ")[:2] for error in errors] == [
        ["1", "env_settings.num_envs"],
        ["2", "default_settings.time_horizon"],
        ["4", "behaviors.A.max_steps"],
        ["5", "behaviors.B.treaded"],
    ]


@pytest.mark.parametrize(
    ("parameter", "message"),
    [
        ("easy", "is not a number"),
        ("{sampler_type: uniform}", "sampler_parameters: is required"),
        ("{sampler_type: normal, sampler_parameters: {mean: 1}}", "not one of constant, uniform"),
        ("{sampler_type: uniform, sampler_parameters: {min_value: 2}}", "above max_value"),
        (
            "{sampler_type: multirangeuniform, sampler_parameters: {intervals: [[1, 2, 3]]}}",
            "intervals[0]: [1.0, 2.0, 3.0] is not an interval",
        ),
        ("{curriculum: []}", "must not be empty"),
        ("{curriculum: [{name: a, value: 1}, {name: b, value: 2}]}", "'a' would never end"),
        (
            "{curriculum: [{name: a, value: 1, completion_criteria: "
            "{behavior: Ball, measure: progress, threshold: 50}}]}",
            "threshold: is 50, but progress",
        ),
    ],
)
def test_bad_environment_parameters(refusal, parameter, message):
    config = f"default_settings: {{}}\nenvironment_parameters:\n  mass: {parameter}\n"
    (error,) = refusal(config).splitlines()
    assert "config.yaml:3: environment_parameters.mass" in error
    assert message in error


def test_criteria_that_can_never_apply_give_warnings(load):
    misnamed, last = load(
        "behaviors: {Ball: {}}\n"
        "environment_parameters:\n"
        "  mass:\n"
        "    curriculum:\n"
        "      - {name: a, value: 1, completion_criteria: {behavior: ball}}\n"
        "      - {name: b, value: 2, completion_criteria: {behavior: Ball}}\n"
    ).warnings
    assert "Did you mean 'Ball'?" in misnamed
    assert "the last lesson never ends" in last


@pytest.mark.parametrize(
    ("entry", "warning"),
    [
        ("hyperparameters: {batch_size: 64, buffer_size: 32}", "more than buffer_size"),
        ("even_checkpoints: true\n    checkpoint_interval: 7", "is replaced by 100000"),
        ("reward_signals: {rnd: {encoding_size: 8, network_settings: {}}}", "is ignored beside"),
    ],
)
def test_valid_values_that_will_surprise_give_a_warning(load, entry, warning):
    (given,) = load(behavior(entry)).warnings
    assert warning in given


def test_env_args_on_one_line_are_split_into_words(load):
    loaded = load("default_settings: {}\nenv_settings:\n  env_args: --map 'C:\\My Maps' -x\n")
    assert loaded.settings.env_settings.env_args == ("--map", "C:\\My Maps", "-x")
    assert "takes a list" in loaded.warnings[0]
