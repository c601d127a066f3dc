import uuid

import pytest

from simherd import __version__
from simherd.diagnosis.diagnose import cause_of
from simherd.unity import communicator
from simherd.unity.versions import Versions
from tests.unity import wire
from tests.unity.session import Session, raises_failure


@pytest.mark.parametrize(("seed", "sent"), [(42, 42), (0, 0), (-1, -1), (2**31, -(2**31))])
def test_the_welcome_has_seed_versions_areas_and_every_capability(seed, sent):
    handshake_reply = wire.nested(
        2,
        wire.integer(1, sent),
        wire.blob(2, b"1.5.0"),
        wire.blob(3, __version__.encode()),
        wire.nested(4, bytes.fromhex("0801 1001 1801 2001 2801 3001 3801")),
        wire.integer(5, 3),
    )
    assert Session().communicator.handshake_reply(seed, 3) == wire.OK + wire.nested(
        3, handshake_reply
    )


def test_a_reply_with_nothing_to_say_still_has_its_rl_input():
    assert Session().act({}).hex(" ") == "0a 03 08 c8 01 1a 02 0a 00"


def test_a_reset_carries_side_channel_data():
    channel = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
    frame = bytes.fromhex("2c3451e97e4fea11b238784f4387d1f7 02000000") + b"hi"
    assert Session().communicator.reset([(channel.int, b"hi")]) == wire.reply({}, 1, frame)


def test_our_goodbye_is_status_400_alone():
    assert communicator.GOODBYE == wire.GOODBYE


@pytest.mark.parametrize(
    ("data", "hello", "goodbye"),
    [
        (wire.hello(), True, False),
        (wire.hello("", ""), True, False),
        (wire.OK, False, False),
        (wire.step({wire.BEHAVIOR: [wire.agent(0)]}, [wire.brain()]), False, False),
        (wire.GOODBYE, False, True),
    ],
    ids=["hello", "no versions", "second call", "new behavior", "goodbye"],
)
def test_messages_are_told_apart(data, hello, goodbye):
    message = communicator.parse(data)
    assert (communicator.is_handshake(message), communicator.is_goodbye(message)) == (
        hello,
        goodbye,
    )


@pytest.mark.parametrize("package", ["2.0.1", "2.3.0-exp.3", "3.0.0-exp.1", "4.0.3", "4.1.0"])
def test_known_packages_pass_in_silence(package):
    assert Session(package).communicator.versions.check() == []


def test_both_sides_are_described():
    assert Session("2.0.1", "1.4.0").communicator.versions.describe() == (
        f"Unity package 2.0.1, communicator 1.4.0; simherd {__version__}, communicator 1.5.0"
    )


@pytest.mark.parametrize(
    ("communicator", "package"),
    [("2.0.0", "5.0.0"), ("API-4", ""), ("0.15.0", "0.15.1"), ("", "3.0.0"), ("1.0.0", "0.16.0")],
)
def test_a_refusal_names_both_sides_and_what_to_install(communicator, package):
    with raises_failure("api-version", communicator, package, "communicator 1.5.0") as caught:
        Versions(communicator, package).check()
    assert "com.unity.ml-agents 2.0 to 4." in cause_of(caught.value, "simulator", "handshake").fix


@pytest.mark.parametrize(
    ("communicator", "package", "words"),
    [
        ("1.5.0", "4.2.0", "'4.2.0' is not a release that simherd knows (1.0 to 4.1.0)"),
        ("1.5.0", "2.9.0", "is not a release"),
        ("1.5.0", "custom", "is not a release"),
        ("1.6.0", "4.0.0", "communicator 1.6.0 is newer"),
        ("1.3.0", "1.7.2-preview", "cannot run the exported .onnx"),
    ],
)
def test_other_versions_run_with_one_warning(communicator, package, words):
    (warning,) = Versions(communicator, package).check()
    assert words in warning
