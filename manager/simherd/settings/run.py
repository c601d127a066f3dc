"""The settings of a whole run, in the shape of `configuration.yaml`."""

from __future__ import annotations

import functools
import secrets
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, field_validator, model_validator

from simherd import defaults
from simherd.errors import SettingsError
from simherd.settings.behavior import BehaviorSettings
from simherd.settings.flag_table import LOCAL_RAY
from simherd.settings.parameters import TEAM_SUFFIX, EnvironmentParameter
from simherd.settings.report import nearest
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

Quota = Annotated[int, Field(ge=-1)]
PositiveInt32 = Annotated[int, Field(ge=1, le=INT32_MAX)]
_COUNT = TypeAdapter[int](PositiveCount)
_REPLACED_BY_RECIPE = (
    "time_horizon",
    "hyperparameters.batch_size",
    "hyperparameters.buffer_size",
    "hyperparameters.learning_rate",
    "hyperparameters.learning_rate_schedule",
    "hyperparameters.beta_schedule",
    "hyperparameters.epsilon",
    "hyperparameters.lambd",
    "hyperparameters.num_epoch",
    "behavioral_cloning.batch_size",
    "behavioral_cloning.samples_per_update",
)


def is_replaced_by_recipe(path: str) -> bool:
    owner = next((path[: -len(key)] for key in _REPLACED_BY_RECIPE if path.endswith(f".{key}")), "")
    return owner == "default_settings." or (
        owner.startswith("behaviors.") and owner != "behaviors."
    )


def _at(settings: BehaviorSettings | None, path: str) -> object:
    return functools.reduce(lambda block, key: getattr(block, key, None), path.split("."), settings)


class EnvSettings(Section):
    """Which simulator runs, how many copies of it, and how often one may be restarted."""

    env_path: Text | None = None
    env_args: tuple[str, ...] | None = None
    base_port: Port = defaults.BASE_PORT
    num_envs: int | Literal["auto"] = defaults.NUM_ENVS
    num_areas: PositiveInt32 = defaults.NUM_AREAS
    timeout_wait: PositiveInt32 = defaults.TIMEOUT_WAIT
    seed: Seed = defaults.SEED
    max_lifetime_restarts: Quota = defaults.MAX_LIFETIME_RESTARTS
    restarts_rate_limit_n: Quota = defaults.RESTARTS_RATE_LIMIT_N
    restarts_rate_limit_period_s: Count = defaults.RESTARTS_RATE_LIMIT_PERIOD_S

    @property
    def is_auto(self) -> bool:
        """Whether the run finds the number of simulators itself."""
        return self.num_envs == "auto"

    @property
    def first_count(self) -> int:
        """The number of simulators that a run starts with."""
        return 1 if self.num_envs == "auto" else self.num_envs

    @field_validator("num_envs", mode="plain")
    @classmethod
    def _read_count(cls, value: object) -> object:
        if value == "auto":
            return value
        try:
            return _COUNT.validate_python(value)
        except ValidationError:
            raise Conflict(f"is {value!r}, but must be at least 1 and whole, or auto") from None

    def draw_seed(self) -> int:
        """The seed that is set, or a random one if that is -1."""
        return secrets.randbelow(defaults.RANDOM_SEED_RANGE) if self.seed == -1 else self.seed

    @model_validator(mode="after")
    def _check_last_port(self) -> Self:
        if self.base_port + self.first_count - 1 > defaults.HIGHEST_PORT:
            raise Conflict(
                f"{self.num_envs} simulators from base_port {self.base_port} need ports beyond "
                f"{defaults.HIGHEST_PORT}. Lower one of the two",
                "num_envs",
            )
        return self


class EngineSettings(Section):
    """How Unity renders, and how fast its clock runs."""

    width: Int32 = defaults.WIDTH
    height: Int32 = defaults.HEIGHT
    quality_level: Int32 = defaults.QUALITY_LEVEL
    time_scale: Annotated[float, Field(gt=0, le=FLOAT32_MAX)] = defaults.TIME_SCALE
    target_frame_rate: Int32 = defaults.TARGET_FRAME_RATE
    capture_frame_rate: Int32 = defaults.CAPTURE_FRAME_RATE
    no_graphics: bool = False
    no_graphics_monitor: bool = False


