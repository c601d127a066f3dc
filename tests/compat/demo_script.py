"""A user's script for demo_loader. Prints what it reads from each file, and writes one anew."""

import hashlib
import json
import sys

import numpy as np
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.demo_loader import demo_to_buffer, load_demonstration, write_demo
from mlagents.trainers.trajectory import ObsUtil
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from mlagents_envs.rpc_utils import steps_from_proto


def see(*things):
    print("seen", json.dumps(things))


def digest(column):
    values = [np.rint(np.asarray(entry, np.float64).ravel() * 765) + 0.0 for entry in column]
    return len(values), hashlib.sha1(np.concatenate(values).tobytes()).hexdigest()


copy, *files = sys.argv[1:]
for file in files:
    spec, pairs, total = load_demonstration(file)
    see([[each.name, each.shape] for each in spec.observation_specs], spec.action_spec, total)
    see(len(pairs), list(pairs[1].action_info.continuous_actions), pairs[-1].agent_info.reward)
    decisions, terminals = steps_from_proto([pair.agent_info for pair in pairs[:9]], spec)
    see(digest([*decisions.obs, *(decisions.action_mask or []), decisions.reward]), len(terminals))
    for length in (1, 8):
        _, buffer = demo_to_buffer(file, length, spec)
        see(buffer.num_experiences, sorted((str(key), digest(buffer[key])) for key in buffer))
    see(np.shape(ObsUtil.from_buffer(buffer, 1)[0]), digest(buffer[BufferKey.DONE].get_batch(2, 4)))
    np.random.seed(0)
    buffer.shuffle(8)
    see(digest(buffer.sample_mini_batch(16, 8)[ObsUtil.get_name_at(0)]))
    meta = DemonstrationMetaProto(api_version=1, demonstration_name="cut", number_steps=5)
    write_demo(copy, meta, BrainParametersProto(brain_name="Cut"), pairs[:5])
    with open(copy, "rb") as written:
        see(hashlib.sha1(written.read()).hexdigest(), load_demonstration(copy)[2])
