"""Other people's configs, against what ML-Agents makes of them."""

import json

import pytest

from simherd.errors import SettingsError
from simherd.settings import dump_yaml, load_settings


def user_config(corpus, number):
    (path,) = corpus.glob(f"configs/users/{number}-*.yaml")
    return path


def test_accepted_configs_resolve_to_the_same_values_and_can_be_fed_back(corpus, load):
    compared = 0
    for path in sorted(corpus.glob("configs/*/*.yaml")):
        expected = json.loads(path.with_suffix(".expected.json").read_text(encoding="utf-8"))
        if "resolved" in expected:
            loaded = load_settings(path)
            assert loaded.settings.to_dict() == expected["resolved"], path
            if path.parent.name == "official":
                assert loaded.warnings == []
            else:
                again = load(dump_yaml(loaded.settings))
                assert (again.settings, again.warnings) == (loaded.settings, []), path
            compared += 1
    assert compared >= 69


@pytest.mark.parametrize(
    ("number", "line", "words"),
    [
        ("03", 14, "duplicate key"),
        ("23", 20, "read 'None' as null"),
        ("31", 12, "Did you mean `num_layers`"),
        ("33", 34, "encoding_size: unknown key, ignored"),
        ("40", 11, "actor_critic: unknown key, ignored"),
    ],
)
def test_what_is_ignored_or_guessed_gives_a_warning(corpus, number, line, words):
    path = user_config(corpus, number)
    warning = load_settings(path).warnings[0]
    assert warning.startswith(f"{path}:{line}: ")
    assert words in warning


@pytest.mark.parametrize(
    ("number", "line", "fix"),
    [
        ("07", 1, "before ML-Agents 0.17"),
        ("14", 19, "Lower sequence_length"),
        ("17", 25, "such as `extrinsic`"),
        ("18", 33, "under `checkpoint_settings`"),
        ("19", 32, "under `checkpoint_settings`"),
        ("21", 19, "reward_signal_steps_per_update"),
        ("35", 3, "ppo, sac, poca"),
        ("38", 1, "environment_parameters"),
        ("39", 1, "git lfs pull"),
    ],
)
def test_refusals_name_the_line_and_the_fix(corpus, number, line, fix):
    path = user_config(corpus, number)
    with pytest.raises(SettingsError) as raised:
        load_settings(path)
    first = str(raised.value).splitlines()[0]
    assert first.startswith(f"{path}:{line}: ")
    assert fix in first
