"""A user's script for the low-level API of mlagents-envs 1.1.0. Prints all that it sees."""

import hashlib
import json
import sys
import uuid

import mlagents_envs
import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityActionException, UnityEnvironmentException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.float_properties_channel import FloatPropertiesChannel
from mlagents_envs.side_channel.side_channel import IncomingMessage, OutgoingMessage, SideChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

executable, port, scene = sys.argv[1:]


class EchoChannel(SideChannel):
    def __init__(self):
        super().__init__(uuid.UUID("5b1d0c3e-7a42-4f69-9c18-2e6d8a0b4f77"))

    def on_message_received(self, msg: IncomingMessage):
        see(msg.read_string(), msg.read_float32_list(), msg.read_bool(), msg.read_int32(-1))

    def send(self, step):
        message = OutgoingMessage()
        message.write_string(f"step {step}")
        message.write_float32_list([step / 4, 1.5])
        message.write_bool(step % 2 == 0)
        self.queue_message_to_send(message)


def see(*things):
    print("seen", json.dumps(things))


def digest(arrays):
    # Rounded, as a mean of planes differs in its last bit with the order of operations.
    rounded = [np.rint(np.asarray(each, np.float64) * 765).astype(np.int64) for each in arrays]
    return [[list(a.shape), hashlib.sha1(a.tobytes()).hexdigest()[:8]] for a in rounded]


def raises(kind, call, *arguments):
    try:
        call(*arguments)
    except kind:
        return True
    return False


engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
stats, properties = StatsSideChannel(), FloatPropertiesChannel()
echo = EchoChannel()
env = UnityEnvironment(
    executable,
    base_port=int(port),
    seed=3,
    num_areas=2 if scene == "balance" else 1,
    additional_args=["--scene", scene, "--package-version", "4.0.1"],
    side_channels=[engine, parameters, stats, properties, echo],
)
specs = env.behavior_specs
see(list(specs), mlagents_envs.__version__, env.API_VERSION, str(env.academy_capabilities))
engine.set_configuration_parameters(time_scale=5.0)
parameters.set_uniform_sampler_parameters("gravity", 3.0, 20.0, seed=1)
properties.set_property("wind", 0.5)
env.reset()
random = np.random.RandomState(0)
for step in range(80):
    for name in sorted(specs):
        spec = env.behavior_specs[name]
        decisions, terminals = env.get_steps(name)
        sensors = [
            [s.name, s.shape, [int(p) for p in s.dimension_property], s.observation_type.name]
            for s in spec.observation_specs
        ]
        see(name, sensors, spec.action_spec)
        for half in (decisions, terminals):
            columns = [half.agent_id, half.reward, half.group_id, half.group_reward]
            see(digest([*columns, *half.obs]), [str(each.dtype) for each in half.obs])
        see(digest(decisions.action_mask or []), terminals.interrupted.tolist())
        shape = (len(decisions), spec.action_spec.continuous_size)
        discrete = np.zeros((len(decisions), spec.action_spec.discrete_size), np.int32)
        for branch, forbidden in enumerate(decisions.action_mask or []):
            discrete[:, branch] = (random.rand(*forbidden.shape) - forbidden).argmax(1)
        actions = ActionTuple(random.uniform(-1, 1, shape), discrete)
        if step % 3:
            env.set_actions(name, actions)
        elif len(decisions):
            one = ActionTuple(actions.continuous[:1], actions.discrete[:1])
            env.set_action_for_agent(name, decisions.agent_id[0], one)
    echo.send(step)
    env.reset() if step == 50 else env.step()
    see({key: [[v, m.name] for v, m in each] for key, each in stats.get_and_reset_stats().items()})
see(properties.get_property_dict_copy())
see(raises(UnityActionException, env.get_steps, "Nobody"))
see(raises(UnityActionException, env.set_actions, name, ActionTuple(np.zeros((99, 9)))))
env.close()
see(raises(UnityEnvironmentException, env.step))
