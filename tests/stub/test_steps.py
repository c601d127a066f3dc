"""The C# habits of stepping, with the academy run in this process."""

import struct
from collections import Counter

import pytest

from simherd.unity.messages import communicator_pb2 as pb
from tests.stub.games import Game, announced
from tests.stub.harness import entries, vector
from unity_stub.player_log import UnityException
from unity_stub.scenes import SCENES

TEAM_0, TEAM_1 = "Probe?team=0", "Probe?team=1"


def actions(*values, key=TEAM_0):
    """One action for each value, which is its first continuous number."""
    return {key: {"value": [{"continuous_actions": struct.pack("<2f", v, 0)} for v in values]}}


def echoed(message):
    return [vector(entry)[2] for entry in entries(message, TEAM_0) if not entry.done]


@pytest.mark.parametrize("scene", SCENES)
def test_entries_have_their_fields_in_order_and_no_defaults(scene):
    game = Game(scene)
    for message, request in zip(game.run(60), game.requests, strict=True):
        assert message.ByteSize() == len(request)
        for infos in message.unity_output.rl_output.agent_infos.values():
            assert infos.SerializeToString() in request


def test_decisions_follow_the_period_and_endings_between_them_travel_alone():
    game = Game("balance")
    kinds = Counter()
    for _ in range(100):
        sent = entries(game.next())
        decisions = sum(not entry.done for entry in sent)
        assert sent
        assert decisions == (12 if game.academy.step_count % 5 == 1 else 0)
        kinds[decisions] += 1
    assert kinds[0] > 0


def test_max_step_counts_academy_steps_and_interrupts():
    game = Game("corridor")
    *before, last = (entries(message, "Corridor?team=0") for message in game.run(41))
    assert not any(entry.done for sent in before for entry in sent)
    assert [(entry.id, entry.max_step_reached) for entry in last] == [
        (agent, ended) for ended in (True, False) for agent in range(16)
    ]


def test_actions_go_by_position_and_skip_terminal_entries():
    game = Game("probe")
    game.run(5)
    both = entries(game.next(agent_actions=actions(10, 20, 30)), TEAM_0)
    assert [(entry.id, entry.done) for entry in both] == [
        (0, True),
        (2, True),
        (0, False),
        (2, False),
    ]
    assert echoed(game.next()) == [10, 20]
    assert echoed(game.next()) == [0, 0]


def test_without_rl_input_the_next_response_is_misaligned():
    game = Game("probe")
    game.next(answered=False)
    with pytest.raises(UnityException, match="ArgumentOutOfRangeException"):
        game.next(agent_actions=actions(1, 2))


@pytest.mark.parametrize(
    ("answer", "exception"),
    [
        (actions(1), "ArgumentOutOfRangeException"),
        (actions(1, 2, key="Probe"), "KeyNotFoundException"),
        ({TEAM_0: {"value": [{"continuous_actions": bytes(4)}] * 2}}, "ArgumentException"),
        ({TEAM_0: {"value": [{"discrete_actions": [0]}] * 2}}, "ArgumentException"),
    ],
)
def test_bad_actions_throw(answer, exception):
    with pytest.raises(UnityException, match=exception):
        Game("probe").next(agent_actions=answer)


def test_an_action_repeats_until_the_next_decision():
    game = Game("harbor")
    key = "Tug?team=0"
    before = entries(game.next(agent_actions=actions(1, *[0] * 7, key=key)), key)[0]
    after = entries(game.next(), key)[0]
    assert vector(after)[0] - vector(before)[0] == pytest.approx(2 * 0.06)


def test_a_behavior_is_announced_once_but_listed_before_and_ever_after():
    messages = Game("harbor").run(60)
    names = [[brain.brain_name for brain in announced(message)] for message in messages]
    assert [new for new in names if new] == [["Tug?team=0"], ["Crane?team=0"]]
    arrival = names.index(["Crane?team=0"])
    assert arrival > 10
    lists = [message.unity_output.rl_output.agent_infos for message in messages[arrival - 1 :]]
    assert all(len(infos) == 2 for infos in lists)
    assert not lists[0]["Crane?team=0"].value
    assert {len(infos["Crane?team=0"].value) for infos in lists} >= {0, 8}


