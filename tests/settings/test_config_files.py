"""The ways in which people save, paste and mistype a file."""

import random
import re

import pytest

from simherd.errors import SettingsError
from simherd.settings import load_settings

CLEAN = """\
# Café: it's the first try
behaviors:
  Ball:
    trainer_type: ppo
    hyperparameters:
      batch_size: 64  # größer?
      learning_rate: 3e-4
    init_path: 'runs/a #1.pt'  # a comment
environment_parameters:
  mass:
    curriculum:
      - name: light
        value: 1.5
"""
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
BALL = "behaviors:\n  Ball:\n    trainer_type: ppo\n"


@pytest.mark.parametrize(
    "saved",
    [
        *(pytest.param(CLEAN.encode(encoding), id=encoding) for encoding in ENCODINGS),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(CLEAN.replace("\n", "\t \n\t\n"), id="trailing tabs"),
        pytest.param(CLEAN.replace(": ", ":\t").replace("  #", "\t#"), id="tabs between"),
        pytest.param(CLEAN.replace("é", "\x81\x85"), id="control characters in a comment"),
        pytest.param(f"---\n{CLEAN}...\n---\n", id="document markers"),
    ],
)
def test_saved_another_way_it_reads_the_same_in_silence(load, saved):
    loaded = load(saved)
    assert loaded == load(CLEAN)
    assert loaded.settings.behaviors["Ball"].init_path == "runs/a #1.pt"
    assert loaded.warnings == []


