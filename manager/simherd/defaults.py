"""The defaults of a run's options, shared by the settings, the flags' help and the Python API.

They are kept apart from the settings models so that they can be read without loading pydantic.
"""

from typing import Final

BASE_PORT: Final = 5005
EDITOR_PORT: Final = 5004
HIGHEST_PORT: Final = 65535
NUM_ENVS: Final = 1
NUM_AREAS: Final = 1
SEED: Final = -1
RANDOM_SEED_RANGE: Final = 10_000
"""A run or a herd that is given no seed draws one below this."""
TIMEOUT_WAIT: Final = 60
MAX_LIFETIME_RESTARTS: Final = 10
RESTARTS_RATE_LIMIT_N: Final = 1
RESTARTS_RATE_LIMIT_PERIOD_S: Final = 60
THREADS_PER_WORKER: Final = 1
ENVS_PER_WORKER: Final = 1
FLOAT_IMAGE_ORDER: Final = "auto"
RECORD_LIMIT_MIB: Final = 256
MOST_RECORDED_MIB: Final = 65536
WIDTH: Final = 84
HEIGHT: Final = 84
QUALITY_LEVEL: Final = 5
TIME_SCALE: Final = 20.0
TARGET_FRAME_RATE: Final = -1
CAPTURE_FRAME_RATE: Final = 60
RUN_ID: Final = "ppo"
RESULTS_DIR: Final = "results"
CHECKPOINT_MINUTES: Final = 5.0
STATS_CHANNEL_ID = "a1d8f7b7-cec8-50f9-b78b-d3e165a78520"
