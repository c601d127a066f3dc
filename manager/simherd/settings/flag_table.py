"""Every flag that overrides a setting, in the groups that `--help` shows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from simherd import defaults

# An override with this path applies to every behavior.
DETERMINISTIC = "deterministic"
LOCAL_RAY = "local"


class Flag(NamedTuple):
    """A command-line flag, and the dotted `path` of the setting that it overrides."""

    option: str
    path: str
    kind: Callable[..., Any]
    help: str | None  # None hides the flag.
    metavar: str = "N"
    alone: str | None = None
    """The value that the flag has when it is given without one, if that is allowed."""

    @property
    def dest(self) -> str:
        return self.path.rpartition(".")[2]


def number_or_auto(text: str) -> int | str:
    return "auto" if text.casefold() == "auto" else int(text)


# fmt: off
FLAGS: dict[str, tuple[Flag, ...]] = {
    "simulators": (
        Flag("--env", "env_settings.env_path", str,
             "the Unity build to run, or gym:ID, py:MODULE:FUNCTION or stub:SCENE (default: wait "
             "for the Editor)", "BUILD"),
        Flag("--env-args", "env_settings.env_args", list,
             "pass the rest of the command line to each simulator"),
        Flag("--num-envs", "env_settings.num_envs", number_or_auto,
             "how many simulators, or auto to find that out; without --env, you start them "
             f"yourself (default: {defaults.NUM_ENVS})"),
        Flag("--num-areas", "env_settings.num_areas", int,
             f"training areas in each simulator (default: {defaults.NUM_AREAS})"),
        Flag("--base-port", "env_settings.base_port", int,
             f"simulator i connects to this port + i (default: {defaults.BASE_PORT})", "PORT"),
        Flag("--editor-port", "simherd.editor_port", int,
             f"the port that the Editor connects to (default: {defaults.EDITOR_PORT})", "PORT"),
        Flag("--listen", "simherd.listen", str,
             "accept simulators on this address (default: loopback only)", "HOST"),
        Flag("--seed", "env_settings.seed", int,
             f"seeds the trainer and the simulators (default: {defaults.SEED}, a random one)"),
        Flag("--timeout-wait", "env_settings.timeout_wait", int,
             "how long a simulator may take to start or to answer "
             f"(default: {defaults.TIMEOUT_WAIT})", "SECONDS"),
        Flag("--start-timeout", "simherd.start_timeout", int,
             "how long a start may take (default: --timeout-wait, or 5 times that while the "
             "player's log grows)", "SECONDS"),
        Flag("--max-lifetime-restarts", "env_settings.max_lifetime_restarts", int,
             "restarts of one simulator in all; -1 for no limit "
             f"(default: {defaults.MAX_LIFETIME_RESTARTS})"),
        Flag("--restarts-rate-limit-n", "env_settings.restarts_rate_limit_n", int,
             "restarts of one simulator in a period; -1 for no limit "
             f"(default: {defaults.RESTARTS_RATE_LIMIT_N})"),
        Flag("--restarts-rate-limit-period-s", "env_settings.restarts_rate_limit_period_s", int,
             "the length of that period "
             f"(default: {defaults.RESTARTS_RATE_LIMIT_PERIOD_S})", "SECONDS"),
        Flag("--threads-per-worker", "simherd.threads_per_worker", int,
             "threads for the numeric libraries of each worker and simulator "
             f"(default: {defaults.THREADS_PER_WORKER})"),
        Flag("--envs-per-worker", "simherd.envs_per_worker", int,
             f"Gymnasium environments that share a worker (default: {defaults.ENVS_PER_WORKER})"),
        Flag("--in-process", "simherd.in_process", bool,
             "run Python environments with no subprocess and no guardian, for a debugger"),
        Flag("--record-limit", "simherd.record_limit", float,
             "the disk space for each simulator's recording, which `simherd replay` plays after a "
             f"failure; 0 records nothing (default: {defaults.RECORD_LIMIT_MIB})", "MIB"),
        Flag("--float-image-order", "simherd.float_image_order", str,
             "the order of the floats in uncompressed images "
             f"(default: {defaults.FLOAT_IMAGE_ORDER})", "{auto,hwc,chw}"),
    ),
    "engine": (
        Flag("--no-graphics", "engine_settings.no_graphics", bool,
             "run without rendering; cameras see nothing"),
        Flag("--no-graphics-monitor", "engine_settings.no_graphics_monitor", bool,
             "render in the first simulator only"),
        Flag("--width", "engine_settings.width", int,
             f"of the window (default: {defaults.WIDTH})", "PIXELS"),
        Flag("--height", "engine_settings.height", int,
             f"of the window (default: {defaults.HEIGHT})", "PIXELS"),
        Flag("--quality-level", "engine_settings.quality_level", int,
             f"an index into the project's quality settings (default: {defaults.QUALITY_LEVEL})"),
        Flag("--time-scale", "engine_settings.time_scale", float,
             f"Unity's Time.timeScale (default: {defaults.TIME_SCALE:g})", "FACTOR"),
        Flag("--target-frame-rate", "engine_settings.target_frame_rate", int,
             "Unity's Application.targetFrameRate "
             f"(default: {defaults.TARGET_FRAME_RATE}, no limit)"),
        Flag("--capture-frame-rate", "engine_settings.capture_frame_rate", int,
             f"Unity's Time.captureFramerate (default: {defaults.CAPTURE_FRAME_RATE})"),
    ),
    "several machines": (
        Flag("--ray", "simherd.ray", str,
             "run the simulators on a Ray cluster: auto, or its head's HOST:PORT (alone: start a "
             "local Ray)", "ADDRESS", alone=LOCAL_RAY),
        Flag("--collectors", "simherd.collectors", int,
             "Ray actors that share --num-envs (default: one a node, and more on large nodes)"),
    ),
    "the run": (
        Flag("--run-id", "checkpoint_settings.run_id", str,
             f"names the run and its folder (default: {defaults.RUN_ID})", "ID"),
        Flag("--results-dir", "checkpoint_settings.results_dir", str,
             f"the folder that holds the runs (default: {defaults.RESULTS_DIR})", "FOLDER"),
        Flag("--recipe", "simherd.recipe", str,
             "fast lets simherd choose how PPO and POCA optimize, to need fewer steps (default: "
             "none, or on a resume the run's own)", "{fast,none}"),
        Flag("--resume", "checkpoint_settings.resume", bool,
             "continue the run from its latest checkpoint"),
        Flag("--resume-if-exists", "simherd.resume_if_exists", bool,
             "continue the run if there is one, else start it"),
        Flag("--resume-step", "simherd.resume_step", int,
             "continue from the latest checkpoint at or before this step; later ones move aside"),
        Flag("--lesson", "simherd.lessons", dict,
             "put this environment parameter at this lesson, counted from 0; repeatable", "NAME=N"),
        Flag("--checkpoint-minutes", "simherd.checkpoint_minutes", float,
             "also save this often, outside keep_checkpoints; 0 for never "
             f"(default: {defaults.CHECKPOINT_MINUTES:g})", "MINUTES"),
        Flag("--stop-at-reward", "simherd.stop_at_reward", float,
             "end a behavior's training when its last 100 episodes average this", "REWARD"),
        Flag("--stop-on-plateau", "simherd.stop_on_plateau", int,
             "end a behavior's training after this many steps without a new best", "STEPS"),
        Flag("--stop-after-minutes", "simherd.stop_after_minutes", float,
             "save and end the run after this long", "MINUTES"),
        Flag("--force", "checkpoint_settings.force", bool,
             "move an existing run of this id aside and start afresh"),
        Flag("--initialize-from", "checkpoint_settings.initialize_from", str,
             "start at step 0 with the weights of another run", "ID"),
        Flag("--inference", "checkpoint_settings.inference", bool,
             "play the run's weights; learn nothing and write nothing"),
        Flag("--deterministic", DETERMINISTIC, bool,
             "every behavior takes its most likely action"),
        Flag("--torch-device", "torch_settings.device", str,
             "such as cpu or cuda:0 (default: cuda if it works and the network is large enough "
             "to gain, else cpu)", "DEVICE"),
        Flag("--wandb", "simherd.wandb", str,
             "also log the statistics to this project of Weights & Biases", "PROJECT"),
        Flag("--debug", "debug", bool, "log in detail"),
        Flag("--load", "checkpoint_settings.load_model", bool, None),
        Flag("--train", "checkpoint_settings.train_model", bool, None),
    ),
}
# fmt: on

FLAG_FOR_PATH = {flag.path: flag for group in FLAGS.values() for flag in group}
