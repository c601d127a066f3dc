"""The wire through `EnvManager`, with real workers and real clients."""

import contextlib
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from simherd import ActionTuple, EnvManager, EventKind, UnityListener, UnityPlayer, side_channels
from tests.unity import wire
from tests.unity.wire import BEHAVIOR, agent, vector


def next_event(herd, kind=EventKind.STEP):
    (event,) = herd.poll(60)
    assert event.kind is kind, event.cause
    return event


def picture(agent_id, step, planes=3):
    plane, row, column = np.indices((planes, 6, 8))
    return (40 * agent_id + 8 * step + 50 * plane + 16 * row + 3 * column) % 256 / 255


def probe_action(agent_id, step):
    return [agent_id / 4, -step, (agent_id + step) % 3, step % 2]


def probe_observations(agent_id, step):
    now = picture(agent_id, step)
    before = picture(agent_id, step - 1) if step else np.zeros_like(now)
    last_action = probe_action(agent_id, step - 1) if step else [0] * 4
    return [
        now,
        [[agent_id, step, row + 1] if row < step % 5 else [0] * 3 for row in range(4)],
        now,
        np.eye(2)[agent_id % 2],
        [now.mean(axis=0)],
        picture(agent_id, step, planes=4),
        [*before, *now],
        [before.mean(axis=0), now.mean(axis=0)],
        [agent_id, step, *last_action, 2.5, 2],
    ]


def check_probe(steps, team, step):
    assert sorted(steps.agent_id) == list(range(team, 8, 2))
    for agent_id in steps.agent_id.tolist():
        seen = steps[agent_id]
        for values, expected in zip(seen.obs, probe_observations(agent_id, step), strict=True):
            assert_allclose(values, np.array(expected, np.float32), atol=1e-6, strict=True)
        assert seen.reward == (agent_id + step / 8 if step else 0)
        assert (seen.group_id, seen.group_reward) == (1 + team, step / 2)


@pytest.mark.parametrize("package", ["2.0.1", "3.0.0", "4.0.1"])
def test_the_probe_follows_its_formulas(package, free_port):
    parameters = side_channels.EnvironmentParametersChannel()
    parameters.set_float_parameter("probe", 2.5)
    arguments = ["--package-version", package]
    player = UnityPlayer("stub:probe", args=arguments, base_port=free_port, num_areas=2)
    events = []
    with EnvManager([player], side_channels=[parameters]) as herd:
        for step in range(7):
            events.append(event := next_event(herd))
            actions = {}
            for name, (decisions, _) in event.steps.items():
                rows = np.array([probe_action(one, step % 5) for one in decisions.agent_id])
                actions[name] = ActionTuple(rows[:, :2], rows[:, 2:])
            herd.act(event, actions)

    # Checked afterwards, since later steps must not overwrite earlier arrays.
    for step, event in enumerate(events):
        for team in (0, 1):
            decisions, terminals = event.steps[f"Probe?team={team}"]
            check_probe(decisions, team, step % 5)
            forbidden = [[0, one % 4 >= 2 and step == 2, 0, 0, 0] for one in decisions.agent_id]
            assert np.hstack(decisions.action_mask).tolist() == forbidden
            assert terminals.interrupted.tolist() == ([team == 1] * 4 if step == 5 else [])
            assert decisions.obs[0].flags.writeable
            if step == 5:
                check_probe(terminals, team, 5)


class Greetings(side_channels.SideChannel):
    def __init__(self):
        super().__init__(uuid.UUID("5b1d0c3e-7a42-4f69-9c18-2e6d8a0b4f77"))
        self.heard = []

    def say(self, text, values):
        message = side_channels.OutgoingMessage()
        message.write_string(text)
        message.write_float32_list(values)
        self.queue_message_to_send(message)

    def on_message_received(self, msg):
        self.heard.append((msg.read_string(), msg.read_float32_list()))


def test_a_users_own_channel_goes_there_and_back_once(free_port):
    channel = Greetings()
    channel.say("early", [1.5])
    player = UnityPlayer("stub:probe", base_port=free_port)
    with EnvManager([player], side_channels=[channel]) as herd:
        event = next_event(herd)
        assert channel.heard == [("early", [1.5])]
        channel.say("one", [])
        channel.say("two", [2, 3])
        for _ in range(2):
            herd.act(event, {})
            event = next_event(herd)
            assert channel.heard[1:] == [("one", []), ("two", [2, 3])]


