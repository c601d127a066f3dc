"""Run by the official ML-Agents' Python: `official_checks.py CHECK EXECUTABLE PORT FOLDER`.

Expected values are written out here from the scenes' documentation, not imported from them.
"""

import sys
from contextlib import closing
from uuid import UUID

import numpy as np
from mlagents_envs.base_env import ActionTuple, DimensionProperty, ObservationType
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from numpy.testing import assert_allclose

check, executable, port, folder = sys.argv[1:]


def launch(arguments, *channels, **options):
    env = UnityEnvironment(
        executable,
        base_port=int(port),
        no_graphics=True,
        timeout_wait=30,
        log_folder=folder,
        side_channels=list(channels),
        additional_args=[*arguments.split(), "--report", folder],
        **options,
    )
    return closing(env)


def describe(spec):
    shapes = [observation.shape for observation in spec.observation_specs]
    return shapes, spec.action_spec.continuous_size, spec.action_spec.discrete_branches


def balance(arguments=""):
    engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
    stats = StatsSideChannel()
    engine.set_configuration_parameters(84, 60, 2, 0.5, -1, 30)
    parameters.set_float_parameter("gravity", 0.0)
    name = "3DBall?team=0"
    with launch(arguments, engine, parameters, stats, num_areas=2) as env:
        env.reset()
        assert describe(env.behavior_specs[name]) == ([(8,)], 2, ())
        for _ in range(20):
            env.set_actions(name, ActionTuple(np.ones((24, 2), np.float32)))
            env.step()
        weightless = env.get_steps(name)[0].obs[0]
        assert_allclose(weightless[:, :2], 0.5)  # fully tilted
        assert_allclose(weightless[:, 4:6], 0)  # yet at rest

        parameters.set_uniform_sampler_parameters("gravity", 9, 11, seed=3)
        env.reset()
        falls = []
        for _ in range(100):
            env.step()
            falls += list(env.get_steps(name)[1].reward)
        assert set(falls) == {-1}
        assert len(stats.get_and_reset_stats()["Balance/Fall Speed"]) == len(falls)


def old_balance():
    balance("--package-version 1.0.8")


def corridor(arguments=""):
    name, rewards, newest = "Corridor?team=0", [], 0
    with launch(f"--scene corridor {arguments}") as env:
        env.reset()
        assert describe(env.behavior_specs[name]) == ([(6,)], 0, (3, 4))
        for _ in range(80):
            deciding, ended = env.get_steps(name)
            rewards += list(ended.reward)
            if len(deciding):
                seen = deciding.obs[0]
                at_door = seen[:, 2] == 1
                assert (deciding.action_mask[1][:, 1] == ~at_door).all()
                moves = np.where(at_door, 0, np.where(seen[:, 1] < 0, 1, 2))
                keys = at_door * (seen[:, 3:].argmax(axis=1) + 1)
                env.set_actions(name, ActionTuple(discrete=np.stack([moves, keys], axis=1)))
                newest = max(newest, deciding.agent_id.max())
            env.step()
    assert newest > 32
    assert_allclose(rewards, 0.98, rtol=1e-6)


def old_corridor():
    corridor("--package-version 1.5.0-preview")


def harbor():
    with launch("--scene harbor") as env:
        env.reset()
        assert list(env.behavior_specs) == ["Tug?team=0"]
        for _ in range(60):
            for name, spec in env.behavior_specs.items():
                env.set_actions(name, spec.action_spec.random_action(len(env.get_steps(name)[0])))
            env.step()
        assert describe(env.behavior_specs["Tug?team=0"]) == ([(3,), (4,)], 2, (3,))
        assert describe(env.behavior_specs["Crane?team=0"]) == ([(1,), (2,)], 0, (3,))


def picture(agent, step, planes=3):
    plane, row, column = np.indices((planes, 6, 8))
    values = (40 * agent + 8 * step + 50 * plane + 16 * row + 3 * column) % 256 / 255
    return values * (step >= 0)


def check_probe_entry(entry, step):
    agent = int(entry.agent_id)
    rgb, previous = picture(agent, step), picture(agent, step - 1)
    gray = rgb.mean(axis=0, keepdims=True)
    expected = [
        rgb,
        [[agent, step, row + 1] if row < step % 5 else [0, 0, 0] for row in range(4)],
        rgb,
        [1 - agent % 2, agent % 2],
        gray,
        picture(agent, step, planes=4),
        np.concatenate([previous, rgb]),
        np.concatenate([previous.mean(axis=0, keepdims=True), gray]),
        [agent, step, *([agent, -step, 2, 1] if step else [0] * 4), 2.5, 1],
    ]
    for seen, wanted in zip(entry.obs, expected, strict=True):
        assert_allclose(seen, wanted, atol=1e-6)
    rewards = (agent + step / 8 if step else 0, step / 2)
    assert (entry.reward, entry.group_reward, entry.group_id) == (*rewards, 1 + agent % 2)


def probe():
    echo = RawBytesChannel(UUID("5b1d0c3e-7a42-4f69-9c18-2e6d8a0b4f77"))
    properties, parameters = FloatPropertiesChannel(), EnvironmentParametersChannel()
    echo.send_raw_data(b"\x00\xffping")
    properties.set_property("wind", 1.5)
    properties._float_properties.clear()  # so that only the echo can bring it back
    parameters.set_float_parameter("probe", 2.5)
    # The official client unscrambles no floats, so it needs a package that sends true CHW.
    with launch("--scene probe --package-version 4.0.1", echo, properties, parameters) as env:
        env.reset()
        assert echo.get_and_clear_received_messages() == [b"\x00\xffping"]
        assert properties.get_property("wind") == 1.5
        sensors = env.behavior_specs["Probe?team=1"].observation_specs
        assert sensors[1].dimension_property[0] == DimensionProperty.VARIABLE_SIZE
        assert sensors[3].observation_type == ObservationType.GOAL_SIGNAL
        for count in range(7):
            step = count % 5
            for team in (0, 1):
                name = f"Probe?team={team}"
                deciding, ended = env.get_steps(name)
                assert list(deciding) == [team, team + 2]
                assert list(ended.interrupted) == ([team == 1] * 2 if count == 5 else [])
                assert list(deciding.action_mask[0][:, 1]) == [False, step == 2]
                for agent in deciding:
                    check_probe_entry(deciding[agent], step)
                for agent in ended:
                    check_probe_entry(ended[agent], 5)
                continuous = np.array([[agent, -step - 1] for agent in deciding])
                env.set_actions(name, ActionTuple(continuous, np.array([[2, 1]] * 2)))
            env.step()


globals()[check]()