@pytest.mark.parametrize(
    ("typed", "warning"),
    [
        (CLEAN.replace("  ", "\u00a0\u00a0"), ":3: Ball: read non-breaking"),
        (CLEAN.replace("batch_size", "\u200bbatch_size"), ":6: batch_size: read non-breaking"),
        (CLEAN.replace("  ", "\t"), ":3: Ball: YAML forbids tabs"),
        (CLEAN.replace("size: ", "size:"), ":6: batch_size: read as `batch_size: 64`"),
        (CLEAN.replace("size: ", "size\uff1a"), ":6: batch_size: read as `batch_size: 64`"),
        (CLEAN.replace("light", "\u201clight\u201d"), ":12: .*name: read curly quotes"),
        (CLEAN.replace("ppo", "PPO"), ":4: .*trainer_type: read 'PPO' as ppo"),
        (CLEAN.replace("    trainer_type: ppo\n", ""), ":3: .*Ball: has no trainer_type"),
        (CLEAN.replace("ppo", "sac\n    trainer_type: ppo"), ":5: .*duplicate key.* line 4"),
        (CLEAN.replace("ppo", "ppo\n    framework: pytorch"), ":5: .*framework: is ignored"),
        (CLEAN.replace("ppo", "ppo\n    self_play: None"), ":5: .*read 'None' as null"),
        (CLEAN.replace("ppo", "ppo\n    max_steps:"), ":5: .*max_steps: is empty"),
        (f"```yaml\n{CLEAN}```\n", ":1: skipped a Markdown code fence"),
    ],
)
def test_typed_another_way_it_reads_the_same_with_one_warning(load, typed, warning):
    loaded = load(typed)
    assert loaded.settings == load(CLEAN).settings
    assert len(loaded.warnings) == 1
    assert re.search(f"config.yaml{warning}", loaded.warnings[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: is empty"),
        ("# behaviors:\n", ":1: is empty"),
        ("\n<!DOCTYPE html>\n<html>", ":1: is a web page"),
        ("{\\rtf1\\ansi behaviors:}", ":1: is rich text"),
        ("version https://git-lfs.github.com/spec/v1\n", ":1: .*git lfs pull"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", ":1: is not a text file"),
        ("- a\n", ":1: is not a trainer config"),
        ("behaviors:\n  Bällchen: {}\n".encode("cp1252"), ":2: .*Save the file as UTF-8"),
        (BALL + "\tmax_steps: 5\n", ":4: max_steps: is indented with a tab"),
        (BALL + "    max_steps: 5\x07\n", ":4: holds the control character U\\+0007"),
        (BALL + "     max_steps: 5\n", ":4: `max_steps: 5`.*Check the indentation"),
        (BALL + "    max_steps = 5\n    threaded: no\n", ":4: `max_steps = 5`.*with a colon"),
        ("behaviors:\n  Ball\n    max_steps: 5\n", ":2: `Ball`.*with a colon"),
        (BALL + '    init_path: "C:\\Users\\a"\n', ":4: .*single quotes"),
        (BALL + "    init_path: 'a\n    max_steps: 5\n", ":4: .*Close the quotes"),
        (BALL + "<<<<<<< HEAD\n    max_steps: 5\n", ":4: .*merge conflict"),
        (BALL + "    max_steps: {{steps}}\n", ":4: .*template"),
        (BALL + "    max_steps: *steps\n", ":4: .*&steps"),
        (BALL + "    self_play: &loop {<<: *loop}\n", ":4: .*&loop before it"),
        (BALL + "    max_steps: !!python/name:os.getcwd\n", ":4: .*tag .* is not supported"),
        (BALL + "---\n" + BALL, ":4: starts a second YAML document"),
        (BALL + "    max_step: 5\n", ":4: behaviors.Ball.max_step: .*Did you mean `max_steps`"),
        (BALL + "    batch_size: 5\n", ":4: .*under a behavior's `hyperparameters`"),
        (BALL + "    hyperparameters: {tau: 1}\n", ":4: .*tau: .*of sac only"),
        (BALL + "    reward_signals: {curiosity: null}\n", ":4: .*Remove it to go without"),
        (BALL + "  max_steps: 5\n", ":4: .*where a behavior's name belongs"),
        ("behaviours:\n  Ball: {}\n", ":1: .*Did you mean `behaviors`"),
        ("Ball:\n  trainer_type: ppo\n", ":1: Ball: .*indent it under `behaviors:`"),
        ("Ball:\n  trainer: ppo\n  batch_size: 5\n", ":1: Ball: .*before ML-Agents 0.17"),
    ],
)
def test_refusals_name_the_line_and_the_fix(refusal, content, message):
    assert re.search(f"config.yaml{message}", refusal(content))


def test_a_missing_file_and_a_folder_point_to_the_file_meant(write):
    config = write(CLEAN)
    with pytest.raises(SettingsError, match=r"no such file.*Did you mean .*config\.yaml"):
        load_settings(config.with_suffix(".yml"))
    with pytest.raises(SettingsError, match=r"is a folder.*config\.yaml"):
        load_settings(config.parent)


def test_anchors_and_merge_keys_share_settings(load):
    loaded = load(
        "common: &common {max_steps: 7, time_horizon: 8}\n"
        "behaviors:\n"
        "  A: &a {<<: *common, time_horizon: 9}\n"
        "  B: {<<: [*a, *common]}\n"
    )
    assert [(b.max_steps, b.time_horizon) for b in loaded.settings.behaviors.values()] == [
        (7, 9),
        (7, 9),
    ]
    assert loaded.warnings == []


def test_an_anchor_can_be_redefined_from_its_earlier_value(load):
    loaded = load(
        "behaviors:\n  A: &a {max_steps: 7}\n  B: &a {<<: *a, time_horizon: 9}\n  C: *a\n"
    )
    last = loaded.settings.behaviors["C"]
    assert (last.max_steps, last.time_horizon, loaded.warnings) == (7, 9, [])


def test_a_colon_inside_a_value_is_left_alone(load):
    loaded = load(BALL + "env_settings:\n  env_args:\n    - seed:5\n    - C:\\Maps\n")
    assert loaded.settings.env_settings.env_args == ("seed:5", "C:\\Maps")


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)
)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="size"),
        pytest.param("a: " + "[" * 500, "limit of 32 levels", id="nesting"),
        pytest.param(ALIAS_BOMB, "limit of 50,000", id="aliases"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(99)), "Stopped after 30", id="errors"),
    ],
)
def test_absurd_files_are_refused_at_a_stated_limit(refusal, content, limit):
    assert limit in refusal(content)


def test_a_damaged_file_is_read_or_refused_by_line(load):
    pieces = [*"\n\t :-#'\"[]{},&*!|>%?\\0e.\u00a0", "null", "<<: ", "- ", "memory: ", "-1", "  "]
    chance = random.Random(1)
    refusals = []
    for _ in range(400):
        text = CLEAN
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.randint(0, 6) :]
        try:
            load(text)
        except SettingsError as error:
            refusals.append(str(error))
    assert 100 < len(refusals) < 400
    assert [message for message in refusals if not re.search(r"yaml:\d+: ", message)] == []
