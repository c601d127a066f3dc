import pytest

from unity_stub.options import parse_options


@pytest.mark.parametrize(
    ("arguments", "port"),
    [
        ("-nographics -batchmode --mlagents-port 6001 -hideWindow --sce x", 6001),
        ("--mlagents-port 6001 --scene probe --mlagents-port 6002", 6002),
        ("--mlagents-port=6001", None),
        ("--mlagents-port six", None),
        ("--mlagents-port", None),
    ],
)
def test_the_port_is_read_as_unity_reads_it(arguments, port):
    assert parse_options(arguments.split()).port == port


@pytest.mark.parametrize("flag", ["-logFile", "-logfile", "-LOGFILE"])
@pytest.mark.parametrize("path", ["My Logs/Player.log", "-"])
def test_the_log_flag_is_read_in_any_case(flag, path):
    assert parse_options([flag, path, "-batchmode"]).log_file == path


def test_behaviors_are_renamed_in_order():
    options = parse_options(["--scene", "harbor", "--behavior-name", "My Behavior"])
    assert options.behavior_names == {"Tug": "My Behavior", "Crane": "Crane"}


@pytest.mark.parametrize(
    ("package", "communication"),
    [("1.0.8", "1.0.0"), ("1.6.0-preview", "1.2.0"), ("1.7.2", "1.3.0"), ("3.0.0-exp.1", "1.5.0")],
)
def test_the_communicator_follows_the_package(package, communication):
    assert parse_options(["--package-version", package]).release.communication == communication


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("--scene ballance", "corridor"),
        ("--agents 0", "1 or more"),
        ("--step-delay -1", "seconds"),
        ("--fault hang", "launch"),
        ("--fault hang@0", "from 1"),
        ("--fault crash@3", "nan-obs"),
        ("--fault signal:SIGNOPE@3", "SIGSEGV"),
        ("--fault exit:x@3", "whole number"),
        ("--behavior-name A --behavior-name B", "3DBall"),
        ("--scene harbor --package-version 1.0.0", "hybrid"),
        ("--scene rescue --agents 4", "multiple of 3"),
        ("--scene duel --behavior-name A --behavior-name A", "distinct"),
        ("--scene duel --behavior-name A --behavior-name B --behavior-name C", "Duel, Rival"),
        ("--scene maze --continuous 0 --new-ids", "only scene load takes --continuous, --new-ids"),
        ("--scene load --observations 0", "--camera"),
        ("--scene load --continuous 0", "--branches"),
        ("--scene load --branches 3,0", "1 or more"),
        ("--scene load --camera 84", "84x84"),
    ],
)
def test_a_bad_flag_exits_2_and_shows_the_choices(arguments, hint, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_options(arguments.split())
    assert exit_info.value.code == 2
    assert hint in capsys.readouterr().err.splitlines()[-1]