class CheckpointSettings(Section):
    """Where a run is stored and how it starts.

    If a file sets both `resume` and `force`, both stay set, and `resume` wins.
    """

    run_id: Text = defaults.RUN_ID
    initialize_from: Text | None = None
    load_model: bool = False
    resume: bool = False
    force: bool = False
    train_model: bool = False
    inference: bool = False
    results_dir: Text = defaults.RESULTS_DIR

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
    """Options that mlagents-learn does not have. Most have a row in `flag_table.FLAGS` too."""

    recipe: Literal["none", "fast"] = "none"
    recipe_keeps: tuple[Text, ...] = ()
    """The whole paths of settings that the recipe must leave alone. `--set` adds its keys."""
    editor_port: Port = defaults.EDITOR_PORT
    listen: Text | None = None
    start_timeout: PositiveInt32 | None = None
    resume_if_exists: bool = False
    resume_step: Count | None = None
    lessons: dict[str, Count] = Field(default_factory=dict)
    checkpoint_minutes: NonNegative = defaults.CHECKPOINT_MINUTES
    stop_at_reward: float | None = None
    stop_on_plateau: PositiveCount | None = None
    stop_after_minutes: Positive | None = None
    threads_per_worker: PositiveCount = defaults.THREADS_PER_WORKER
    envs_per_worker: PositiveCount = defaults.ENVS_PER_WORKER
    in_process: bool = False
    record_limit: Annotated[float, Field(ge=0, le=defaults.MOST_RECORDED_MIB)] = (
        defaults.RECORD_LIMIT_MIB
    )
    float_image_order: Literal["auto", "hwc", "chw"] = defaults.FLOAT_IMAGE_ORDER
    ray: Text | None = None
    collectors: PositiveCount | None = None
    wandb: Text | None = None

    @property
    def is_on_other_machines(self) -> bool:
        return self.ray not in (None, LOCAL_RAY)

    @field_validator("recipe_keeps")
    @classmethod
    def _name_replaced_settings(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        for path in paths:
            if not is_replaced_by_recipe(path):
                raise Conflict(
                    f"{path!r} is no setting that the recipe replaces. Give `default_settings.` or "
                    f"`behaviors.NAME.`, followed by one of {', '.join(_REPLACED_BY_RECIPE)}"
                )
        return paths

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
        if given != "auto" and not (
            host and port.isdecimal() and 0 < int(port) <= defaults.HIGHEST_PORT
        ):
            raise Conflict(
                f"{given!r} is no address of Ray. Give auto, or the head's HOST:PORT, such as "
                "10.0.0.1:6379. --ray alone starts a local Ray"
            )
        return given


class RunSettings(Section):
    """Everything that a config and the flags can set."""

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

    @property
    def may_resume(self) -> bool:
        own = self.simherd
        return (
            self.checkpoint_settings.resume or own.resume_if_exists or own.resume_step is not None
        )

    @property
    def is_repeatable(self) -> bool:
        """Whether a seed was given, and nothing makes the order of steps depend on timing."""
        env = self.env_settings
        return env.seed != -1 and env.num_envs == 1 and not self.simherd.ray

    def with_own_options(self, **options: object) -> RunSettings:
        """A copy with these keys of `simherd` replaced."""
        return self.model_copy(update={"simherd": self.simherd.model_copy(update=options)})

    def kept_from_recipe(self, name: str) -> set[str]:
        """The paths within this behavior's settings that `simherd.recipe_keeps` names."""
        entry, kept = self.entry_for(name), set()
        for path in self.simherd.recipe_keeps:
            if (key := path.removeprefix(f"behaviors.{entry or name}.")) != path:
                kept.add(key)
            elif (key := path.removeprefix("default_settings.")) != path:
                own, default = (
                    _at(each, key) for each in (self.for_behavior(name), self.default_settings)
                )
                if own == default:  # Otherwise the behavior's entry has replaced that value.
                    kept.add(key)
        return kept

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data. mlagents-learn can read it unless `simherd` has options."""
        data = self.model_dump(mode="json", exclude={"simherd"})
        unused = {"recipe_keeps"} if self.simherd.recipe == "none" else None
        own_options = self.simherd.model_dump(mode="json", exclude_defaults=True, exclude=unused)
        if own_options:
            data["simherd"] = own_options
        return data

    def for_record(self, seed: int) -> RunSettings:
        """The copy for `configuration.yaml`. It repeats the run, and overwrites no results."""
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
