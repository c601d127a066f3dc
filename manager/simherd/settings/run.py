"""The settings of a whole run, in the shape of `configuration.yaml`."""

from __future__ import annotations

import secrets
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from simherd.errors import SettingsError
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.flags import LOCAL_RAY
from simherd.settings.parameters import TEAM_SUFFIX, EnvironmentParameter
from simherd.settings.section import (
    FLOAT32_MAX,
    INT32_MAX,
    Conflict,
    Count,
    Int32,
    NonNegative,
    Port,
    Positive,
    PositiveCount,
    Section,
    Seed,
    Text,
)
from simherd.settings.spelling import nearest

Quota = Annotated[int, Field(ge=-1)]
PositiveInt32 = Annotated[int, Field(ge=1, le=INT32_MAX)]


class EnvSettings(Section):
    env_path: Text | None = None
    env_args: tuple[str, ...] | None = None
    base_port: Port = 5005
    num_envs: PositiveCount = 1
    num_areas: PositiveInt32 = 1
    timeout_wait: PositiveInt32 = 60
    seed: Seed = -1
    max_lifetime_restarts: Quota = 10
    restarts_rate_limit_n: Quota = 1
    restarts_rate_limit_period_s: Count = 60

    def draw_seed(self) -> int:
        """The one that is set, or for -1 a random one."""
        return secrets.randbelow(10_000) if self.seed == -1 else self.seed

    @model_validator(mode="after")
    def _check_last_port(self) -> Self:
        if self.base_port + self.num_envs - 1 > 65535:
            raise Conflict(
                f"{self.num_envs} simulators from base_port {self.base_port} need ports beyond "
                "65535. Lower one of the two",
                "num_envs",
            )
        return self


class EngineSettings(Section):
    width: Int32 = 84
    height: Int32 = 84
    quality_level: Int32 = 5
    time_scale: Annotated[float, Field(gt=0, le=FLOAT32_MAX)] = 20.0
    target_frame_rate: Int32 = -1
    capture_frame_rate: Int32 = 60
    no_graphics: bool = False
    no_graphics_monitor: bool = False


class CheckpointSettings(Section):
    """Where a file sets both `resume` and `force`, both stay set, and `resume` wins."""

    run_id: Text = "ppo"
    initialize_from: Text | None = None
    load_model: bool = False
    resume: bool = False
    force: bool = False
    train_model: bool = False
    inference: bool = False
    results_dir: Text = "results"

    @field_validator("run_id")
    @classmethod
    def _stay_in_results_dir(cls, run_id: str) -> str:
        # Windows' rules see both kinds of slash, so a file means the same on every system.
        path = PureWindowsPath(run_id)
        has_nameless_part = not path.parts or any(not part.strip(". ") for part in path.parts)
        if path.anchor or has_nameless_part or "\0" in run_id:
            raise Conflict(
                f"{run_id!r} does not name a folder inside results_dir. Use a name such as run1 "
                "or sweep/run1, and choose the place with --results-dir"
            )
        return run_id


class TorchSettings(Section):
    tolerates_unknown_keys = True

    device: Text | None = None


class SimherdSettings(Section):
    """Options that mlagents-learn does not have. Each has a row in `flags.FLAGS` too."""

    editor_port: Port = 5004
    listen: Text | None = None
    start_timeout: PositiveInt32 | None = None
    resume_if_exists: bool = False
    resume_step: Count | None = None
    lessons: dict[str, Count] = Field(default_factory=dict)
    checkpoint_minutes: NonNegative = 5.0
    stop_at_reward: float | None = None
    stop_on_plateau: PositiveCount | None = None
    stop_after_minutes: Positive | None = None
    threads_per_worker: PositiveCount = 1
    envs_per_worker: PositiveCount = 1
    in_process: bool = False
    float_image_order: Literal["auto", "hwc", "chw"] = "auto"
    ray: Text | None = None
    collectors: PositiveCount | None = None

    @property
    def is_on_other_machines(self) -> bool:
        return self.ray not in (None, LOCAL_RAY)

    @field_validator("ray", mode="before")
    @classmethod
    def _read_ray_address(cls, value: object) -> str | None:
        given = str(value)
        if given.casefold() in ("none", "false", "no", "off"):
            return None
        if given.casefold() in ("true", "yes", "on", LOCAL_RAY):
            return LOCAL_RAY
        if given.lower().endswith((".yaml", ".yml")):
            raise Conflict(f"{given} is taken for Ray's address. Put the config before --ray")
        if "://" in given:
            raise Conflict(
                f"{given} is an address for Ray Client or its dashboard. Run simherd on a node of "
                "the cluster, and give auto or the head's HOST:PORT, such as 10.0.0.1:6379"
            )
        host, _, port = given.rpartition(":")
        if given != "auto" and not (host and port.isdecimal() and 0 < int(port) <= 65535):
            raise Conflict(
                f"{given!r} is no address of Ray. Give auto, or the head's HOST:PORT, such as "
                "10.0.0.1:6379. --ray alone starts a local Ray"
            )
        return given


class RunSettings(Section):
    default_settings: BehaviorSettings | None = None
    behaviors: dict[str, BehaviorSettings] = Field(default_factory=dict)
    env_settings: EnvSettings = EnvSettings()
    engine_settings: EngineSettings = EngineSettings()
    environment_parameters: dict[str, EnvironmentParameter] | None = None
    checkpoint_settings: CheckpointSettings = CheckpointSettings()
    torch_settings: TorchSettings = TorchSettings()
    debug: bool = False
    simherd: SimherdSettings = SimherdSettings()

    def entry_for(self, name: str) -> str | None:
        """The key of `behaviors` that configures the behavior which Unity calls `name`."""
        name = name.partition(TEAM_SUFFIX)[0]
        if name in self.behaviors:
            return name
        return next((key for key in self.behaviors if key.startswith(name + TEAM_SUFFIX)), None)

    def for_behavior(self, name: str) -> BehaviorSettings:
        """The behavior's own entry, else `default_settings`."""
        if (key := self.entry_for(name)) is not None:
            return self.behaviors[key]
        if self.default_settings is not None:
            return self.default_settings
        name = name.partition(TEAM_SUFFIX)[0]
        if near := nearest(name, self.behaviors):
            fix = f"If {near!r} is meant for it, rename that entry to {name!r}."
        else:
            fix = f"Add {name!r} under `behaviors`, or add `default_settings`."
        raise SettingsError(
            f"The simulator announced the behavior {name!r}, but the config lists "
            f"{', '.join(map(repr, self.behaviors)) or 'none'}. {fix} The name must equal "
            "Behavior Name in the agent's Behavior Parameters, letter case included."
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data. Without options of our own, mlagents-learn can read it too."""
        data = self.model_dump(mode="json", exclude={"simherd"})
        if own_options := self.simherd.model_dump(mode="json", exclude_defaults=True):
            data["simherd"] = own_options
        return data

    def for_record(self, seed: int) -> RunSettings:
        """The copy for `configuration.yaml`: fed back in, it repeats the run and replaces none."""
        one_off = ("force", "resume", "inference", "load_model", "train_model")
        return self.model_copy(
            update={
                "env_settings": self.env_settings.model_copy(update={"seed": seed}),
                "checkpoint_settings": self.checkpoint_settings.model_copy(
                    update=dict.fromkeys(one_off, False)
                ),
                "simherd": self.simherd.model_copy(
                    update={"resume_if_exists": False, "resume_step": None, "lessons": {}}
                ),
            }
        )
