"""Which modules of ML-Agents 1.1.0 have a counterpart, and what to use in place of the others."""

from __future__ import annotations

KEPT = tuple(
    f"mlagents_envs.{name}"
    for name in (
        "base_env",
        "communicator_objects",
        "env_utils",
        "exception",
        "logging_util",
        "registry",
        "side_channel",
        "timers",
    )
)
"""The installed release, 0.28, has these as 1.1.0 does, once its protobuf messages can be built."""


def _source(home: str, names: str = "*", lacking: str = "") -> str:
    """`lacking` has the public names of the original that get an explanation when imported."""
    return (
        f"from {home} import {names}\n"
        "def __getattr__(name):\n"
        f"    if name in {lacking.split()!r}:\n"
        "        from simherd.compat import NoCounterpart\n"
        "        raise NoCounterpart(f'{__name__}.{name}')\n"
        "    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')\n"
    )


def _command(name: str, lacking: str = "") -> str:
    source = _source("simherd.cli.mlagents_commands", f"{name} as main", lacking)
    return f"{source}if __name__ == '__main__':\n    raise SystemExit(main())\n"


def _channel(*names: str) -> str:
    common = ("IncomingMessage", "OutgoingMessage", "SideChannel")
    return _source("simherd.side_channels", ", ".join((*common, *names)))


_CHANNELS = {
    "engine_configuration_channel": _channel("EngineConfig", "EngineConfigurationChannel"),
    "environment_parameters_channel": _channel("EnvironmentParametersChannel"),
    "float_properties_channel": _channel("FloatPropertiesChannel"),
    "incoming_message": _channel(),
    "outgoing_message": _channel(),
    "raw_bytes_channel": _channel("RawBytesChannel"),
    "side_channel": _channel(),
    "stats_side_channel": _channel("EnvironmentStats", "StatsAggregationMethod", "StatsSideChannel")
    + "StatList = list[tuple[float, StatsAggregationMethod]]\n",
}
_TRAINER_SETTINGS = (
    "CheckpointSettings EngineSettings EnvironmentSettings HyperparamSettings NetworkSettings "
    "OffPolicyHyperparamSettings OnPolicyHyperparamSettings RewardSignalSettings RewardSignalType "
    "ScheduleType SelfPlaySettings TorchSettings TrainerSettings"
)

SOURCES = {
    **{f"mlagents_envs.side_channel.{name}": source for name, source in _CHANNELS.items()},
    "mlagents_envs.environment": _source("simherd.compat.environment"),
    "mlagents_envs.rpc_utils": _source(
        "simherd.compat.steps", lacking="OffsetBytesIO process_pixels"
    ),
    "mlagents_envs.envs": "from simherd.compat.examples import example_named as __getattr__\n",
    "mlagents_envs.envs.pettingzoo_env_factory": _source("simherd.compat.examples"),
    "mlagents_envs.envs.unity_gym_env": _source("simherd.compat.gym_wrapper"),
    **{
        f"mlagents_envs.envs.unity_{name}_env": _source("simherd.compat.pettingzoo_wrappers")
        for name in ("aec", "parallel", "pettingzoo_base")
    },
    "mlagents": "",
    "mlagents.plugins": "ML_AGENTS_STATS_WRITER = 'mlagents.stats_writer'\n",
    "mlagents.trainers": "from mlagents_envs import __release_tag__, __version__\n",
    "mlagents.trainers.buffer": _source("simherd.compat.buffer", lacking="RewardSignalUtil"),
    "mlagents.trainers.demo_loader": _source("simherd.compat.demo_loader"),
    "mlagents.trainers.learn": _command("learn", "parse_command_line run_cli run_training"),
    "mlagents.trainers.run_experiment": _command("run_experiment"),
    "mlagents.trainers.settings": _source("simherd.compat.stats", "RunOptions", _TRAINER_SETTINGS),
    "mlagents.trainers.stats": _source(
        "simherd.compat.stats", lacking="ConsoleWriter GaugeWriter StatsReporter TensorboardWriter"
    ),
    "mlagents.trainers.trajectory": _source(
        "simherd.compat.buffer", "ObsUtil", "AgentExperience AgentStatus GroupObsUtil Trajectory"
    ),
    "mlagents.utils": "",
    "mlagents.utils.load_from_hf": _command("load_from_hf", "load_from_hf"),
    "mlagents.utils.push_to_hf": _command("push_to_hf", "package_to_hub"),
}
"""The source of each counterpart. It is text, so that nothing is loaded before it is asked for."""

_ADVICE = {
    "mlagents_envs": "Use UnityEnvironment, or simherd.EnvManager for many simulators.",
    "mlagents.torch_utils": "Import torch itself.",
    "mlagents.trainers.learn": "Train from Python with simherd.train(config, env=...).",
    "mlagents.trainers.settings": "Give simherd.train the settings as a file or a dict.",
    "mlagents.trainers.stats": "Derive a writer from StatsWriter, or give simherd.train on_stats.",
    "mlagents.trainers.subprocess_env_manager": "Use simherd.EnvManager.",
    "mlagents.trainers.policy": "To act with a trained model, use simherd.load_policy.",
    "mlagents.utils": "Use the commands mlagents-push-to-hf and mlagents-load-from-hf.",
    "mlagents": "Use simherd.train, and simherd.plugins for your own network or algorithm.",
}


def advice_for(name: str) -> str:
    return _ADVICE[max(filter(name.startswith, _ADVICE), key=len)]
