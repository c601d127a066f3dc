import argparse
import json
import subprocess
import sys

import pytest

from simherd.cli import check
from simherd.errors import SettingsError
from simherd.settings import RunSettings
from simherd.settings.flags import FLAG_FOR_PATH, add_flags, settings_from_flags


def parser_with(add_arguments):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return parser


def resolve(*arguments):
    return settings_from_flags(parser_with(add_flags).parse_args(map(str, arguments)))


def test_every_option_has_a_flag_whose_help_gives_its_default():
    options = {
        f"{name}.{key}": value
        for name, section in RunSettings().model_dump().items()
        if isinstance(section, dict)
        for key, value in section.items()
    }
    del options["simherd.recipe_keeps"]  # On the command line, `--set` fills it.
    assert options.keys() == FLAG_FOR_PATH.keys() - {"debug", "deterministic"}
    for path, default in options.items():
        if default:
            assert f"(default: {default}".removesuffix(".0") in FLAG_FOR_PATH[path].help


def test_flags_beat_the_file_even_with_the_default_value(write):
    config = write("default_settings: {}\nenv_settings: {num_envs: 4, seed: 3, num_areas: 2}\n")
    env = resolve(config, "--num-envs=1", "--seed", -1).settings.env_settings
    assert (env.num_envs, env.seed, env.num_areas) == (1, -1, 2)


def test_env_args_take_the_rest_of_the_line():
    env = resolve("--env", "Game", "--env-args", "--seed", 5).settings.env_settings
    assert (env.env_path, env.env_args, env.seed) == ("Game", ("--seed", "5"), -1)


def test_our_flags_spoil_no_prefix_that_works_with_mlagents_learn():
    theirs = {flag.option: flag for path, flag in FLAG_FOR_PATH.items() if "simherd." not in path}
    options = [*theirs, "--help", "--torch", "--tensorflow"]
    parser = parser_with(add_flags)
    for option, flag in theirs.items():
        for prefix in (option[:length] for length in range(3, len(option))):
            if sum(other.startswith(prefix) for other in options) == 1:
                args = parser.parse_args([prefix] if flag.kind is bool else [prefix, "1"])
                assert getattr(args, flag.dest), prefix


def test_deterministic_reaches_listed_and_unlisted_behaviors(write):
    config = write("default_settings: {}\nbehaviors: {A: {network_settings: {deterministic: no}}}")
    listed = resolve(config, "--deterministic").settings
    bare = resolve("--deterministic").settings
    for behavior in (listed.for_behavior("A"), listed.for_behavior("B"), bare.for_behavior("C")):
        assert behavior.network_settings.deterministic


@pytest.mark.parametrize(
    ("in_file", "flags", "still_set", "warning"),
    [
        ("", "--resume --initialize-from a", {"resume"}, "--initialize-from: is ignored"),
        ("resume: true", "--initialize-from a", {"initialize_from"}, "resume: is ignored"),
        ("initialize_from: a", "--resume", {"resume"}, "initialize_from: is ignored"),
        ("initialize_from: a", "--inference", set(), "plays this run's own weights"),
        ("", "--inference --initialize-from a", {"initialize_from"}, None),
        ("resume: true, initialize_from: a", "", {"resume"}, "initialize_from: is ignored"),
        ("", "--resume-if-exists --initialize-from a", {"if_exists", "initialize_from"}, None),
        ("resume: true", "--resume-if-exists", {"if_exists"}, None),
        ("", "--resume --force", {"resume"}, "--force: is ignored"),
        ("force: true", "--resume", {"resume"}, "force: is ignored"),
        ("force: true, resume: true", "", {"resume", "force"}, "force: is ignored"),
        ("", "--resume-if-exists --force", {"if_exists"}, "--force: is ignored"),
        ("", "--load", {"resume"}, "--load: is the old name"),
        ("load_model: true", "", set(), "has no effect in a file"),
        ("", "--train", set(), "--train: has no effect"),
        ("", "--torch", set(), "--torch: has no effect"),
        ("", "--tensorflow", set(), "--tensorflow: has no effect"),
    ],
)
def test_how_a_run_starts(write, in_file, flags, still_set, warning):
    config = write(f"default_settings: {{}}\ncheckpoint_settings: {{{in_file}}}\n")
    loaded = resolve(config, *flags.split())
    run = loaded.settings.checkpoint_settings
    values = {key: getattr(run, key) for key in ("resume", "force", "initialize_from")}
    values["if_exists"] = loaded.settings.simherd.resume_if_exists
    assert {key for key, value in values.items() if value} == still_set
    assert [warning in given for given in loaded.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    "argument",
    [
        *(f"--run-id={run_id}" for run_id in ("", ".", "../a", "a/../..", "..\\a", "/a", "C:a")),
        "--num-envs=0",
        "--num-envs=65000",
        "--num-areas=0",
        "--base-port=70000",
        "--editor-port=0",
        "--timeout-wait=0",
        "--seed=2147483647",
        "--time-scale=nan",
        "--threads-per-worker=0",
        "--float-image-order=rgb",
    ],
)
def test_a_bad_value_is_blamed_on_its_flag(argument):
    with pytest.raises(SettingsError, match=f"^{argument.partition('=')[0]}: "):
        resolve(argument)


def test_parsing_flags_loads_no_heavy_library():
    code = (
        "import argparse, sys\n"
        "from simherd.cli.check import add_arguments\n"
        "add_arguments(argparse.ArgumentParser())\n"
        "print(sorted({'pydantic', 'ruamel', 'numpy', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_check_prints_settings_and_warnings_apart(write, load, capsys):
    config = write("behaviors: {A: {network_settings: {layers: 3}}}")
    parser = parser_with(check.add_arguments)

    assert check.run(parser.parse_args([str(config), "--json", "--num-envs=3"])) == 0
    as_json = capsys.readouterr()
    assert json.loads(as_json.out)["env_settings"]["num_envs"] == 3
    assert as_json.err.startswith(f"warning: {config}:1: ")

    assert check.run(parser.parse_args([str(config), "--num-envs=3"])) == 0
    assert load(capsys.readouterr().out).settings.to_dict() == json.loads(as_json.out)
