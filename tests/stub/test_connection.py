"""The handshake and the ways in which a connection ends."""

import pytest

from simherd.unity.messages import communicator_pb2 as pb
from tests.stub.harness import ALL_CAPABILITIES, entries, response, wait_until, welcome

GAVE_UP = "Will perform inference instead"


def test_the_handshake_has_two_calls_and_behaviors_come_with_the_third(trainer, launch):
    stub = launch("--agents", 2, "--behavior-name", "My Behavior")
    assert trainer.receive().unity_output == pb.UnityOutput(
        rl_initialization_output={
            "name": "AcademySingleton",
            "communication_version": "1.5.0",
            "package_version": "3.0.0",
            "capabilities": ALL_CAPABILITIES,
        }
    )
    trainer.answer(welcome(seed=7, num_areas=3))
    assert trainer.receive_bytes() == bytes.fromhex("0a0308c801")

    first = trainer.step()
    (brain,) = first.unity_output.rl_initialization_output.brain_parameters
    assert (brain.brain_name, brain.is_training) == ("My Behavior?team=0", True)
    assert [entry.id for entry in entries(first, brain.brain_name)] == list(range(6))
    (handshake,) = stub.events("handshake")
    assert (handshake["seed"], handshake["num_areas"]) == (7, 3)
    assert stub.events("progress")[0]["agent_steps"] == 6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(welcome(status=400), response(), id="first status"),
        pytest.param(welcome(), response(status=400), id="second status"),
        pytest.param(response(), response(), id="no settings"),
        pytest.param(welcome(capabilities=None), response(), id="no capabilities"),
        pytest.param(welcome(communication_version="1.5.0-dev"), response(), id="odd version"),
        pytest.param(welcome(), pb.UnityMessage(header={"status": 200}), id="no rl_input"),
    ],
)
def test_a_bad_handshake_leaves_the_player_running_alone(trainer, launch, first, second):
    stub = launch()
    for message in (first, second):
        trainer.receive()
        trainer.answer(message)
    wait_until(lambda: GAVE_UP in stub.log())
    assert stub.process.poll() is None
    assert not trainer.has_call()


def test_with_nobody_listening_it_gives_up_at_once(trainer, launch):
    trainer.close()
    stub = launch()
    wait_until(lambda: f"Couldn't connect to trainer on port {trainer.port}" in stub.log())
    assert stub.process.poll() is None


@pytest.mark.parametrize(
    "ending", [response(status=400), response(command=pb.QUIT), None], ids=["400", "quit", "death"]
)
def test_the_player_quits_silently_when_python_ends(trainer, launch, ending):
    stub = launch("--report-episodes")
    trainer.shake_hands()
    trainer.receive()
    while not any(entry.done for entry in entries(trainer.step())):
        pass
    if ending is None:
        trainer.close()
    else:
        trainer.answer(ending)
    assert stub.exit_code() == 0
    assert not trainer.has_call()
    assert stub.events("progress")[-1]["exchanges"] == len(trainer.peers) - 2
    episode = stub.events("episode")[0]
    assert (episode["behavior"], episode["team"]) == ("3DBall", 0)
    assert episode["reward"] == pytest.approx(0.1 * (episode["length"] - 1) - 1)


def test_an_exception_is_logged_and_the_player_goes_on(trainer, launch):
    stub = launch()
    trainer.shake_hands()
    trainer.receive()
    assert entries(trainer.step(agent_actions={"3DBall": {}}))
    assert "KeyNotFoundException" in stub.log()


def test_forbidden_actions_are_logged_and_counted(trainer, launch):
    stub = launch("--scene", "probe")
    trainer.shake_hands()
    trainer.receive()
    for _ in range(3):
        trainer.step(agent_actions={"Probe?team=0": {"value": [{"discrete_actions": [1, 0]}] * 2}})
    trainer.answer(response(status=400))
    stub.exit_code()
    assert stub.events("progress")[-1]["forbidden_actions"] == 1
    assert "agent 2 took the forbidden action" in stub.log()