def test_agents_that_leave_come_back_under_new_ids():
    game, key = Game("corridor"), "Corridor?team=0"
    left, seen = set(), set()
    for turn in range(200):
        sweep = {"discrete_actions": [1 + turn // 15 % 2, 1]}  # to and fro, trying the first key
        for entry in entries(game.next(agent_actions={key: {"value": [sweep] * 16}}), key):
            assert entry.id not in left
            seen.add(entry.id)
            if entry.done and not entry.max_step_reached:
                left.add(entry.id)
    assert seen == set(range(len(seen)))
    assert len(left) > 32


def test_a_second_ending_is_not_reported_and_its_reward_carries_over():
    game = Game("balance")
    game.next()
    agent = next(iter(game.academy.agents.values()))[3]
    game.academy.end_episode(agent)
    agent.reward = 4.0
    game.academy.end_episode(agent)
    assert [(entry.id, entry.done) for entry in entries(game.next())] == [(3, True)]
    assert entries(game.next())[3].reward == 4.0


def test_a_mask_is_absent_until_first_set():
    masks = [[e.action_mask for e in entries(m, TEAM_0)] for m in Game("probe").run(4)]
    assert masks == [[b"", b""], [b"", b""], [b"", b"\0\1\0\0\0"], [b"", bytes(5)]]


def test_reset_drops_actions_keeps_ids_and_ends_no_episode():
    game = Game("probe")
    game.run(2)
    game.next(command=pb.RESET, agent_actions=actions(1, 2))
    after = game.next()
    assert not announced(after)
    sent = entries(after, TEAM_0)
    assert [(e.done, *vector(e)[:3]) for e in sent] == [(False, 0, 0, 0), (False, 2, 0, 0)]


@pytest.mark.parametrize("scene", ["balance", "corridor", "harbor", "rescue", "duel", "load"])
def test_a_seed_repeats_a_run(scene):
    def requests(seed):
        game = Game(scene, seed=seed)
        game.run(80)
        return game.requests

    assert requests(-5) == requests(-5) != requests(6)


def test_an_old_communicator_uses_only_the_deprecated_fields():
    def tilt_change(**action):
        game = Game("balance", package="1.0.0")
        first = game.next(agent_actions={"3DBall?team=0": {"value": [action] * 12}})
        (brain,) = announced(first)
        assert not brain.HasField("action_spec")
        assert brain.vector_action_size_deprecated == [2]
        assert not entries(first)[0].observations[0].name
        return vector(entries(game.next())[0])[0] - vector(entries(first)[0])[0]

    assert tilt_change(continuous_actions=struct.pack("<2f", 1, 1)) == 0
    assert tilt_change(vector_actions_deprecated=struct.pack("<2f", 1, 1)) > 0.1


@pytest.mark.parametrize(
    ("package", "shape", "properties", "second_byte"),
    [
        ("2.0.1", [6, 8, 3], [2, 2, 1], 50),
        ("3.0.0-exp.1", [3, 6, 8], [1, 2, 2], 50),
        ("4.0.0", [3, 6, 8], [1, 2, 2], 50),
        ("4.0.1", [3, 6, 8], [1, 2, 2], 3),
    ],
)
def test_the_package_decides_the_image_layout(package, shape, properties, second_byte):
    image = entries(Game("probe", package=package).next(), TEAM_0)[0].observations[2]
    assert (image.shape, image.dimension_properties) == (shape, properties)
    # In the probe's picture the next plane is 50 brighter, and the next column 3.
    assert struct.unpack_from("<2f", image.float_data.data) == pytest.approx((0, second_byte / 255))


def test_a_trainer_that_cannot_read_concatenated_pngs_gets_floats():
    sent = entries(Game("probe", lacking="concatenated_png_observations").next(), TEAM_1)[0]
    pngs = [observation.name for observation in sent.observations if observation.compressed_data]
    assert pngs == ["Camera", "Gray", "StackingSensor_size2_Gray"]


@pytest.mark.parametrize("capability", ["hybrid_actions", "variable_length_observation"])
def test_a_missing_capability_throws(capability):
    with pytest.raises(UnityException, match="UnityAgentsException"):
        Game("probe", lacking=capability).next()