@contextlib.contextmanager
def raw_client(python, port, folder, requests):
    """Yields a function that waits for the client to finish, and gives the replies that it got."""
    script = folder / "requests"
    script.write_text("".join(f"{request.hex()}\n" for request in requests))
    command = [python, Path(__file__).with_name("raw_client.py"), str(port)]
    with (
        script.open() as stdin,
        subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, text=True) as client,
    ):
        try:
            yield lambda: [
                bytes.fromhex(line) for line in client.communicate(timeout=60)[0].split()
            ]
        finally:
            client.kill()


def test_a_client_as_old_as_unitys_shakes_hands_steps_and_leaves(peers, free_port, tmp_path):
    requests = [
        wire.hello(),
        wire.OK,
        wire.step({BEHAVIOR: [agent(0, vector(1, 2))]}, [wire.brain(continuous=2)]),
        wire.step({BEHAVIOR: [agent(0, vector(3, 4), done=True)]}),
        wire.step({BEHAVIOR: [agent(0, vector(5, 6))]}),
        wire.GOODBYE,
    ]
    python = peers / "old-grpc" / "bin" / "python"
    with (
        EnvManager([UnityListener(free_port)], log_dir=tmp_path) as herd,
        raw_client(python, free_port, tmp_path, requests) as replies,
    ):
        for _ in range(3):
            event = next_event(herd)
            decisions, _ = event.steps[BEHAVIOR]
            herd.act(event, {BEHAVIOR: ActionTuple(-decisions.obs[0])})
        assert next_event(herd, EventKind.ENV_EXITED).cause.phase == "step"
        handshake_reply, *rest = replies()
    assert wire.blob(2, b"1.5.0") in handshake_reply
    assert rest == [
        wire.reply({}, command=1),
        wire.reply({BEHAVIOR: [wire.action([-1, -2])]}),
        wire.reply({}),
        wire.reply({BEHAVIOR: [wire.action([-5, -6])]}),
        wire.GOODBYE,
    ]


def test_a_client_as_old_as_unitys_sends_and_takes_megabytes(peers, free_port, tmp_path):
    values = np.arange(200_000.0)
    step = wire.step(
        {BEHAVIOR: [agent(0, vector(*values.tolist()))]}, [wire.brain(continuous=len(values))]
    )
    python = peers / "old-grpc" / "bin" / "python"
    requests = [wire.hello(), wire.OK, *[step] * 25, wire.GOODBYE]
    with (
        EnvManager([UnityListener(free_port)], log_dir=tmp_path) as herd,
        raw_client(python, free_port, tmp_path, requests) as replies,
        ThreadPoolExecutor(1) as reader,
    ):
        received = reader.submit(replies)
        for _ in range(25):
            event = next_event(herd)
            herd.act(event, {BEHAVIOR: ActionTuple(-event.steps[BEHAVIOR][0].obs[0])})
        next_event(herd, EventKind.ENV_EXITED)
        answers = received.result()[2:-1]
    assert answers == [wire.reply({BEHAVIOR: [wire.action((-values).tolist())]})] * 25


def test_a_stranger_on_the_port_disturbs_nobody(free_port, tmp_path):
    step = wire.step({BEHAVIOR: [agent(0, vector(1, 2))]}, [wire.brain()])
    with (
        EnvManager([UnityListener(free_port)], log_dir=tmp_path) as herd,
        socket.create_connection(("127.0.0.1", free_port)),
        socket.create_connection(("127.0.0.1", free_port)) as browser,
        raw_client(sys.executable, free_port, tmp_path, [wire.hello(), wire.OK, step]),
    ):
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert next_event(herd).steps[BEHAVIOR][0].obs[0].tolist() == [[1, 2]]


def test_a_message_above_four_mebibytes_arrives_and_closing_says_goodbye(free_port, tmp_path):
    values = np.arange(300_000.0)
    agents = [agent(index, vector(*values.tolist())) for index in range(4)]
    large = wire.step({BEHAVIOR: agents}, [wire.brain()])
    assert len(large) > 4 << 20
    with (
        EnvManager([UnityListener(free_port)], log_dir=tmp_path) as herd,
        raw_client(sys.executable, free_port, tmp_path, [wire.hello(), wire.OK, large]) as replies,
    ):
        decisions, _ = next_event(herd).steps[BEHAVIOR]
        herd.close()
        assert replies()[2:] == [wire.GOODBYE]
    assert np.array_equal(decisions.obs[0], [values] * 4)
