"""Run by the official trainer's Python: loads .demo files, and saves what it read beside them."""

import sys

import numpy as np
from mlagents.trainers.buffer import BufferKey
from mlagents.trainers.demo_loader import demo_to_buffer
from mlagents.trainers.trajectory import ObsUtil

for path in sys.argv[1:]:
    spec, buffer = demo_to_buffer(path, 1)
    rows = buffer.num_experiences
    np.savez(
        f"{path}.npz",
        *[np.array(column) for column in ObsUtil.from_buffer(buffer, len(spec.observation_specs))],
        reward=np.array(buffer[BufferKey.ENVIRONMENT_REWARDS]),
        done=np.array(buffer[BufferKey.DONE]),
        continuous=np.array(buffer[BufferKey.CONTINUOUS_ACTION]).reshape(rows, -1),
        discrete=np.array(buffer[BufferKey.DISCRETE_ACTION]).reshape(rows, -1),
    )
